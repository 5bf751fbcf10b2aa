"""Files on remote storage that stay invisible until they are finished: S3 multipart uploads, or plain streams."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import Any

from ..errors import CkptError, RefusedError
from ..text import format_size
from .remote import file_system, with_retries

S3_PROTOCOLS = ("s3", "s3a")
_SMALLEST_PART, _USUAL_PART, _LARGEST_PART, _MOST_PARTS = 5 << 20, 8 << 20, 5 << 30, 10_000


def part_size(url: str, size: int, memory: int) -> int:
    """The size that keeps to S3's limits and to the memory budget."""
    needed = max(_SMALLEST_PART, -(-size // _MOST_PARTS))
    if needed > _LARGEST_PART - 16:
        raise RefusedError(
            f"{format_size(size)} is more than S3 can hold in one object", file=url, remedy="Write a sharded format."
        )
    if min(needed, size) > memory:
        message = f"S3 needs parts of {format_size(needed)} for it, which is more than --memory"
        raise RefusedError(
            message, file=url, remedy=f"Pass --memory {2 * needed + (1 << 20) >> 20}MiB, or write smaller files."
        )
    return min(max(needed, min(_USUAL_PART, memory // 2)), max(size, 1))


def _call(url: str, method: str, **arguments: Any) -> Any:
    system = file_system("s3")
    return with_retries(url, lambda: system.call_s3(method, Bucket=system.split_path(url)[0], **arguments))


def _key(url: str) -> str:
    return str(file_system("s3").split_path(url)[1])


def list_unfinished_uploads(url: str) -> list[tuple[str, str]]:
    """The address and id of each upload that was begun at or below `url` and never ended."""
    found, markers, key = [], dict[str, str](), _key(url)
    while True:
        page = _call(url, "list_multipart_uploads", Prefix=key, **markers)
        for upload in page.get("Uploads", []):
            if upload["Key"] == key or upload["Key"].startswith(f"{key}/"):
                found.append((url + upload["Key"].removeprefix(key), upload["UploadId"]))
        if not page.get("IsTruncated"):
            return found
        markers = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}


def etag_of(receipts: list[tuple[str, int]]) -> str:
    """The tag that S3 will give to the object of these parts."""
    with suppress(ValueError):
        digests = b"".join(bytes.fromhex(tag.strip('"')) for tag, _ in receipts)
        return f"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(receipts)}"
    return "unknown"


class Multipart:
    """Picklable, so that any machine can send any part. With the `upload_id` of an earlier run it continues that."""

    def __init__(self, url: str, upload_id: str | None = None) -> None:
        self.url, self.key, self.is_continued = url, _key(url), upload_id is not None
        self.upload_id = upload_id or _call(url, "create_multipart_upload", Key=self.key)["UploadId"]

    def _call(self, method: str, **arguments: Any) -> Any:
        return _call(self.url, method, Key=self.key, UploadId=self.upload_id, **arguments)

    def __call__(self, number: int, data: bytearray) -> tuple[str, int]:
        """Return the part's tag, and how many of its bytes the store already had."""
        if self.is_continued:
            for part in self._call("list_parts", PartNumberMarker=number - 1, MaxParts=1).get("Parts", []):
                same = part["ETag"].strip('"') == hashlib.md5(data, usedforsecurity=False).hexdigest()
                if same and part["PartNumber"] == number:
                    return part["ETag"], len(data)
        return self._call("upload_part", PartNumber=number, Body=data)["ETag"], 0

    def finish(self, receipts: list[tuple[str, int]]) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, (tag, _) in enumerate(receipts, 1)]
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})

    def abort(self) -> None:
        with suppress(FileNotFoundError, CkptError):
            self._call("abort_multipart_upload")


class Stream:
    """For storage with no multipart interface: the parts must come in order, from this process."""

    def __init__(self, url: str, size: int) -> None:
        self.url, self.left = url, size
        self.file: Any = None

    def __call__(self, number: int, data: bytearray) -> tuple[str, int]:
        if number == 1:
            system = file_system(self.url.partition("://")[0])
            with_retries(self.url, lambda: system.makedirs(self.url.rpartition("/")[0], exist_ok=True))
            self.file = with_retries(self.url, lambda: system.open(self.url, "wb"))
        self.file.write(data)
        self.left -= len(data)
        if not self.left:
            self.file.close()
        return "", 0

    def finish(self, receipts: list[tuple[str, int]]) -> None:
        """Nothing to do: the file was closed after its last part."""

    def abort(self) -> None:
        if self.file is not None and not self.file.closed:
            self.file.discard()
