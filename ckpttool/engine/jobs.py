"""The unit of work: do something with the elements of some tensors, block by block, and combine the results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from ..findings import Finding
from ..tensors.source import Reader
from ..tensors.spliced import Spliced
from ..tensors.tensor import Concat, Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

Result = TypeVar("Result")


class Block:
    """A contiguous range of a tensor's elements that fits in memory. Its data is valid only during `Action.run`."""

    def __init__(self, tensor: Tensor, reader: Reader) -> None:
        self.tensor, self.dtype, self._reader = tensor, tensor.dtype, reader
        self._spans = tensor.spans()

    def buffers(self) -> list[memoryview]:
        """The bytes, in order. Plain ranges come straight from the read buffer, with no numpy."""
        return self._windows() or self._spliced() or [self.bits().view("u1").data]

    def bits(self) -> NDArray[Any]:
        """The elements as a flat array of unsigned integers. Do not modify it."""
        import numpy as np

        windows = self._windows()
        if len(windows) == 1:
            return np.frombuffer(windows[0], self.dtype.bits())
        out = np.frombuffer(self._reader.scratch(self.tensor.nbytes), self.dtype.bits())
        self.tensor.fill(out.reshape(self.tensor.shape), self._reader)
        return out

    def values(self) -> NDArray[Any]:
        """The elements as a flat array of numbers; floats narrower than float32 are widened."""
        from ..tensors.values import decode

        return decode(self.bits(), self.dtype)

    def known_crc(self) -> int | None:
        """The CRC-32 of the bytes, if checking the source has given it already."""
        return self._reader.crcs.get(self._spans[0]) if self._spans and len(self._spans) == 1 else None

    def _spliced(self) -> list[memoryview]:
        parts = self.tensor.parts if type(self.tensor) is Concat else [self.tensor]
        spliced = [part for part in parts if type(part) is Spliced]
        return [part.read(self._reader) for part in spliced] if len(spliced) == len(parts) else []

    def _windows(self) -> list[memoryview]:
        spans = self._spans
        if spans is None:
            return []
        windows = [self._reader.window(*span) for span in spans]
        return [
            memoryview(source.read(start, stop - start)) if window is None else window
            for window, (source, start, stop) in zip(windows, spans, strict=True)
        ]


class Action(ABC, Generic[Result]):
    """Picklable and idempotent, so that any thread or machine can run any block, twice if need be."""

    @abstractmethod
    def run(self, blocks: Sequence[Block], start: int) -> Result:
        """`blocks` are the same elements of each of the job's tensors, from flat index `start` on."""

    @abstractmethod
    def merge(self, first: Result, second: Result) -> Result:
        """Combine the results of two adjacent ranges of elements."""


class Job(NamedTuple):
    """The tensors have one shape. A job with no elements has the result None."""

    action: Action[Any]
    tensors: Sequence[Tensor]


class Check(NamedTuple):
    """A job, and the findings that its result leads to. `judge` is not called for a job with no elements."""

    job: Job
    judge: Callable[[Any], Iterable[Finding]]


def collect_findings(checks: Iterable[Check], results: Iterable[Any]) -> list[Finding]:
    pairs = zip(checks, results, strict=True)
    return [finding for check, result in pairs if check.job.tensors[0].numel for finding in check.judge(result)]
