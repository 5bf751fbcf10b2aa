"""`convert` and `reshard`: open the source, apply the transforms, lay out the target's files, and copy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .. import faults, registry
from ..checkpoint.checkpoint import Checkpoint, Layout
from ..collector import paused_collector
from ..engine.jobs import Check
from ..engine.location import Location, PathLike, locate
from ..engine.output import OutputFile
from ..engine.runner import Progress, Resources
from ..errors import UsageError
from ..format import WriteRequest
from ..report import Entry, Report, SameLosses
from ..tensors import dtypes
from ..tensors.build import sources_of
from ..tensors.tensor import Tensor
from ..transforms import Transform, apply_transforms
from ..transforms.casting import Cast, CastState, widens
from ..transforms.loader_names import adapter_names, loader_names
from ..transforms.naming import HeldModel, Unwrap, name_transforms
from ..transforms.parts import require_main_model
from ..transforms.selection import OnlyModel, Select, WeightsOnly
from ..transforms.target import AddModelFiles, FitToTarget, keeps_files
from .config_folder import config_file, saved_with_config
from .divergence import copy_checks
from .edits import model_edits, quantization, real_weights, report_new_config, require_config_placed, value_edits
from .facts import require_used
from .integrity import replica_checks
from .opening import Openable, Opened, adopt, open_model, open_sound
from .source_report import report_source
from .target import by_extension, default_target, layout_to_write, require_supported
from .writing import Plan, execute, written_json


class Conversion(NamedTuple):
    """What was written or, after a dry run, what would be."""

    source: str
    source_format: str
    destination: str
    format: str
    layout: Layout
    files: dict[str, int]
    """Sizes by name."""
    report: list[Entry]
    dry_run: bool
    pending: list[str]
    """After a dry run, the checks that need values and so have not run."""

    def to_json(self) -> dict[str, Any]:
        return {
            "schema_version": 1,
            **self._asdict(),
            "layout": self.layout.to_json(),
            **written_json(self.files, self.report),
        }


def convert(
    source: Openable,
    destination: PathLike,
    *,
    to: str | None = None,
    with_state: bool | None = None,
    weights_only: bool = False,
    dtype: Any = None,
    state_dtype: Any = None,
    set: Mapping[str, Any] | None = None,
    reset_optimizer: bool = False,
    resize_vocab: int | None = None,
    layers: str | Iterable[int] | None = None,
    merge_lora: bool = False,
    base: Openable | None = None,
    adapter_config: PathLike | None = None,
    dequantize: bool = False,
    quantize: str | None = None,
    names: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    unwrap: bool = False,
    layout: Layout | None = None,
    template: PathLike | None = None,
    source_format: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    assume: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    force: bool = False,
    allow_loss: bool = False,
    check: bool = False,
    verify: bool = False,
    native: bool = False,
    model: str | Callable[..., Any] | None = None,
    sync: bool = True,
    resume: bool = False,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    cluster: str | None = None,
    transforms: Sequence[Transform] = (),
    **options: Any,
) -> Conversion:
    """Write a path, or a checkpoint in hand, in another format. The arguments are the flags of `ckpttool convert`.

    With neither `with_state` nor `weights_only`, the target format decides whether training state is written.
    With a `layout` this is `reshard`. `transforms` come before those that the flags ask for.
    """
    resources, report = Resources(jobs, memory, progress, cluster), Report(allow_loss)
    target_path, options = locate(str(destination)), registry.given_options(options)
    quantize = quantize and quantize.lower()
    if weights_only or merge_lora or quantize:
        if with_state:
            message = "--weights-only, --merge-lora and --quantize write no training state"
            raise UsageError(message, remedy="Leave out --with-state.")
        with_state = False
    dtype, state_dtype = (given if given is None else dtypes.parse(given).name for given in (dtype, state_dtype))
    named = registry.get(to) if to else by_extension(target_path) if layout is None else None
    wants_state = (named is None or named.state == "by default") if with_state is None else with_state
    opened = (open_sound if wants_state else open_model)(source, source_format, config, assume, options)
    changes = model_edits(reset_optimizer, resize_vocab, layers)
    is_plain_edit = (changes or set) and not (layout and layout.known()) and with_state is not False
    if is_plain_edit and not (named or by_extension(target_path)) and opened.adapter.can_write:
        named, layout = opened.adapter, Layout()
        with_state = with_state or (named.state == "on request" and opened.checkpoint.has_state) or None
    target = named or default_target(opened, target_path, layout, with_state)
    require_supported(target, with_state, template is not None, names, options)
    if native:
        from .verification.request import require_native_loader

        require_native_loader(target, target_path)
    state = target.state == "by default" if with_state is None else with_state
    target_layout = layout_to_write(opened, target, layout)
    report_source(opened, target, report, with_state=state, selects=bool(include or exclude))
    if opened.damage and dtype and widens(opened.checkpoint, dtype):
        report.lose(
            "the source's training state is damaged, so --dtype must widen the 16-bit weights instead of taking any "
            "float32 master weights"
        )
    template_path, config_path = None if template is None else locate(template), config_file(config)
    if quantize in target.quantizations:
        options["quantize"] = quantize
    request = WriteRequest(
        target_path.name, target_layout, state, report, options, template_path, layout is not None, unwrap, dtype=dtype
    )
    request.require_dtype(target.weight_dtypes, target.name)

    asked = {"--merge-lora": merge_lora, "--quantize": quantize, "--dequantize": dequantize, "--names": names}
    asked |= {"--include": bool(include), "--exclude": bool(exclude), "--rename": bool(rename), "--unwrap": unwrap}
    for flag in (flag for flag, given in asked.items() if given and opened.checkpoint.parts):
        require_main_model(opened.checkpoint, flag, report)
    steps = [*transforms, Unwrap()] if unwrap else [*transforms]
    steps += real_weights(
        opened.checkpoint,
        dequantize,
        merge_lora,
        base,
        adapter_config,
        unrounded=bool(dtype),
        keeps_parts="parts" in target.keeps,
    )
    if include or exclude:
        steps.append(Select(include, exclude, state))
    if reset_optimizer and not state:
        raise UsageError("--reset-optimizer is for an output with training state", remedy="Pass --with-state.")
    if changes := [*changes, *value_edits(set, target, state, target_path.name, options)]:
        steps += changes if state else [OnlyModel(), *changes]
    is_for_the_script = state or target.is_container or target.loads == "live" or target.name == opened.adapter.name
    if not (is_for_the_script or rename or opened.adapter.is_model_folder):
        steps.append(HeldModel())
    edits = len(steps)
    if dtype:
        steps.append(Cast(dtype, trains_masters=state and "masters" in target.keeps, format=target.name))
    if not state:
        steps.append(WeightsOnly())
    elif state_dtype:
        steps.append(CastState(state_dtype))
    if config_path and keeps_files(target, state):
        steps.append(AddModelFiles(config_path))
    steps += adapter_names(target)
    steps += [FitToTarget(target.name, state, not (names or target.is_container)), *name_transforms(names, rename)]
    # For a model that has transformers' names already, --names asks a container for the saved ones.
    if not (names and target.is_container and opened.checkpoint.naming is None) or "transformers" in options:
        steps += loader_names(target, state, options)
    steps += quantization(quantize, target)
    others = [other for step in steps for other in step.inputs]
    request = request._replace(saved_with_config=partial(saved_with_config, [opened.checkpoint, *others], config_path))

    @paused_collector()
    def plan_write(
        source: Checkpoint, report: Report, first: Sequence[Transform] = steps[:edits]
    ) -> tuple[Checkpoint, Checkpoint, list[OutputFile]]:
        selection = apply_transforms(source, first, report)
        checkpoint = apply_transforms(selection, steps[edits:], report)
        with faults.attribute_errors(opened.path):
            checkpoint = target.prepare(checkpoint, request._replace(report=report))
            return selection, checkpoint, target.lay_out(checkpoint, request._replace(report=report))

    selection, checkpoint, files = plan_write(opened.checkpoint, report)
    # A fact that only prevents a loss is of use too, so planning without it allows no more losses than these.
    require_used(opened.checkpoint, files, lambda other: plan_write(other, SameLosses(report))[2], target.name, state)
    if set:
        require_config_placed(steps[:edits], files, lambda s: plan_write(opened.checkpoint, Report(True), s)[2], report)
    if changes and (state or not (target.is_model_folder or target.state == "never")):
        report_new_config(opened.checkpoint, selection, report)
    given = None if isinstance(source, Mapping) else locate(source)
    inputs = [opened._replace(checkpoint=replace(opened.checkpoint, replicas=checkpoint.replicas))]
    inputs += _other_inputs(opened.checkpoint, steps, files) if transforms or others or not given else []
    checks: list[Check] = []
    for each in inputs:
        with faults.attribute_errors(each.path):
            checks += [*replica_checks(each.checkpoint), *each.adapter.integrity(each.checkpoint)]
    sources, intent = [each.checkpoint for each in inputs], repr((steps, target_layout, sorted(options.items())))
    plan = Plan(sources, files, [*checks, *copy_checks(selection, dtype)], target_path, intent, given)
    if dry_run:
        plan.require_writable(force)
    else:
        hooks: list[Callable[[Location], None]] = []
        if check:
            from .rereading import Reread

            hooks.append(Reread(plan, target, request, resources))
        if verify or native:
            from .verification.hook import ResumeCheck

            hooks.append(ResumeCheck(opened.checkpoint, steps, target.name, request, model, native))
        execute(plan, report, resources, force=force, sync=sync, resume=resume, before_commit=hooks)
    pending = _pending(steps, sources, checks) if dry_run else []
    where = (str(opened.path), opened.adapter.name, str(target_path), target.name)
    return Conversion(*where, target.written_layout(target_layout), plan.sizes(), report.entries, dry_run, pending)


def reshard(
    source: Openable,
    destination: PathLike,
    *,
    dp: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    vpp: int | None = None,
    ep: int | None = None,
    zero: int | None = None,
    **arguments: Any,
) -> Conversion:
    """Write `source` for other degrees of parallelism, keeping its format and each degree that is not given.

    It takes all the arguments of `convert`.
    """
    return convert(source, destination, layout=Layout(dp, tp, pp, vpp, ep, zero), **arguments)


def _other_inputs(source: Checkpoint, transforms: Sequence[Transform], files: Sequence[OutputFile]) -> Iterator[Opened]:
    """The other checkpoints that the transforms or the output read, each with the replicas that are used."""
    read = sources_of(segment for file in files for segment in file.segments if isinstance(segment, Tensor))
    opened = (file.checkpoint for file in sorted(read, key=str) if file.checkpoint)
    mixed_in = (other for other in opened if other.checksums is not source.checksums)
    for other in dict.fromkeys([*(other for transform in transforms for other in transform.inputs), *mixed_in]):
        replicas = [copies for copies in other.replicas if read & sources_of(copy for _, copy in copies.copies)]
        yield adopt(replace(other, replicas=replicas), {})


def _pending(transforms: Sequence[Transform], inputs: Sequence[Checkpoint], planned: Sequence[Check]) -> list[str]:
    checks = dict.fromkeys((check for transform in transforms for check in transform.pending), True)
    replicas = sum(len(source.replicas) for source in inputs)
    checks["replicas and tied copies are equal"] = replicas > 0
    checks["stored checksums match"] = any(source.checksums for source in inputs) or len(planned) > replicas
    return [what for what, applies in checks.items() if applies]
