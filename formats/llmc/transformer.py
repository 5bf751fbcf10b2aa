"""The two models that llm.c and InfiniTrain both implement: their tensors, and what they compute."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Move,
    RefusedError,
    Report,
    UnsupportedError,
    drop_weights,
    missing_fact,
    rearrange,
    shorten,
)
from ckpttool.architectures import (
    LLAMA3_ROPE,
    dimension,
    dimensions,
    get_family,
    recognise,
    unsupported_settings,
    with_vocabulary,
)

Shape = tuple[int, ...]

EMBEDDING, POSITIONS, HEAD = "transformer.wte.weight", "transformer.wpe.weight", "lm_head.weight"
MASK = "attn.bias"
MAX_LAYERS = 10_000
VOCABULARY_MULTIPLE = 128
LLAMA_DEFAULTS = {**get_family("llama").namings["llmc"].defaults, "max_position_embeddings": 8192}
SCALED_ROPE = {"rope_type": "llama3", "factor": 8.0, **LLAMA3_ROPE}
"""What llm.c's flag for scaled RoPE stands for."""


def in_layer(layer: int, name: str) -> str:
    return f"transformer.h.{layer}.{name}"


class Model(NamedTuple):
    family: str
    """`gpt2` or `llama`."""
    layers: int
    width: int
    rows: int
    """The rows of the embedding and the head, with any padding."""
    mlp: int
    key_width: int
    heads: int | None
    positions: int | None

    @property
    def is_gpt2(self) -> bool:
        return self.family == "gpt2"

    @property
    def key_heads(self) -> int | None:
        return self.heads and self.heads * self.key_width // self.width

    def fits_heads(self, heads: int) -> bool:
        """Whether the query and key widths are whole heads, with as many queries for each key."""
        if heads < 1 or self.width % heads:
            return False
        return self.key_width % (self.width // heads) == 0 and self.width % self.key_width == 0

    def layer_shapes(self) -> dict[str, Shape]:
        """In the order of a model file."""
        width = self.width
        modules = {
            "ln_1": (width,),
            "attn.c_attn": (width + 2 * self.key_width, width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (self.mlp, width),
            **({} if self.is_gpt2 else {"mlp.c_fc2": (self.mlp, width)}),
            "mlp.c_proj": (width, self.mlp),
        }
        return self._parameters(modules)

    def first_shapes(self) -> dict[str, Shape]:
        positions = {POSITIONS: (self.positions or 0, self.width)} if self.is_gpt2 else {}
        return {EMBEDDING: (self.rows, self.width), **positions}

    def last_shapes(self) -> dict[str, Shape]:
        return {**self._parameters({"transformer.ln_f": (self.width,)}), HEAD: (self.rows, self.width)}

    def shapes(self) -> dict[str, Shape]:
        """Every parameter, in model order."""
        layer = self.layer_shapes()
        layers = {in_layer(number, name): shape for number in range(self.layers) for name, shape in layer.items()}
        return {**self.first_shapes(), **layers, **self.last_shapes()}

    def masks(self) -> list[str]:
        """GPT-2's causal masks, which InfiniTrain stores as if they were weights."""
        return [in_layer(number, MASK) for number in range(self.layers) if self.is_gpt2]

    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = {
            "model_type": self.family,
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": None if self.is_gpt2 else self.key_heads,
            "max_position_embeddings": self.positions,
        }
        if self.is_gpt2:
            config |= {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
            config |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        else:
            config["hidden_act"] = "silu"
        return {key: value for key, value in config.items() if value is not None}

    def _parameters(self, modules: Mapping[str, Shape]) -> dict[str, Shape]:
        shapes = {}
        for module, shape in modules.items():
            shapes[f"{module}.weight"] = shape
            if self.is_gpt2:
                shapes[f"{module}.bias"] = shape[:1]
        return shapes


def resize_vocabulary(checkpoint: Checkpoint, rows: int, report: Report | None = None) -> Checkpoint:
    """With the embedding and head padded or cut to `rows`."""
    names = [name for name in (EMBEDDING, HEAD) if name in checkpoint.weights]
    return with_vocabulary(checkpoint, rows, report or Report(), names)


def infer_model(checkpoint: Checkpoint, framework: str) -> Model:
    found = recognise(checkpoint)
    if found is None or "llmc" not in found.family.namings:
        raise UnsupportedError(
            f"{framework} holds only whole GPT-2 and Llama models, and {shorten(checkpoint.weights, 2)} are neither",
            remedy="Do not rename or exclude the model's own tensors.",
        )
    sizes = dimensions(checkpoint)
    if sizes["query_width"] != sizes["hidden_size"]:
        raise UnsupportedError(
            f"{framework} needs attention heads that add up to the width {sizes['hidden_size']}, "
            f"and these add up to {sizes['query_width']}"
        )
    keys = ("num_hidden_layers", "hidden_size", "vocabulary_rows", "intermediate_size", "key_width")
    layers, width, rows, mlp, key_width = (sizes[key] for key in keys)
    heads, positions = sizes.get("num_attention_heads"), sizes.get("max_position_embeddings")
    return Model(found.family.base, layers, width, rows, mlp, key_width, heads, positions)


def fit_to_model(checkpoint: Checkpoint, framework: str, report: Report) -> Checkpoint:
    """Reduce the checkpoint to exactly a `Model`'s tensors, or refuse. A tied head is an alias of the embedding."""
    if checkpoint.ties.get(EMBEDDING) == HEAD:
        checkpoint = rearrange(checkpoint, [Move([HEAD], [EMBEDDING]), Move([EMBEDDING], [HEAD])])
    model = infer_model(checkpoint, framework)
    if model.is_gpt2 and HEAD not in checkpoint.with_aliases():
        checkpoint = replace(checkpoint, ties={**checkpoint.ties, HEAD: EMBEDDING})
    shapes, weights = model.shapes(), checkpoint.with_aliases()
    if absent := [name for name in shapes if name not in weights]:
        raise RefusedError(f"{framework} needs the whole model, and {shorten(absent)} is absent")
    for name, shape in shapes.items():
        if weights[name].shape != shape or not weights[name].dtype.is_float:
            found = f"{weights[name].dtype} {list(weights[name].shape)}"
            raise RefusedError(f"{framework} needs floats of shape {list(shape)}, not {found}", tensor=name)
    if shared := [alias for alias in checkpoint.ties if alias in shapes and alias != HEAD]:
        report.add("made up", f"copies for the tied {shorten(shared)}, which {framework} trains apart from here on")
    known = {*shapes, *model.masks()}
    if unexpected := [name for name in weights if name not in known]:
        if all(name.endswith(".bias") for name in unexpected):
            report.lose(
                f"{framework} would compute another model: it has no place for the biases {shorten(unexpected)}"
            )
        else:
            report.lose(f"{framework} has no place for {shorten(unexpected)}", "Leave them out with --exclude.")
        checkpoint = drop_weights(checkpoint, unexpected)
    family = architecture.family if (architecture := recognise(checkpoint)) else get_family(model.family)
    for key, value in unsupported_settings(checkpoint.config, family, "llmc").items():
        report.lose(f"{framework} would compute another model: it cannot have {key} {value}")
    return checkpoint


def llama_setting(config: Mapping[str, Any], key: str, report: Report) -> Any:
    value = dimension(config, key)
    if value is None and key != "max_position_embeddings":
        raise missing_fact(key, "for the llm.c header")
    if value is None:
        value = LLAMA_DEFAULTS[key]
        report.add("assumed", f"{key} = {value:g}, the framework's default; --assume {key}=VALUE changes it")
    return value
