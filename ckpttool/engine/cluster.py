"""Running tasks on Dask workers that share the storage. Only descriptions and small results cross the network."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from itertools import islice
from typing import Any

from .. import __version__
from ..errors import CkptError, UsageError
from . import local
from .executors import Item, Result

_TASKS_IN_FLIGHT = 1024
_CONNECT_SECONDS = 15


def _work(payload: bytes, version: str) -> Any:
    if version != __version__:
        raise CkptError(
            f"a worker has ckpttool {__version__}, not {version}", remedy="Install the same release everywhere."
        )
    function, item = pickle.loads(payload)
    try:
        return function(item)
    except FileNotFoundError as error:
        raise CkptError(
            "a worker cannot see it", file=error.filename, remedy="All workers must share the storage."
        ) from None
    finally:
        # Closing flushes this worker's writes to the shared file system, and leaves no staged file open.
        local.close_idle_files(flush=True)


class Cluster:
    def __init__(self, address: str) -> None:
        self.address = address

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Generator[tuple[int, Result], None, None]:
        try:
            from distributed import Client, KilledWorker, as_completed
            from distributed.client import ClosedClientError
            from distributed.comm import CommClosedError
        except ImportError:
            raise UsageError("--cluster needs Dask", remedy='Run `pip install "ckpttool[cluster]"`.') from None
        try:
            client = Client(self.address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise CkptError(f"no Dask scheduler answers at {self.address}: {error}") from None
        with client:
            pending, indices, running = iter(enumerate(items)), {}, as_completed(loop=client.loop)

            def submit(count: int) -> None:
                for index, item in islice(pending, count):
                    # Pickled here, so that Dask does not take the task's tuples for calls of its own.
                    future = client.submit(_work, pickle.dumps((function, item)), __version__, pure=False)
                    indices[future.key] = index
                    running.add(future)

            try:
                submit(_TASKS_IN_FLIGHT)
                for future in running:
                    yield indices.pop(future.key), future.result()
                    submit(1)
            except KilledWorker as error:
                raise CkptError(
                    f"workers keep dying: {error}", remedy="Give them more memory, or lower --memory."
                ) from None
            except (CancelledError, ClosedClientError, CommClosedError):
                message = f"the Dask scheduler at {self.address} went away, or cancelled the work"
                raise CkptError(message, remedy="Start it again. A write can go on with --resume.") from None
