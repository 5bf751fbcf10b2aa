"""Stopping a write before any of its changes to the disk."""

import os
import signal
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from ckpttool.engine.location import STAGING_SUFFIX

from .synthetic import files_of

DISK_CHANGES = ("pwritev", "rename", "replace", "mkdir", "remove", "unlink", "rmdir")


@contextmanager
def before_each_change(action):
    """Call `action` before each change to the disk, with the number of earlier ones."""
    numbers = count()

    def watched(function):
        def call(*args, **kwargs):
            action(next(numbers))
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in DISK_CHANGES:
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def change_count(action):
    changes = []
    with before_each_change(changes.append):
        action()
    return len(changes)


def killed_at(change, action):
    """Run `action` in a child that gets SIGKILL before that change to the disk. Say whether it got that far."""
    child = os.fork()
    if not child:
        try:
            with before_each_change(lambda number: number == change and os.kill(os.getpid(), signal.SIGKILL)):
                action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def interrupted_at(change, action):
    """Run `action` with Ctrl-C before that change to the disk. Say whether it got that far."""

    def press(number):
        if number == change:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), before_each_change(press):
        action()
        return False
    return True


def leftovers(folder):
    return set(folder.rglob(f".*{STAGING_SUFFIX}"))


def visible(folder):
    return {name: data for name, data in files_of(folder).items() if STAGING_SUFFIX not in name}
