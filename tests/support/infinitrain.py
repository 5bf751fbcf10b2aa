"""The flags with which tests reshard the InfiniTrain samples."""

from . import run

TOKENS = ("--assume", "vocab_size=101")
SINGLE = ("--dp", 1, "--tp", 1, "--pp", 1)
ACCUMULATION = ("--assume", "grad_accum=1")


def reshard(source, out, *arguments, status=0):
    return run("reshard", source, out, "--no-sync", *arguments, status=status)
