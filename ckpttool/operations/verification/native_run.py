"""--native: the checkpoint's ranks load its files with the framework's loader, and must match the plain run."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ... import faults, registry
from ...architectures.families import HF
from ...architectures.recognition import recognise
from ...checkpoint.checkpoint import Checkpoint, Group
from ...engine.location import locate
from ...errors import CkptError, RefusedError, UnsupportedError, UsageError
from ...native.launcher import Call, RankError, run_ranks
from ...native.rank import BUILDING, LOADING, MASTER, WEIGHT, Fingerprint, Job, Outcome
from ...report import Report
from ...tensors.tensor import Tensor
from ...text import pluralize, shorten
from ..validation import validate
from . import comparison
from .comparison import RunRecord, Tolerance
from .loading import LoadedModel
from .parameters import torch_optimizer
from .request import Request, require_extra, require_native_loader
from .results import ResumeFailedError, Step
from .task import SUPPLY_MODEL, Batch, split_batch

_WIDE = Tolerance(1e-5, 1e-6, 2e-2)
"""Ranks sum in another order than one process does, and Adam magnifies that in a gradient near 0."""


class NativeRun:
    """Making one refuses what cannot be run, before anything slow happens."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        adapter, path = registry.get(checkpoint.format), locate(checkpoint.path or ".")
        require_native_loader(adapter, path)
        if not checkpoint.path:
            raise UsageError("--native loads files, and this checkpoint has none", remedy="Write it first.")
        if request.transforms:
            raise UsageError("--native loads the files as they are, so it takes no --names, --rename or --exclude")
        for finding in checkpoint.findings:
            if finding.code == faults.UNKNOWN_CALL.code:
                message = f"--native would let the framework unpickle it, and {finding.message}"
                raise RefusedError(message, file=finding.file, remedy="Verify it without --native.")
        if len(checkpoint.optimizers) > 1 and not request.weights_only:
            raise UnsupportedError("--native restores only one optimizer", remedy="Pass --weights-only.")
        found = recognise(checkpoint)
        if request.model is None and (naming := found.naming if found else checkpoint.naming or HF) != HF:
            message = f"--native builds the model of transformers, which cannot load {naming} names"
            raise UnsupportedError(message, file=path, remedy=SUPPLY_MODEL)
        self.checkpoint, self.request = checkpoint, request
        self.loader = adapter.native_loader(checkpoint, path)
        self.mesh = self.loader.layout.mesh()
        for package in self.loader.packages:
            require_extra(package, package)
        self.device = torch.device(request.device).type
        if self.device not in ("cpu", "cuda"):
            raise UsageError(f"--native runs on cpu or cuda, not on {request.device}")
        if self.device == "cuda" and (count := torch.cuda.device_count()) < self.mesh.size:
            raise RefusedError(
                f"{self.mesh.size} ranks need a GPU each, and there are {count}", remedy="Leave out --device."
            )
        self.title = f"{self.loader.title} on {pluralize(self.mesh.size, 'rank')}"

    def require_valid(self) -> None:
        """A loader and our reader both take exchanged moments or files as they come. Only their values can show it."""
        for finding in validate(self.checkpoint).findings:
            if finding.severity == "error":
                raise ResumeFailedError(str(finding._replace(remedy=None)), tensor=finding.tensor)

    def require_same(
        self, loaded: LoadedModel, plain: RunRecord, batches: Sequence[Batch], steps: list[Step], report: Report
    ) -> None:
        outcomes = self._launch(job := self._job(loaded, plain, batches))
        for note in outcomes[0].notes:
            report.add("note", note)
        self._require_restored(plain.view, outcomes)
        for number, held in (item for outcome in outcomes for item in outcome.settings.items()):
            names, settings = job.groups[number]
            for key, values in comparison.differing_keys(held, settings) if names else ():
                raise ResumeFailedError(f"in {self.title}, {key} of {shorten(names)} is {values} in the files")
        types = {getattr(torch, t.dtype.name) for t in plain.view.tensors().values() if t.dtype.is_float and t.ndim}
        eps, tolerance = max(torch.finfo(dtype).eps for dtype in types), _WIDE
        # ZeRO goes on updating a parameter that a batch does not reach, and PyTorch does not.
        compared = {name for name in plain.updates[0] if all(step[name] for step in plain.updates)}
        if eps > torch.finfo(torch.float32).eps:
            tolerance = Tolerance(eps, eps, 2 * math.sqrt(max(eps, torch.finfo(torch.bfloat16).eps)))
            # In 16 bits the gradient of some biases is only noise, which Adam turns into a full step.
            compared = {name for name in compared if plain.view.weights[name].ndim > 1}
        plain, record = _only(plain, compared), _only(_record(plain, outcomes), compared)
        steps += record.steps
        if self.request.tolerance is not None:
            tolerance = tolerance._replace(loss=self.request.tolerance)
        comparison.require_same(plain, record, tolerance, f"the plain run and {self.title}", same_start=False)

    def _job(self, loaded: LoadedModel, plain: RunRecord, batches: Sequence[Batch]) -> Job:
        view, rule, task = plain.view, plain.rules[0], loaded.task
        optimizer = rule.optimizer
        built = [torch_optimizer(optimizer.kind or "", group.settings) for group in optimizer.groups]
        rates: list[list[float] | None] = list(rule.rates[: len(batches)])
        with_optimizer = any(each.state for each in view.optimizers)
        if with_optimizer and not self.request.rates:
            rates[0] = None
        parts = [split_batch(batch, self.mesh.dp) for batch in batches]
        return Job(
            module=self.loader.module,
            path=os.path.abspath(locate(self.checkpoint.path).path),
            mesh=self.mesh,
            settings=self.loader.settings,
            device_type=self.device,
            build_task=task.builder(),
            types={name: getattr(torch, weight.dtype.name) for name, weight in view.weights.items()},
            slot_types={(n, s): getattr(torch, o.state[n][s].dtype.name) for _, o, n, s in view.slots()},
            saved_as={
                move.targets[0]: list(zip(move.sources, getattr(move.transform, "orders", [None]), strict=True))
                for move in loaded.moves
                if move.targets
            },
            optimizer_class=built[0][0],
            groups=[
                Group([name for name in group.params if name in plain.settings], {"lr": rate, **arguments})
                for group, (_, arguments), rate in zip(optimizer.groups, built, rule.rates[0], strict=True)
            ],
            with_optimizer=with_optimizer,
            rates=rates,
            max_grad_norm=optimizer.rule["max_grad_norm"],
            loss_factor=optimizer.rule.get("loss_factor", 1),
            batches=[
                [(part, task.weight(part) / task.weight(batch)) for part in own]
                for batch, own in zip(batches, parts, strict=True)
            ],
        )

    def _launch(self, job: Job) -> list[Outcome]:
        threads = max(torch.get_num_threads() // self.mesh.size, 1)
        try:
            return run_ranks(
                "ckpttool.native.rank",
                [Call("run", self.mesh.size, (job, threads))],
                timeout=self.request.timeout,
                preload=[self.loader.module, *job.build_task.modules],
                backend="nccl" if self.device == "cuda" else "gloo",
            )[0]
        except RankError as error:
            if error.raised and error.doing == LOADING:
                raise ResumeFailedError(f"{self.title} cannot load it: {error.message}") from error
            if error.raised and error.doing == BUILDING:
                message = f"the model cannot be set up for {self.title} ({self.loader.layout}): {error.message}"
                raise UnsupportedError(message, remedy="Verify it without --native.") from error
            where = f" while {error.doing}" if error.raised else ""
            remedy = "If it is only slow, raise --timeout." if "no progress" in error.message else None
            raise CkptError(f"in {self.title}, {error.message}{where}", remedy=remedy) from error

    def _require_restored(self, view: Checkpoint, outcomes: Sequence[Outcome]) -> None:
        """Every rank must hold exactly what ckpttool reads in the files."""
        if absent := [name for name in view.weights if not any(name in each.restored for each in outcomes)]:
            raise ResumeFailedError(f"no rank of {self.title} holds {shorten(absent)}", tensor=absent[0])
        for name, weight in view.weights.items():
            slots: Mapping[str, Any] = next((o.state[name] for o in view.optimizers if name in o.state), {})
            stored = {WEIGHT: weight, **{slot: v for slot, v in slots.items() if isinstance(v, Tensor) and v.ndim}}
            expected = {slot: Fingerprint.of(value.torch()) for slot, value in stored.items()}
            for rank, outcome in enumerate(outcomes):
                if name in outcome.restored and (fault := _fault(name, expected, outcome.restored[name])):
                    raise ResumeFailedError(f"{self.title} {fault[0]} on rank {rank}{fault[1]}", tensor=name)


def _fault(name: str, stored: Mapping[str, Fingerprint], held: Mapping[str, Fingerprint]) -> tuple[str, str] | None:
    for slot, ours in {MASTER: stored[WEIGHT], **stored}.items():
        label, theirs = name if slot == WEIGHT else f"{slot} of {name}", held.get(slot)
        if theirs is None and slot not in stored:
            continue
        if theirs is None or math.isnan(theirs.norm):
            return f"did not load {label}", ", and raised no error"
        if theirs[:2] != ours[:2]:
            found = f"{list(theirs.shape)} with the norm {theirs.norm:.7g}"
            return (
                f"has other values in {label}",
                f": {found}, where the files hold {list(ours.shape)}, {ours.norm:.7g}",
            )
    return None


def _record(plain: RunRecord, outcomes: Sequence[Outcome]) -> RunRecord:
    values: dict[str, dict[str, Any]] = {}
    counts = {}
    for name, slots in (item for outcome in outcomes for item in outcome.final.items()):
        counts[name] = int(slots.pop("step", 0))
        slots[WEIGHT] = slots.pop(MASTER, slots[WEIGHT])
        for slot, value in slots.items():
            if torch.is_tensor(value) and (ours := plain.values.get(slot, {}).get(name)) is not None:
                values.setdefault(slot, {})[name] = value.to(ours)
    steps = [
        step._replace(loss=loss, grad_norm=step.grad_norm if gradient is None else gradient, learning_rate=rate)
        for step, (loss, gradient, rate) in zip(plain.steps, outcomes[0].steps, strict=True)
    ]
    updates = [{name: n for each in outcomes for name, n in each.updates[i].items()} for i in range(len(steps))]
    return plain._replace(steps=steps, values=values, counts=counts, updates=updates)


def _only(record: RunRecord, names: Collection[str]) -> RunRecord:
    def kept(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name in names}

    updates = list(map(kept, record.updates))
    return record._replace(
        steps=[s._replace(update_norm=math.hypot(*u.values())) for s, u in zip(record.steps, updates, strict=True)],
        values={slot: kept(values) for slot, values in record.values.items()},
        counts=kept(record.counts),
        updates=updates,
    )
