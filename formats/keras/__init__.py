"""Files written by Keras."""

from __future__ import annotations

from ckpttool.adapter import Format


class Keras(Format):
    name = "keras"
    summary = "Keras .keras, .weights.h5 and legacy .h5 files"
