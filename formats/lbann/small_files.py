"""The trainer's, the context's and the data readers' files, which are binary or, in some builds, XML."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ckpttool.adapter import DamagedError, MemorySource, Source, faults, limits

from ..codecs.cursor import Cursor
from .model_file import read_string

TRAINING = 0
SEEDS = ("root_random_seed", "random_seed", "data_seq_random_seed")
_DATASET = (
    *("num_samples_processed", "total_samples", "current_mini_batch_idx", "mini_batch_size", "current_pos"),
    *("stride_to_next_mini_batch", "base_offset", "sample_stride", "last_mini_batch_size"),
    *("stride_to_last_mini_batch", "current_mini_batch_idx", "num_iterations_per_epoch"),
)
_FULL_CHECKPOINT = 3
_CONTEXT, _OLD_CONTEXT = "<QQi", "<QQQQi"
_TRAINER, _OLD_TRAINER = "<iQiii?", "<iQiii"
_TRAINER_XML = """<?xml version="1.0" encoding="utf-8"?>
<cereal>
\t<value0>
\t\t<m_persist>
\t\t\t<ckpt_type>{kind}</ckpt_type>
\t\t</m_persist>
{fields}\t</value0>
</cereal>

"""


class Number(NamedTuple):
    """A value and its bytes in the file. XML has no `layout`."""

    value: int
    start: int
    stop: int
    layout: str | None


class Context(NamedTuple):
    step: Number
    epoch: Number
    mini_batch_size: int | None
    """Only 0.103 and older have it here."""


class Dataset(NamedTuple):
    mode: int
    samples: int
    sample_stride: Number | None = None
    steps_per_epoch: int | None = None
    numbers: Sequence[Number] = ()


def replace_numbers(source: Source, changes: Iterable[tuple[Number, int]]) -> bytes:
    data = _read_all(source)
    for (_, start, stop, layout), value in sorted(changes, key=lambda change: -change[0].start):
        data = data[:start] + (struct.pack(layout, value) if layout else b"%d" % value) + data[stop:]
    return data


def _read_all(source: Source) -> bytes:
    return source.read(0, limits.check(source.size, 1 << 20, "the file's size", source))


def is_xml(source: Source) -> bool:
    if source.head(5) != b"<?xml":
        return False
    if b"</cereal>" not in source.read(max(source.size - 64, 0), min(source.size, 64)):
        raise faults.TRUNCATED.error(f"the XML breaks off at offset {source.size:,}", file=source)
    return True


def _xml_numbers(source: Source, tag: str) -> list[Number]:
    matches = re.finditer(rf"<{tag}>\s*(-?\d{{1,20}})\s*</{tag}>".encode(), _read_all(source))
    return [Number(int(match[1]), *match.span(1), None) for match in matches]


def _xml_number(source: Source, tag: str) -> Number:
    found = _xml_numbers(source, tag)
    if len(found) != 1:
        raise faults.MALFORMED.error(f"it has {len(found)} numbers tagged {tag}, not one", file=source)
    return found[0]


def _numbers(cursor: Cursor, codes: str) -> list[Number]:
    found = []
    for code in codes:
        start = cursor.position
        found.append(Number(cursor.integer("<" + code), start, cursor.position, "<" + code))
    return found


def _record(source: Source, *layouts: str) -> list[Number]:
    for layout in layouts:
        if source.size == struct.calcsize(layout):
            return _numbers(Cursor(source), layout[1:])
    expected = " or ".join(str(struct.calcsize(layout)) for layout in layouts)
    raise faults.MALFORMED.error(f"it ends at offset {source.size:,}, but must have {expected} bytes", file=source)


def context(source: Source) -> Context:
    if is_xml(source):
        size = next((number.value for number in _xml_numbers(source, "m_effective_mini_batch_size")), None)
        return Context(_xml_number(source, "m_step"), _xml_number(source, "m_epoch"), size)
    step, epoch, *sizes, _ = _record(source, _CONTEXT, _OLD_CONTEXT)
    return Context(step, epoch, max((size.value for size in sizes), default=None))


def trainer(source: Source) -> tuple[int, dict[str, int]]:
    """The mini-batch size, and the seeds."""
    if is_xml(source):
        size, *seeds = (_xml_number(source, f"m_{name}") for name in ("max_mini_batch_size", *SEEDS))
    else:
        _, size, *seeds = _record(source, _TRAINER, _OLD_TRAINER)
    return size.value, {name: seed.value for name, seed in zip(SEEDS, seeds, strict=False)}


def batch(source: Source) -> Number:
    """The mini-batch size in a trainer's file."""
    if is_xml(source):
        return _xml_number(source, "m_max_mini_batch_size")
    return _record(source, _TRAINER, _OLD_TRAINER)[1]


def dataset_fields(source: Source) -> list[list[tuple[str, Number]]]:
    """Each dataset's numbers, with their names. One of them is stored twice."""
    if not is_xml(source):
        return [list(zip(_DATASET, dataset.numbers, strict=False)) for dataset in datasets(source)]
    starts = [number.start for number in _xml_numbers(source, "key")]
    found = [(name, number) for name in dict.fromkeys(_DATASET) for number in _xml_numbers(source, f"m_{name}")]
    return [
        [pair for pair in found if start < pair[1].start < stop] for start, stop in pairwise([*starts, source.size])
    ]


def new_trainer(context_file: Source, mini_batch_size: int, seeds: list[int]) -> bytes:
    """A trainer's file for the build that wrote the context."""
    is_old = context(context_file).mini_batch_size is not None
    if not is_xml(context_file):
        data = struct.pack(_OLD_TRAINER, _FULL_CHECKPOINT, mini_batch_size, *seeds)
        return data if is_old else data + b"\1"
    values: dict[str, object] = {"max_mini_batch_size": mini_batch_size, **dict(zip(SEEDS, seeds, strict=True))}
    values |= {} if is_old else {"background_io_allowed": "true"}
    fields = "".join(f"\t\t<m_{key}>{value}</m_{key}>\n" for key, value in values.items())
    return _TRAINER_XML.format(kind=_FULL_CHECKPOINT, fields=fields).encode()


def datasets(source: Source) -> list[Dataset]:
    """The data coordinator's record of each execution mode."""
    if is_xml(source):
        tags = ("key", "m_num_samples_processed", "m_sample_stride", "m_num_iterations_per_epoch")
        modes, samples, strides, steps = (_xml_numbers(source, tag) for tag in tags)
        if len(samples) != len(modes) or len(strides) != len(steps) or len(steps) not in (0, len(modes)):
            raise faults.MALFORMED.error("its datasets do not all have the same fields", file=source)
        return [
            Dataset(mode.value, samples[index].value, strides[index], steps[index].value)
            if strides
            else Dataset(mode.value, samples[index].value)
            for index, mode in enumerate(modes)
        ]
    small = MemorySource(_read_all(source), source.name)
    for role_first, codes in ((True, "Q" * 12 + "?"), (False, "qq" + "i" * 10 + "?"), (None, "qq")):
        cursor = Cursor(small)
        try:
            found = [_dataset(cursor, role_first, codes) for _ in range(cursor.integer("<Q"))]
        except DamagedError:
            continue
        if cursor.position == source.size:
            return found
    raise faults.MALFORMED.error(
        f"no version's list of datasets ends at offset {source.size:,}, as it does", file=source
    )


def _dataset(cursor: Cursor, role_first: bool | None, codes: str) -> Dataset:
    mode = cursor.integer("<i")
    if role_first:
        read_string(cursor)
    numbers = _numbers(cursor, codes)
    if role_first is None:
        return Dataset(mode, numbers[0].value)
    if not role_first:
        read_string(cursor)
    return Dataset(mode, numbers[0].value, numbers[7], numbers[11].value, numbers)


def require_reader(source: Source) -> None:
    """A data reader's file holds the shuffled sample indices and the names of its data fields."""
    if is_xml(source):
        return
    for skipped, index_bytes in ((0, 8), (0, 4), (8, 4)):
        cursor = Cursor(source, skipped)
        try:
            cursor.skip(cursor.integer("<Q") * index_bytes)
            # The oldest readers have no list of fields.
            for _ in range(0 if skipped and cursor.position == source.size else cursor.integer("<Q")):
                read_string(cursor)
                cursor.skip(1)
        except DamagedError:
            continue
        if cursor.position == source.size:
            return
    raise faults.MALFORMED.error(f"no version's data reader ends at offset {source.size:,}, as it does", file=source)
