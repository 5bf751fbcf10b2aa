"""LBANN's checkpoints."""

from ckpttool.adapter import Format


class Lbann(Format):
    name = "lbann"
    summary = "an LBANN shared checkpoint, or its weights-only files"


class LbannDistributed(Format):
    name = "lbann-distributed"
    summary = "an LBANN distributed checkpoint, with a folder for each rank"
