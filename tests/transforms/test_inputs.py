"""Every checkpoint that a write reads is checked, protected, and part of what --resume requires to be the same."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from support import run

import ckpttool
from ckpttool.adapter import weighted_sum
from ckpttool.transforms import Transform
from ckpttool.transforms.casting import Cast

SIZE = 1 << 18


def average(first, second, factors=(0.5, 0.5)):
    return replace(first, weights={n: weighted_sum([w, second[n]], factors) for n, w in first.weights.items()})


@dataclass(frozen=True)
class Average(Transform):
    other: ckpttool.Checkpoint

    @property
    def inputs(self):
        return [self.other]

    def apply(self, checkpoint, report):
        return average(checkpoint, self.other)


def mix_in_hand(first, second, out, **arguments):
    return ckpttool.convert(average(ckpttool.open(first), ckpttool.open(second)), out, **arguments)


def mix_by_transform(first, second, out, **arguments):
    other = pickle.loads(pickle.dumps(ckpttool.open(second)))
    return ckpttool.convert(first, out, transforms=[Average(other)], **arguments)


mixes = pytest.mark.parametrize("mix", [mix_in_hand, mix_by_transform])


@pytest.fixture
def pair(tmp_path):
    for name, value in ("a.pt", 1.0), ("b.pt", 3.0):
        torch.save({"w": torch.full((SIZE,), value)}, tmp_path / name)
    return tmp_path / "a.pt", tmp_path / "b.pt"


@mixes
def test_a_flipped_bit_in_a_second_input_stops_the_write(tmp_path, pair, mix):
    mix(*pair, tmp_path / "mean.safetensors")
    assert (ckpttool.open(tmp_path / "mean.safetensors")["w"].numpy() == 2).all()
    data = bytearray(pair[1].read_bytes())
    data[len(data) // 2] ^= 1
    pair[1].write_bytes(data)
    with pytest.raises(ckpttool.DamagedError, match="CRC-32") as error:
        mix(*pair, tmp_path / "out.safetensors")
    assert "b.pt" in str(error.value.file)
    assert not (tmp_path / "out.safetensors").exists()


@mixes
def test_replicas_of_a_second_input_are_compared(tmp_path, pair, mix):
    ckpttool.reshard(pair[1], tmp_path / "ranks", to="ranks", dp=2)
    (copy,) = (tmp_path / "ranks" / "rank_000001").glob("model*")
    copy.write_bytes(copy.read_bytes()[:-1] + b"\x41")
    with pytest.raises(ckpttool.RefusedError, match="differ"):
        mix(pair[0], tmp_path / "ranks", tmp_path / "out.safetensors")


@mixes
def test_dst_may_not_lie_in_a_second_input(tmp_path, pair, mix):
    ckpttool.reshard(pair[1], tmp_path / "ranks", to="ranks", dp=1)
    with pytest.raises(ckpttool.RefusedError, match="lies inside the source"):
        mix(pair[0], tmp_path / "ranks", tmp_path / "ranks" / "out.safetensors")


def test_resume_refuses_other_factors(tmp_path, pair):
    def write(factors, **arguments):
        mean = average(*map(ckpttool.open, pair), factors)
        return ckpttool.convert(mean, tmp_path / "out.safetensors", resume=True, jobs=1, memory="48KiB", **arguments)

    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write((0.5, 0.5), progress=interrupt)
    with pytest.raises(ckpttool.CkptError, match="other options"):
        write((0.9, 0.1))
    assert any("resumed after" in entry.message for entry in write((0.5, 0.5)).report)
    assert np.unique(ckpttool.open(tmp_path / "out.safetensors")["w"].numpy()) == [2]


def test_a_dry_run_lists_the_checks_of_transforms_and_inputs(tmp_path, pair):
    run("convert", pair[0], tmp_path / "a.safetensors")
    transforms = [Average(ckpttool.open(pair[1])), Cast("bf16", trains_masters=False)]
    result = ckpttool.convert(tmp_path / "a.safetensors", tmp_path / "out.pt", transforms=transforms, dry_run=True)
    assert result.pending == ["casts do not overflow", "stored checksums match"]
