"""Lightning's own state, which is DeepSpeed's client state, or `meta.pt` beside a distributed checkpoint."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Location,
    OutputFile,
    ReadRequest,
    Ref,
    RefusedError,
    WriteRequest,
    expect,
    faults,
    rename_weights,
    shorten,
    walk,
)

from ..codecs.pickles.numpy_values import count, number
from ..dcp import reading as dcp_reading
from ..dcp import writing as dcp_writing
from ..deepspeed import folders
from ..deepspeed.reading import read_tag
from ..deepspeed.writing import checkpoint_files
from ..torch import LIGHTNING, LIGHTNING_VERSION
from ..torch.container import load_file, save
from ..torch.training import NATIVE as TORCH
from . import META, TAG

_ENGINE_KEYS = (
    *("data_sampler", "random_ltd", "skipped_steps", "ds_version", "universal_checkpoint_info"),
    *("sparse_tensor_module_names", "csr_tensor_module_names"),
)
_OLD_WRAPPER = "_forward_module."
"""Lightning before 2.1 gave DeepSpeed the module inside a wrapper."""


def read_deepspeed(folder: Location, request: ReadRequest) -> Checkpoint:
    if not request.weights_only and folders.latest_tag(folder, False) != TAG:
        message, remedy = "it is missing or unreadable, and is written last", "Use an earlier checkpoint."
        raise faults.UNFINISHED.error(message, file=folder / folders.LATEST[False], remedy=remedy)
    checkpoint = read_tag(folder / TAG, request, False, Checkpoint())
    native = checkpoint.native[folders.NATIVE]
    stored = {name: native["wrapped"].get(name, name) for name in checkpoint.with_aliases()}
    if all(name.startswith(_OLD_WRAPPER) for name in stored):
        native["wrapped"] = {name.removeprefix(_OLD_WRAPPER): full for name, full in stored.items()}
        checkpoint = rename_weights(checkpoint, lambda name: name.removeprefix(_OLD_WRAPPER))
    names = {name: full.rpartition(_OLD_WRAPPER)[2] for name, full in native["wrapped"].items()}
    own = {key: value for key, value in native["clients"][0].items() if key not in _ENGINE_KEYS}
    _take(checkpoint, own, names, folder)
    checkpoint.native[LIGHTNING] |= {"extra_state": native["extra_state"], "buffers": native["buffers"]}
    return checkpoint


def read_fsdp(folder: Location, request: ReadRequest) -> Checkpoint:
    checkpoint = dcp_reading.read_checkpoint(folder, request)
    if request.weights_only:
        return checkpoint
    if META not in folder.names():
        message = "it is missing, and holds the step and the rest of Lightning's state"
        raise faults.FILE_MISSING.error(message, file=folder / META, remedy="Use an earlier checkpoint.")
    own = expect(load_file(folder / META).into(checkpoint), dict, file=folder / META)
    _take(checkpoint, own, checkpoint.native[TORCH]["wrapped"], folder / META)
    # With several optimizers, Lightning counts the steps of each.
    steps = [count(own.get(key)) for key in ("global_step", "step")] if len(checkpoint.optimizers) < 2 else []
    checkpoint.trainer.step = next((step for step in steps if step is not None), checkpoint.trainer.step)
    return checkpoint


def _take(checkpoint: Checkpoint, own: dict[str, Any], names: dict[str, str], file: Location) -> None:
    trainer = checkpoint.trainer
    if LIGHTNING_VERSION in own:
        schedulers = expect(own, {"lr_schedulers?": [dict]}, file=file).get("lr_schedulers")
        trainer.scheduler = schedulers[0] if schedulers else trainer.scheduler
        trainer.epoch = number(own.get("epoch"))
        checkpoint.details["Lightning version"] = str(own[LIGHTNING_VERSION])
    checkpoint.native[LIGHTNING] = {"state": own, "names": names}


def _own_state(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """From either kind of folder, or from a single file."""
    if LIGHTNING in checkpoint.native:
        return dict(checkpoint.native[LIGHTNING]["state"])
    tree = checkpoint.native.get(TORCH, {}).get("tree")
    if not (isinstance(tree, dict) and LIGHTNING_VERSION in tree):
        return None
    own = {key: value for key, value in tree.items() if key not in ("state_dict", "optimizer_states")}
    if held := [str(where[0]) for where, node in walk(own) if isinstance(node, Ref)]:
        raise RefusedError(f"its {shorten(dict.fromkeys(held))} holds tensors, which only a single file can keep")
    return own


def deepspeed_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    own = _own_state(checkpoint)
    if own is None or LIGHTNING_VERSION not in own:
        raise RefusedError(
            "Lightning's Trainer did not save the source, so its loops are unknown", remedy="Pass --to deepspeed."
        )
    if not (request.with_state and checkpoint.optimizers):
        message = "DeepSpeedStrategy loads a folder only with its optimizer"
        raise RefusedError(message, remedy="Write one file, with `ckpttool convert SRC out.ckpt`.")
    is_own = folders.NATIVE in checkpoint.native
    return checkpoint_files(checkpoint, request, False, tag=TAG, client=None if is_own else own)


def fsdp_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    native = dict(checkpoint.native)
    own = native.pop(LIGHTNING, None)
    if own is None or dcp_reading.STYLE not in native.get(TORCH, {}):
        message = "only a folder that Lightning's FSDP strategy saved can be written as one"
        raise RefusedError(message, remedy="Write one file, with `ckpttool convert SRC out.ckpt`.")
    if request.options.keys() & {"nest", "optimizer_keys"}:
        raise RefusedError(
            "Lightning finds its state only under its own keys", remedy="Leave out --nest and --optimizer-keys."
        )
    files = dcp_writing.checkpoint_files(replace(checkpoint, native=native), request)
    return [*files, OutputFile(META, save(own["state"], request))]
