"""Every sample that a `fixtures/*/samples.json` lists."""

import json
from pathlib import Path
from typing import NamedTuple

from . import FIXTURES


class Sample(NamedTuple):
    path: Path
    format: str
    step: int | None
    assume: dict

    def __str__(self):
        return str(self.path.relative_to(FIXTURES))


SAMPLES = [
    Sample(listing.parent / entry["path"], entry["format"], entry.get("step"), entry.get("assume", {}))
    for listing in sorted(FIXTURES.glob("*/samples.json"))
    for entry in json.loads(listing.read_text())
]
