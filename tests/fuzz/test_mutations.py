"""A quick, seeded share of what the fuzzer does, on every sample."""

import random
import zipfile

import pytest
from fuzz import targets
from support import FIXTURES, writable_copy
from support.samples import SAMPLES

ROUNDS = 25
EXTREMES = (b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(4), b"\0\0\0\x80", b"null", b"-1", b"[]", b"1e99")


def mutated(data, rng):
    """Structure is mostly at the two ends of a file."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        near = rng.randrange(min(len(data), 2000) or 1)
        at = rng.choice((near, near, len(data) - near, rng.randrange(len(data) + 1)))
        new = rng.choice((rng.randbytes(1), rng.randbytes(1), rng.choice(EXTREMES), b""))
        data[at : at + (len(new) or rng.randrange(1, 9))] = new
    return bytes(data)


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_damage_gives_a_result_or_a_clear_error(sample, tmp_path):
    group = FIXTURES / sample.path.relative_to(FIXTURES).parts[0]
    path = writable_copy(group, tmp_path / "copy") / sample.path.relative_to(group)
    for sidecar in (tmp_path / "copy").rglob(".*.crc"):
        sidecar.unlink()
    rng = random.Random(str(sample))
    files = sorted(file for file in [path, *path.rglob("*")] if file.is_file())
    for _ in range(ROUNDS):
        file = rng.choice(files)
        original = file.read_bytes()
        pristine = group / file.relative_to(tmp_path / "copy")
        if file.suffix in (".pt", ".pth", ".tar", ".bin") and zipfile.is_zipfile(file) and rng.random() < 0.7:
            targets.with_pickle(pristine, mutated(targets.pickle_of(pristine), rng), file)
        else:
            file.write_bytes(mutated(original, rng))
        damaged = file.read_bytes()
        targets.exercise(path, sample.assume, tmp_path)
        assert file.read_bytes() == damaged
        file.write_bytes(original)
