"""Results as self-contained HTML pages: no scripts, and nothing fetched."""

from __future__ import annotations

from pathlib import Path

from ..errors import RefusedError

HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
"""Every page starts with exactly this, which is how `write_page` recognises one."""


def write_page(path: str, page: str) -> None:
    """Overwrite only a page that ckpttool wrote, so that a mistyped path cannot destroy another file."""
    target = Path(path)
    if target.is_file():
        with target.open("rb") as file:
            start = file.read(len(HEAD))
        if start and start != HEAD.encode():
            raise RefusedError(
                "it exists, and is no HTML page of ckpttool's", file=path, remedy="Give --html another name."
            )
    target.write_text(page, encoding="utf-8")
