"""The transforms that the flags of a write ask for, where they change the model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .. import registry
from ..checkpoint.checkpoint import Checkpoint
from ..engine.location import PathLike, locate
from ..errors import UsageError
from ..format import Format
from ..report import Report
from ..transforms import Transform
from .opening import Openable, open_model


def real_weights(
    source: Checkpoint,
    dequantize: bool | None,
    merge_lora: bool | None,
    base: Openable | None,
    adapter_config: PathLike | None,
    *,
    unrounded: bool,
) -> list[Transform]:
    """What gives a model's plain weights. With `unrounded` they stay in float32, for a cast to round once."""
    if merge_lora:
        from ..transforms.lora import MergeLora

        config = None if adapter_config is None else locate(adapter_config)
        return [MergeLora.of(source, base, config, _open_base, unrounded)]
    if base is not None or adapter_config is not None:
        raise UsageError("--base and --adapter-config are for merging an adapter", remedy="Pass --merge-lora too.")
    if dequantize:
        from ..transforms.quantizing import Dequantize

        return [Dequantize(unrounded)]
    return []


def model_edits(reset_optimizer: bool, resize_vocab: int | None, layers: str | Iterable[int] | None) -> list[Transform]:
    edits: list[Transform] = []
    if reset_optimizer:
        from ..transforms.editing.optimizer import ResetOptimizer

        edits.append(ResetOptimizer())
    if resize_vocab is not None:
        from ..transforms.editing.vocabulary import ResizeVocabulary

        edits += [ResizeVocabulary(resize_vocab), _FitsTokenizer()]
    if layers is not None:
        from ..transforms.editing.layers import ChooseLayers, parse_layers

        edits.append(ChooseLayers(parse_layers(layers)))
    return edits


@dataclass(frozen=True)
class _FitsTokenizer(Transform):
    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        from .validation.rules import TOKENIZER_TOO_LARGE
        from .validation.tokenizer import tokenizer_findings

        for finding in tokenizer_findings(checkpoint):
            if finding.code == TOKENIZER_TOO_LARGE.code:
                report.lose(f"the tokenizer would not fit: {finding.message}", "Choose a larger --resize-vocab.")
        return checkpoint


def quantization(scheme: str | None, target: Format) -> list[Transform]:
    """Nothing for a scheme that the target's writer applies itself."""
    if scheme is None or scheme in target.quantizations:
        return []
    if scheme == "fp8" and target.is_model_folder:
        from ..transforms.quantizing import QuantizeFp8

        return [QuantizeFp8()]
    own = (f"{', '.join(a.quantizations)} with --to {a.name}" for a in registry.formats().values() if a.quantizations)
    remedy = f"It takes {'; '.join(['fp8 for a model folder', *own])}."
    raise UsageError(f"{target.name} cannot be written with --quantize {scheme}", remedy=remedy)


def _open_base(base: Openable) -> Checkpoint:
    return open_model(base).checkpoint
