"""A checkpoint as every format sees it: whole weights by name, optimizers by parameter name, and trainer state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from .. import faults
from ..errors import UsageError, missing_fact
from ..findings import Finding, Rule
from ..tensors import dtypes
from ..tensors.build import sources_of
from ..tensors.inert import walk
from ..tensors.source import Source
from ..tensors.tensor import Tensor
from .facts import Facts, is_about_model
from .layout import Layout as Layout
from .optimizers import kinds
from .optimizers.masters import from_remainder

RuleKey = Literal[
    "eps_before_correction", "momentum_scale", "decay_assumed", "assumed_betas", "master_slot", "decays_only_matrices",
    "loss_factor", "max_grad_norm", "schedule", "extra_steps", "saves_no_history", "per_element_settings",
]  # fmt: skip


class Group(NamedTuple):
    """Parameters in the optimizer's own order, and their settings under PyTorch's names (`lr`, `betas`, `eps`, ...)."""

    params: list[str]
    settings: dict[str, Any]


@dataclass(eq=False, repr=False)
class Optimizer:
    kind: str | None = None
    """`adam` (decay added to the gradient), `adamw` (decoupled), `sgd`, `adagrad`, `rmsprop`, ...; None if unknown."""
    groups: list[Group] = field(default_factory=list)
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Slots by parameter name, or by `#<index>` where no name is provable: PyTorch's slot names, plus `master`.

    A slot shaped like its weight follows it through every transform. Others, such as `step`, are scalars or trees.
    `master_remainder` is a master stored as the low bits that its bfloat16 weight lacks.
    """
    step: int | None = None
    """The count that bias correction uses."""
    rule: dict[RuleKey, Any] = field(default_factory=dict)
    """What PyTorch's settings cannot say about the update; docs/adapters.md explains the keys."""
    named_by: str | None = None
    """How entries got their names, or why they have none."""
    names_assumed: bool = False
    """The names rest on an order of parameters that the files cannot confirm."""

    @property
    def params(self) -> list[str]:
        """The members of all groups, in the optimizer's own order."""
        return [name for group in self.groups for name in group.params]

    @property
    def unnamed(self) -> list[str]:
        return [name for name in dict.fromkeys([*self.params, *self.state]) if name.startswith("#")]

    def editable(self) -> Optimizer:
        """A copy whose slots can be replaced without changing this one's."""
        return replace(self, state={name: dict(slots) for name, slots in self.state.items()})

    def settings_of(self) -> dict[str, dict[str, Any]]:
        return {name: group.settings for group in self.groups for name in group.params}

    def recognised_kind(self) -> str | None:
        """The kind that the slots and settings show, if they are in PyTorch's terms."""
        return kinds.recognise(self.slot_names(), [group.settings for group in self.groups])

    def presumed_kind(self) -> str | None:
        """The kind. If too little is stored to tell, `adamw` or `sgd` where the stored state is consistent with it."""
        return self.kind or kinds.presume(self.slot_names(), [group.settings for group in self.groups])

    def slot_names(self) -> set[str]:
        """A slot that is a tree of tensors, as a quantized moment is, is not what its name means to PyTorch."""
        return {
            f"{slot} (nested)" if any(tensors_inside(value)) and slot != "step" else slot
            for slots in self.state.values()
            for slot, value in slots.items()
            if value is not None
        }


def tensors_inside(slot: object) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a slot that is a dict, a list or an object, each with its dotted path."""
    if not isinstance(slot, Tensor | int | float):
        yield from ((".".join(map(str, path)), node) for path, node in walk(slot) if isinstance(node, Tensor))


@dataclass(eq=False, repr=False)
class TrainerState:
    """Unknown is None, never 0."""

    step: int | None = None
    """Finished optimizer updates."""
    epoch: float | None = None
    """Finished epochs."""
    samples: int | None = None
    """The data position: samples consumed by all ranks together."""
    batch_size: int | None = None
    """Samples per update, over all ranks."""
    batches: float | None = None
    """The data position in global batches, from a loader that reads in order but does not store its batch size."""
    learning_rate: float | None = None
    loss: float | None = None
    """The last training loss that was recorded."""
    best_loss: float | None = None
    loss_scale: float | None = None
    scheduler: dict[str, Any] | None = None
    """The scheduler's own state. PyTorch's schedulers have `last_epoch`."""
    rng: list[Any] = field(default_factory=list)
    """One tree per rank, in the source framework's terms."""

    def known(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and value != []}


class Replicas(NamedTuple):
    """Stored copies of all or part of the tensor with this flat `key`, each with a label such as `rank 1`.

    The checkpoint uses the first. They are compared whenever the tensor is written or validated.
    """

    key: str
    copies: list[tuple[str, Tensor]]
    rule: Rule = faults.REPLICAS_DIFFER


class Checksum(NamedTuple):
    """The CRC-32 of a byte range, which is checked whenever any of the range is copied."""

    source: Source
    start: int
    stop: int
    crc32: int


class Packed(NamedTuple):
    """The stored form of a weight that `Checkpoint.weights` shows densified or dequantized."""

    kind: str
    tree: Any
    only_for: str | None = None
    """The one format that can store it."""


class ModelPart(NamedTuple):
    """A further model in a model's folder: a pipeline's component, a named adapter, or a variant of the weights."""

    model: Checkpoint
    folder: str
    """Its path in the whole's folder. The whole's `files` hold its config and other files."""
    stored: dict[str, Tensor]
    """Its weight files as bytes, by their paths in the whole's folder."""


@dataclass(eq=False, repr=False)
class Checkpoint(Mapping[str, Tensor]):
    """Metadata and lazy tensors; as a mapping, the weights under each of their names.

    Transforms return a new checkpoint and leave this one as it is.
    """

    weights: dict[str, Tensor] = field(default_factory=dict)
    """Whole, logical tensors. A tied one is here once, under the name that owns it."""
    ties: dict[str, str] = field(default_factory=dict)
    """Alias to owner."""
    optimizers: list[Optimizer] = field(default_factory=list)
    trainer: TrainerState = field(default_factory=TrainerState)
    layout: Layout = field(default_factory=Layout)
    config: dict[str, Any] = field(default_factory=dict)
    """What is known of the model, under the keys of a Hugging Face `config.json`."""
    naming: str | None = None
    """The scheme that names and arranges the weights, if it is not the architecture's own."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Other named tensors, such as an EMA copy of the model."""
    files: dict[str, Tensor] = field(default_factory=dict)
    """Files that travel with the model, such as a tokenizer, as bytes by relative path."""
    packed: dict[str, Packed] = field(default_factory=dict)
    native: dict[str, Any] = field(default_factory=dict)
    """By format name, a tree of everything else, so that writing that format again loses nothing."""
    replicas: list[Replicas] = field(default_factory=list)
    checksums: list[Checksum] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """What reading noticed. With an error among them the checkpoint can be validated but not converted."""
    details: dict[str, Any] = field(default_factory=dict)
    """More for `inspect` to show, as JSON data. Nothing else reads it."""
    format: str = ""
    path: str = ""
    facts: Facts = field(default_factory=Facts)
    """What is known of the run, such as `padded_vocab_size`. None of it belongs in a `config.json`."""
    variant: str | None = None
    """Which of its format's ways of storing it the files use, where that decides how it can be resumed."""
    wrapper_prefix: str = ""
    """What the reader took off the front of the stored names, such as `module.`."""
    is_edited: bool = False
    """The model was changed after it was read, so where `native` describes it, `config` is right."""
    missing_optimizer: str | None = None
    """The path of optimizer state that the run had, but that was deleted."""
    unread_beside: Sequence[str] = ()
    """The files of the same save that lie beside its path, and that the reader left alone."""
    widened: frozenset[str] = frozenset()
    """The weights that its format gives in float32 whatever the model's type, which is then no difference."""
    files_are_rebuilt: bool = False
    """The format stores what `files` mean and not their bytes, so they differ from the ones that it was made from."""
    is_numbered_freely: bool = False
    """The script chose the number in its name, which may be an epoch or a loop's index and not the step."""
    parts: dict[str, ModelPart] = field(default_factory=dict)
    """The models besides `weights` that make up the whole, by the names that --part takes."""
    weight_file: str | None = None
    """The name under which its library looks for the weights, where the config does not tell."""

    def __repr__(self) -> str:
        return f"Checkpoint({self.format}, {self.path!r}, {len(self.weights)} weights, step {self.trainer.step})"

    def __getitem__(self, name: str) -> Tensor:
        """A weight by its name or alias, or any tensor by its flat key."""
        owner = self.ties.get(name, name)
        return self.weights[owner] if owner in self.weights else self.tensors()[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.weights, *self.ties])

    def __len__(self) -> int:
        return len(self.weights) + len(self.ties)

    def __contains__(self, name: object) -> bool:
        return name in self.weights or name in self.ties or ("/" in str(name) and name in self.tensors())

    # Unlike other mappings it is equal only to itself, and is true even with no weights. `diff` compares contents.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __bool__(self) -> bool:
        return True

    def __setitem__(self, name: str, value: Any) -> None:
        """Replace a tensor by a torch, numpy or lazy one. A weight's master changes too, or a resume would undo it."""
        from ..tensors.arrays import as_tensor
        from ..tensors.elementwise import cast

        tensor, is_key = as_tensor(value, name), name not in self.weights and name in self.tensors()
        kind, _, rest = name.partition("/") if is_key else ("model", "", name)
        if kind == "part":
            raise UsageError("a part's tensor can only be replaced in the `model` of one of `parts`", tensor=name)
        if kind == "extra":
            self.extras = {**self.extras, rest: tensor}
            return
        name, changes = self.ties.get(rest, rest), dict[str, Any]()
        old = self[f"optim/{rest}"] if kind == "optim" else self.weights.get(name, tensor)
        if kind == "optim":
            name, _, slot = rest.rpartition("/")
            changes[slot] = tensor
        entries = [optimizer.state[name] for optimizer in self.optimizers if optimizer.state.get(name)]
        is_unnamed = kind == "model" and any(optimizer.unnamed for optimizer in self.optimizers)
        if (entries or is_unnamed) and tensor.shape != old.shape:
            message = f"the optimizer has state for the shape {list(old.shape)}, but this is {list(tensor.shape)}"
            raise UsageError(message, tensor=name, remedy="Keep the shape, or first set `optimizers` to [].")
        if kind == "optim" and (len(entries) != 1 or changes.keys() - entries[0].keys()):
            raise UsageError("this slot can only be replaced in `optimizers`", tensor=f"optim/{rest}")
        if is_unnamed and any("master" in slots for o in self.optimizers for slots in o.state.values()):
            raise UsageError("its master weight has no name, and would bring the old values back", tensor=name)
        for slots in entries:
            if kind == "model" and (slots.pop("master_remainder", None) or "master" in slots):
                slots["master"] = cast(tensor, slots["master"].dtype if "master" in slots else dtypes.FLOAT32, name)
                tensor = cast(tensor, old.dtype, name)
            slots.update(changes)
        if kind == "model":
            self.weights[name] = tensor
            self.packed.pop(name, None)
        replaced = (f"model/{name}", f"optim/{name}/master") if kind == "model" else (f"optim/{rest}",)
        self.replicas = [copies for copies in self.replicas if copies.key not in replaced]

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        """Close its files. A later read opens them again."""
        for source in sources_of(self.tensors().values()):
            source.close()

    def state_dict(self) -> dict[str, Any]:
        """Read the weights as torch tensors, for `load_state_dict`. Tied names share one."""
        loaded = {name: tensor.torch() for name, tensor in self.weights.items()}
        return {name: loaded[self.ties.get(name, name)] for name in self}

    def fact(self, key: str, why: str) -> Any:
        """A value of `config` or `facts`, or a refusal that names the flag. `why` completes "... is needed"."""
        if (value := (self.config if is_about_model(key) else self.facts).get(key)) is None:
            raise missing_fact(key, why)
        return value

    @property
    def has_state(self) -> bool:
        """Whether it is a save to resume from, and not just a model."""
        return bool(self.optimizers) or self.trainer.step is not None

    def with_aliases(self) -> dict[str, Tensor]:
        """The weights as a state dict lists them: a tied tensor under each of its names."""
        return {**self.weights, **{alias: self.weights[owner] for alias, owner in self.ties.items()}}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights, under each of their names."""
        return {name: tensor.shape for name, tensor in self.with_aliases().items()}

    def extra_samples(self) -> int:
        """How far --set has moved the data position from where the steps had led."""
        marks = (group.settings.get("extra_samples") for optimizer in self.optimizers for group in optimizer.groups)
        return next((mark for mark in marks if type(mark) is int), 0)

    def masters(self) -> dict[str, Tensor]:
        """The optimizers' precise copies of the weights, by the weight's name."""
        masters = {}
        for name, slots in (entry for optimizer in self.optimizers for entry in optimizer.state.items()):
            weight, stored = self.weights.get(name), slots.get("master", slots.get("master_remainder"))
            if weight is None or not isinstance(stored, Tensor) or stored.shape != weight.shape:
                continue
            if "master" in slots:
                masters[name] = stored
            elif weight.dtype == dtypes.BFLOAT16:
                masters[name] = from_remainder(weight, stored, name)
        return masters

    def slots(self) -> Iterator[tuple[str, Optimizer, str, str]]:
        """The flat key, optimizer, parameter and slot name of every slot that is a tensor."""
        for prefix, optimizer, name in self._entries():
            for slot, value in optimizer.state[name].items():
                if isinstance(value, Tensor):
                    yield f"{prefix}/{slot}", optimizer, name, slot

    def nested_state(self) -> dict[str, Tensor]:
        """The tensors inside slots that are trees, by flat key. They can be copied and compared, but not rearranged."""
        return {
            f"{prefix}/{slot}.{path}": tensor
            for prefix, optimizer, name in self._entries()
            for slot, value in optimizer.state[name].items()
            for path, tensor in tensors_inside(value)
        }

    def _entries(self) -> Iterator[tuple[str, Optimizer, str]]:
        taken: set[str] = set()
        for number, optimizer in enumerate(self.optimizers):
            for name in optimizer.state:
                yield f"optim/@{number}/{name}" if name in taken else f"optim/{name}", optimizer, name
            taken.update(optimizer.state)

    def part_weights(self) -> dict[str, Tensor]:
        """The weights of all parts, as `<part>/<name>`."""
        return {f"{part}/{name}": t for part, each in self.parts.items() for name, t in each.model.weights.items()}

    def tensors(self) -> dict[str, Tensor]:
        """All tensors by flat key: `model/<name>`, `optim/<name>/<slot>`, `extra/<name>`, `part/<part>/<name>`."""
        return {
            **{f"model/{name}": tensor for name, tensor in self.weights.items()},
            **{key: optimizer.state[name][slot] for key, optimizer, name, slot in self.slots()},
            **self.nested_state(),
            **{f"extra/{name}": tensor for name, tensor in self.extras.items()},
            **{f"part/{name}": tensor for name, tensor in self.part_weights().items()},
        }
