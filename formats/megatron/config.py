"""Megatron's `args` to and from a Hugging Face config, by the family's table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckpttool.adapter import Checkpoint, RefusedError, Report, UnsupportedError, missing_fact, shorten
from ckpttool.architectures import (
    Family,
    Naming,
    dimensions,
    get_family,
    holds,
    model_settings,
    recognise,
    rope_scaling,
    unsupported_settings,
)

from .arg_values import arg_value, config_value, stored_value
from .names import EMBEDDING, HEAD, QKV, expert_count, layer_count, parse, sparse_layers
from .rotary import PLAIN, scaling_args, scalings_in

NAMING = "megatron"
CONFIG_ARG = "ckpttool_config"
"""The arg in which ckpttool stores the config keys that Megatron has no arg for, such as the true vocabulary."""
DIFFERENCES = "computes_differently"
_UNFIT = (TypeError, ValueError, KeyError, ArithmeticError)
"""What a value of the wrong kind raises on its way between a config and the args."""


def query_groups(args: Mapping[str, Any]) -> Any:
    return args.get("num_query_groups" if args.get("group_query_attention") else "num_attention_heads")


def read_config(checkpoint: Checkpoint, args: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """`args.vocab_size` is not used: some tokenizers ignore it, and others add to it."""
    weights, config = checkpoint.weights, dict(args.get(CONFIG_ARG) or {})
    checkpoint.config = {"model_type": facts.get("model_type", config.get("model_type"))}
    found = recognise(checkpoint)
    # An unknown model still gets its sizes, through the nearest family's table.
    family = found.family if found else get_family("mixtral" if expert_count(weights) else "llama")
    if args:
        args, differences = _normalize_args(args, weights), []
        given = model_settings({**dict(facts.items()), "num_hidden_layers": layer_count(weights)}, family)
        if "architectures" not in config:
            differences += _read_args(family.namings[NAMING], args, given, config)
            _read_scaling(family, args, given, config)
        if differences := [*differences, *_differences(family, args, {**given, **config})]:
            checkpoint.facts[DIFFERENCES] = differences
    if EMBEDDING in weights:
        config |= {key: weights[EMBEDDING].dtype.name for key in ("dtype", "torch_dtype") if key in config}
        checkpoint.facts["padded_vocab_size"] = weights[EMBEDDING].shape[0]
        config["tie_word_embeddings"] = HEAD in checkpoint.ties
    checkpoint.config = config


def _layer_pattern(names: Collection[str]) -> list[int]:
    """As `moe_layer_freq` has it: 1 for each layer with experts."""
    sparse = sparse_layers(names)
    return [int(layer in sparse) for layer in range(layer_count(names))]


def _normalize_args(args: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Normalize args: fill in those that older releases lack, and merge those that control the same setting."""
    positions = "rope" if args.get("use_rotary_position_embeddings") else args.get("position_embedding_type")
    windowed, layers = args.get("window_attn_skip_freq"), range(layer_count(names))
    if not (args.get("window_size") and isinstance(windowed, list)):
        period = windowed if isinstance(windowed, int) and windowed else len(layers) + 1
        windowed = [int(bool(args.get("window_size") and (n + 1) % period)) for n in layers]
    return {
        **args,
        "num_query_groups": query_groups(args),
        "bias_gelu_fusion": bool(args.get("openai_gelu") or args.get("bias_gelu_fusion")),
        "normalization": args.get("normalization") or "LayerNorm",
        "position_embedding_type": positions or "learned_absolute",
        "rope_type": args.get("rope_type") or ("yarn" if args.get("multi_latent_attention") else None),
        "window_attn_skip_freq": windowed,
        "layers_without_window": windowed.count(0),
        "moe_layer_freq": _layer_pattern(names),
        "moe_ffn_hidden_size": args.get("moe_ffn_hidden_size") or args.get("ffn_hidden_size"),
        "moe_router_num_groups": args.get("moe_router_num_groups") if args.get("moe_router_group_topk") else None,
    }


def _read_args(table: Naming, args: Mapping[str, Any], given: Mapping[str, Any], config: dict[str, Any]) -> list[str]:
    """Fills in the config, and returns the args that no config can express."""
    unfit = []
    for name, arg in table.args.items():
        if not (arg.key and arg.read):
            continue
        stored = stored_value(name, arg, args)
        try:
            value = config_value(arg, stored, config)
        except _UNFIT:
            unfit.append(f"{name}={stored}")
            continue
        # A config may say the same in other words, such as a period in place of a list of layers.
        with suppress(*_UNFIT):
            if arg.form and given.get(arg.key, value) != value and arg_value(arg, given) == stored:
                continue
        if value is not None or (arg.null and name in args):
            config |= {**dict.fromkeys((arg.key, *arg.also_keys), value), **arg.only_with}
    return unfit


def _read_scaling(family: Family, args: Mapping[str, Any], given: Mapping[str, Any], config: dict[str, Any]) -> None:
    table = family.namings[NAMING]
    if found := scalings_in(table, args):
        theirs = given.get("rope_scaling")
        is_given = theirs not in (None, family.spec.config.defaults.get("rope_scaling")) and isinstance(theirs, dict)
        same = is_given and scaling_args(table, rope_scaling({"rope_scaling": theirs}) or {})
        if not same or same != scaling_args(table, found[0]):
            config["rope_scaling"] = found[0]
    elif "rope_scaling" in family.spec.config.defaults:
        config["rope_scaling"] = {"rope_type": PLAIN}


def _differences(family: Family, args: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    """The settings that the family does not have, and that the tensors' names and shapes do not show."""
    table = family.namings[NAMING]
    if "moe_router_topk" in table.args and "sinkhorn" in str(args.get("moe_router_load_balancing_type")):
        yield "moe_router_load_balancing_type=sinkhorn"
    scalings = scalings_in(table, args)
    if len(scalings) > 1:
        yield "two kinds of rotary scaling at once"
    usual = {name: value for name, value in table.neutral_args.items() if name not in table.args} | {**table.fixed_args}
    for kind in (PLAIN, *(scaling["rope_type"] for scaling in scalings)) if table.scalings else ():
        usual |= table.scalings[kind].when
    yield from (f"{name}={args[name]}" for name, value in usual.items() if args.get(name) not in (None, value))
    yield from (f"the rotary scaling {scaling}" for scaling in scalings if scaling_args(table, scaling) is None)
    yield from _unmet(table, {**settings, **args})
    unsupported = unsupported_settings(settings, family, NAMING)
    yield from (f"no {key}={settings[key]}, unlike its config" for key in unsupported if key != "sliding_window")


def _unmet(table: Naming, values: Mapping[str, Any]) -> Iterator[str]:
    known = defaultdict(lambda: None, values)
    return (rule.otherwise.format_map(known) for rule in table.requires.values() if not holds(rule.that, values))


def derive_args(checkpoint: Checkpoint, report: Report) -> dict[str, Any]:
    """For a model from another framework: its args, under Megatron-LM's names."""
    if (found := recognise(checkpoint)) is None:
        raise UnsupportedError(
            "Megatron's args can be derived only for a known model type, and this model's is not known"
        )
    family, config, names = found.family, dict(checkpoint.config), checkpoint.weights
    table, settings = family.namings[NAMING], {**model_settings(config, family), **dimensions(checkpoint)}
    lost, scaling = unsupported_settings(config, family, NAMING), rope_scaling(settings) or {}
    rope = scaling_args(table, scaling)
    if rope is None or "partial_rotary_factor" in lost or "local_rope_type" in lost:
        lost |= {key: config[key] for key in ("rope_scaling", "rope_parameters") if config.get(key)}
        rope = scaling_args(table, {}) or {}
    args = {**_table_args(family, {k: v for k, v in settings.items() if k not in lost}), **table.fixed_args, **rope}
    differences = [*(f"{key}={value}" for key, value in lost.items()), *_unmet(table, {**settings, **scaling, **args})]
    if differences := [*differences, *checkpoint.facts.get(DIFFERENCES, ())]:
        report.lose(
            f"this {family.model_type} model uses {shorten(differences, 6)}, "
            "so Megatron would compute other results from its weights"
        )
    if "moe_layer_freq" in args:
        if args["moe_layer_freq"] != (sparse := _layer_pattern(names)):
            raise RefusedError(
                f"{table.args['moe_layer_freq'].key} in its config gives experts to the layers "
                f"{args['moe_layer_freq']}, but its tensors to {sparse}"
            )
        args["moe_layer_freq"] = 1 if all(sparse) else sparse
    args |= _bias_args(checkpoint, family)
    args["group_query_attention"] = args["num_query_groups"] != args["num_attention_heads"]
    args["qk_layernorm"] = any(".q_layernorm." in name or ".kv_layernorm." in name for name in names)
    if table.note:
        report.add("note", table.note)
    if args.get("bias_gelu_fusion"):
        report.add("note", "GPT-2's approximate GELU needs Megatron's default bias-GELU fusion; do not turn it off")
    if not (tokenizer := checkpoint.facts.get("tokenizer_type")):
        report.add(
            "note",
            "the stored args name no tokenizer; if the run uses --vocab-file, convert with --assume "
            "tokenizer_type=ITS_NAME",
        )
    return {**args, "tokenizer_type": tokenizer, CONFIG_ARG: _without(config, lost, family)}


def _table_args(family: Family, settings: Mapping[str, Any]) -> dict[str, Any]:
    args: dict[str, Any] = {}
    for name, arg in family.namings[NAMING].args.items():
        try:
            value = arg_value(arg, settings)
        except _UNFIT:
            raise RefusedError(f"Megatron has no {name} for {arg.key}={settings.get(str(arg.key))!r}") from None
        # A size is null where the model lacks the module that has it.
        is_size = any(mapping.module.inputs == arg.key for mapping in family.mappings[NAMING])
        is_absent = arg.null and not is_size and arg.key not in settings
        if is_absent or (value is None and arg.key in family.spec.config.needs):
            raise missing_fact(str(arg.key), f"for the Megatron args of a {family.model_type} model")
        args |= dict.fromkeys((name, *arg.also), value)
    return args


def _without(config: Mapping[str, Any], lost: Collection[str], family: Family) -> dict[str, Any]:
    """The config of the model that Megatron will train. What is left out would be the class's default."""
    kept, settings = {key: value for key, value in config.items() if key not in lost}, model_settings(config, family)
    if "rope_parameters" in lost:
        flat = ("rope_theta", "partial_rotary_factor", "rope_local_base_freq")
        kept |= {key: settings[key] for key in flat if key in settings and key not in lost}
    if "rope_scaling" in family.spec.config.defaults and {"rope_scaling", "rope_parameters"}.intersection(lost):
        kept["rope_scaling"] = {"rope_type": PLAIN}
    if "sliding_window" in lost and config.get("model_type") != "llama":
        kept["sliding_window"] = None
        kept.pop("layer_types", None)
    return kept


def _bias_args(checkpoint: Checkpoint, family: Family) -> dict[str, bool]:
    weights = [parse(name) for name in checkpoint.weights if name.endswith(".weight")]
    linears = [name for name in weights if name.layer is not None and (name.is_linear or name.module == "mlp.router")]
    biased = [name for name in linears if str(name._replace(kind="bias")) in checkpoint.weights]
    if biased not in ([], linears, [name for name in linears if name.module == QKV]):
        raise RefusedError(
            f"Megatron gives a bias to every linear layer, to QKV alone or to none, but this {family.model_type} "
            f"model to {shorten(dict.fromkeys(name.module for name in biased))}"
        )
    return {"add_bias_linear": biased == linears, "add_qkv_bias": bool(biased)}
