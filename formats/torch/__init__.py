"""Files written by `torch.save`."""

from __future__ import annotations

from ckpttool.adapter import Checkpoint, Format, Location, Match, Option, OutputFile, ReadRequest, WriteRequest

KEEP_CALLS = Option("keep_calls", "Write pickled calls that are not known to be safe, instead of dropping them.", None)
FROZEN = Option("frozen", "Weights that the optimizer left out, to name its entries. Repeatable.", "GLOB", "read", True)
PARAM_ORDER = Option("param_order", "A file that lists the model's parameters in order, one a line.", "FILE", "read")
_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")


def is_torch_file(path: Location) -> bool:
    """By the first bytes alone, so that a file that is cut short still counts."""
    head = path.head()
    if head.startswith(b"PK\x03\x04"):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return b"/" in first_member
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


class Torch(Format):
    name = "torch"
    summary = "torch.save files: state dicts, training dicts, Lightning, whole modules, TorchScript"
    extensions = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar")
    keeps = ("optimizer", "scheduler", "rng", "extras", "packed")
    is_container = True
    options = (
        KEEP_CALLS,
        FROZEN,
        PARAM_ORDER,
        Option("model_key", "Where the model is in a torch file that holds several, such as `ema`.", "KEY", "read"),
        Option("unwrap", "Leave out wrapper prefixes (module., _orig_mod.) when rewriting a torch file.", None),
    )

    def detect(self, path: Location, request: ReadRequest) -> Match:
        if is_torch_file(path):
            return Match.CONTAINER
        # A bare pickle is claimed so that the reader can say what it is, and whether it is hostile.
        return (
            Match.WEAK
            if path.head()[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"co", b"cp")
            else Match.NO
        )

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .training import read_file

        return read_file(path, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .composing import compose_file

        return [OutputFile("", compose_file(checkpoint, request))]
