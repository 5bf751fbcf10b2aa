"""Merging a PEFT LoRA adapter into its base model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...architectures.base_model import ADAPTER_CONFIG, adapter_settings, base_folder
from ...architectures.catalogue import model_classes
from ...architectures.loading import best_fit
from ...architectures.peft import has_lora
from ...architectures.side_files import TOKENIZER_FILES, files_in, matches
from ...architectures.translation import translate
from ...checkpoint.checkpoint import Checkpoint, ModelPart, TrainerState
from ...checkpoint.rearrange import drop_weights
from ...engine.location import Location, PathLike
from ...errors import RefusedError, UsageError
from ...quantization import dequantize
from ...report import Report
from ...tensors.build import file_of
from ...text import pluralize, shorten
from .. import Transform
from .base import CHECK_BASE, in_adapters_names, language_model_class, own_base
from .merging import Merger
from .parts import Parts, sort_parts
from .settings import Settings, parse_settings

_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


@dataclass(frozen=True)
class MergeLora(Transform):
    """With `unrounded`, merged weights stay in float32 for a later cast. Training state is left behind."""

    settings: Settings
    base: Checkpoint | None
    """None if the checkpoint holds it."""
    base_folder: Location | None
    """Where the config and tokenizer of the base that the adapter names may be."""
    unrounded: bool = False
    keeps_parts: bool = True
    """Whether the output has a place for the base's further models, such as sentence-transformers' Dense modules."""

    @classmethod
    def of(
        cls,
        adapter: Checkpoint,
        base: PathLike | Mapping[str, Any] | None,
        config: Location | None,
        open_base: Callable[[PathLike | Mapping[str, Any]], Checkpoint],
        unrounded: bool,
    ) -> MergeLora:
        """Find the adapter's settings and its base, unless they are given."""
        if not has_lora(adapter.weights):
            message = f"it holds no LoRA adapter; its names are like {shorten(adapter.weights, 2)}"
            raise UsageError(message, file=adapter.path, remedy="Leave out --merge-lora.")
        config = config / ADAPTER_CONFIG if config and config.is_dir() else config
        if not config and (file := adapter.files.get(ADAPTER_CONFIG)) is not None and not adapter_settings(adapter):
            raise RefusedError(
                "it is not a valid JSON object", file=file_of(file), remedy="Correct it, or pass --adapter-config."
            )
        if not (stored := config.read_json() if config else adapter_settings(adapter)):
            message = f"it has no readable {ADAPTER_CONFIG}, which gives the adapter's scale (lora_alpha)"
            raise RefusedError(message, file=adapter.path, remedy="Pass that file as --adapter-config.")
        settings = parse_settings(stored, str(config or adapter.path))
        folder = base_folder(_with_config_file(adapter, config))
        if base is None and _holds_base(sort_parts(adapter, settings)):
            return cls(settings, None, folder, unrounded)
        if (base := folder if base is None else base) is None:
            message = f"its base model {stored.get('base_model_name_or_path')!r} is not on this machine"
            raise RefusedError(message, file=adapter.path, remedy="Pass --base with a folder or hf://OWNER/MODEL.")
        return cls(settings, open_base(base), folder, unrounded)

    @property
    def inputs(self) -> Sequence[Checkpoint]:
        return [] if self.base is None else [self.base]

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        parts = sort_parts(checkpoint, self.settings)
        if self.base is None:
            base, parts = own_base(checkpoint, parts, self.base_folder, report), parts._replace(shared={})
        else:
            base = translate(replace(self.base, optimizers=[], replicas=[]), "hf", report, strict=False)
        named = self.base_folder and self.base and (self.base_folder / "config.json").read_json().get("model_type")
        if named and named != base.config.get("model_type", named):
            message = f"the adapter was trained on a {named} model, but {base.path} is {base.config['model_type']}"
            report.lose(message, CHECK_BASE)
        base = in_adapters_names(dequantize(base, report), parts)
        merged = Merger(base, parts, self.settings, self.unrounded).merged()
        merged = _with_head(replace(merged, config=_config(base, merged, report)), base, self.settings, report)
        _require_one_vocabulary(base, merged)
        report.add("note", f"merged the adapter into {pluralize(len(parts.modules), 'module')} of {base.path}")
        if checkpoint.has_state:
            report.add("dropped", "the adapter's training state, which does not apply to the merged model")
        own = {name: data for name, data in checkpoint.files.items() if name not in (ADAPTER_CONFIG, "README.md")}
        # A tokenizer's files belong together, and the adapter's may have more tokens.
        replaced = TOKENIZER_FILES if any(matches(name, TOKENIZER_FILES) for name in own) else ()
        files = {name: data for name, data in base.files.items() if not matches(name, replaced)} | own
        files.pop(ADAPTER_CONFIG, None)
        model: dict[str, Any] = {key: getattr(merged, key) for key in ("weights", "ties", "config", "naming")}
        # Copies that the base's config ties must be equal.
        replicas = [*checkpoint.replicas, *base.replicas]
        model["parts"] = self._parts_of(base, report) | checkpoint.parts
        return replace(checkpoint, **model, files=files, replicas=replicas, optimizers=[], trainer=TrainerState())

    def _parts_of(self, base: Checkpoint, report: Report) -> dict[str, ModelPart]:
        """A part with no folder is another variant of the base's weights, which the merge does not reach."""
        if variants := [name for name, part in base.parts.items() if not part.folder]:
            report.add("dropped", f"the base's other variants of its weights: {shorten(variants)}")
        parts = {name: part for name, part in base.parts.items() if part.folder}
        if parts and not self.keeps_parts:
            report.lose(f"the base also has {shorten(parts)}, and this output holds only one model", "Pass --to hf.")
            return {}
        return parts


def _with_config_file(adapter: Checkpoint, config: Location | None) -> Checkpoint:
    return (
        replace(adapter, files={ADAPTER_CONFIG: files_in(config.parent, [config.name])[config.name]})
        if config
        else adapter
    )


def _holds_base(parts: Parts) -> bool:
    modules = {name.rpartition(".")[0] for name in parts.shared}
    return parts.is_live and all(module in modules for module, _ in parts.modules)


def _config(base: Checkpoint, merged: Checkpoint, report: Report) -> dict[str, Any]:
    """With the vocabulary that the adapter was trained with, and without a tie that no longer holds."""
    old, new, changes = base.with_aliases(), merged.with_aliases(), dict[str, Any]()
    sizes = {old[name].shape[0]: t.shape[0] for name, t in new.items() if name in old and t.shape != old[name].shape}
    if untied := [alias for alias in base.ties if alias not in merged.ties]:
        if base.config.get("is_encoder_decoder"):
            message = f"the adapter changes only some uses of the tied {shorten(untied)}, which this model cannot untie"
            raise RefusedError(message, remedy="Keep the adapter apart from its base.")
        report.add("note", f"{shorten(untied)} is no longer tied, since the adapter changes its two uses differently")
        changes["tie_word_embeddings"] = False

    def updated(config: Mapping[str, Any]) -> dict[str, Any]:
        size = config.get("vocab_size")
        return {**config, **changes, **({"vocab_size": sizes[size]} if type(size) is int and size in sizes else {})}

    config = updated(base.config) if base.config else {}
    return config | ({"text_config": updated(part)} if isinstance(part := config.get("text_config"), dict) else {})


def _require_one_vocabulary(base: Checkpoint, merged: Checkpoint) -> None:
    """If only the embedding is a target, PEFT does not save the head that was resized with it."""
    old, new = base.with_aliases(), merged.with_aliases()
    found = best_fit(merged.config, merged.shapes())
    resized = [name for name in new if name in old and new[name].shape != old[name].shape]
    for name in found.mismatched if found and resized else ():
        if name in old and name not in resized and old[name].shape[0] == old[resized[0]].shape[0]:
            raise RefusedError(
                f"the adapter has {new[resized[0]].shape[0]:,} rows in {resized[0]}, but does not hold {name}, of "
                f"which the base has {old[name].shape[0]:,}",
                remedy="Pass --base with the model as the script had it after resize_token_embeddings.",
            )


def _with_head(merged: Checkpoint, base: Checkpoint, settings: Settings, report: Report) -> Checkpoint:
    """An adapter for another task than the base's brings its own head, and has no use for the base's."""
    ending, old = _HEADS.get(settings.task_type), base.with_aliases()
    added = [name for name, tensor in merged.weights.items() if name not in old or old[name].shape != tensor.shape]
    classes = [m.name for m in model_classes(merged.config, any_class=True) if ending and m.name.endswith(ending)]
    heads = [name for name in added if settings.copies(name) and name.endswith("weight")]
    if not (classes and heads):
        return replace(merged, config=merged.config | language_model_class(merged))
    labels = range(merged.weights[min(heads, key=lambda name: merged.weights[name].numel)].shape[0])
    config = merged.config | {"architectures": classes[:1], "id2label": {str(n): f"LABEL_{n}" for n in labels}}
    config["label2id"] = {f"LABEL_{n}": n for n in labels}
    found = best_fit(config, merged.shapes())
    unused = [name for name in (found.unexpected if found else ()) if name in old]
    report.add("made up", f"the names of the {len(labels)} labels of {classes[0]}, which an adapter does not store")
    if unused:
        report.add("dropped", f"{shorten(unused)}, which {classes[0]} does not use")
    return replace(drop_weights(merged, unused), config=config)
