"""Giving parameter names to the entries of optimizers that were saved by index.

Shapes can rule out a mapping but cannot prove it. So a mapping is accepted only if it fits a known parameter order,
and no other common order gives a different one.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    DamagedError,
    Optimizer,
    ReadRequest,
    Tensor,
    UsageError,
    locate,
    natural_order,
    shorten,
    unwrapped_names,
    walk,
)
from ckpttool.architectures import Order, has_lora, parameter_orders, parameters, saved_adapter_name, why_unknown

from .optimizers import with_entries_renamed

LORA_PART = re.compile(r"\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?=\.|$)")
DOES_NOT_FIT = "the entries do not fit the model's parameters"
_STORED = "the order of the state dict"
_UNIQUE_FIT = ", which the entries' shapes fit in only one way"
_GIVEN = "the order given by --param-order"
_LIKE_THE_WEIGHT = ("exp_avg_sq", "exp_avg", "momentum_buffer", "square_avg", "sum", "master", "state1")

Shape = tuple[int, ...]
EntryShapes = list[list[Shape | None]]
"""The shape of each entry of each group that has any; None for an entry with no state."""


class _Fit(NamedTuple):
    names: tuple[str, ...] | None
    """In index order. None if they can be chosen in several ways."""
    how: str


def name_entries(
    checkpoint: Checkpoint, request: ReadRequest, *, stored_order: bool = True, by_script: bool = True
) -> None:
    """Name the `#<index>` entries of every optimizer in place, and set `named_by` to how, or to why not.

    Call it once the weights, ties and config are set. `stored_order` says that `checkpoint.weights` is in the order of
    `state_dict()`; otherwise the order comes from the model's family. `by_script` says that a training script, which
    may sort its parameters, built the optimizer. Options `frozen` and `param_order` apply.
    """
    unnamed = [o for o in checkpoint.optimizers if o.groups and o.unnamed and len(o.unnamed) == len(o.params)]
    if not unnamed:
        return
    # The version in a config from elsewhere is not that of the run.
    facts = {key: value for key, value in request.facts.items() if key != "transformers_version"}
    model = Checkpoint(
        checkpoint.weights, checkpoint.ties, config={**checkpoint.config, **facts}, files=checkpoint.files
    )
    given = given_order(model, request.options)
    if given:
        orders = [Order([name for group in given for name in group], _GIVEN)]
    else:
        orders = [Order(parameters(model), _STORED)] if stored_order else parameter_orders(model)
    alternatives = (
        [alternative for order in orders for alternative in _alternative_orders(order)]
        if by_script and not given
        else []
    )
    if stored_order and not given and orders[0].names == sorted(orders[0].names):
        # A state dict that has been through safetensors is sorted, whatever order the model had.
        alternatives += parameter_orders(model)
    frozen = matching_weights(model, request.options, "frozen")
    suffix = ", without what --frozen names" if frozen else ""
    orders, alternatives = (
        [o._replace(names=[name for name in o.names if name not in frozen], source=o.source + suffix) for o in each]
        for each in (orders, alternatives)
    )
    shapes = {name: tensor.shape for name, tensor in model.weights.items()}
    fits = [_only_fit(o, orders, alternatives, shapes) if orders else _Fit(None, why_unknown(model)) for o in unnamed]
    claims = Counter(name for fit in fits for name in fit.names or ())
    for optimizer, (names, how) in zip(unnamed, fits, strict=True):
        if (given or frozen) and how.startswith(DOES_NOT_FIT):
            raise UsageError(how, remedy="Check --frozen and --param-order against the training script.")
        contested = any(claims[name] > 1 for name in names or ())
        optimizer.named_by = "several optimizers fit the same parameters" if contested else how
        if names and not contested:
            optimizer.names_assumed = True
            _rename(optimizer, names, checkpoint)


def given_order(checkpoint: Checkpoint, options: Mapping[str, Any]) -> list[list[str]]:
    """The file of --param-order, in this checkpoint's names: one list, or one for each group. Empty if not given."""
    if "param_order" not in options:
        return []
    path = locate(options["param_order"])
    remedy = "List the names of model.named_parameters(), one on each line, or as JSON, with a list for each group."
    try:
        text = path.read_text()
        listed = json.loads(text) if text.lstrip().startswith("[") else text.split()
    except (DamagedError, ValueError, RecursionError) as error:
        raise UsageError(f"--param-order cannot be read: {error}", remedy=remedy) from None
    groups = listed if all(isinstance(group, list) for group in listed) else [listed]
    names = [name for group in groups for name in group]
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError("expected a list of parameter names", file=path, remedy=remedy)
    known = checkpoint.with_aliases()
    ours = {
        name: name if name in known else plain if plain in known else saved_adapter_name(plain)
        for name, plain in unwrapped_names(dict.fromkeys(names)).items()
    }
    # A saved adapter lacks the frozen model that `named_parameters()` lists around it.
    is_adapter = has_lora(known)
    if absent := [name for name in names if ours[name] not in known and (".lora_" in name or not is_adapter)]:
        raise UsageError(
            f"the model has no {shorten(absent)}", file=path, remedy=f"Its names are like {shorten(known)}."
        )
    owners = [[checkpoint.ties.get(ours[n], ours[n]) for n in group if ours[n] in known] for group in groups]
    if twice := [name for name, times in Counter(n for group in owners for n in set(group)).items() if times > 1]:
        raise UsageError(f"{shorten(twice)} is in two groups", file=path, remedy=remedy)
    return [list(dict.fromkeys(group)) for group in owners]


def matching_weights(checkpoint: Checkpoint, options: Mapping[str, Any], option: str) -> set[str]:
    """The weights that an option such as --frozen names, by a glob or by the name of a module above them."""
    found = set()
    for pattern in options.get(option, ()):
        names = [n for n in checkpoint.with_aliases() if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not names:
            remedy = f"The names are like {shorten(checkpoint.weights)}."
            raise UsageError(f"--{option} {pattern} matches no weight", remedy=remedy)
        found |= {checkpoint.ties.get(name, name) for name in names}
    return found


def parameter_shape(slots: Mapping[str, Any]) -> Shape | None:
    """The shape of an entry's parameter, where its slots reveal it."""
    # bitsandbytes nests its moments in a dict.
    shapes = {path[-1]: node.shape for path, node in walk(slots) if isinstance(node, Tensor) and len(path) <= 2}
    if {"exp_avg_sq_row", "exp_avg_sq_col"} <= shapes.keys():
        return shapes["exp_avg_sq_row"] + shapes["exp_avg_sq_col"][-1:]
    if {"row_var", "col_var"} <= shapes.keys():
        return shapes["row_var"][:-1] + shapes["col_var"][-1:]
    if known := [slot for slot in _LIKE_THE_WEIGHT if slot in shapes]:
        return shapes[known[0]]
    others = {shape for shape in shapes.values() if shape}
    return others.pop() if len(others) == 1 else None


def _alternative_orders(order: Order) -> list[Order]:
    """The other orders that scripts use. minGPT, for one, sorts its parameters by name."""
    return [
        Order(sorted(order.names), "the order of their names"),
        Order(sorted(order.names, key=natural_order), "the order of their names"),
        Order(order.names[::-1], f"the reverse of {order.source}"),
    ]


def _only_fit(
    optimizer: Optimizer, orders: list[Order], alternatives: list[Order], shapes: Mapping[str, Shape]
) -> _Fit:
    """The one mapping that fits. One that omits parameters counts only if no other choice of them fits.

    `alternatives` never supply the names. They only reject a mapping, by fitting with different names.
    """
    wanted = [
        [parameter_shape(optimizer.state.get(name, {})) for name in g.params] for g in optimizer.groups if g.params
    ]
    searches: tuple[Callable[[Order, EntryShapes, Mapping[str, Shape]], Iterator[_Fit]], ...] = (
        _whole_fits,
        _partial_fits,
    )
    count, available = len(optimizer.params), len(orders[0].names)
    for search in searches:
        fits, others = (
            [fit for order in each for fit in search(order, wanted, shapes)] for each in (orders, alternatives)
        )
        if not fits and others and search is _whole_fits:
            return _Fit(None, f"{DOES_NOT_FIT} in {orders[0].source}, but do in {others[0].how}")
        if fits:
            conflict = next((fit for fit in (*fits, *others) if fit.names != fits[0].names), None)
            if fits[0].names and not conflict:
                return fits[0]
            if count < available and not (conflict and conflict in others and fits[0].names):
                return _Fit(None, f"it covers {count} of {available} parameters, and the files do not say which")
            ways = f": {fits[0].how}; or {conflict.how}" if conflict else ""
            return _Fit(None, f"its groups fit the parameters in more than one way{ways}".replace(_UNIQUE_FIT, ""))
    return _Fit(None, f"{DOES_NOT_FIT}: {count} entries were tried on {available} parameters in {orders[0].source}")


def _groupings(order: Order, count: int, shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Sequence[list[str]]]]:
    """The usual ways to divide parameters among `count` groups."""
    names = order.names
    if count == 1:
        yield "", [names]
        if order.frozen:
            yield "", [[name for name in names if name not in order.frozen]]
    elif count == 2:
        by_rank = [n for n in names if len(shapes[n]) >= 2], [n for n in names if len(shapes[n]) < 2]
        rules = [("Trainer's weight-decay rule", order.trainer_groups()), ("number of dimensions", by_rank)]
        if order.frozen:
            rules.append((rules[0][0], order._replace(frozen=frozenset()).trainer_groups()))
        for rule, groups in rules:
            yield f", grouped by {rule}", groups
            yield f", grouped by {rule}", groups[::-1]


def _whole_fits(order: Order, wanted: EntryShapes, shapes: Mapping[str, Shape]) -> Iterator[_Fit]:
    divisions = list(_groupings(order, len(wanted), shapes))
    if order.source.startswith(_GIVEN) and len(order.names) == sum(map(len, wanted)):
        remaining = iter(order.names)
        divisions.append(("", [list(islice(remaining, len(group))) for group in wanted]))
    for rule, groups in divisions:
        if all(
            len(names) == len(group) and _first_match(group, names, shapes)
            for names, group in zip(groups, wanted, strict=True)
        ):
            yield _Fit(tuple(name for names in groups for name in names), order.source + rule)


def _partial_fits(order: Order, wanted: EntryShapes, shapes: Mapping[str, Shape]) -> Iterator[_Fit]:
    """Match each group to a subsequence of the order. The match is unique if the earliest and latest are equal."""
    chosen: list[str] = []
    forced = True
    for group in wanted:
        earliest, latest = (
            _first_match(group, order.names, shapes),
            _first_match(group[::-1], order.names[::-1], shapes),
        )
        if not earliest:
            return
        forced &= earliest == latest[::-1]
        chosen += earliest
    if len(chosen) <= len(order.names) and (not forced or len(set(chosen)) == len(chosen)):
        yield _Fit(tuple(chosen) if forced else None, order.source + _UNIQUE_FIT)


def _first_match(group: list[Shape | None], names: list[str], shapes: Mapping[str, Shape]) -> list[str]:
    """The first names, in order, that have these shapes; nothing if there are not enough."""
    remaining = iter(names)
    found = [next((name for name in remaining if shape in (None, shapes[name])), None) for shape in group]
    return [] if None in found else [name for name in found if name is not None]


def _rename(optimizer: Optimizer, names: Sequence[str], checkpoint: Checkpoint) -> None:
    new = dict(zip(optimizer.params, names, strict=True))
    renamed = with_entries_renamed(optimizer, new)
    optimizer.groups, optimizer.state = renamed.groups, renamed.state
    if len(checkpoint.optimizers) == 1:
        for number, copies in enumerate(checkpoint.replicas):
            entry, _, slot = copies.key.removeprefix("optim/").rpartition("/")
            if entry in new:
                checkpoint.replicas[number] = copies._replace(key=f"optim/{new[entry]}/{slot}")
