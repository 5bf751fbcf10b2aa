"""Where tasks run."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import islice
from queue import SimpleQueue
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
REQUESTS_AT_ONCE = 16


class Executor(Protocol):
    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Generator[tuple[int, Result], None, None]:
        """Yield each item's index and result as it finishes. Once the iterator ends or is closed, nothing runs."""


def in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, for requests that wait for a network: the next few are made while one result is used."""
    from concurrent.futures import ThreadPoolExecutor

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
        pending = iter(range(len(items)))
        lock, stop = threading.Lock(), threading.Event()
        finished: SimpleQueue[tuple[int, Result] | BaseException] = SimpleQueue()

        def work() -> None:
            while not stop.is_set():
                with lock:
                    index = next(pending, None)
                if index is None:
                    return
                try:
                    finished.put((index, function(items[index])))
                except BaseException as error:
                    stop.set()
                    finished.put(error)

        workers = [threading.Thread(target=work, daemon=True) for _ in range(min(self.count, len(items)))]
        try:
            for worker in workers:
                worker.start()
            for _ in items:
                outcome = finished.get()
                if isinstance(outcome, BaseException):
                    raise outcome
                yield outcome
        finally:
            stop.set()
            for worker in workers:
                if worker.ident:
                    worker.join()
