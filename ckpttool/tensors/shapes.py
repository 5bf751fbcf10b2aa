"""Arithmetic on shapes and strides."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

Shape = tuple[int, ...]


def with_axis(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def row_major(shape: Shape, itemsize: int = 1) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(length, 1)
    return tuple(reversed(strides))


def axis_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pair the shortest runs of axes that a reshape turns into each other. Axes of length 1 are left out."""
    olds = (axis for axis, length in enumerate(old) if length != 1)
    news = (axis for axis, length in enumerate(new) if length != 1)
    for first in olds:
        old_axes, new_axes = [first], [next(news)]
        old_count, new_count = old[first], new[new_axes[0]]
        while old_count != new_count:
            if old_count < new_count:
                old_axes.append(next(olds))
                old_count *= old[old_axes[-1]]
            else:
                new_axes.append(next(news))
                new_count *= new[new_axes[-1]]
        yield old_axes, new_axes


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that show the same elements in `new_shape`, if there are any."""
    result = [0] * len(new_shape)
    for old, new in axis_groups(shape, new_shape):
        if any(strides[outer] != strides[inner] * shape[inner] for outer, inner in pairwise(old)):
            return None
        stride = strides[old[-1]]
        for axis in reversed(new):
            result[axis] = stride
            stride *= new_shape[axis]
    return tuple(result)


@lru_cache(maxsize=1 << 10)
def contiguous_size(shape: Shape, strides: Shape, itemsize: int) -> int:
    """The bytes of a view whose elements lie in row-major order with no gaps, and 0 for any other."""
    size = itemsize
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != size:
            return 0
        size *= length
    return size
