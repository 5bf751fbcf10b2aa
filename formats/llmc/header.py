"""The 256 words that start a model file, and the order of the tensors after them."""

from __future__ import annotations

import struct
from math import prod
from typing import Any, NamedTuple

from ckpttool.adapter import DType, Facts, Source, Tensor, UnsupportedError, dtypes, faults, limits, round_up, stored

from . import GPT2_MAGIC, LLAMA_MAGIC
from .transformer import EMBEDDING, HEAD, MAX_LAYERS, SCALED_ROPE, Model, Shape, in_layer

HEADER_BYTES = 1024
GPT2_VERSIONS = (1, 2, 3, 4, 5)
DIALECTS = ("float", "dual", "int")
_SETTINGS = ("multiplier", "multiple_of", "rms_norm_eps", "rope_theta", "scaled_rope", "generation_batch")
_RELEASE = ("major", "minor")
_WORDS = {
    "int": ("<8i", (*_SETTINGS, *_RELEASE)),
    "float": ("<fiff4i", (*_SETTINGS, *_RELEASE)),
    "dual": ("<4i976x3f", ("multiple_of", "scaled_rope", *_RELEASE, "multiplier", "rms_norm_eps", "rope_theta")),
}
"""What each dialect holds from word 8 on."""


def shortest_decimal(value: float) -> float:
    """The decimal number that a float32 stands for: 1e-05 rather than 9.999999747378752e-06."""
    bits = struct.pack("<f", value)
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((c for c in candidates if abs(c) < 3.4e38 and struct.pack("<f", c) == bits), value)


class Entry(NamedTuple):
    name: str | None
    """None for the zeros that fill an unused slot."""
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Header(NamedTuple):
    model: Model
    version: int
    vocabulary: int
    dialect: str | None = None
    """Llama's. GPT-2 has none."""
    settings: dict[str, Any] = {}  # noqa: RUF012
    """Llama's further words, by name."""
    norms_last: bool = False

    @property
    def size(self) -> int:
        return HEADER_BYTES * (2 if self.dialect == "dual" else 1)

    @property
    def file_size(self) -> int:
        return self.size + sum(entry.nbytes for entry in self.entries())

    def dtype_of(self, name: str) -> DType:
        is_wide = self.version in (1, 3) or (self.version in (2, 4) and ".ln_" in name)
        return dtypes.FLOAT32 if is_wide else dtypes.BFLOAT16

    def entries(self) -> list[Entry]:
        """By kind, then by layer."""
        model = self.model
        if self.dialect == "dual":
            return [Entry(name, shape, self.dtype_of("")) for name, shape in _in_gpt2_slots(model)]
        layers = {in_layer(n, name): shape for name, shape in model.layer_shapes().items() for n in range(model.layers)}
        shapes = {**model.first_shapes(), **layers, **model.last_shapes()}
        names = [name for name in shapes if name != HEAD or not model.is_gpt2]
        if self.norms_last:
            names.sort(key=lambda name: ".ln_" in name)
        return [Entry(name, shapes[name], self.dtype_of(name)) for name in names]

    def tensors(self, source: Source) -> dict[str, Tensor]:
        """In model order, with any padding."""
        found, offset = {}, self.size
        for entry in self.entries():
            if entry.name:
                found[entry.name] = stored(source, offset, entry.dtype, entry.shape, name=entry.name)
            offset += entry.nbytes
        return {name: found[name] for name in self.model.shapes() if name in found}

    def facts(self) -> Facts:
        return Facts({"padded_vocab_size": self.model.rows} if self.model.rows != self.vocabulary else {})

    def config(self) -> dict[str, Any]:
        config = {**self.model.config(), "vocab_size": self.vocabulary, "tie_word_embeddings": self.model.is_gpt2}
        config |= {key: float(self.settings[key]) for key in ("rope_theta", "rms_norm_eps") if self.settings.get(key)}
        if self.settings.get("scaled_rope") and self.dialect != "float":
            config["rope_scaling"] = dict(SCALED_ROPE)
        return config

    def tree(self) -> dict[str, Any]:
        """What a rewrite needs besides the model."""
        return {"version": self.version, "dialect": self.dialect, "settings": self.settings, "rows": self.model.rows}

    def pack(self) -> bytes:
        model = self.model
        start = (self.version, model.positions, self.vocabulary, model.layers, model.heads)
        if self.dialect is None:
            words = struct.pack("<8i", GPT2_MAGIC, *start, model.width, model.rows if self.version > 2 else 0)
        else:
            layout, keys = _WORDS[self.dialect]
            values = [int(self.settings[key]) if self.dialect == "int" else self.settings[key] for key in keys]
            words = struct.pack("<8i", LLAMA_MAGIC, *start, model.key_heads, model.width) + struct.pack(layout, *values)
        return words.ljust(self.size, b"\0")


def _in_gpt2_slots(model: Model) -> list[tuple[str | None, Shape]]:
    """The `dual` order: the head in place of the positions, both MLP inputs as one tensor, and zeros for biases."""
    layer, last = model.layer_shapes(), model.last_shapes()
    slots: list[tuple[str | None, Shape]] = [(EMBEDDING, last[HEAD]), (HEAD, last[HEAD])]
    for modules in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc mlp.c_fc2", "mlp.c_proj"):
        names = [f"{module}.weight" for module in modules.split()]
        slots += [(in_layer(number, name), layer[name]) for number in range(model.layers) for name in names]
        slots.append((None, (model.layers * sum(layer[name][0] for name in names),)))
    return [*slots, ("transformer.ln_f.weight", (model.width,)), (None, (model.width,))]


def mlp_widths(width: int, settings: dict[str, Any]) -> set[int]:
    """What Llama's formula gives where its product is truncated, as in llm.c, or rounded, as in InfiniTrain."""
    product = 8 * width // 3 * (settings["multiplier"] or 1)
    return {round_up(whole, settings["multiple_of"]) for whole in (int(product), int(product + 0.5))}


def parse(source: Source) -> Header:
    """The header, once the file's size has confirmed it."""
    data = source.read(0, HEADER_BYTES, "the header")
    magic, version, positions, vocabulary, layers, heads, sixth, seventh = struct.unpack_from("<8i", data)
    if magic not in (GPT2_MAGIC, LLAMA_MAGIC):
        message = f"expected the magic number {GPT2_MAGIC} or {LLAMA_MAGIC} of a model file, found {magic}"
        raise faults.MALFORMED.error(message, file=source)
    is_gpt2 = magic == GPT2_MAGIC
    versions = GPT2_VERSIONS if is_gpt2 else (3, 5)
    if version not in versions:
        raise UnsupportedError(f"it has version {version}, and only {list(versions)} are model files", file=source)
    width, key_heads = (sixth, heads) if is_gpt2 else (seventh, sixth)
    rows = seventh if is_gpt2 and version > 2 else vocabulary
    sizes = (positions, vocabulary, layers, heads, key_heads, width)
    if min(sizes) < 1 or rows < vocabulary or width % heads or heads % key_heads:
        raise faults.MALFORMED.error(
            f"its header describes no model: {layers} layers, width {width}, {heads} heads, {key_heads} key heads, "
            f"{positions} positions, and {vocabulary} tokens in {rows} rows",
            file=source,
        )
    limits.check(layers, MAX_LAYERS, "the number of layers", source)
    family = "gpt2" if is_gpt2 else "llama"
    model = Model(family, layers, width, rows, 4 * width, width // heads * key_heads, heads, positions)
    header = Header(model, version, vocabulary)
    if not is_gpt2:
        header = _parse_llama(source, data, header)
    source.require(0, header.file_size, "the model in its header")
    if source.size > header.file_size:
        message = f"the file has {source.size:,} bytes, but the model in its header takes {header.file_size:,}"
        raise faults.MALFORMED.error(message, file=source)
    return header._replace(norms_last=version == 2 and _norms_are_last(source, header))


def _parse_llama(source: Source, data: bytes, header: Header) -> Header:
    (telltale,) = struct.unpack_from("<i", data, 40)
    dialect = "int" if telltale == 0 else "float" if telltale >= 1 << 23 else "dual"
    layout, keys = _WORDS[dialect]
    values = struct.unpack(layout, source.read(32, struct.calcsize(layout), "the header"))
    settings: dict[str, Any] = {
        key: shortest_decimal(v) if isinstance(v, float) else v for key, v in zip(keys, values, strict=True)
    }
    if settings["multiple_of"] < 1 or not all(0 <= value < 1e30 for value in values):
        raise faults.MALFORMED.error(f"its header has impossible settings: {settings}", file=source)

    def with_mlp(mlp: int) -> Header:
        return header._replace(model=header.model._replace(mlp=mlp), dialect=dialect, settings=settings)

    widths = sorted(mlp_widths(header.model.width, settings))
    if dialect == "int":
        # The multiplier lost its fraction, so the formula gives only a lower bound.
        fixed = with_mlp(0).file_size
        solved = round_up(-(-(source.size - fixed) // (with_mlp(1).file_size - fixed)), settings["multiple_of"])
        widths = [max(solved, widths[0] if settings["multiplier"] else 1)]
    return next((found for mlp in widths if (found := with_mlp(mlp)).file_size == source.size), with_mlp(widths[-1]))


def _norms_are_last(source: Source, header: Header) -> bool:
    """Version 2 has two tensor orders of equal size. Pick the one in which the first norm's gains are positive."""

    def positive_gains(candidate: Header) -> int:
        gains = candidate.tensors(source)[in_layer(0, "ln_1.weight")][:4096]
        return sum(value > 0 for (value,) in struct.iter_unpack("<f", gains.tobytes()))

    return positive_gains(header._replace(norms_last=True)) >= positive_gains(header)
