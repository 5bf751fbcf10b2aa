"""bitsandbytes: 8-bit rows, and 4-bit codes whose table, shape and block size are stored with each weight."""

from __future__ import annotations

import json
from math import prod

from .. import limits
from ..tensors.build import check_shape, item
from ..tensors.computed import floats
from ..tensors.tensor import Tensor
from .codes import LEVELS_OF_TYPE, Levels, scaled, unpack
from .scheme import Scheme, Stored

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")


class BitsAndBytes(Scheme):
    markers = dict.fromkeys(("SCB", "weight_format", "weight.absmax", *_STATES), "weight")

    def dequantize(self, stored: Stored) -> Tensor:
        return _eight_bits(stored) if stored.get("SCB") or stored.get("weight_format") else _four_bits(stored)


def _eight_bits(stored: Stored) -> Tensor:
    codes, order = stored["weight"], stored.get("weight_format")
    if codes.dtype.name != "int8" or (order and item(order)):
        raise ValueError("expected int8 in row-major order")
    scales = stored["SCB"].reshape(-1, 1)
    return scaled(codes, LEVELS_OF_TYPE["int8"], scales, (1, codes.shape[1]), stored.name, factor=1 / 127)


def _four_bits(stored: Stored) -> Tensor:
    text = stored.get(_STATES[1]) or stored[_STATES[0]]
    limits.check(text.nbytes, 1 << 16, f"the size of the settings of {stored.name}")
    state = json.loads(text.tobytes())
    shape, size = check_shape(state.get("shape"), stored.name), state.get("blocksize")
    scales, words = stored["weight.absmax"].reshape(1, -1), stored["weight"]
    if "nested_offset" in state:
        nested = stored["weight.nested_absmax"]
        levels, block = _levels(stored["weight.nested_quant_map"], 256), (1, state.get("nested_blocksize"))
        offset = float(state.get("nested_offset"))
        scales = scaled(scales, levels, nested.reshape(1, -1), block, stored.name, offset=offset)
    # Blocks run through the flat tensor. Where they also end with its rows, it can be sliced like any matrix.
    rows = shape[0] if len(shape) == 2 and shape[1] % size == 0 else 1
    high_first = [place ^ 1 for place in range(2 * words.dtype.itemsize)]
    codes = unpack(words.reshape(rows, -1), 4, prod(shape) // rows, order=high_first)
    levels = _levels(stored["weight.quant_map"], 16)
    return scaled(codes, levels, scales.reshape(rows, -1), (1, size), stored.name).reshape(*shape)


def _levels(table: Tensor, count: int) -> Levels:
    if table.shape != (count,):
        raise ValueError(f"expected a table of {count} values, found the shape {list(table.shape)}")
    return tuple(floats(table).tolist())
