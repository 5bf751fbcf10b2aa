"""Where tasks run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from itertools import islice
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
REQUESTS_AT_ONCE = 16


class Executor(Protocol):
    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Generator[tuple[int, Result], None, None]:
        """Yield each item's index and result as it finishes. Once the iterator ends or is closed, nothing runs."""


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, in order, but with the next few calls already running in threads. For network requests."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        futures = (pool.submit(function, item) for item in items)
        ahead = deque(islice(futures, REQUESTS_AT_ONCE))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(islice(futures, 1))


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Generator[tuple[int, Result], None, None]:
        if min(self.count, len(items)) <= 1:
            yield from enumerate(map(function, items))
            return
        pool, pending = ThreadPoolExecutor(self.count), enumerate(items)
        try:
            # A future takes kilobytes, and a plan may have a million tasks, so only a few wait in the pool.
            running = {pool.submit(function, item): index for index, item in islice(pending, 4 * self.count)}
            while running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    result = future.result()
                    running |= {pool.submit(function, item): index for index, item in islice(pending, 1)}
                    yield running.pop(future), result
        finally:
            pool.shutdown(cancel_futures=True)


def for_each(action: Callable[[Item], object], items: Sequence[Item], threads: int = REQUESTS_AT_ONCE) -> None:
    list(Threads(threads).map(action, items))
