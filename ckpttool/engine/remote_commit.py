"""Putting output in place on storage that cannot rename.

On S3 the files are uploaded to their final names and stay invisible until all are whole; then they are completed, the
one that marks the checkpoint last. Elsewhere, and when the output is to be read before the commit, they go to a staging
prefix and are copied by the server. What is being replaced is first copied to `old/` there, and a later run that finds
`old/` with the mark `replacing` puts it back, unless DST holds anything that is neither the old checkpoint nor that
commit's output.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ..errors import CkptError, DamagedError, RefusedError, UnsupportedError
from ..text import shorten
from .commit import Listing, path_from_parent, require_unchanged
from .executors import for_each
from .location import STAGING_SUFFIX, Location, locate, safe_parts
from .output import OutputFile
from .parts import write_parts
from .remote import file_system, fresh_info, version, with_retries
from .runner import Resources, Results
from .uploads import S3_PROTOCOLS, Multipart, Stream, etag_of, list_unfinished_uploads, part_size
from .writer import Work

_READ_ONLY = ("http", "https", "hf")
_COMPARED_BYTES = 8 << 20


class RemoteStaging:
    def __init__(self, destination: str, readable: bool, resume: bool) -> None:
        protocol = destination.partition("://")[0]
        self.parent, _, self.name = destination.rpartition("/")
        if protocol in _READ_ONLY:
            raise UnsupportedError(f"{protocol}:// paths can only be read", file=destination)
        self.system, self.is_s3, self.resume = file_system(protocol), protocol in S3_PROTOCOLS, resume
        if self.is_s3 and self.parent.endswith("/"):
            raise RefusedError("it is a whole bucket", file=destination, remedy="Name a file or folder inside it.")
        self.folder = f"{self.parent}/.{self.name}{STAGING_SUFFIX}"
        self.base = self.parent if self.is_s3 and not readable else f"{self.folder}/new"
        self.uploads: dict[str, Multipart | Stream] = {}
        self.receipts: dict[str, list[tuple[str, int]]] = {}
        self.reused = 0
        self._published: set[str] = set()
        self._last_file: tuple[str, object] | None = None

    @property
    def output(self) -> Location:
        return locate(f"{self.base}/{self.name}")

    def write(self, work: Work, resources: Resources) -> Results:
        names = [path_from_parent(file, self.name) for file in work.files]
        totals = {name: file.size for name, file in zip(names, work.files, strict=True)}
        sizes = [part_size(f"{self.parent}/{name}", totals[name], resources.memory) for name in names]
        earlier = self._resume_uploads(names) if self.is_s3 else {}

        def begin(name: str) -> None:
            url = f"{self.base}/{name}"
            self.uploads[name] = Multipart(url, earlier.get(url)) if self.is_s3 else Stream(url, totals[name])

        for_each(begin, names)
        senders = [self.uploads[name] for name in names]
        results, receipts = write_parts(work, senders, sizes, resources.for_remote(), in_order=not self.is_s3)
        self.receipts = dict(zip(names, receipts, strict=True))
        self.reused = sum(size for file in receipts for _, size in file)
        if self.base != self.parent:
            for_each(self._finish, names)
        return results

    def _resume_uploads(self, names: Sequence[str]) -> dict[str, str]:
        """Abort what killed runs left, except the uploads that are to be continued."""
        kept: dict[str, str] = {}
        wanted = {f"{self.base}/{name}" for name in names} if self.resume else set()
        for top in (*dict.fromkeys(f"{self.parent}/{name.partition('/')[0]}" for name in names), self.folder):
            for url, upload_id in list_unfinished_uploads(top):
                if url in wanted and url not in kept:
                    kept[url] = upload_id
                else:
                    Multipart(url, upload_id).abort()
        return kept

    def _finish(self, name: str) -> None:
        self.uploads[name].finish(self.receipts[name])
        del self.uploads[name]

    def listing(self, files: Sequence[OutputFile]) -> Listing:
        tops = dict.fromkeys(path_from_parent(file, self.name).partition("/")[0] for file in files)
        return {name: _stamp(info) for top in tops for name, info in self._list_files(self.parent, top).items()}

    def commit(self, files: Sequence[OutputFile], replaced: Listing) -> None:
        names, now = [path_from_parent(file, self.name) for file in files], self.listing(files)
        require_unchanged(replaced, now, self.parent)
        old = list(now)
        # Drop the backup of an earlier, interrupted commit. DST is replaced in the state that it has now.
        for top in "replacing", "old":
            self._delete(self.folder, list(self._list_files(self.folder, top)))
        if len(names) == 1 and old in ([], names):
            self._last_file = names[0], now.get(names[0])
            self._publish(names[0])
            return
        if old:
            for_each(partial(self._copy, self.parent, f"{self.folder}/old"), old)
            require_unchanged(replaced, self.listing(files), self.parent)
        if self.base == self.parent:
            self._put("etags", [etag_of(self.receipts[name]) for name in names])
        self._put("replacing", list(dict.fromkeys(name.partition("/")[0] for name in names)))
        self._delete(self.parent, [name for name in old if name == names[-1]])
        self._delete(self.parent, [name for name in old if name != names[-1]])
        for_each(self._publish, names[:-1])
        self._publish(names[-1])
        self._last_file = names[-1], None
        self._delete(self.folder, ["replacing"])

    def _publish(self, name: str) -> None:
        if self.base == self.parent:
            self._finish(name)
        else:
            self._copy(self.base, self.parent, name)
        self._published.add(name)

    def is_committed(self) -> bool:
        """Check the storage, because an interrupted request may still have been carried out."""
        if self._last_file is None or fresh_info(f"{self.folder}/replacing"):
            return False
        info = fresh_info(f"{self.parent}/{self._last_file[0]}")
        return info is not None and _stamp(info) != self._last_file[1]

    def recover(self) -> list[str]:
        """Undo a commit that stopped halfway. If others have written to DST since, only return those files."""
        if not (tops := ["/".join(safe_parts(top, self.folder)) for top in self._get("replacing")]):
            return []
        present = {name: info for top in tops for name, info in self._list_files(self.parent, top).items()}
        etags = set(self._get("etags"))
        foreign = [
            name
            for name, info in present.items()
            if name not in self._published and version(info).get("ETag") not in etags
            if not any(self._is_copy(f"{self.folder}/{side}/{name}", name, info) for side in ("old", "new"))
        ]
        if not foreign:
            self._last_file = None
            self._delete(self.parent, list(present))
            old = [name for top in tops for name in self._list_files(f"{self.folder}/old", top)]
            for_each(partial(self._copy, f"{self.folder}/old", self.parent), old)
            self._delete(self.folder, ["replacing"])
        return foreign

    def clear(self) -> None:
        """Remove the staging prefix, except for the backup of a checkpoint that could not be restored."""
        folder, _, name = (f"{self.folder}/new" if self.recover() else self.folder).rpartition("/")
        self._delete(folder, list(self._list_files(folder, name)))

    def _is_copy(self, url: str, name: str, info: dict[str, Any]) -> bool:
        """Whether the file at `url` has the bytes of DST's file `name`."""
        other = fresh_info(url)
        if other is None or other["size"] != info["size"]:
            return False
        if "ETag" in version(info) and version(info)["ETag"] == version(other).get("ETag"):
            return True
        first, second = locate(url).source(), locate(f"{self.parent}/{name}").source()
        spans = ((at, min(_COMPARED_BYTES, first.size - at)) for at in range(0, first.size, _COMPARED_BYTES))
        return all(first.read(*span) == second.read(*span) for span in spans)

    def _put(self, name: str, lines: Sequence[str]) -> None:
        with_retries(self.folder, lambda: self.system.pipe_file(f"{self.folder}/{name}", "\n".join(lines).encode()))

    def _get(self, name: str) -> list[str]:
        url = f"{self.folder}/{name}"
        return with_retries(url, lambda: self.system.cat_file(url)).decode().split("\n") if fresh_info(url) else []

    def _list_files(self, base: str, top: str) -> dict[str, dict[str, Any]]:
        """The files at or under `top`, relative to `base`."""
        url = f"{base}/{top}"
        info = fresh_info(url)
        if info is None or info["type"] != "directory":
            return {top: info} if info else {}
        prefix = self.system._strip_protocol(url)
        found = with_retries(url, lambda: self.system.find(url, detail=True))
        return {top + path.removeprefix(prefix): info for path, info in found.items()}

    def _copy(self, source: str, target: str, name: str) -> None:
        if not self.is_s3:
            self.system.makedirs(f"{target}/{name}".rpartition("/")[0], exist_ok=True)
        with_retries(f"{target}/{name}", lambda: self.system.cp_file(f"{source}/{name}", f"{target}/{name}"))

    def _delete(self, base: str, names: Sequence[str]) -> None:
        for_each(lambda name: with_retries(f"{base}/{name}", lambda: self.system.rm_file(f"{base}/{name}")), names)


def _stamp(info: dict[str, Any]) -> object:
    return info.get("size"), version(info)


@contextmanager
def open_staging(destination: str, *, readable: bool, resume: bool, force: bool) -> Iterator[RemoteStaging]:
    """With `readable`, `output` can be opened before the commit. Only `resume` keeps a failed upload."""
    staging = RemoteStaging(destination, readable, resume)
    if (foreign := staging.recover()) and not force:
        raise RefusedError(
            f"it already exists, and {shorten(foreign)} arrived after an interrupted write to it",
            file=destination,
            remedy=f"Pass --force to replace it. What that write was replacing is in {staging.folder}/old.",
        )
    staging.clear()
    try:
        yield staging
    except BaseException as error:
        if resume and staging.is_s3 and not isinstance(error, DamagedError):
            staging.uploads.clear()
        raise
    finally:
        for upload in staging.uploads.values():
            upload.abort()
        # If the storage has gone away, the first error is the one to show, and the next run will clear up.
        with suppress(CkptError):
            staging.clear()
