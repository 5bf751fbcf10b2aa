"""A quick, seeded share of what the fuzzer does, on every sample."""

import pytest
from fuzz import targets
from fuzz.mutations import each_damage
from support import FIXTURES, writable_copy
from support.samples import SAMPLES

ROUNDS = 25


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_damage_gives_a_result_or_a_clear_error(sample, tmp_path):
    group = FIXTURES / sample.path.relative_to(FIXTURES).parts[0]
    path = writable_copy(group, tmp_path / "copy") / sample.path.relative_to(group)
    for sidecar in (tmp_path / "copy").rglob(".*.crc"):
        sidecar.unlink()
    for number in each_damage(path, sample.path, str(sample), ROUNDS):
        targets.exercise(path, sample.assume, tmp_path)
        if not number % 5:
            targets.mend_and_mix(path, sample.path, sample.assume, tmp_path)
