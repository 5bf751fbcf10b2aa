"""Degrees of parallelism, and the numbering of ranks."""

from __future__ import annotations

from typing import NamedTuple


class Layout(NamedTuple):
    """Degrees of parallelism, and the ZeRO stage. None means unknown, or not given."""

    dp: int | None = None
    tp: int | None = None
    pp: int | None = None
    vpp: int | None = None
    ep: int | None = None
    zero: int | None = None
    cp: int | None = None
    """Context parallelism, where it is above 1."""
    expert_tp: int | None = None
    """The experts' tensor parallelism, where it is not `tp`."""

    def known(self) -> dict[str, int]:
        return {axis: degree for axis, degree in self._asdict().items() if degree is not None}

    def mesh(self) -> Mesh:
        degrees = {"expert_tp": self.tp or 1, **self.known()}
        return Mesh(**{axis: degrees.get(axis) or 1 for axis in Mesh._fields})

    def to_json(self) -> dict[str, int | None]:
        return {**dict.fromkeys(("dp", "tp", "pp", "vpp", "ep", "zero")), **self.known()}

    def __str__(self) -> str:
        return ", ".join(f"{axis} {degree}" for axis, degree in self.known().items())


class Mesh(NamedTuple):
    """A layout in which every degree is a number. With the rank, TP varies fastest, then CP, DP and PP."""

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    expert_tp: int = 1
    dp: int = 1
    cp: int = 1

    @property
    def size(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    def rank(self, *, pp: int = 0, dp: int = 0, tp: int = 0) -> int:
        return (pp * self.dp + dp) * self.cp * self.tp + tp

    def coordinates(self, rank: int) -> dict[str, int]:
        pp, dp = divmod(rank // (self.cp * self.tp), self.dp)
        return {"pp": pp, "dp": dp, "tp": rank % self.tp}
