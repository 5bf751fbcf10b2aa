"""The keys of a family file. docs/add-an-architecture.md explains each."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import field

from ...engine.tables import Table
from ..steps import Step

Parallelism = Literal["column", "row"]
Role = Literal["embedding", "positions", "head", "qkv", "key", "latent", "attention_output", "mlp_input", "mlp_output"]
Form = Literal["whole", "opposite", "inverse_root", "window", "windowed_layers", "dense_layers", "first_dense_layers"]


class Module(Table):
    role: Role | None = None
    split: Parallelism | None = None
    transposed: bool = False
    parts: Sequence[int | str] = (1,)
    units: int | str | None = None
    pad: bool = False
    stage: Literal["first", "last"] | None = None
    optional: bool = False
    stacked: bool = False
    holds: int = 1
    inputs: str | None = None
    length: str | None = None
    piled: bool = False


class Row(Table):
    hf: Sequence[str]
    steps: Sequence[Step] = ()
    pad: bool = True
    stacked: bool = False
    bare: bool = False


class Zeros(Table):
    rows_of: str
    written: bool = True


class Arg(Table):
    key: str | None = None
    default: Any = None
    values: Mapping[str, Any] = {}
    also: Sequence[str] = ()
    also_keys: Sequence[str] = ()
    read: bool = True
    form: Form | None = None
    period: int = 1
    times: str | None = None
    only_with: Mapping[str, Any] = {}
    unset: Any = None
    null: bool = False


class Scaling(Table):
    when: Mapping[str, Any] = {}
    args: Mapping[str, Arg] = {}
    built_in: Mapping[str, Any] = {}
    requires: str = "True"


class Requirement(Table):
    that: str
    otherwise: str


class Naming(Table):
    layer_prefix: str
    modules: Mapping[str, str | Row] = {}
    layer: Mapping[str, str | Row] = {}
    zeros: Mapping[str, Zeros] = {}
    foreign: Sequence[str] = ()
    needs_model_type: bool = False
    pads_vocabulary: bool = False
    defaults: Mapping[str, Any] = {}
    supports: Mapping[str, Sequence[Any]] = {}
    rules: Mapping[str, Mapping[str, Parallelism]] = {}
    args: Mapping[str, Arg] = {}
    fixed_args: Mapping[str, Any] = {}
    neutral_args: Mapping[str, Any] = {}
    scalings: Mapping[str, Scaling] = {}
    requires: Mapping[str, Requirement] = {}
    implied: Mapping[str, str] = {}
    window_period: int | None = None
    implementation: str | None = None
    note: str | None = None


class Config(Table):
    needs: Sequence[str] = ()
    keys: Sequence[str] = ()
    omit: Sequence[str] = ()
    switches: Mapping[str, str] = {}
    defaults: Mapping[str, Any] = {}
    null: Sequence[str] = ()
    default_eos_token_id: int | None = None


class Spec(Table):
    class_name: str
    base_prefix: str
    layer_prefix: str
    modules: Mapping[str, Module]
    layer: Mapping[str, Module]
    derived: Sequence[str] = ()
    needs_biases: bool = False
    lends_names: bool = True
    prediction_layers: str | None = None
    prediction_input: str | None = None
    """A tensor that only such a layer has."""
    config: Config = field(default_factory=Config)
    supports: Mapping[str, Sequence[Any]] = {}
    namings: Mapping[str, Naming] = {}
    aliases: Mapping[str, str] = {}
