"""Telling containers apart by their first bytes."""

from ckpttool.adapter import Location

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")


def first_zip_member(head: bytes) -> str | None:
    """Its name, or None if these are not the first bytes of a zip archive."""
    if not head.startswith(b"PK\x03\x04"):
        return None
    return head[30 : 30 + int.from_bytes(head[26:28], "little")].decode("latin-1")


def is_torch_file(path: Location) -> bool:
    """By the first bytes alone, so that a file that is cut short still counts."""
    head = path.head()
    if (member := first_zip_member(head)) is not None:
        return "/" in member
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def is_safetensors_file(path: Location) -> bool:
    head = path.head()
    return head[8:].lstrip()[:1] == b"{" and head[5:8] == bytes(3)
