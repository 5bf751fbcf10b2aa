"""Reading a model file, with the state files of its step where they lie beside it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Layout,
    Location,
    Optimizer,
    ReadRequest,
    Replicas,
    RuleKey,
    Tensor,
    UnsupportedError,
    UsageError,
    concat,
    faults,
    require_ranks,
)
from ckpttool.architectures import dimension

from ..codecs.data_position import micro_batches, set_position
from . import MEMBER, NO_MASTERS, OTHER_FILES, STATE_MAGIC, done_name, magic_of, model_name, state_file
from .header import Entry, Header, parse
from .model_file import header_findings
from .state_file import ADAMW, StateFile
from .transformer import EMBEDDING, HEAD, LLAMA_DEFAULTS, resize_vocabulary


def read(path: Location, request: ReadRequest) -> Checkpoint:
    if what := OTHER_FILES.get(magic_of(path)):
        raise UnsupportedError(f"this is {what} in llm.c's layout, not a GPT-2 or Llama checkpoint", file=path)
    member, folder = re.fullmatch(MEMBER, path.name), path.parent
    if magic_of(path) == STATE_MAGIC:
        if member is None:
            raise UsageError("a state file means nothing without its model file", file=path, remedy="Open its folder.")
        path = folder / model_name(int(member["step"]))
    header = parse(path.open())
    checkpoint = Checkpoint(
        header.tensors(path.source()),
        ties={HEAD: EMBEDDING} if header.model.is_gpt2 else {},
        config=header.config(),
        facts=header.facts(),
        naming="llmc",
        native={"llmc": header.tree()},
        findings=header_findings(header, request.facts),
        details={"version": header.version, **({"dialect": header.dialect} if header.dialect else {})},
    )
    if header.dialect == "int" and dimension(request.facts, "rms_norm_eps") is None:
        # The header truncates it to 0, and its exporter has only this value.
        checkpoint.config["rms_norm_eps"] = LLAMA_DEFAULTS["rms_norm_eps"]
    if member and not request.weights_only:
        _add_state(checkpoint, header, folder, int(member["step"]), request.facts)
    vocabulary = request.facts.get("vocab_size") or header.vocabulary
    if vocabulary not in (header.vocabulary, header.model.rows):
        message = f"vocab_size is {vocabulary}, but the header says {header.vocabulary}"
        raise UsageError(message, file=path, remedy="Check --config and --assume.")
    return resize_vocabulary(checkpoint, vocabulary)


def _add_state(checkpoint: Checkpoint, header: Header, folder: Location, step: int, facts: Mapping[str, Any]) -> None:
    paths = [(int(match[1]), path) for match, path in folder.matches(rf"state_{step:08d}_([0-9]{{5,7}})\.bin")]
    done = folder / done_name(step)
    if not paths:
        if done.exists():
            raise faults.RANK_MISSING.error(f"{done.name} is there, but no state file of step {step}", file=folder)
        return
    if not header.model.is_gpt2:
        remedy = "To read the weights alone, copy or link the model file to another folder."
        raise UnsupportedError("state files are known only for GPT-2, not Llama", file=paths[0][1], remedy=remedy)
    entries = header._replace(norms_last=False).entries()
    files = [state_file.parse(path, entries) for _, path in paths]
    _require_one_save(files, [rank for rank, _ in paths], step, folder)
    first = files[0]
    checkpoint.optimizers = [_optimizer(checkpoint, files, entries)]
    checkpoint.layout = Layout(dp=len(files), tp=1, pp=1, zero=int(first.parts > 1))
    checkpoint.native["llmc"]["ranks"] = [file.tree() for file in files]
    checkpoint.trainer.step = step
    checkpoint.trainer.rng = [{"stochastic_rounding": file.state.rng} for file in files]
    set_position(checkpoint.trainer, _batches(first.state, facts))
    checkpoint.details |= {"master weights": bool(first.state.has_masters), "shuffled": bool(first.state.shuffles)}
    if not first.state.has_byte_offset:
        checkpoint.details |= {"data shard": first.state.shard, "loader sample": first.state.sample}
    if not facts.keys() & {"adam_beta1", "adam_beta2"}:
        message = (
            f"the files store no AdamW settings, so the betas {ADAMW['betas']}, epsilon and clipping are those in "
            "llm.c's source code"
        )
        checkpoint.findings.append(faults.ASSUMED.finding(message, remedy="--assume adam_beta2=VALUE changes a beta."))
    if not done.exists():
        checkpoint.findings.append(faults.UNFINISHED.finding("the mark of a finished save is missing", file=done))
    if not first.state.has_masters and header.version != 3:
        message = "the weights are bf16, and the state has no master weights"
        checkpoint.findings.append(NO_MASTERS.finding(message, file=first.source))


def _require_one_save(files: Sequence[StateFile], named: Sequence[int], step: int, folder: Location) -> None:
    def shared(file: StateFile) -> dict[str, Any]:
        state = file.state
        fields = {"process count": state.ranks, "number of ZeRO shards": file.parts}
        fields |= {"master weight flag": state.has_masters, "shuffle flag": state.shuffles}
        # Shuffling ranks are in different shards, which may differ in length.
        return (
            fields if state.has_byte_offset or state.shuffles else {**fields, "position": (state.shard, state.sample)}
        )

    expected = shared(files[0])
    for rank, file in zip(named, files, strict=True):
        if file.state.step != step:
            message = f"it holds step {file.state.step}, but its name says {step}"
            raise faults.STEP_MISMATCH.error(message, file=file.source)
        if file.state.rank != rank:
            message = f"it holds the state of rank {file.state.rank}, but its name says rank {rank}"
            raise faults.RANK_DUPLICATE.error(message, file=file.source)
        for what, value in shared(file).items():
            if value != expected.get(what):
                message = f"its {what} is {value}, but rank {named[0]}'s is {expected.get(what)}"
                raise faults.LAYOUT_MISMATCH.error(message, file=file.source)
    require_ranks(named, files[0].state.ranks, folder)


def _optimizer(checkpoint: Checkpoint, files: Sequence[StateFile], entries: Sequence[Entry]) -> Optimizer:
    pieces: dict[tuple[str, str], list[Tensor]] = {}
    for file in files:
        for name, slot, piece in file.pieces(entries):
            pieces.setdefault((name, slot), []).append(piece)
    state: dict[str, dict[str, Any]] = {name: {} for name in checkpoint.weights}
    for (name, slot), parts in pieces.items():
        if files[0].parts == 1 and len(parts) > 1:
            copies = [(f"rank {rank}", part) for rank, part in enumerate(parts)]
            checkpoint.replicas.append(Replicas(f"optim/{name}/{slot}", copies))
        state[name][slot] = concat(parts[: files[0].parts]).reshape(*checkpoint.weights[name].shape)
    group = Group(list(state), dict(ADAMW))
    rule: dict[RuleKey, Any] = {"max_grad_norm": 1.0, "assumed_betas": True, "decays_only_matrices": True}
    return Optimizer("adamw", [group], state, files[0].state.step, rule, named_by="llm.c's fixed order")


def _batches(state: state_file.State, facts: Mapping[str, Any]) -> Fraction | None:
    """Beyond the first shard, or when shuffling, the position is no offset into one token file."""
    if state.shuffles or state.shard:
        return None
    consumed = state.sample * state.ranks
    per_update = micro_batches(consumed, state.step, state.ranks, facts)
    return Fraction(consumed, per_update) if per_update else None
