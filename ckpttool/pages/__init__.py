"""Results as self-contained HTML pages: no scripts, and nothing fetched."""

from __future__ import annotations

from pathlib import Path

from ..errors import RefusedError

DOCTYPE = "<!doctype html>"


def write_page(path: str, page: str) -> None:
    """Only an earlier page is replaced, so that a slip of the hand cannot cost a checkpoint."""
    target = Path(path)
    if target.is_file():
        with target.open("rb") as file:
            start = file.read(len(DOCTYPE))
        if start and start.lower() != DOCTYPE.encode():
            raise RefusedError("it exists, and is no HTML page", file=path, remedy="Give --html another name.")
    target.write_text(page, encoding="utf-8")
