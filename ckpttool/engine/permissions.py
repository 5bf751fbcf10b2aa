"""Giving an output the owner, group and permissions of what it replaces."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress


def inherit(new: str, old: str) -> None:
    """Copy each entry's access from the old entry of that name, or else from the most private old file or folder."""
    olds = [path for path in _tree(old) if os.path.exists(path)]
    private = {
        is_dir: min((path for path in olds if os.path.isdir(path) == is_dir), key=_count_access_bits, default=None)
        for is_dir in (False, True)
    }
    for path in _tree(new):
        counterpart, is_dir = old + path.removeprefix(new), os.path.isdir(path)
        if os.path.exists(counterpart) and os.path.isdir(counterpart) == is_dir:
            _copy_access(counterpart, path)
        elif model := private[is_dir]:
            _copy_access(model, path)
        elif olds:
            # A file in what was an empty folder, or a folder in a file's place, is at most as open as that was.
            status = os.stat(old)
            closed = sum(0o7 << shift for shift in (0, 3) if not status.st_mode & 0o4 << shift)
            _set_access(path, status, stat.S_IMODE(os.stat(path).st_mode) & ~closed)


def _tree(top: str) -> list[str]:
    return [top, *(os.path.join(at, name) for at, folders, files in os.walk(top) for name in (*folders, *files))]


def _count_access_bits(path: str) -> int:
    return (os.stat(path).st_mode & 0o077).bit_count()


def _copy_access(old: str, new: str) -> None:
    status = os.stat(old)
    if sys.platform == "linux":
        # With an access control list, the group's bits of the mode are its mask.
        for name in ("system.posix_acl_access", "system.posix_acl_default"):
            with suppress(OSError):
                os.setxattr(new, name, os.getxattr(old, name))
    # A folder that its owner may not write to cannot be moved into place.
    _set_access(new, status, stat.S_IMODE(status.st_mode) | (stat.S_IRWXU if os.path.isdir(new) else 0))


def _set_access(path: str, old: os.stat_result, mode: int) -> None:
    if sys.platform != "win32":
        # Only root may give a file away, and others may choose only among their own groups.
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):
            with suppress(OSError):
                os.chown(path, owner, group)
    if os.stat(path).st_gid != old.st_gid:
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    # Some file systems have no permissions.
    with suppress(OSError):
        os.chmod(path, mode)
