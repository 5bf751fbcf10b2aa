"""A quick, seeded share of what the fuzzer does, on every sample."""

import random

import pytest
from fuzz import targets
from fuzz.mutations import damage
from support import FIXTURES, writable_copy
from support.samples import SAMPLES

ROUNDS = 25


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
        damage(file, group / file.relative_to(tmp_path / "copy"), rng)
        damaged = file.read_bytes()
        targets.exercise(path, sample.assume, tmp_path)
        assert file.read_bytes() == damaged
        file.write_bytes(original)
