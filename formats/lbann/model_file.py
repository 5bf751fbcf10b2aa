"""`model.bin`, a cereal archive with no magic number, version or record lengths.

Layer records cannot be skipped without knowing some 150 types. But everything from the first weights record on has a
small closed grammar, so the parser finds that record and must then arrive exactly at the end of the file.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ckpttool.adapter import DamagedError, DType, Source, Tensor, UnsupportedError, dtypes, faults, limits, stored

from ..codecs.cursor import Cursor

NEW = 0x80000000
"""The bit that marks the first use of a type number or object id."""
ELEMENT_CODES = {dtypes.FLOAT32: "f", dtypes.FLOAT64: "d", dtypes.FLOAT16: "e"}
_ELEMENTS = {"float": dtypes.FLOAT32, "double": dtypes.FLOAT64, "cpu_fp16": dtypes.FLOAT16, "fp16": dtypes.FLOAT16}
_OPTIMIZERS = {
    "sgd": (("momentum", "nesterov"), ("momentum_buffer",)),
    "adam": (("beta1", "beta2", "eps", "weight_decay", "beta1_power", "beta2_power"), ("exp_avg", "exp_avg_sq")),
    "adagrad": (("eps",), ("sum",)),
    "rmsprop": (("alpha", "eps"), ("square_avg",)),
    "hypergradient_adam": (
        ("hyper_lr", "beta1", "beta2", "eps", "beta1_power", "beta2_power"),
        ("exp_avg", "exp_avg_sq", "previous_gradient"),
    ),
}
_METRIC_STRINGS = {"layer_metric": 2, "python_metric": 4, "executable_metric": 3}
_MODEL_FIELDS = ("<Q?dddQQ", "<q", "<?", "<?q")
"""What lies between the metrics and the lists of references, newest dialect first."""
_MARKER = b"data_type_weights("
_LONGEST_NAME = 1 << 16

Item = TypeVar("Item")


class Matrix(NamedTuple):
    """`start` to `stop` are the bytes that depend on the rank: the block's two sizes, and its values."""

    dtype: DType
    distribution: tuple[str, str]
    shape: tuple[int, int]
    block_shape: tuple[int, int]
    start: int
    stop: int
    sizes_layout: str

    @property
    def values_start(self) -> int:
        return self.start + struct.calcsize(self.sizes_layout)

    def block(self, source: Source) -> Tensor:
        return stored(source, self.values_start, self.dtype, self.block_shape[::-1]).transposed()


class Field(NamedTuple):
    value: Any
    offset: int
    layout: str


class Weights(NamedTuple):
    name: str
    frozen: bool
    sharded: bool
    values: Matrix
    optimizer: str | None
    settings: dict[str, Field]
    slots: dict[str, Matrix]

    @property
    def matrices(self) -> list[Matrix]:
        return [self.values, *self.slots.values()]


class Edges(NamedTuple):
    """A layer's references: other layers by id from 1, and weights by index from 0."""

    parents: list[int]
    children: list[int]
    weights: list[int]


class ModelFile(NamedTuple):
    name: str
    layer_bytes: range
    layer_types: dict[int, int]
    edges: list[Edges]
    weights: list[Weights]
    mini_batch_size: int | None
    loss_scale: float | None
    dialect: dict[str, bool]
    mini_batch_offset: int


def read_string(cursor: Cursor) -> str:
    length = cursor.integer("<Q")
    if length > _LONGEST_NAME:
        raise cursor.fault(f"a name would be {length:,} bytes long", 8)
    return cursor.take(length, "a name").decode(errors="backslashreplace")


def parse(source: Source, dialect: dict[str, bool] | None = None) -> ModelFile:
    """Parse as each version of LBANN that matches `dialect`. All parses that succeed must give the same weights."""
    cursor = Cursor(source)
    name, layers = read_string(cursor), cursor.integer("<Q")
    layer_bytes, first_type = _layer_region(cursor, layers)
    pending, parsed = [dict(dialect or {})], []
    failures: list[tuple[int, int, DamagedError]] = []
    while pending:
        cursor.position = layer_bytes.stop
        try:
            parsed.append(_Parser(cursor, layers, first_type, pending).model(name, layer_bytes))
        except DamagedError as error:
            failures.append((cursor.position, -len(failures), error))
    if not parsed:
        raise max(failures)[2]
    if any(other.weights != parsed[0].weights for other in parsed):
        raise faults.MALFORMED.error("it can be read as two versions of LBANN, with different weights", file=source)
    return parsed[0]


def _layer_region(cursor: Cursor, layers: int) -> tuple[range, int]:
    """The bytes up to the list of weights, and the type number of its first record."""
    source, start = cursor.source, cursor.position
    if not 0 < layers <= source.size // 16:
        raise cursor.fault(f"{layers:,} layers cannot fit in the file; it is cut short, or no LBANN model", 8)
    position, step = start + 20, 1 << 16
    while position < min(source.size, limits.METADATA_BYTES):
        data = source.read(position, min(step + len(_MARKER), source.size - position))
        for hit in re.finditer(re.escape(_MARKER), data):
            cursor.position = position + hit.start() - 12
            number, length = cursor.numbers("<IQ")
            is_type = number > NEW and length < 64 and cursor.take(length).endswith(b")")
            if is_type and cursor.integer("<I") == NEW + layers + 1:
                return range(start, position + hit.start() - 20), number - NEW
        position, step = position + step, min(step * 4, 1 << 22)
    message = f"there is no weights record up to offset {source.size:,}; it is cut short, or its model has no weights"
    raise faults.TRUNCATED.error(message, file=source)


class _Parser:
    def __init__(self, cursor: Cursor, layers: int, first_type: int, pending: list[dict[str, bool]]) -> None:
        self.cursor, self.layers, self.first_type = cursor, layers, first_type
        self.dialect, self.pending = pending.pop(), pending
        self.types: list[str] = []
        self.layer_types: dict[int, int] = {}
        self.weights_types: list[int] = []

    def has(self, feature: str) -> bool:
        """Whether the file has a version-dependent feature. Try True first, and queue False for a later attempt."""
        if feature not in self.dialect:
            self.pending.append({**self.dialect, feature: False})
            self.dialect[feature] = True
        return self.dialect[feature]

    def flag(self) -> bool:
        value = self.cursor.take(1)[0]
        if value > 1:
            raise self.cursor.fault(f"a flag is {value}", 1)
        return bool(value)

    def count(self) -> int:
        count = self.cursor.integer("<Q")
        if count > limits.TREE_NODES:
            raise self.cursor.fault(f"a list would have {count:,} items", 8)
        return count

    def list_of(self, item: Callable[[], Item]) -> list[Item]:
        return [item() for _ in range(self.count())]

    def type_name(self) -> str | None:
        number = self.cursor.integer("<I")
        if number == NEW + self.first_type + len(self.types):
            self.types.append(read_string(self.cursor))
            return self.types[-1]
        if number and not 0 <= number - self.first_type < len(self.types):
            raise self.cursor.fault(f"the type number {number:#x} is out of sequence", 4)
        return self.types[number - self.first_type] if number else None

    def match_type(self, name: str | None, pattern: str, what: str) -> re.Match[str]:
        match = re.fullmatch(pattern, name or "")
        if match is None:
            raise self.cursor.fault(f"{what} was expected, not {name!r}")
        return match

    def match_pointer(self, name: str | None, pattern: str, what: str) -> re.Match[str]:
        match = self.match_type(name, pattern, what)
        if not self.flag():
            raise self.cursor.fault(f"{what} is marked as absent", 1)
        return match

    def element(self, name: str) -> DType:
        dtype = _ELEMENTS.get(name.rpartition(":")[2])
        if dtype is None:
            raise self.cursor.fault(f"{name} is no element type of LBANN")
        return dtype

    def matrix(self, dtype: DType) -> Matrix:
        match = self.match_pointer(self.type_name(), r"DistMatrix\(([\w:]+),(\w+),(\w+),[CG]PU\)", "a matrix")
        if {match[2], match[3]} & {"CIRC", "MD"}:
            raise UnsupportedError(f"weights distributed as {match[0]} cannot be read", file=self.cursor.source)
        layout = "<qq" if self.has("64-bit sizes") else "<ii"
        height, width = self.cursor.numbers(layout)
        start = self.cursor.position
        rows, columns = self.cursor.numbers(layout)
        known = {match[2], match[3]} <= {"STAR", "MC", "MR", "VC", "VR"} and self.element(match[1]) == dtype
        if not (known and 0 <= rows <= height and 0 <= columns <= width):
            raise self.cursor.fault(f"a {rows} x {columns} block cannot be part of a {height} x {width} {match[0]}")
        filler = not rows and columns > 0 and self.has("filler")
        self.cursor.skip((rows + filler) * columns * dtype.itemsize, "a matrix")
        sizes = (height, width), (rows, columns)
        return Matrix(dtype, (match[2], match[3]), *sizes, start, self.cursor.position, layout)

    def field(self, code: str) -> Field:
        offset = self.cursor.position
        return Field(self.flag() if code == "?" else self.cursor.numbers("<" + code)[0], offset, "<" + code)

    def weights(self) -> Weights:
        match = self.match_type(self.type_name(), r"data_type_weights\(([\w:]+)\)", "a weights record")
        self.weights_types.append(self.first_type + self.types.index(match[0]))
        if self.cursor.integer("<I") != NEW + self.layers + len(self.weights_types):
            raise self.cursor.fault("the id of a weights record is out of sequence", 4)
        dtype, name = self.element(match[1]), read_string(self.cursor)
        frozen, sharded = self.flag(), self.has("sharded flag") and self.flag()
        values, type_name = self.matrix(dtype), self.type_name()
        if type_name is None:
            return Weights(name, frozen, sharded, values, None, {}, {})
        kind = self.match_pointer(type_name, rf"({'|'.join(_OPTIMIZERS)})\({re.escape(match[1])}\)", "an optimizer")[1]
        code, wide_rate = ELEMENT_CODES[dtype], dtype == dtypes.FLOAT64 or self.has("double lr")
        settings = {"lr": self.field("d" if wide_rate else code)}
        for key in _OPTIMIZERS[kind][0]:
            # No release has a float32 lr with weight decay, which would be as long as a float64 lr without.
            if key != "weight_decay" or (wide_rate and self.has("weight decay")):
                settings[key] = self.field("?" if key == "nesterov" else code)
        slots = {slot: self.matrix(dtype) for slot in _OPTIMIZERS[kind][1]}
        if any(slot[:4] != values[:4] for slot in slots.values()):
            raise self.cursor.fault(f"the optimizer state of {name} is not sized and distributed as its values are")
        return Weights(name, frozen, sharded, values, kind, settings, slots)

    def layer(self) -> int:
        """A reference to a layer, or 0 for none."""
        if not (number := self.cursor.integer("<I")):
            return 0
        key = self.cursor.integer("<I")
        if (
            number >= self.first_type
            or not 0 < key <= self.layers
            or self.layer_types.setdefault(key, number) != number
        ):
            raise self.cursor.fault("a reference names no layer", 8)
        return key

    def weights_index(self) -> int:
        number, key = self.cursor.numbers("<II")
        index = int(key) - self.layers - 1
        if not 0 <= index < len(self.weights_types) or self.weights_types[index] != number:
            raise self.cursor.fault("a reference names no weights", 8)
        return index

    def statistics(self) -> None:
        self.cursor.skip(self.count() * struct.calcsize("<idi"), "statistics")

    def term(self) -> None:
        self.match_pointer(self.type_name(), "layer_term|l2_weight_regularization", "a term of the objective")
        self.cursor.skip(8)
        self.list_of(self.layer)
        self.list_of(self.weights_index)

    def metric(self) -> None:
        kind = self.match_pointer(self.type_name(), "|".join(_METRIC_STRINGS), "a metric")[0]
        self.statistics()
        for _ in range(_METRIC_STRINGS[kind]):
            read_string(self.cursor)
        if kind == "layer_metric":
            self.layer()

    def model(self, name: str, layer_bytes: range) -> ModelFile:
        weights = self.list_of(self.weights)
        if len({record.name for record in weights}) != len(weights):
            raise self.cursor.fault("two of the weights before it have the same name")
        if not self.flag():
            raise self.cursor.fault("the model has no objective function", 1)
        self.statistics()
        self.list_of(self.term)
        self.list_of(self.metric)
        layout = next((layout for layout in _MODEL_FIELDS[:-1] if self.has(layout)), _MODEL_FIELDS[-1])
        offset = self.cursor.position + (layout == "<?q")
        fields = self.cursor.numbers(layout)
        edges = [
            Edges(self.list_of(self.layer), self.list_of(self.layer), self.list_of(self.weights_index))
            for _ in range(self.layers)
        ]
        if self.cursor.position != self.cursor.source.size:
            raise self.cursor.fault(f"the model ends, but the file has {self.cursor.source.size:,} bytes")
        down = {(key, child) for key, edge in enumerate(edges, 1) for child in edge.children}
        if down != {(parent, key) for key, edge in enumerate(edges, 1) for parent in edge.parents}:
            raise self.cursor.fault("the layers' lists of parents and children do not mirror each other")
        size = None if layout == "<?" else fields[1 if layout == "<?q" else 0]
        scale = fields[2] if len(fields) > 2 and fields[1] else None
        return ModelFile(name, layer_bytes, self.layer_types, edges, weights, size, scale, self.dialect, offset)
