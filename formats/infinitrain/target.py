"""Which InfiniTrain a write is for: its generation, file mode, device and layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ckpttool.adapter import Checkpoint, Mesh, RefusedError, UsageError, WriteRequest, limits, shorten, unknown_choice

from ..llmc.transformer import HEAD, Model, infer_model
from .order import Build
from .trainer_state import GENERATIONS

NAME = "InfiniTrain"


class Target(NamedTuple):
    model: Model
    grid: Mesh
    vpp: int
    is_zero: bool
    has_sp: bool
    generation: str
    mode: str
    build: Build
    native: dict[str, Any]
    """The source's own tree, if it is InfiniTrain's."""
    keeps_variant: bool
    """True if no generation was requested. The source's keys are then kept, even if no release has that set."""

    @property
    def is_seed(self) -> bool:
        return self.generation.startswith("seed")


def target_of(checkpoint: Checkpoint, request: WriteRequest) -> Target:
    """What is not asked for stays as in the source."""
    layout, native = request.layout, dict(checkpoint.native.get("infinitrain", {}))
    model = infer_model(checkpoint, NAME)
    grid, vpp = layout.mesh(), layout.vpp or 1
    _require_supported(model, grid, vpp, layout.zero or 0)

    def chosen(option: str, choices: Sequence[str], otherwise: str) -> str:
        value = str(request.options.get(f"infinitrain_{option}", otherwise))
        if value not in choices:
            raise unknown_choice(f"--infinitrain-{option}", value, choices)
        return value

    generation = chosen("generation", GENERATIONS, native.get("generation", "master"))
    if generation.startswith("seed"):
        mode = chosen("mode", ("pth", "bin"), "bin" if "header" in native and grid.size == 1 else "pth")
    else:
        mode = chosen("mode", ("ckpt",), "ckpt")
    # Only a run on a CPU keeps a tie, so that is where a tied model goes on training as it was.
    can_tie = model.is_gpt2 and grid.size == 1
    device = chosen("device", ("cpu", "cuda"), "cpu" if can_tie and HEAD in checkpoint.ties else "cuda")
    if grid.size > 1 and (mode == "bin" or device == "cpu"):
        what = "a model.bin" if mode == "bin" else "on a CPU"
        raise UsageError(f"{NAME} resumes {what} only with one rank, and this layout has {grid.size}")
    had_sp = native.get("state", {}).get("sp_size", 1) > 1
    has_sp = chosen("sp", ("on", "off"), "on" if had_sp else "off") == "on"
    build = Build(generation == "seed-early", can_tie and device == "cpu")
    is_zero = bool(layout.zero) and grid.dp > 1
    keeps_variant = bool(native) and "infinitrain_generation" not in request.options
    return Target(model, grid, vpp, is_zero, has_sp, generation, mode, build, native, keeps_variant)


def _require_supported(model: Model, grid: Mesh, vpp: int, zero: int) -> None:
    if grid.size > limits.RANKS:
        raise UsageError(f"{grid.size:,} ranks are more than the limit of {limits.RANKS:,}")
    if zero > 2:
        raise RefusedError(f"{NAME} has no ZeRO stage {zero}", remedy="Pass --zero 0, 1 or 2.")
    if vpp > 1 and grid.pp == 1:
        raise RefusedError(f"--vpp {vpp} needs a pipeline", remedy="Pass --pp too.")
    if grid.pp * vpp > model.layers:
        raise RefusedError(
            f"{model.layers} layers cannot fill {grid.pp * vpp} pipeline chunks",
            remedy=f"--pp times --vpp can be at most {model.layers}.",
        )
    counts = {
        "attention heads": model.heads,
        "key-value heads": model.key_heads,
        "query rows": model.width,
        "key rows": model.key_width,
        "MLP rows": model.mlp,
        "tokens (a Llama is never padded)": None if model.is_gpt2 else model.rows,
    }
    known = {what: count for what, count in counts.items() if count}
    if culprit := next((what for what, count in known.items() if count % grid.tp), None):
        possible = [tp for tp in range(1, min(known.values()) + 1) if not any(count % tp for count in known.values())]
        raise RefusedError(
            f"--tp {grid.tp} does not divide the {known[culprit]} {culprit}",
            remedy=f"These degrees would work: {shorten(possible, 12)}.",
        )
