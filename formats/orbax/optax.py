"""optax's state in PyTorch's terms. The files name no class, so a state is known by its fields."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpttool.adapter import Group, Optimizer, Tensor

from .trees import Path, Tree, count, leaves, number, shared_length


class _State(NamedTuple):
    kind: str | None
    slots: dict[str, str]
    """PyTorch's name for each field. One that means something else in PyTorch keeps its own."""


_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_STATES = {
    # LAMB, Yogi, AdaBelief and others have Adam's fields, so the kind stays open.
    "count mu nu": _State(None, _MOMENTS),
    # This maximum is taken after the bias correction, and PyTorch's before it.
    "count mu nu nu_max": _State(None, {**_MOMENTS, "nu_max": "nu_max"}),
    "count mu": _State(None, {"mu": "exp_avg"}),
    "count v v_col v_row": _State("adafactor", {field: field for field in ("v_row", "v_col", "v")}),
    "trace": _State(None, {"trace": "momentum_buffer"}),
    "nu": _State(None, {"nu": "square_avg"}),
    "mu nu": _State(None, {"mu": "grad_avg", "nu": "square_avg"}),
    "sum_of_squares": _State(None, {"sum_of_squares": "sum"}),
    "e_g e_x": _State("adadelta", {"e_g": "square_avg", "e_x": "acc_delta"}),
}
_ADAMAX = _State("adamax", {"mu": "exp_avg", "nu": "exp_inf"})
_KEY = re.compile(r"(.+_)?(opt|optim|optimizer|param(?=_states))(?P<state>_?states?)?")
_STATE_FIELD = re.compile(r"[0-9]+|count|trace|inner_.*")


def is_optimizer_key(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def _fields(node: Tree) -> str:
    return " ".join(sorted(node))


def is_state(key: str, node: Any) -> bool:
    """Whether this entry of a saved tree holds an optimizer's state and nothing else."""
    if not isinstance(node, dict) or any(name in node for name in ("opt_state", "params", "model", "target")):
        return False
    # A layer may be called `opt` too, and a running average may have a `count` and a `mu`.
    if (named := _KEY.fullmatch(key)) and (named["state"] or any(map(_STATE_FIELD.fullmatch, node))):
        return True
    if "count" in node and _fields(node) in _STATES:
        return any(isinstance(child, dict) for child in node.values())
    links = [link for link in node.values() if isinstance(link, Tensor) or link]
    is_chain = all(map(str.isdigit, node)) and any(is_state("", link) for link in links)
    return is_chain and all(isinstance(link, dict) and (is_state("", link) or "count" in link) for link in links)


class Parameters:
    """Finds the weights that a tree of slots mirrors."""

    def __init__(self, weights: Mapping[Path, Tensor], names: Mapping[Path, str]) -> None:
        self._weights, self._names = weights, names
        self._roots: dict[Path, list[Path]] = defaultdict(list)
        for path in weights:
            for cut in range(len(path) + 1):
                self._roots[path[cut:]].append(path[:cut])
        self._unnamed: dict[Path, str] = {}

    def mirrors(self, slots: Mapping[Path, Any]) -> bool:
        return bool(slots) and () not in slots and all(path in self._roots for path in slots)

    def names(self, slots: Mapping[Path, Tensor], owner: Path) -> list[str]:
        """Of two models with the same paths, the one with the slots' shapes wins, and then the one nearer `owner`."""
        paths, shapes = Counter[Path](), Counter[Path]()
        for path, slot in slots.items():
            for root in self._roots.get(path, ()):
                paths[root] += 1
                shapes[root] += self._weights[root + path].shape == slot.shape
        scores = {root: (paths[root], shapes[root], shared_length(root, owner)) for root in paths}
        best = max(scores.values(), default=None)
        roots = [root for root, score in scores.items() if score == best]
        if len(roots) == 1 or not self._weights:
            return [self._names.get(roots[0] + path if roots else path, ".".join(path)) for path in slots]
        return [self._unnamed.setdefault(owner + path, f"#{len(self._unnamed)}") for path in slots]


class StateReader:
    """The optimizers in one `opt_state`, and in `rest` whatever in it is no slot, by path."""

    def __init__(self, root: Path, node: Tree, parameters: Parameters, assumed: object) -> None:
        self.root, self.parameters, self.assumed = root, parameters, assumed
        self.rest: dict[Path, Any] = {}
        self.skips_steps = False
        self._parts: list[_Part] = [_Part({})]
        self._visit(node, root, self._parts[0], is_last=False)
        self.optimizers = [part.optimizer() for part in self._parts if part.state or len(self._parts) == 1]

    def _visit(self, node: Any, path: Path, part: _Part, is_last: bool) -> None:
        if not isinstance(node, dict):
            self.rest.update(leaves(node, path))
            return
        known = _STATES.get(_fields(node))
        if known and "nu" in node and "count" in node and self.assumed == "adamax":
            known = _ADAMAX
        if "trace" in node and (is_last or part.state):
            # After the learning rate or another transform, it averages updates and not gradients.
            known = _State(None, {"trace": "trace"})
        if known:
            part.kinds.append(known.kind)
        if (step := count(node.get("count", node.get("gradient_step")))) is not None:
            part.counts.append((not known, step))
        self.skips_steps |= "mini_step" in node or "total_notfinite" in node
        for field, child in node.items():
            below, slots = (*path, field), dict(leaves(child)) if not field.isdigit() else {}
            is_slot = all(isinstance(slot, Tensor) for slot in slots.values())
            if field == "hyperparams" and isinstance(child, dict):
                part.settings |= {key: value for key in child if (value := number(child[key])) is not None}
                self.rest.update(leaves(child, below))
            elif field == "inner_states" and isinstance(child, dict):
                for label, inner in child.items():
                    self._parts.append(_Part(dict(part.settings)))
                    self._visit(inner, (*below, label), self._parts[-1], is_last=False)
            elif field == "acc_grads" and count(node.get("mini_step")) == 0:
                # Between two updates these are zero.
                self.rest.update(leaves(child, below))
            elif is_slot and ((known and field in known.slots) or self.parameters.mirrors(slots)):
                slot = known.slots[field] if known and field in known.slots else field
                part.kinds += [] if known and field in known.slots else [None]
                for name, tensor in zip(self.parameters.names(slots, self.root), slots.values(), strict=True):
                    entry = part.state.setdefault(name, {})
                    entry[".".join(below[len(self.root) :]) if slot in entry else slot] = tensor
            else:
                self._visit(child, below, part, is_last=len(node) > 1 and field == str(len(node) - 1))


class _Part:
    """One optimizer. `optax.partition` has one for each label."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.state: dict[str, dict[str, Any]] = {}
        self.kinds: list[str | None] = []
        self.counts: list[tuple[bool, int]] = []

    def optimizer(self) -> Optimizer:
        settings = {"lr" if key == "learning_rate" else key: value for key, value in self.settings.items()}
        if settings.keys() >= {"b1", "b2"}:
            settings["betas"] = settings.pop("b1"), settings.pop("b2")
        if settings.get("eps_root") == 0:
            del settings["eps_root"]
        kind = self.kinds[0] if len(self.kinds) == 1 else None
        if "momentum" in settings and {slot for entry in self.state.values() for slot in entry} == {"momentum_buffer"}:
            kind = "sgd"
        # The moments' own count comes before a schedule's or a wrapper's.
        step = min(self.counts, key=lambda found: found[0])[1] if self.counts else None
        is_named = not any(name.startswith("#") for name in self.state)
        named_by = "their paths in the tree" if is_named else "no single model in the tree has their paths"
        groups = [Group(list(self.state), settings)] if self.state else []
        return Optimizer(kind, groups, self.state, step, named_by=named_by)
