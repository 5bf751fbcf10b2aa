"""One verification: resume, resume the other checkpoint, reload what was saved on the way, and judge."""

from __future__ import annotations

import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch

from ...checkpoint.checkpoint import Checkpoint
from ...engine.location import Location, locate
from ...errors import UsageError
from ...native.rank import WEIGHT
from ...report import Report
from ...text import pluralize
from ..destination import require_no_overlap, require_replaceable
from ..opening import reopen
from . import comparison, memory, pairing, verdicts
from .comparison import RunRecord
from .feed import Feed
from .loading import LoadedModel, RunSettings, load_model, with_base
from .naming import BATCH_COUNTER, apply_request
from .native_run import NativeRun
from .parameters import UNCOUNTED
from .ranks import Ranks, join_process_group
from .request import Request, expected_loss_tolerance, has_narrow_weights
from .results import ResumeFailedError, Step, Verification
from .rules import UpdateRule, update_rules
from .saving import snapshot, write_save
from .trainee import Trainee, stored_generators


def run_session(
    checkpoints: Sequence[Checkpoint],
    request: Request,
    remarks: Sequence[str] = (),
    native: tuple[int, Checkpoint] | None = None,
) -> Verification:
    """Verify the first checkpoint, against the second if there is one.

    `native` is the number of the one that its framework must load too, and that checkpoint as it was opened.
    """
    first, report = checkpoints[0], Report()
    for remark in (*remarks, *(str(f._replace(remedy=None)) for each in checkpoints for f in each.findings)):
        report.add("note", remark)
    result = Verification(first.path, first.format, first.trainer.step, report=report.entries)
    with (
        join_process_group(request.device) as ranks,
        torch.random.fork_rng([]),
        torch.enable_grad(),
        ExitStack() as cleanup,
    ):
        result.rank, result.world_size = ranks.rank, ranks.size
        try:
            result.reason = _Session(checkpoints, request, ranks, result, report, cleanup, native).run()
            result.ok = True
        except ResumeFailedError as failure:
            result.reason, result.failed_step, result.failed_tensor = failure.reason, failure.step, failure.tensor
        ranks.all_gather(None)
    return result


class _Session:
    def __init__(
        self,
        checkpoints: Sequence[Checkpoint],
        request: Request,
        ranks: Ranks,
        result: Verification,
        report: Report,
        cleanup: ExitStack,
        native: tuple[int, Checkpoint] | None,
    ) -> None:
        self.ranks, self.result, self.report, self.cleanup = ranks, result, report, cleanup
        self.first, self.other, rows = checkpoints[0], None, None
        if len(checkpoints) > 1:
            result.against = checkpoints[1].path
            rows = pairing.common_rows(checkpoints[0], checkpoints[1], report) if request.model is None else None
            self.first, self.other = pairing.align_checkpoints(checkpoints[0], checkpoints[1], report)
            models = [each for each in checkpoints if not each.optimizers and each.trainer.step is None]
            if len(models) == 1 and not request.weights_only:
                report.add("note", f"{models[0].path} holds only weights, so both start a new optimizer")
                request = replace(request, weights_only=True)
        self.native_number = native[0] if native else None
        self.native = NativeRun(native[1], request) if native else None
        self.native_model: LoadedModel | None = None
        if self.native:
            if ranks.size > 1:
                raise UsageError("--native starts its own ranks", remedy="Run it without torchrun.")
            if request.replicas not in (None, self.native.mesh.dp):
                raise UsageError(f"with --native, batches are cut for the {self.native.mesh.dp} data-parallel ranks")
            request, result.native = replace(request, replicas=self.native.mesh.dp, dropout=False), self.native.title
        whole = with_base(apply_request(self.first, request, Report()), request)
        described = self.first if whole is None else replace(self.first, config=whole.config, files=whole.files)
        self.request, self.feed = request, Feed(described, request, report)
        self.terms = RunSettings(
            request, self.feed.seq_len, rows, pairing.true_vocabulary(*checkpoints), self.other is None
        )
        self.parts = request.replicas or ranks.size
        self.dropout = False
        self.saved: Location | None = None
        self.saved_state = Checkpoint()
        if request.save is not None:
            require_no_overlap([locate(request.save)], [each.path for each in checkpoints])
            require_replaceable(locate(request.save), request.force)
        compares, at_once = request.reload or self.other is not None, -(-self.feed.rows // self.parts)
        result.memory_estimate = max(
            memory.estimate(each, at_once, self.feed.seq_len, compares=compares, ranks=ranks.size, base=whole)
            for each in checkpoints
        )
        if native and self.native and ranks.device.type == "cpu":
            together = memory.estimate_ranks(native[1], self.native.mesh, at_once, self.feed.seq_len, whole)
            result.memory_estimate = max(result.memory_estimate, together)
        memory.require_memory(result.memory_estimate, request.memory, ranks)

    def run(self) -> str:
        request, result = self.request, self.result
        if self.native and not request.weights_only:
            self.native.require_valid()
        outcome = self._resume_first()
        proofs = [f"{pluralize(request.steps, 'step')} ran soundly"]
        if not any(step.update_norm for step in result.steps):
            is_zero = not any(rate for rule in outcome.rules for rates in rule.rates[:-1] for rate in rates)
            why = "the learning rate is 0" if is_zero else "every update is too small to change a weight"
            proofs = [f"{pluralize(request.steps, 'step')} ran, but nothing was trained: {why} (verify --lr sets one)"]
        loaded_natively = outcome
        if request.expected:
            tolerance = expected_loss_tolerance(self.first) if request.tolerance is None else request.tolerance
            verdicts.require_expected(result.steps, request.expected, tolerance)
            proofs.append("the loss is as expected")
        if self.other is not None:
            theirs = self._compare_with(self.other, outcome)
            loaded_natively = theirs if self.native_number else outcome
            del theirs
            limit = " with a new optimizer, so only the weights are compared" if request.weights_only else ""
            proofs.append(f"{self.other.path} trains the same{limit}")
        if self.native and self.native_model:
            steps = result.native_steps
            self.native.require_same(self.native_model, loaded_natively, self.feed.batches, steps, self.report)
            proofs.append(f"{self.native.title} restores every tensor and trains the same")
        del loaded_natively
        if self.saved is not None:
            self._reload(self.saved, outcome)
            proofs.append(f"a save at step {result.saved_step} continues the same")
        return "; ".join(proofs)

    def _restore(
        self, checkpoint: Checkpoint, terms: RunSettings, report: Report, reference: Checkpoint | None
    ) -> Trainee:
        ready = load_model(checkpoint, terms, report)
        verdicts.require_consistent(ready.view, report)
        parameters = ready.task.model.named_parameters()
        trainable = [name for name, value in parameters if value.requires_grad and ready.trace.origins(name)]
        return Trainee(ready, update_rules(ready.view, trainable, terms.request, report, reference), self.ranks, report)

    def _resume_first(self) -> RunRecord:
        request, result, feed = self.request, self.result, self.feed
        began = time.perf_counter()
        trainee = self._restore(self.first, self.terms, self.report, self._reference_checkpoint())
        self.native_model = trainee.loaded if self.native_number == 0 else None
        result.load_seconds = time.perf_counter() - began
        count = sum(trainee.tensors[each.name].numel() for each in trainee.parameters)
        result.model = f"{trainee.task.description}, {count:,} trained values"
        result.optimizer = " and ".join(map(str, trainee.rules))
        result.data = feed.fill(trainee.task)
        self._choose_dropout(trainee)
        if has_narrow_weights(self.first):
            self.report.add("note", "arithmetic is in float32; values are rounded to their stored type after each step")
        if feed.eval_batches:
            result.eval_before = trainee.evaluate(feed.eval_batches)

        def after_step() -> None:
            if trainee.taken == 1 and feed.data:
                verdicts.require_near_recorded(result.steps[0], self.first, self.report)
            verdicts.require_stable_first_update(result.steps, trainee)
            if trainee.taken == request.save_step and (request.reload or request.save is not None):
                self._save(trainee)

        outcome = self._train(trainee, feed.batches, result.steps, after_step)
        if feed.eval_batches:
            result.eval_after = trainee.evaluate(feed.eval_batches)
        verdicts.require_finite_evaluation(result)
        return outcome

    def _reference_checkpoint(self) -> Checkpoint | None:
        """The other checkpoint, if it must supply part of the first one's update rule."""
        lacks_settings = not self.first.optimizers or any(
            not {"max_grad_norm", "schedule"} <= optimizer.rule.keys()
            or any(not {"lr", "weight_decay"} <= group.settings.keys() for group in optimizer.groups)
            for optimizer in self.first.optimizers
        )
        if self.other is not None and lacks_settings:
            # If it does not fit the model, that is reported later, when it is resumed itself.
            with suppress(ResumeFailedError):
                return load_model(self.other, self.terms, Report()).view
        return None

    def _choose_dropout(self, trainee: Trainee) -> None:
        if not (trainee.task.has_dropout and self.request.dropout):
            return
        counts = {len(stored_generators(each)) for each in (self.first, self.other) if each is not None}
        saved_ranks = min(counts)
        self.dropout = len(counts) == 1 and 0 < saved_ranks <= self.feed.rows and self.ranks.device.type == "cpu"
        if not self.dropout:
            self.report.add("assumed", "dropout is off, because no stored RNG state can reproduce its masks")
        elif self.parts > 1 and self.parts != saved_ranks:
            ranks = pluralize(saved_ranks, "rank")
            self.report.add("note", f"batches are cut as for the saved run's {ranks}, whose dropout masks they use")

    def _train(
        self, trainee: Trainee, batches: Sequence[Any], steps: list[Step], after_step: Callable[[], None] = lambda: None
    ) -> RunRecord:
        trainee.generators = stored_generators(trainee.loaded.source) if self.dropout else []
        updates = []
        for batch in batches:
            steps.append(trainee.step(batch, self.parts))
            verdicts.require_finite(steps[-1], trainee)
            after_step()
            updates.append({name: update.norm for name, update in trainee.updates.items()})
        verdicts.require_finite_state(trainee)
        weights = {name: value.detach() for name, value in trainee.tensors.items() if not name.endswith(BATCH_COUNTER)}
        if self.request.model is not None:
            # A factory may return the same model each time, which the next run then overwrites.
            weights = {name: value.clone() for name, value in weights.items()}
        values: dict[str, dict[str, Any]] = {WEIGHT: weights}
        for each in trainee.parameters:
            for slot, value in each.values().items():
                values.setdefault(WEIGHT if slot == "master" else slot, {})[each.name] = value
        counts = {each.name: each.step for each in trainee.parameters if each.kind not in UNCOUNTED}
        settings = {each.name: each.long_run_settings() for each in trainee.parameters}
        return RunRecord(trainee.loaded.view, list(trainee.rules), steps, values, counts, updates, settings)

    def _compare_with(self, other: Checkpoint, outcome: RunRecord) -> RunRecord:
        report = Report()
        try:
            trainee = self._restore(other, self.terms, report, _as_reference(outcome))
            trainee.first_step = self.feed.first_step
            self.native_model = trainee.loaded if self.native_number else self.native_model
            theirs = self._train(trainee, self.feed.batches, self.result.against_steps)
        except ResumeFailedError as failure:
            failure.reason = f"in {other.path}, {failure.reason}"
            raise
        finally:
            for kind, message in report.entries:
                if (kind, message) not in self.report.entries:
                    self.report.add(kind, f"for {other.path}: {message}")
        tolerance = comparison.tolerance_of(outcome.view, theirs.view, self.request.tolerance)
        comparison.require_same(outcome, theirs, tolerance, "the two checkpoints", same_start=True)
        if not self.request.weights_only:
            comparison.require_same_position(self.first, other, "the two checkpoints")
            comparison.require_same_extras(outcome.view, theirs.view, "the two checkpoints")
        return theirs

    def _save(self, trainee: Trainee) -> None:
        feed, machine = self.feed, socket.gethostname()
        state = snapshot(trainee, feed.rows, self.result.steps[-1].loss if feed.data else None)
        self.result.saved_step = state.trainer.step
        self.saved_state = replace(state, weights={}, optimizers=[])
        # Machines may share no disk, so the first rank of each writes a copy for the others there.
        writer = self.ranks.all_gather(machine).index(machine)
        path = None
        if self.ranks.rank == writer:
            scratch = locate(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckpttool-verify-")))
            kept = locate(self.request.save) if self.request.save is not None and self.ranks.rank == 0 else None
            path = write_save(state, kept, scratch, self.request, self.report)
            self.result.saved = None if kept is None else str(kept)
        path = self.ranks.all_gather(path)[writer]
        self.saved = locate(path) if path and self.request.reload else None

    def _reload(self, path: Location, outcome: RunRecord) -> None:
        done, what = self.request.save_step, "the uninterrupted run and the reloaded save"
        saved = pairing.with_facts_of(self.first, reopen(path, None, self.first, self.first.layout.vpp))
        if self.other is not None:
            saved = pairing.align_checkpoints(self.first, saved, Report())[1]
        # The schedule's shape, and settings that the source did not store, belong to the script that resumes.
        request = replace(self.request, weights_only=False, rates=())
        trainee = self._restore(saved, self.terms._replace(request=request), Report(), _as_reference(outcome))
        trainee.rules = [_continue_rule(rule, outcome.rules, done) for rule in trainee.rules]
        trainee.first_step = self.feed.first_step + done
        again = self._train(trainee, self.feed.batches[done:], self.result.reloaded_steps)
        # A format may add master weights, with which updates are no longer rounded; it may not lose them.
        had_masters = any(slot == "master" for *_, slot in outcome.view.slots())
        other = outcome.view if had_masters else again.view
        tolerance = comparison.tolerance_of(outcome.view, other, request.tolerance)
        comparison.require_same(outcome, again, tolerance, what, same_start=False)
        expected = self.saved_state.trainer
        # A format may derive the position from the step, which holds only for the run's own batch size.
        samples = expected.samples if expected.batch_size == self.feed.rows else None
        place = replace(self.saved_state, trainer=replace(expected, samples=samples), format="")
        comparison.require_same_position(place, saved, what)


def _continue_rule(reloaded: UpdateRule, rules: Sequence[UpdateRule], done: int) -> UpdateRule:
    """The uninterrupted run's rule and later rates for a reloaded optimizer, whose format may have regrouped it."""
    group_of = {n: (rule, i) for rule in rules for i, group in enumerate(rule.optimizer.groups) for n in group.params}
    places = [
        next((group_of[n] for n in group.params if n in group_of), (rules[0], 0)) for group in reloaded.optimizer.groups
    ]
    rates = [[rule.rates[step][i] for rule, i in places] for step in range(done, len(rules[0].rates))]
    return UpdateRule(replace(reloaded.optimizer, rule=places[0][0].optimizer.rule), rates)


def _as_reference(outcome: RunRecord) -> Checkpoint:
    return replace(outcome.view, optimizers=[rule.optimizer for rule in outcome.rules])
