"""Telling containers apart by their first bytes."""

from ckpttool.adapter import Location

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")


def is_torch_file(path: Location) -> bool:
    """By the first bytes alone, so that a file that is cut short still counts."""
    head = path.head()
    if head.startswith(b"PK\x03\x04"):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return b"/" in first_member
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def is_safetensors_file(path: Location) -> bool:
    head = path.head()
    return head[8:].lstrip()[:1] == b"{" and head[5:8] == bytes(3)
