"""Proving a checkpoint by resuming training from it. This module can be imported without torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...checkpoint.facts import FACTS, check_facts
from ...engine.location import PathLike
from ...errors import UsageError
from ...text import shorten
from ...transforms.naming import name_transforms
from ...transforms.selection import Select
from ..convert import convert
from ..facts import given_facts
from ..opening import Openable, open_sound
from .request import Request, Setup, parse_numbers, require_extra
from .results import Step, Verification

__all__ = ["Setup", "Step", "Verification", "verify"]


def verify(
    path: Openable,
    *,
    against: Openable | None = None,
    against_assume: Mapping[str, Any] | None = None,
    native: bool = False,
    timeout: float = 600,
    base: Openable | None = None,
    steps: int = 3,
    model: str | Callable[..., Any] | None = None,
    data: PathLike | None = None,
    eval_data: PathLike | None = None,
    tokenizer: PathLike | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    start: int | None = None,
    seed: int = 0,
    replicas: int | None = None,
    lr: float | Sequence[float] | str | None = None,
    expect_loss: float | Sequence[float] | str | None = None,
    tolerance: float | None = None,
    weights_only: bool = False,
    dropout: bool = True,
    names: str | None = None,
    exclude: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    reload: bool | None = None,
    save: PathLike | None = None,
    save_after: int | None = None,
    force: bool = False,
    device: str = "cpu",
    memory: int | str | None = None,
    source_format: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    assume: Mapping[str, Any] | None = None,
    **options: Any,
) -> Verification:
    """Resume training from `path` for a few steps, and judge the result. The arguments are the command's flags.

    A resume that goes wrong is a result whose `ok` is false; only one that cannot be tried raises.
    """
    facts, other_facts = check_facts(assume or {}), check_facts(against_assume or {})
    if other_settings := _optimizer_facts(other_facts):
        remedy = "Give it with --assume, which applies to both."
        raise UsageError(f"--against-assume cannot set {shorten(other_settings)}", remedy=remedy)
    request = Request(
        steps=steps,
        model=model,
        data=data,
        eval_data=eval_data,
        tokenizer=tokenizer,
        batch_size=batch_size,
        seq_len=seq_len,
        start=start,
        seed=seed,
        replicas=replicas,
        rates=parse_numbers(lr, "--lr"),
        expected=parse_numbers(expect_loss, "--expect-loss"),
        tolerance=tolerance,
        weights_only=weights_only,
        dropout=dropout,
        transforms=[*([Select((), exclude, not weights_only)] if exclude else []), *name_transforms(names, rename)],
        reload=(save, save_after) != (None, None) if reload is None else reload,
        save=save,
        save_after=save_after,
        force=force,
        device=device,
        memory=memory,
        base=base,
        timeout=timeout,
        convert=convert,
    )
    require_extra()
    # These describe a new optimizer, so the stored one cannot contradict them.
    new = {key: facts.pop(key) for key in _optimizer_facts(facts)} if weights_only else {}
    opened = [
        open_sound(path, source_format, None, given_facts(config, facts, () if against is None else facts), options)
    ]
    if against is not None:
        given = given_facts(config, {**facts, **other_facts}, shared=facts.keys() - other_facts.keys())
        opened.append(open_sound(against, None, None, given, options))
    for each in opened:
        each.checkpoint.facts.update(new)
    from .session import run_session

    remarks = [remark for each in opened for remark in each.remarks()]
    checkpoints = [each.checkpoint for each in opened]
    return run_session(checkpoints, request, remarks, (0, checkpoints[0]) if native else None)


def _optimizer_facts(facts: Mapping[str, Any]) -> list[str]:
    return [key for key in facts if key in FACTS and FACTS[key].about == "optimizer"]
