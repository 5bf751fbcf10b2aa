"""Checking that transformers would load a folder into the config's model, with no weight left uninitialised."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Finding,
    Location,
    RefusedError,
    Rule,
    WriteRequest,
    faults,
    is_diffusers,
    shorten,
)
from ckpttool.architectures import Fit, best_fit, fits_added_family, is_quantized, prediction_layers

from ..codecs.model_folder import ADAPTER_CONFIG, ADAPTER_FILES, MODULE_LIST, WEIGHT_PATTERNS

_TENSORS_ALONE = "--to safetensors writes the tensors alone."
_PEFT_PARTS = frozenset(("base_layer", "lora_A", "lora_B", "modules_to_save", "original_module"))
_MODULE = re.compile("att(n|ention)|embed|conv|mixer")
"""Tensors with no such name and no config are no model that transformers could build, and are just sharded."""
_LIVE_ADAPTER = re.compile(r"\.(lora_[AB]|modules_to_save)\.[^.]+\.(weight|bias)$|\.lora_embedding_[AB]\.")

LIVE_ADAPTER = Rule(
    "adapter-not-loaded",
    "error",
    "An adapter's file has the names that PEFT uses in memory, so PEFT loads none of its weights.",
    r"Save it with PEFT's save_pretrained. For LoRA, convert it with --include '*.lora_*' --rename '\.default\b='.",
    whole=True,
)


def config_findings(folder: Location, other_saves: Iterable[Location] = ()) -> Iterator[Finding]:
    """A plain nn.Module is saved with no config, and may have the same names, so other files must show the loss."""
    names = folder.names()
    if not any(map(folder.glob, WEIGHT_PATTERNS)):
        if ADAPTER_CONFIG not in names and not set(ADAPTER_FILES).isdisjoint(names):
            message = "the file is missing, and PEFT cannot load or merge the adapter without it"
            yield faults.CONFIG_MISSING.finding(message, file=folder / ADAPTER_CONFIG)
    elif "config.json" not in names:
        signs = chain([folder / "generation_config.json"], (save / "config.json" for save in other_saves))
        if sign := next((file for file in signs if file.is_file()), None):
            message = f"the file is missing, so from_pretrained fails; {sign} shows that it was saved"
            yield faults.CONFIG_MISSING.finding(message, file=folder / "config.json")


def adapter_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    if live := [name for name in checkpoint.weights if _LIVE_ADAPTER.search(name)]:
        message = f"{shorten(live, 2)} have the adapter's name in them, so PEFT would leave the adapter untrained"
        yield LIVE_ADAPTER.finding(message, file=checkpoint.path)


def require_loadable(checkpoint: Checkpoint, config: Mapping[str, Any], request: WriteRequest) -> None:
    """For `from_pretrained`, which builds the model from the config alone."""
    if is_quantized(config):
        from ckpttool.quantization import real_values

        checkpoint = real_values(replace(checkpoint, config=dict(config)))
        config = checkpoint.config
    require_fit(checkpoint, config, request)
    _require_own_code(checkpoint, config, request)
    if best_fit(config, checkpoint.shapes()) is not None or _is_like_a_loadable_model(checkpoint, config, request):
        return
    if not config and not any(_MODULE.search(name) for name in checkpoint.weights):
        request.report.add(
            "note",
            "only weight files are written, since the source has no config.json; pass one with --config to get a "
            "folder that transformers loads",
        )
    elif is_diffusers(config):
        request.report.lose(
            f"nothing shows that these are the tensors of diffusers' {config['_class_name']}",
            "Pass --config with a folder that also holds such a model's weights, to compare names and shapes.",
        )
    elif "model_type" not in config:
        request.report.lose(
            "the model's type is unknown, and transformers loads no folder without it",
            f"Pass --config with the model's config.json. {_TENSORS_ALONE}",
        )
    else:
        request.report.lose(
            f"nothing shows that these are the tensors of a {config['model_type']} model: "
            "it is quantized by an unknown scheme, has code of its own, or is not in ckpttool's catalogue",
            "Add the model with `ckpttool catalogue FOLDER`, or pass --config with a folder that also holds such a "
            "model's weights, to compare names and shapes.",
        )


def require_part_fits(model: Checkpoint, request: WriteRequest) -> None:
    """A part keeps its names and shapes, and so loads if it did."""
    if finding := next(adapter_findings(model), None):
        raise RefusedError(finding.message, file=model.path, remedy=finding.remedy)
    if ADAPTER_CONFIG in model.files:
        return
    try:
        require_fit(model, model.config, request._replace(saved_with_config=lambda: [model]))
    except RefusedError as error:
        error.file = model.path
        raise


def _require_own_code(checkpoint: Checkpoint, config: Mapping[str, Any], request: WriteRequest) -> None:
    classes = config.get("auto_map")
    # `repository--module.Class` is fetched from the Hub.
    names = [name for name in classes.values() if isinstance(name, str)] if isinstance(classes, dict) else []
    files = {f"{name.rpartition('.')[0]}.py" for name in names if "--" not in name}
    absent = sorted(files - checkpoint.files.keys())
    if absent and best_fit({**config, "auto_map": None}, checkpoint.shapes()) is None:
        request.report.lose(
            f"the config builds the model from {shorten(absent)}, which the output would lack",
            "Pass --config with the model's original folder.",
        )


def require_fit(checkpoint: Checkpoint, config: Mapping[str, Any], request: WriteRequest) -> None:
    """Refuse what is known not to load."""
    shapes = checkpoint.shapes()
    if wrapped := [name for name in shapes if not _PEFT_PARTS.isdisjoint(name.split("."))]:
        if not request.with_state:
            raise RefusedError(
                f"{shorten(wrapped, 2)} are a model's names with PEFT's adapter inside, which transformers cannot load",
                remedy=f"Save it with PEFT's save_pretrained or merge_and_unload. {_TENSORS_ALONE}",
            )
        return
    if not is_quantized(config) and (
        rounded := [name for name, t in checkpoint.weights.items() if t.dtype.is_float and t.dtype.itemsize == 1]
    ):
        raise RefusedError(
            f"transformers loads 8-bit floats such as {rounded[0]} only with scales and a quantization_config",
            remedy="If the source is quantized, pass --config with its own config.json. "
            "To quantize it, pass --quantize fp8 and not --dtype. " + _TENSORS_ALONE,
        )
    if (fit := best_fit(config, shapes)) is None or not fit.faults:
        return
    if not (fit.missing or fit.mismatched) and any(
        (own := best_fit(other.config, other.shapes())) and {*fit.unexpected} <= {*own.unexpected}
        for other in request.saved_with_config()
    ):
        request.report.add("note", f"{fit}, so transformers skips that here as it does in the original")
        return
    if 2 * len(fit.live) < len(shapes) or fit.mismatched:
        raise RefusedError(str(fit), remedy=f"{_remedy(fit, config, shapes)} {_TENSORS_ALONE}")
    request.report.lose(str(fit), _remedy(fit, config, shapes))


def _remedy(fit: Fit, config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> str:
    if (other := best_fit(config, shapes, any_class=True)) and not other.faults:
        return f"They fit {other.model.name}: pass --set 'architectures=[\"{other.model.name}\"]'."
    if "v_head.weight" in fit.unexpected and fit.missing:
        return "If it is a DeepSpeed-Chat reward model, pass --names sequence-classification."
    if fit.unexpected and not (fit.missing or fit.mismatched):
        return "Check the config. If the model's results do not depend on those tensors, leave them out with --exclude."
    return "Check that the config is this model's, and if tensors only have other names, change those with --rename."


def _is_like_a_loadable_model(checkpoint: Checkpoint, config: Mapping[str, Any], request: WriteRequest) -> bool:
    if fits_added_family(replace(checkpoint, config=dict(config))):
        return True
    stored = {name: tensor.shape for name, tensor in checkpoint.weights.items()}
    for other in request.saved_with_config():
        theirs = other.shapes()
        # timm's configs have no model_type.
        keys = ("model_type", "quantization_config") if "model_type" in config else ("architecture",)
        if is_diffusers(config):
            keys = ("_class_name", "quantization_config")
        same_type = keys[0] in config and all(other.config.get(key) == config.get(key) for key in keys)
        # A module of sentence-transformers has its type in the list of modules.
        same_type |= "model_type" not in config and MODULE_LIST in checkpoint.files.keys() & other.files.keys()
        if same_type and stored.items() <= theirs.items():
            absent = other.weights.keys() - checkpoint.shapes().keys()
            # Other frameworks do not get the layers for multi-token prediction.
            spare = prediction_layers(other) if absent else ()
            if absent == {name for name in other.weights if name.startswith(spare)}:
                return True
    return False
