"""Files written by `torch.save`."""

from __future__ import annotations

import re

from ckpttool.adapter import Change, Checkpoint, Format, Location, Match, Option, OutputFile, ReadRequest, WriteRequest

from ..codecs.magic import is_torch_file

KEEP_CALLS = Option("keep_calls", "Write pickled calls that are not known to be safe, instead of dropping them.", None)
FROZEN = Option(
    "frozen",
    "Weights that were not trained, to match unnamed optimizer state to the rest. Repeatable.",
    "GLOB",
    "read",
    True,
)
PARAM_ORDER = Option("param_order", "A file that lists the model's parameters in order, one a line.", "FILE", "read")
TRANSFORMERS = Option(
    "transformers", "The major version of transformers that will load the output (default: the source's).", "4|5"
)
LIGHTNING, LIGHTNING_VERSION = "lightning", "pytorch-lightning_version"
"""The key in `Checkpoint.native` for the state of a Lightning folder, and the entry that marks the Trainer's."""
_ENDING = r"\.(pt|pth|bin|ckpt|pth\.tar)"
_MODEL_FILE = rf"(model|net|weights|checkpoint|ckpt)(_state|_state_dict|_weights)?{_ENDING}"
_STATE_FILE = (
    rf"\D*(opt|sched|rng|random|scaler|ema|state|meta|args|config|sampler|loader|train|step|extra)\D*{_ENDING}"
)


def parts_of(folder: Location) -> list[Location]:
    """The files of a save that a script spread over a folder: `model.pt`, with `optimizer.pt` and the like."""
    files = [file for _, file in folder.matches(rf".*{_ENDING}")]
    models = [file for file in files if re.fullmatch(_MODEL_FILE, file.name)]
    others = [file for file in files if file not in models]
    if len(models) != 1 or re.search("rank|shard", folder.name.lower()):
        return []
    return [*models, *others] if all(re.fullmatch(_STATE_FILE, file.name) for file in others) else []


class Torch(Format):
    name = "torch"
    summary = "torch.save files: state dicts, training dicts, Lightning, whole modules, TorchScript"
    extensions = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar")
    keeps = ("optimizer", "scheduler", "rng", "extras", "packed")
    native_keys = (LIGHTNING,)
    loads = "live to resume"
    is_container = True
    member_patterns = tuple(f"*{ending}" for ending in extensions)
    options = (
        KEEP_CALLS,
        FROZEN,
        PARAM_ORDER,
        TRANSFORMERS,
        Option("model_key", "Where the model is in a torch file that holds several, such as `ema`.", "KEY", "read"),
    )

    def detect(self, path: Location, request: ReadRequest) -> Match:
        if is_torch_file(path):
            return Match.CONTAINER
        # With rules, the files of a folder are ranks.
        if not request.options.get("rules") and any(map(is_torch_file, parts_of(path))):
            return Match.CONTAINER
        # Detect a bare pickle too, so that the reader's error can say what it is, and whether it is unsafe.
        return (
            Match.WEAK
            if path.head()[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"co", b"cp")
            else Match.NO
        )

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .folders import read_folder
        from .training import read_file

        return read_folder(parts_of(path), request) if parts_of(path) else read_file(path, request)

    def unexpected_files(self, folder: Location) -> list[str]:
        return [name for name in folder.names() if folder / name not in parts_of(folder)]

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        from .changes import with_change

        return with_change(checkpoint, change)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .composing import compose_file

        is_lightnings = LIGHTNING_VERSION in checkpoint.native.get(LIGHTNING, {}).get("state", ())
        if is_lightnings and (request.with_state or request.name.endswith(".ckpt")):
            from ..codecs.flat import note_of
            from .container import save
            from .lightning import lightning_tree

            return [OutputFile("", save(lightning_tree(checkpoint, request), request, note_of(checkpoint)))]
        return [OutputFile("", compose_file(checkpoint, request))]
