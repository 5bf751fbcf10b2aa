"""Putting output in place on storage that cannot rename.

On S3 the files are uploaded to their final names and stay invisible until all are whole; then they are completed, the
one that marks the checkpoint last. Elsewhere, and when the output is to be read before the commit, they go to a staging
prefix and are copied by the server. What is being replaced is first copied to `old/` there, and a later run that finds
`old/` with the mark `replacing` puts it back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from ..errors import CkptError, RefusedError, UnsupportedError
from .executors import REQUESTS_AT_ONCE, Threads
from .location import STAGING_SUFFIX, Location, locate, safe_parts
from .output import OutputFile
from .parts import write_parts
from .remote import file_system, fresh_info, retried
from .runner import Resources, Results
from .uploads import S3_PROTOCOLS, Multipart, Stream, part_size, unfinished
from .writer import Work

_READ_ONLY = ("http", "https", "hf")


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

    @property
    def output(self) -> Location:
        return locate(f"{self.base}/{self.name}")

    def _relative(self, file: OutputFile) -> str:
        return "/".join(
            [*([] if file.beside else [self.name]), *(safe_parts(file.path, self.name) if file.path else [])]
        )

    def write(self, work: Work, resources: Resources) -> Results:
        names = [self._relative(file) for file in work.files]
        sizes = [
            part_size(f"{self.parent}/{n}", file.size, resources.memory)
            for n, file in zip(names, work.files, strict=True)
        ]
        earlier = self._earlier_uploads(names) if self.is_s3 else {}

        def begin(index: int) -> None:
            url = f"{self.base}/{names[index]}"
            self.uploads[names[index]] = (
                Multipart(url, earlier.get(url)) if self.is_s3 else Stream(url, work.files[index].size)
            )

        list(Threads(REQUESTS_AT_ONCE).map(begin, range(len(names))))
        senders = [self.uploads[name] for name in names]
        results, receipts = write_parts(work, senders, sizes, resources.for_remote(), in_order=not self.is_s3)
        self.receipts = dict(zip(names, receipts, strict=True))
        self.reused = sum(size for file in receipts for _, size in file)
        if self.base != self.parent:
            self._each(self._finish, names)
        return results

    def _earlier_uploads(self, names: Sequence[str]) -> dict[str, str]:
        """Abort what killed runs left, except the uploads that are to be continued."""
        kept: dict[str, str] = {}
        wanted = {f"{self.base}/{name}" for name in names} if self.resume else set()
        for top in (*dict.fromkeys(f"{self.parent}/{name.partition('/')[0]}" for name in names), self.folder):
            for url, upload_id in unfinished(top):
                if url in wanted and url not in kept:
                    kept[url] = upload_id
                else:
                    Multipart(url, upload_id).abort()
        return kept

    def _finish(self, name: str) -> None:
        self.uploads[name].finish(self.receipts[name])
        del self.uploads[name]

    def commit(self, files: Sequence[OutputFile], *, replace: bool) -> None:
        names = [self._relative(file) for file in files]
        tops = list(dict.fromkeys(name.partition("/")[0] for name in names))
        old = [name for top in tops for name in self._below(self.parent, top)]
        if old and not replace:
            message = "it appeared while the output was being written"
            raise RefusedError(message, file=f"{self.parent}/{old[0]}", remedy="Pass --force to replace it.")
        publish = self._finish if self.base == self.parent else partial(self._copy, self.base, self.parent)
        if len(names) == 1 and old in ([], names):
            publish(names[0])
            return
        self._each(partial(self._copy, self.parent, f"{self.folder}/old"), old)
        retried(self.folder, lambda: self.system.pipe_file(f"{self.folder}/replacing", "\n".join(tops).encode()))
        self._delete(self.parent, [name for name in old if name == names[-1]])
        self._delete(self.parent, [name for name in old if name != names[-1]])
        self._each(publish, names[:-1])
        publish(names[-1])
        self._delete(self.folder, ["replacing"])

    def clear(self) -> None:
        """Undo a commit that stopped halfway, and remove the staging prefix."""
        if fresh_info(f"{self.folder}/replacing"):
            tops = retried(self.folder, lambda: self.system.cat_file(f"{self.folder}/replacing")).decode().split("\n")
            for top in tops:
                self._delete(self.parent, self._below(self.parent, "/".join(safe_parts(top, self.folder))))
                self._each(
                    partial(self._copy, f"{self.folder}/old", self.parent), self._below(f"{self.folder}/old", top)
                )
            self._delete(self.folder, ["replacing"])
        parent, _, name = self.folder.rpartition("/")
        self._delete(parent, self._below(parent, name))

    def _below(self, base: str, top: str) -> list[str]:
        """The files at or under `top`, relative to `base`."""
        url = f"{base}/{top}"
        info = fresh_info(url)
        if info is None or info["type"] != "directory":
            return [top] if info else []
        prefix = self.system._strip_protocol(url)
        return [top + path.removeprefix(prefix) for path in retried(url, lambda: self.system.find(url))]

    def _copy(self, source: str, target: str, name: str) -> None:
        if not self.is_s3:
            self.system.makedirs(f"{target}/{name}".rpartition("/")[0], exist_ok=True)
        retried(f"{target}/{name}", lambda: self.system.cp_file(f"{source}/{name}", f"{target}/{name}"))

    def _delete(self, base: str, names: Sequence[str]) -> None:
        self._each(lambda name: retried(f"{base}/{name}", lambda: self.system.rm_file(f"{base}/{name}")), names)

    @staticmethod
    def _each(action: Callable[[str], object], names: Sequence[str]) -> None:
        list(Threads(REQUESTS_AT_ONCE).map(action, names))


@contextmanager
def staged(destination: str, *, readable: bool, resume: bool) -> Iterator[RemoteStaging]:
    """With `readable`, `output` can be opened before the commit. A failed upload is aborted."""
    staging = RemoteStaging(destination, readable, resume)
    staging.clear()
    try:
        yield staging
    except KeyboardInterrupt:
        if resume:
            staging.uploads.clear()
        raise
    finally:
        for upload in staging.uploads.values():
            upload.abort()
        # If the storage has gone away, the first error is the one to show, and the next run will clear up.
        with suppress(CkptError):
            staging.clear()
