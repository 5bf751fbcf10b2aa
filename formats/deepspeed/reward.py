"""DeepSpeed-Chat's reward and critic models: a headless backbone under a prefix, and `v_head`.

A transformers sequence-classification model with one label gives the same score, at the last token before padding.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Location,
    OutputFile,
    ReadRequest,
    RefusedError,
    Report,
    WriteRequest,
    missing_fact,
    rename_weights,
    require_names,
    shorten,
    sort_groups,
)
from ckpttool.architectures import model_classes

from ..hf.folder import read_model
from ..hf.writing import model_files
from . import rules

_PREFIXES = {"deepspeed-chat": "rwtransformer.", "deepspeed-chat-old": "rwtranrsformer."}
_VALUE_HEAD, _SCORE = "v_head.weight", "score.weight"
_LANGUAGE_HEADS = ("lm_head.weight", "embed_out.weight")
_CLASSIFIER = "ForSequenceClassification"
_LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")


def _chat_prefix(checkpoint: Checkpoint) -> str | None:
    backbone = [name for name in checkpoint.weights if name != _VALUE_HEAD]
    if _VALUE_HEAD not in checkpoint.weights or not backbone:
        return None
    return next((prefix for prefix in _PREFIXES.values() if all(name.startswith(prefix) for name in backbone)), None)


def is_reward_model(checkpoint: Checkpoint) -> bool:
    return _chat_prefix(checkpoint) is not None


def _drop_head_tie(checkpoint: Checkpoint) -> Checkpoint:
    """The config is the base model's, and may imply a tied language-model head that this model does not have."""
    ties = {alias: owner for alias, owner in checkpoint.ties.items() if alias not in _LANGUAGE_HEADS}
    return replace(checkpoint, ties=ties)


def read_reward_folder(folder: Location, request: ReadRequest) -> Checkpoint:
    checkpoint = _drop_head_tie(read_model(folder, request.facts))
    if prefix := _chat_prefix(checkpoint):
        checkpoint.details |= {"kind": "DeepSpeed-Chat reward or critic model", "backbone prefix": prefix}
        message = (
            "the model is a DeepSpeed-Chat reward model, which transformers loads only once converted with --names "
            "sequence-classification"
        )
        checkpoint.findings.append(rules.REWARD_MODEL.finding(message, file=folder))
    return checkpoint


def reward_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    """DeepSpeed-Chat reads only pytorch_model.bin."""
    options = {"weight_files": "bin", "max_shard_size": 1 << 62, **request.options}
    return model_files(_drop_head_tie(checkpoint), request._replace(options=options))


def with_reward_names(checkpoint: Checkpoint, naming: str, report: Report) -> Checkpoint:
    require_names(checkpoint, "to rename a reward model")
    prefix = _chat_prefix(checkpoint)
    head, old = (_VALUE_HEAD, prefix) if prefix else (_SCORE, _classifier_prefix(checkpoint))
    if naming in _PREFIXES:
        new_head, new = _VALUE_HEAD, _PREFIXES[naming]
        config = checkpoint.config if prefix else _base_config(checkpoint.config)
    else:
        new_head, new = _SCORE, f"{_backbone(checkpoint)[1]}." if prefix else old
        config = _classifier_config(checkpoint, report) if prefix else checkpoint.config
    result = rename_weights(
        _drop_head_tie(checkpoint), lambda name: new_head if name == head else new + name.removeprefix(old)
    )

    def place(name: str) -> int:
        """The value head is a model's first parameter, and the score its last."""
        return {_VALUE_HEAD: -1, _SCORE: 1}.get(name, 0)

    weights = {name: result.weights[name] for name in sorted(result.weights, key=place)}
    optimizers = [sort_groups(optimizer, sorted(optimizer.params, key=place)) for optimizer in result.optimizers]
    return replace(result, weights=weights, optimizers=optimizers, config=config)


def _classifier_prefix(checkpoint: Checkpoint) -> str:
    score = checkpoint.weights.get(_SCORE)
    prefixes = {name.partition(".")[0] + "." for name in checkpoint.weights if name != _SCORE}
    if score is None or len(prefixes) != 1:
        expected = f"{_VALUE_HEAD} or {_SCORE}, with no bias, beside one backbone"
        raise RefusedError(f"it is no reward model: expected {expected}, found {shorten(sorted(prefixes), 5)}")
    if score.ndim != 2 or score.shape[0] != 1:
        raise RefusedError(f"a reward model has one label, but its shape is {list(score.shape)}", tensor=_SCORE)
    return prefixes.pop()


def _backbone(checkpoint: Checkpoint) -> tuple[str, str]:
    """The stem of the model's class names, and the attribute that holds its backbone."""
    why = "to name the backbone of a sequence-classification model"
    for model in model_classes({"model_type": checkpoint.fact("model_type", why)}):
        if model.name.endswith(_CLASSIFIER):
            return model.name.removesuffix(_CLASSIFIER), model.entry["base"]
    # A config may state the prefix, though transformers keeps it with the model's class.
    prefix = checkpoint.config.get("base_model_prefix") or checkpoint.fact("base_model_prefix", why)
    if not (classes := checkpoint.config.get("architectures")):
        raise missing_fact("architectures", why)
    return re.sub(r"(ForCausalLM|LMHeadModel|Model)$", "", classes[0]), prefix


def _classifier_config(checkpoint: Checkpoint, report: Report) -> dict[str, Any]:
    config = checkpoint.config
    if config.get("pad_token_id") is None:
        report.add(
            "note", "the config has no pad_token_id, which scoring a batch needs; --assume pad_token_id=N sets it"
        )
    kept = {key: value for key, value in config.items() if key not in _LABEL_KEYS}
    classes = [_backbone(checkpoint)[0] + _CLASSIFIER]
    return {**kept, "architectures": classes, "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def _base_config(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _LABEL_KEYS}
    if config.get("architectures"):
        kept["architectures"] = [name.replace(_CLASSIFIER, "Model") for name in config["architectures"]]
    return kept
