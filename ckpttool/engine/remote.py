"""Object stores, web servers and whatever else fsspec reaches, for reading."""

from __future__ import annotations

import posixpath
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from .. import faults
from ..errors import CkptError, UsageError
from ..tensors.source import Source
from .executors import map_ahead
from .storage import Status, Storage

Result = TypeVar("Result")

_EXTRAS = {"s3": "s3", "s3a": "s3", "hf": "hub", "http": "hub", "https": "hub"}
_WEB = ("http", "https")
_ATTEMPTS, _FIRST_PAUSE = 5, 0.2
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_PAGE_BYTES = 64 << 10
_CACHED_PAGES = 256
_VERSION_KEYS = (
    *("ETag", "etag", "blob_id", "generation", "md5Hash"),
    *("LastModified", "Last-Modified", "mtime", "created"),
)


@cache
def file_system(protocol: str) -> Any:
    import fsspec

    try:
        # Listings are kept by `RemoteStorage`, for one operation; fsspec would keep them for the whole process.
        return fsspec.filesystem(protocol, use_listings_cache=protocol == "hf")
    except (ImportError, ValueError) as error:
        remedy = f'Run `pip install "ckpttool[{_EXTRAS[protocol]}]"`.' if protocol in _EXTRAS else None
        raise UsageError(f"{protocol}:// paths cannot be used: {error}", remedy=remedy) from None


def canonical(url: str) -> str:
    """One spelling for `s3a://b//x/` and `s3://b/x`; a plain path if the protocol is the local disk's."""
    system = file_system(url.partition("://")[0])
    path = posixpath.normpath("/" + system._strip_protocol(url).lstrip("/"))
    return path if getattr(system, "local_file", False) else f"{type(system).__name__}:/{path}"


def with_retries(url: str, request: Callable[[], Result]) -> Result:
    """Make a request, and retry with backoff if the failure is transient."""
    pauses = wait_exponential(multiplier=_FIRST_PAUSE, exp_base=3.5)
    retrying = Retrying(
        stop=stop_after_attempt(_ATTEMPTS), wait=pauses, retry=retry_if_exception(_is_transient), reraise=True
    )
    try:
        return retrying(request)
    except (FileNotFoundError, CkptError):
        raise
    except Exception as error:
        message = f"the request failed: {type(error).__name__}: {error}"
        raise CkptError(message, file=url, remedy="Check the address, credentials and network.") from error


def _is_transient(error: BaseException) -> bool:
    """Only aiohttp, the client for plain web servers, needs this: the other clients retry by themselves."""
    if isinstance(status := getattr(error, "status", None), int):
        return status >= 500 or status in (408, 429)
    connection_error = getattr(sys.modules.get("aiohttp"), "ClientError", OSError)
    return isinstance(error, OSError | connection_error) and not isinstance(error, _PERMANENT)


def version(info: dict[str, Any]) -> dict[str, str]:
    """The metadata that changes with a file's content, such as its ETag, the most reliable first."""
    marks = {key: info[key] for key in _VERSION_KEYS if info.get(key)}
    return {
        key: str(mark.timestamp() if isinstance(mark, datetime) else mark).strip('"') for key, mark in marks.items()
    }


class RemoteStorage(Storage):
    def __init__(self, url: str) -> None:
        self.protocol = url.partition("://")[0]
        self._info: dict[str, dict[str, Any] | None] = {}
        self._listings: dict[str, list[str]] = {}
        if self.protocol in _WEB and url.endswith("/"):
            self._info[url.rstrip("/")] = {"type": "directory"}

    def status(self, path: str) -> Status | None:
        info = self._lookup(path)
        if info is None:
            return None
        when = info.get("LastModified") or info.get("mtime") or info.get("created")
        modified = when.timestamp() if isinstance(when, datetime) else when if isinstance(when, int | float) else 0
        return Status(info["type"] == "directory", info.get("size") or 0, modified)

    def _lookup(self, path: str) -> dict[str, Any] | None:
        if path not in self._info and (self.protocol in _WEB or self.split(path)[0] not in self._listings):
            self._info[path] = fresh_info(path)
        return self._info.get(path)

    def names(self, path: str) -> list[str]:
        if path not in self._listings:
            system = file_system(self.protocol)
            url = f"{path}/" if self.protocol in _WEB else path
            try:
                entries = with_retries(path, lambda: system.ls(url, detail=True))
            except FileNotFoundError:
                entries = []
            folder = system._strip_protocol(path).rstrip("/")
            found = {
                entry["name"].rstrip("/").rpartition("/")[2]: entry
                for entry in entries
                if entry["name"].rstrip("/") != folder
            }
            self._listings[path] = [name for name in found if name not in ("", ".", "..")]
            # A web page's links have no sizes.
            self._info |= {
                f"{path}/{name}": e
                for name, e in found.items()
                if self.protocol not in _WEB or e["type"] == "directory"
            }
        return self._listings[path]

    def source(self, path: str) -> Source:
        info = self._lookup(path) or {}
        if info.get("size") is None:
            raise CkptError("the server does not say how large it is", file=path, remedy="Download it first.")
        return RemoteFile(path, info["size"], version(info))

    def remove(self, path: str) -> None:
        with_retries(path, lambda: file_system(self.protocol).rm(path, recursive=True))
        self._info.clear()
        self._listings.clear()

    def split(self, path: str) -> tuple[str, str]:
        parent, _, name = path.rpartition("/")
        return (path, name) if parent.endswith("/") else (parent, name)


def fresh_info(url: str) -> dict[str, Any] | None:
    try:
        return dict(with_retries(url, lambda: file_system(url.partition("://")[0]).info(url)))
    except FileNotFoundError:
        return None


@lru_cache(_CACHED_PAGES)
def _page(file: RemoteFile, number: int) -> bytes:
    return file.fetch(number * _PAGE_BYTES, min((number + 1) * _PAGE_BYTES, file.size))


class RemoteFile(Source):
    """Small reads, which parsers make many of, come from cached pages. Large ones are one range request each."""

    max_gap = 256 << 10

    def __init__(self, url: str, size: int, version: dict[str, str]) -> None:
        self.name, self.size, self.version = url, size, version

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteFile) and self.identity() == other.identity()

    def __hash__(self) -> int:
        return hash(self.name)

    def identity(self) -> object:
        return self.name, self.size, self.version

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if len(buffer) > _PAGE_BYTES or not self.version:
            buffer[:] = self.fetch(offset, offset + len(buffer))
        elif len(buffer):
            first, last = offset // _PAGE_BYTES, (offset + len(buffer) - 1) // _PAGE_BYTES
            data = b"".join(_page(self, number) for number in range(first, last + 1))
            buffer[:] = memoryview(data)[offset - first * _PAGE_BYTES :][: len(buffer)]

    def read_each(self, ranges: Iterable[Sequence[int]]) -> Iterator[bytes]:
        return map_ahead(lambda ends: self.read(ends[0], ends[1] - ends[0]), ranges)

    def fetch(self, start: int, stop: int) -> bytes:
        protocol = self.name.partition("://")[0]
        system = file_system(protocol)

        def request() -> bytes:
            if protocol in _WEB or protocol == "hf":
                # Unlike cat_file, this neither reads ahead nor downloads everything from a server that ignores ranges.
                size = {"size": self.size} if protocol in _WEB else {}
                with system.open(self.name, cache_type="none", **size) as file:
                    file.seek(start)
                    data = file.read(stop - start)
            else:
                data = system.cat_file(self.name, start=start, end=stop)
            if len(data) != stop - start:
                self.require_unchanged()
                raise OSError(f"{len(data):,} of {stop - start:,} bytes arrived")
            return bytes(data)

        try:
            return with_retries(self.name, request) if stop > start else b""
        except (FileNotFoundError, CkptError):
            self.require_unchanged()
            raise

    def require_unchanged(self) -> None:
        info = fresh_info(self.name)
        # A listing and a direct request do not always return the same metadata keys.
        now = version(info or {})
        same = next((mark == now[key] for key, mark in self.version.items() if key in now), True)
        if info is None or info.get("size") != self.size or not same:
            raise faults.SOURCE_CHANGED.error("it changed or was removed after it was opened", file=self.name)
