"""A model under llama.cpp's names, with its settings and tokenizer, in the types that llama.cpp computes with."""

from __future__ import annotations

import json
import struct
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    OutputFile,
    Packed,
    RefusedError,
    Report,
    Tensor,
    UnsupportedError,
    WriteRequest,
    cast,
    drop_weights,
    dtypes,
    faults,
    from_bytes,
    pluralize,
    shorten,
)
from ckpttool.architectures import (
    best_fit,
    complete_config,
    has_lora,
    implied_ties,
    is_quantized,
    naming_moves,
    recognise,
    translate,
)

from ..codecs.model_folder import ADAPTER_CONFIG
from . import NAMING, settings
from .blocks import PLAIN, Q8_0, Q8_0_VALUES, Stored, quantize_q8_0, stays_float32
from .container import ALIGNMENT, encode, save
from .reading import packed_form
from .tokenizer_writing import tokenizer_keys

_FILE_TYPE, _FILE_TYPES = "general.file_type", {0: 0, 1: 1, Q8_0: 7, 30: 32}
_LONGEST_NAME, _MOST_AXES = 63, 4


def in_gguf_names(checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
    report, packed = request.report, checkpoint.packed
    if others := [name for name, form in packed.items() if form.only_for != NAMING]:
        report.lose(f"GGUF cannot store {shorten(others)} in its sparse or quantized form", "Pass --dequantize.")
        checkpoint, packed = replace(checkpoint, packed={}), {}
    if is_quantized(checkpoint.config) or (packed and "quantize" in request.options):
        raise RefusedError("it is already quantized", file=checkpoint.path, remedy="Pass --dequantize too.")
    if checkpoint.naming == NAMING and NAMING in checkpoint.native:
        if "quantize" in request.options:
            message = "it is not known which tensors of this architecture may be quantized"
            raise UnsupportedError(message, file=checkpoint.path, remedy="Run `llama-quantize IN OUT Q8_0`.")
        return checkpoint
    if ADAPTER_CONFIG in checkpoint.files or has_lora(checkpoint.weights):
        raise RefusedError("it holds a LoRA adapter", file=checkpoint.path, remedy="Pass --merge-lora.")
    model = replace(checkpoint, packed={})
    if (found := recognise(model)) is None or NAMING not in found.family.namings:
        # This separates fused experts, or else says which models can be written.
        translate(model, NAMING, Report())
    model = translate(model, "hf", report)
    model = replace(model, config=complete_config(model, report))
    if (fit := best_fit(model.config, model.shapes())) and fit.mismatched:
        message = f"{fit._replace(missing=[], unexpected=[])}, so llama.cpp would not load it"
        raise RefusedError(message, file=checkpoint.path, remedy="Check that the config is this model's.")
    result = translate(model, NAMING, report, strict=False)
    if (found := recognise(result)) is None:
        raise RefusedError("it lacks tensors that llama.cpp needs", file=checkpoint.path)
    head, embedding = (f"{found.roles[role].name}.weight" for role in ("head", "embedding"))
    is_tied = head in result.ties or embedding in result.ties
    if head not in result.with_aliases() and not (is_tied := bool(implied_ties(model.config, model.weights))):
        raise RefusedError("it has no head for the tokens, and its config does not tie one", file=checkpoint.path)
    result = drop_weights(result, [head]) if is_tied else result
    result.weights, result.ties = result.with_aliases(), {}
    result.config = {**result.config, "tie_word_embeddings": is_tied}
    _require_whole(result)
    for move in naming_moves(model, found.family, NAMING, from_hf=True) if packed else ():
        if (name := move.targets[0]) in result.weights and any(source in packed for source in move.sources):
            forms: list[dict[str, Any]] = [packed[source].tree if source in packed else {} for source in move.sources]
            whole = [(forms[0].get("data"), part, len(forms)) for part in range(len(forms))]
            if [(form.get("data"), form.get("part"), form.get("parts")) for form in forms] != whole:
                raise RefusedError("its quantized parts were rearranged", tensor=name, remedy="Pass --dequantize.")
            result.packed[name] = packed_form(name, _stored_form(packed[move.sources[0]]), 0, 1)
    return result


def _require_whole(model: Checkpoint) -> None:
    found = recognise(model)
    assert found
    layers = range(found.sizes["num_hidden_layers"])
    ends = {name.split(".", 2)[2] for name in model.weights if name.startswith("blk.")}
    uneven = [name for layer in layers for end in sorted(ends) if (name := f"blk.{layer}.{end}") not in model.weights]
    if missing := found.missing({}, layers, ()) or uneven:
        raise RefusedError(f"llama.cpp needs {shorten(missing)}, which the model lacks", file=model.path)


def _stored_form(form: Packed) -> Stored:
    return Stored(*(form.tree[field] for field in Stored._fields))


def model_file(checkpoint: Checkpoint, request: WriteRequest) -> OutputFile:
    native, report = checkpoint.native.get(NAMING, {}), request.report
    kept: dict[str, bytes] = {key: value for key, value in native.get("metadata", {}).items() if key != ALIGNMENT}
    weights, found = checkpoint.with_aliases(), recognise(checkpoint)
    # A file that was read under its own names has no config but its metadata.
    if found and "model_type" in checkpoint.config and not native.get("keeps_names"):
        architecture = str(found.family.namings[NAMING].implementation)
        try:
            keys, factors, lost = settings.to_gguf(checkpoint, found.family)
        except (TypeError, ValueError, OverflowError) as error:
            raise faults.MALFORMED.error(f"a value in the config is not valid: {error}", file=checkpoint.path) from None
        if lost:
            report.lose(
                f"llama.cpp's {architecture} cannot have {shorten(lost, 6)}, and would compute other results",
                "A context no longer than the window is not affected." if "sliding_window" in lost[0] else "",
            )
        config = {key: value for key, value in checkpoint.config.items() if key != "_name_or_path"}
        ours = {settings.ARCHITECTURE: architecture, **{f"{architecture}.{key}": value for key, value in keys.items()}}
        ours[settings.CONFIG] = json.dumps(config, sort_keys=True)
        has_tokenizer = native.get("tokens") == found.sizes["vocabulary_rows"] and _same_files(
            native["files"], checkpoint.files
        )
        if not has_tokenizer:
            ours |= tokenizer_keys(checkpoint, found.sizes["vocabulary_rows"], report)
        stale = (f"{architecture}.", *(() if has_tokenizer else ("tokenizer.",)))
        try:
            fresh = {key: encode(value) for key, value in ours.items()}
        except (struct.error, OverflowError, UnicodeError) as error:
            raise RefusedError(f"a setting or token does not fit GGUF's types: {error}", file=checkpoint.path) from None
        kept = fresh | {key: value for key, value in kept.items() if key not in fresh and not key.startswith(stale)}
        for name, values in factors.items():
            weights[name] = from_bytes(struct.pack(f"<{len(values)}f", *values), dtypes.FLOAT32)
    tensors = _typed(weights, checkpoint.packed, request)
    sizes = Counter[int]()
    for each in tensors.values():
        sizes[each.kind] += each.data.numel if len(each.shape) > 1 else 0
    if not checkpoint.packed:
        kept[_FILE_TYPE] = encode(_FILE_TYPES.get(Q8_0 if sizes[Q8_0] else max(sizes, key=sizes.__getitem__), 0))
    if sizes[Q8_0]:
        kept.setdefault("general.quantization_version", encode(2))
    return OutputFile("", save(kept, tensors))


def _same_files(stored: Mapping[str, Tensor], files: Mapping[str, Tensor]) -> bool:
    return stored.keys() == files.keys() and all(data.tobytes() == files[n].tobytes() for n, data in stored.items())


def _typed(weights: Mapping[str, Tensor], packed: Mapping[str, Packed], request: WriteRequest) -> dict[str, Stored]:
    tensors, changes = {}, defaultdict[str, list[str]](list)
    for name, tensor in weights.items():
        if len(name.encode()) > _LONGEST_NAME or tensor.ndim > _MOST_AXES:
            raise UnsupportedError(f"GGUF allows {_LONGEST_NAME} bytes in a name, and {_MOST_AXES} axes", tensor=name)
        is_matrix = not stays_float32(name, tensor.shape)
        quantizes = is_matrix and tensor.dtype.is_float and "quantize" in request.options
        if name in packed:
            tensors[name] = _stored_form(packed[name])
        elif quantizes and not tensor.shape[-1] % Q8_0_VALUES:
            tensors[name] = quantize_q8_0(tensor, name)
            changes["q8_0"].append(name)
        elif tensor.dtype.is_float:
            is_usable = is_matrix and tensor.dtype.itemsize in (2, 4)
            dtype = dtypes.FLOAT16 if quantizes else tensor.dtype if is_usable else dtypes.FLOAT32
            tensors[name] = Stored.plain(cast(tensor, dtype, name))
            if dtype != tensor.dtype:
                why = f"whose rows do not divide into blocks of {Q8_0_VALUES}" if quantizes else "as llama.cpp needs"
                changes[f"{dtype}, {why}"].append(name)
        elif tensor.dtype.name in PLAIN.values() and not is_matrix:
            tensors[name] = Stored.plain(tensor)
        else:
            raise RefusedError(f"llama.cpp cannot compute with {tensor.dtype} weights", tensor=name)
    for target, names in changes.items():
        request.report.add("cast", f"{pluralize(len(names), 'tensor')} to {target}: {shorten(names, 2)}")
    return tensors
