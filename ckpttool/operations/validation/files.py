"""The checks that need no format, and so also work on a checkpoint that cannot be opened."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePosixPath

from ... import faults, limits
from ...checkpoint.checkpoint import Checkpoint
from ...engine.location import Location, json_object, seals_of
from ...engine.resources import Resources
from ...errors import DamagedError
from ...findings import Finding
from ...tensors.build import file_of
from .. import seals
from . import rules


def other_damaged_files(path: Location, first: Finding) -> Iterator[Finding]:
    """Reading stops at the first bad file, but a failed clone or download usually leaves many."""
    suffix = PurePosixPath(first.file or "").suffix
    if not suffix or first.file == str(path):
        return
    for file in path.files():
        if file.name.endswith(suffix) and str(file) != first.file:
            try:
                file.open()
            except DamagedError as error:
                # Some formats leave empty files on purpose.
                if error.code != faults.FILE_EMPTY.code or error.code == first.code:
                    yield Finding.of(error)


def torn_settings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Readers carry these files along without parsing them. The tokenizer's have a rule of their own."""
    for name, data in checkpoint.files.items():
        if name.endswith("_config.json") and name != "tokenizer_config.json":
            where = file_of(data) or f"{checkpoint.path}/{name}"
            limits.check(data.nbytes, limits.METADATA_BYTES, "the file's size", where)
            try:
                json_object(data.tobytes(), where)
            except DamagedError as error:
                yield Finding.of(error)


def seal_findings(path: Location, resources: Resources, quick: bool) -> Iterator[Finding]:
    for seal in seals_of(path):
        try:
            digests = seals.read_seal(seal)
        except DamagedError as error:
            yield Finding.of(error)
            continue
        to_hash = [] if quick else [file for file in digests if file.is_file()]
        for file in digests:
            if not file.is_file():
                yield rules.SEAL_BROKEN.finding(f"{seal.name} lists it, but it is missing", file=file)
        for file, found in seals.digests_of(to_hash, resources).items():
            if found != digests[file]:
                message = f"its SHA-256 is {found[:12]}..., but {seal.name} has {digests[file][:12]}..."
                yield rules.SEAL_BROKEN.finding(message, file=file)
        sealed = {seals.normalize_path(file) for file in digests}
        for file in seals.files_of([path]):
            if seals.normalize_path(file) not in sealed:
                yield rules.UNSEALED_FILE.finding(f"{seal.name} does not list it", file=file)
