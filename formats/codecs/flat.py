"""The flat form: a whole checkpoint as named tensors plus one JSON description. docs/own-formats.md specifies it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Facts,
    Group,
    Layout,
    Optimizer,
    Packed,
    Tensor,
    TrainerState,
    UnsupportedError,
    expect,
    faults,
    tree_json,
)

VERSION = 1
METADATA_KEY = "ckpttool"
_NUMBER = int | float
_MODEL = {"form": str, "config": {str: object}, "facts?": dict, "naming": str | None, "ties": {str: str}}
_UPDATE = {"kind?": str, "rule": {"schedule?": dict, "extra_steps?": int, "momentum_scale?": _NUMBER}}
_OPTIMIZER = {
    **_UPDATE,
    "step?": _NUMBER,
    "named_by?": str,
    "groups": [{"params": [str], "settings": dict}],
    "slots": {str: {str: {"key?": str}}},
}
_TRAINER = {
    **dict.fromkeys(("step?", "samples?", "batch_size?"), _NUMBER),
    **dict.fromkeys(("epoch?", "batches?", "learning_rate?", "loss?", "best_loss?", "loss_scale?"), _NUMBER),
    "scheduler?": dict,
    "rng?": list,
}
_STATE = {
    "weights": [str],
    "optimizers": [_OPTIMIZER],
    "trainer": _TRAINER,
    "layout": {str: int},
    "packed": {str: {"kind": str, "tree": object}},
    "native": {str: dict},
}
_SLOT_KEY = re.compile(r"optim/(?:@(\d{1,3})/)?(.+)/([^/]+)", re.DOTALL)
_WEIGHT_FACTS = ("padded_vocab_size", "computes_differently")
_STATE_FACTS = (
    *("grad_accum", "global_batch_size", "train_batch_size", "mini_batch_size", "tokenizer_type"),
    *("logging_steps", "save_steps", "eval_steps", "root_random_seed", "random_seed", "data_seq_random_seed"),
)
_FACTS_IN_CONFIG = (
    *_WEIGHT_FACTS,
    *_STATE_FACTS,
    *("vpp", "grid_height", "mixed_dtypes", "input_shape", "base_model_prefix"),
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "sgd_momentum"),
)
"""Older files have no `facts` field, and keep these keys in `config`."""


def flatten(checkpoint: Checkpoint, with_state: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors by key, and their description. Without state the keys are the weights' own names."""
    model = {"ties": checkpoint.ties, **_model_of(checkpoint, with_state)}
    if not with_state:
        return dict(checkpoint.weights), {"version": VERSION, "form": "weights", **tree_json.encode(model, str)}
    tensors = {**checkpoint.tensors(), **{f"files/{name}": data for name, data in checkpoint.files.items()}}
    keys = {id(tensor): key for key, tensor in tensors.items()}

    def key_of(tensor: Tensor) -> str:
        if id(tensor) not in keys:
            keys[id(tensor)] = f"state/{len(tensors)}"
            tensors[keys[id(tensor)]] = tensor
        return keys[id(tensor)]

    slots = {(id(optimizer), name, slot): key for key, optimizer, name, slot in checkpoint.slots()}
    optimizers = [
        {
            **{field: getattr(optimizer, field) for field in ("kind", "step", "rule", "named_by")},
            **({"names_assumed": True} if optimizer.names_assumed else {}),
            "groups": [group._asdict() for group in optimizer.groups],
            "slots": {
                name: {
                    slot: {"key": key} if (key := slots.get((id(optimizer), name, slot))) else {"value": value}
                    for slot, value in entry.items()
                }
                for name, entry in optimizer.state.items()
            },
        }
        for optimizer in checkpoint.optimizers
    ]
    whole = {
        **model,
        "weights": list(checkpoint.weights),
        "optimizers": optimizers,
        "trainer": checkpoint.trainer.known(),
        "layout": checkpoint.layout.known(),
        "packed": {name: form._asdict() for name, form in checkpoint.packed.items()},
        "native": checkpoint.native,
    }
    return tensors, {"version": VERSION, "form": "state", **tree_json.encode(whole, key_of)}


def unflatten(tensors: Mapping[str, Tensor], description: Mapping[str, Any] | None, file: object) -> Checkpoint:
    """The checkpoint that `flatten` described; with no description, what the keys alone say."""
    if description is None:
        kinds = {
            "optim" if _SLOT_KEY.fullmatch(key) else key.partition("/")[0] if "/" in key else "" for key in tensors
        }
        if not (kinds == {"model"} or ({"model", "optim"} <= kinds and "" not in kinds)):
            return Checkpoint(dict(tensors))
        checkpoint = _from_keys(tensors)
        read = ("model/", "extra/", "files/")
        checkpoint.extras |= {k: t for k, t in tensors.items() if not (k.startswith(read) or _SLOT_KEY.fullmatch(k))}
        return checkpoint
    require_version(description, file)

    def tensor_of(key: str) -> Tensor:
        if key not in tensors:
            raise faults.MALFORMED.error("the file's description lists it, but it is missing", file=file, tensor=key)
        return tensors[key]

    def slot_value(at: dict[str, Any]) -> Any:
        return tensor_of(at["key"]) if "key" in at else expect(at, {"value": object}, "a slot", file)["value"]

    whole = expect(tree_json.decode(dict(description), tensor_of), _MODEL, "its description", file)
    checkpoint = Checkpoint(dict(tensors)) if whole["form"] == "weights" else _from_keys(tensors)
    _read_model(checkpoint, whole)
    if whole["form"] != "weights":
        expect(whole, _STATE, "its description", file)
        if unknown := (whole["trainer"].keys() - vars(TrainerState())) | (whole["layout"].keys() - Layout._fields):
            raise faults.MALFORMED.error(f"its description has the unknown field {min(map(str, unknown))}", file=file)
        checkpoint.weights = {**{name: tensor_of(f"model/{name}") for name in whole["weights"]}, **checkpoint.weights}
        checkpoint.optimizers = [
            Optimizer(
                kind=entry.get("kind"),
                groups=[Group(list(group["params"]), dict(group["settings"])) for group in entry["groups"]],
                state={
                    name: {slot: slot_value(at) for slot, at in slots.items()} for name, slots in entry["slots"].items()
                },
                step=entry.get("step"),
                rule=dict(entry["rule"]),
                named_by=entry.get("named_by"),
                names_assumed=entry.get("names_assumed") is True,
            )
            for entry in whole["optimizers"]
        ]
        checkpoint.trainer, checkpoint.layout = TrainerState(**whole["trainer"]), Layout(**whole["layout"])
        checkpoint.packed = {name: Packed(form["kind"], form["tree"]) for name, form in whole["packed"].items()}
        checkpoint.native = dict(whole["native"])
    weights = checkpoint.weights
    checkpoint.ties = {
        alias: owner for alias, owner in whole["ties"].items() if owner in weights and alias not in weights
    }
    return checkpoint


def _model_of(checkpoint: Checkpoint, with_state: bool) -> dict[str, Any]:
    keys = (*_WEIGHT_FACTS, *_STATE_FACTS) if with_state else _WEIGHT_FACTS
    facts = {key: checkpoint.facts[key] for key in keys if key in checkpoint.facts}
    return {"config": checkpoint.config, "facts": facts, "naming": checkpoint.naming}


def _read_model(checkpoint: Checkpoint, description: Mapping[str, Any]) -> None:
    config, facts = dict(description["config"]), description.get("facts")
    if facts is None:
        facts = {key: config.pop(key) for key in _FACTS_IN_CONFIG if key in config}
    checkpoint.config, checkpoint.facts, checkpoint.naming = config, Facts.from_file(facts), description["naming"]


def require_version(description: Mapping[str, Any], file: object, newest: int = VERSION) -> None:
    version = expect(description, dict, "its description", file).get("version")
    if type(version) is not int or not 1 <= version <= newest:
        message = f"it has format version {version!r}, and this release reads up to {newest}"
        raise UnsupportedError(message, file=file, remedy="Upgrade ckpttool.")


def _from_keys(tensors: Mapping[str, Tensor]) -> Checkpoint:
    checkpoint = Checkpoint()
    sections = {"model": checkpoint.weights, "extra": checkpoint.extras, "files": checkpoint.files}
    states: dict[int, dict[str, dict[str, Any]]] = {}
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        if kind in sections:
            sections[kind][name] = tensor
        elif slot := _SLOT_KEY.fullmatch(key):
            states.setdefault(int(slot[1] or 0), {}).setdefault(slot[2], {})[slot[3]] = tensor
    checkpoint.optimizers = [
        Optimizer(state=_in_index_order(states[number]), named_by="the tensors' names in the file")
        for number in sorted(states)
    ]
    return checkpoint


def _in_index_order(state: dict[str, Any]) -> dict[str, Any]:
    """safetensors sorts `#10` before `#2`, and writers number the entries as they come."""
    by_index = all(name.startswith("#") for name in state)
    return {name: state[name] for name in sorted(state, key=lambda name: (len(name), name))} if by_index else state


def note_of(checkpoint: Checkpoint) -> bytes | None:
    """JSON with the config, facts, naming and update rules, for containers that have no place for them."""
    # The momentum's scale is left out because writing converts the momentum.
    rules = [
        {
            "kind": optimizer.kind,
            "rule": {key: value for key, value in optimizer.rule.items() if key != "momentum_scale"},
        }
        for optimizer in checkpoint.optimizers
    ]
    model = _model_of(checkpoint, with_state=bool(rules or checkpoint.trainer.known()))
    if not (any(model.values()) or rules):
        return None
    note = {"version": VERSION, **model, "optimizers": rules}
    return json.dumps(tree_json.encode(note, str)).encode()


def apply_note(checkpoint: Checkpoint, data: bytes) -> None:
    note = tree_json.decode(tree_json.parse(data), dict[str, Tensor]().__getitem__)
    if "config" not in note:
        return
    require_version(note, None)
    expect(
        note,
        {"config": dict, "facts?": dict, "naming": str | None, "optimizers": [{**_UPDATE, "kind": str | None}]},
        "its note",
    )
    _read_model(checkpoint, note)
    for optimizer, entry in zip(checkpoint.optimizers, note["optimizers"], strict=False):
        optimizer.kind, optimizer.rule = entry["kind"], dict(entry["rule"])
