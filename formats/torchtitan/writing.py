"""A checkpoint in one release's names, and nested as its CheckpointManager asks `dcp.load` for it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    ADAMS,
    WEIGHTS_ONLY,
    Checkpoint,
    Group,
    Optimizer,
    Ref,
    RefusedError,
    Report,
    WriteRequest,
    adam_step,
    missing_fact,
    require_names,
    shorten,
    to_number,
    unknown_choice,
)
from ckpttool.architectures import recognise, rope_scaling, translate, unsupported_settings

from ..dcp.reading import STYLE
from ..dcp.writing import for_pytorch, with_started_entries
from ..torch.optimizers import require_bias_correction, with_entries_renamed
from ..torch.training import NATIVE
from . import RELEASES, is_own_tree
from .fused_qkv import parts_by_fused_name, with_fused_entries
from .reading import FUSED, key_heads, scheduler_state

_PREFIX = "torchtitan-"


def for_torchtitan(checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
    asked, native = request.options.get("torchtitan"), checkpoint.native.get(NATIVE, {})
    if asked is not None and asked not in RELEASES:
        raise unknown_choice("release of torchtitan", asked, RELEASES)
    found = recognise(checkpoint)
    # Release 0.2.2 has Meta's names for Llama.
    own = found and (RELEASES[0] if found.naming == "meta" else found.naming.removeprefix(_PREFIX))
    tree = native["tree"] if STYLE in native else {}
    is_ours = is_own_tree(tree)
    if is_ours and asked in (None, own) and native["names"] == list(checkpoint.weights):
        return _with_fused_qkv(checkpoint, native[FUSED]) if FUSED in native else checkpoint
    release = asked or (own if own in RELEASES and (is_ours or (found and found.naming != "meta")) else RELEASES[-1])
    if release != own and (asked or not is_ours):
        checkpoint = _in_names_of(checkpoint, str(release), request.report)
    others = {name: data for name, data in checkpoint.native.items() if name != NATIVE}
    if checkpoint.trainer.rng:
        request.report.add("dropped", "RNG state, which torchtitan does not store")
    trainer = replace(checkpoint.trainer, rng=[])
    checkpoint = for_pytorch(replace(checkpoint, native=others, naming=None, trainer=trainer), request)
    state: dict[str, Any] = {}
    if checkpoint.optimizers:
        checkpoint = replace(checkpoint, optimizers=[_one_optimizer(checkpoint, str(release), request.report)])
        state = _training_state(checkpoint, tree if is_ours else {}, release == own, str(release), request.report)
    else:
        request.report.add("note", "it holds the model alone: give it to torchtitan as its initial_load_path")
    if checkpoint.extras:
        request.report.lose(
            f"torchtitan has no place for {shorten(checkpoint.extras)}", "Leave them out with --exclude."
        )
    weights = {name: Ref("weight", name) for name in checkpoint.with_aliases()}
    nesting = {
        "models": [((), "")],
        "names": list(checkpoint.weights),
        "ties": dict(checkpoint.ties),
        "wrapped": {},
        "tree": {**state, **dict(sorted(weights.items(), key=lambda item: not item[0].startswith("tok_")))},
        "optimizers": [{"by_name": True, "with_names": False, "other": {}} for _ in checkpoint.optimizers],
        STYLE: {"flat": True},
    }
    checkpoint = replace(checkpoint, native={**others, NATIVE: nesting})
    return _with_fused_qkv(checkpoint, {}) if release != own or not is_ours or FUSED in native else checkpoint


def _in_names_of(checkpoint: Checkpoint, release: str, report: Report) -> Checkpoint:
    result = translate(checkpoint, _PREFIX + release, report)
    if (found := recognise(result)) is None:
        raise RefusedError("its tensors are not those of a model that torchtitan has", file=checkpoint.path)
    settings = unsupported_settings(result.config, found.family, found.naming)
    scaling = rope_scaling(result.config)
    if scaling and scaling["rope_type"] not in found.family.namings[found.naming].scalings:
        settings["rope_type"] = scaling["rope_type"]
    if settings:
        listed = shorten(f"{key}={value}" for key, value in settings.items())
        report.lose(f"torchtitan's {found.family.model_type} cannot have {listed}, and would compute other results")
    if biases := [name for name in result.weights if name.endswith(".bias")]:
        report.lose(f"torchtitan's {found.family.model_type} has no biases, and would ignore {shorten(biases)}")
    report.add("note", f"these are the names of torchtitan {release}; --torchtitan chooses another release")
    report.add("note", "torchtitan takes the model's sizes and rotary settings from its flavor, which must match")
    return result


def _with_fused_qkv(checkpoint: Checkpoint, unsplit: dict[str, str]) -> Checkpoint:
    if not checkpoint.optimizers or not parts_by_fused_name(checkpoint.weights):
        return checkpoint
    if unsplit.keys() & set(checkpoint.optimizers[0].params):
        return replace(checkpoint, optimizers=[with_entries_renamed(o, unsplit) for o in checkpoint.optimizers])
    if (heads := key_heads(checkpoint)) is None:
        raise missing_fact("num_attention_heads", "to fuse the optimizer's state for wq, wk and wv")
    return replace(checkpoint, optimizers=with_fused_entries(checkpoint, heads))


def _one_optimizer(checkpoint: Checkpoint, release: str, report: Report) -> Optimizer:
    require_names(checkpoint, "because torchtitan keys the optimizer by name")
    optimizer = checkpoint.optimizers[0]
    if checkpoint.optimizers[1:] or optimizer.presumed_kind() not in ADAMS:
        kinds = shorten(each.kind or "an unknown kind" for each in checkpoint.optimizers)
        raise RefusedError(f"torchtitan resumes one Adam or AdamW, and the source has {kinds}", remedy=WEIGHTS_ONLY)
    trained = set(optimizer.params)
    if frozen := [name for name in checkpoint.weights if name.endswith(".weight") and name not in trained]:
        raise RefusedError(f"torchtitan trains every weight, but {shorten(frozen)} is frozen", remedy=WEIGHTS_ONLY)
    peak = optimizer.rule.get("schedule", {}).get("peak")
    groups: dict[str, Group] = {}
    for params, stored in (group for group in optimizer.groups if group.params):
        require_bias_correction(stored, "torchtitan", report)
        settings = {key: to_number(value) for key, value in stored.items()}
        settings.setdefault("initial_lr", peak or settings["lr"])
        groups.setdefault(repr(sorted(settings.items())), Group([], settings)).params.extend(params)
    merged = list(groups.values())
    if merged[1:] and release == RELEASES[0]:
        usual = max(merged, key=lambda group: sum(checkpoint.weights[name].numel for name in group.params))
        differing = {
            key for group in merged for key, value in group.settings.items() if usual.settings.get(key) != value
        }
        report.lose(
            f"torchtitan {release} has one parameter group, but the source's differ in {shorten(sorted(differing))}",
            "Later releases can have several; choose one with --torchtitan.",
        )
        merged = [Group(optimizer.params, usual.settings)]
    return with_started_entries(replace(optimizer, groups=merged), checkpoint.weights, report)


def _training_state(
    checkpoint: Checkpoint, stored: dict[str, Any], same_release: bool, release: str, report: Report
) -> dict[str, Any]:
    trainer, optimizer = checkpoint.trainer, checkpoint.optimizers[0]
    step = adam_step(optimizer, None, "torchtitan") if trainer.step is None else trainer.step
    position = to_number((trainer.scheduler or {}).get("last_epoch", step))
    scheduler = scheduler_state(optimizer, position) if release == RELEASES[0] else {"last_epoch": position}
    known = ("optimizer", "lr_scheduler", "train_state", "dataloader")
    if others := [key for key, value in stored.items() if key not in known and not isinstance(value, Ref)]:
        report.lose(f"{shorten(others)} cannot follow the weights to their new names")
    if "train_state" not in stored:
        report.add("made up", "0 for the tokens seen, which torchtitan only logs")
        report.add("note", "torchtitan takes the learning rate's schedule from its own config, which must match")
    state = {
        "optimizer": Ref("optimizer", 0),
        "lr_scheduler": scheduler,
        "train_state": {"ntokens_seen": 0, **stored.get("train_state", {}), "step": step},
    }
    if same_release and "dataloader" in stored:
        return {**state, "dataloader": stored["dataloader"]}
    advice = "the resume needs --checkpoint.exclude_from_loading dataloader, and starts the data afresh"
    if "dataloader" in stored:
        report.lose(f"the data loader's state is that of another release than {release}: {advice}")
    else:
        report.add("note", f"there is no state for torchtitan's data loader: {advice}")
    return state
