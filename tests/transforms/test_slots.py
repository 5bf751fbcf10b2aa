"""Moving elements moves the optimizer's slots, and changing values never silently changes them."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import ckpttool
from ckpttool.adapter import Checkpoint, Group, Move, Optimizer, Report, concat, from_numpy, rearrange, weighted_sum
from ckpttool.transforms import Transform, apply_transforms

VALUES = np.arange(4, dtype=np.float32).reshape(2, 2)


def trained(name="w"):
    slots = {"master": from_numpy(VALUES), "exp_avg_sq": from_numpy(VALUES * 1e-8)}
    return Checkpoint({"w": from_numpy(VALUES)}, optimizers=[Optimizer("adam", [Group([name], {})], {name: slots})])


def plus_one(tensor):
    return weighted_sum([tensor, from_numpy(np.ones(tensor.shape, np.float32))], [1, 1])


def apply_move(function):
    result = rearrange(trained(), [Move(["w"], ["w"], lambda tensors: [function(tensors[0])])])
    slots = result.optimizers[0].state["w"]
    return result["w"].numpy(), slots["master"].numpy(), slots["exp_avg_sq"].numpy()


def test_an_offset_reaches_the_master_but_no_moment():
    np.testing.assert_array_equal(apply_move(plus_one), [VALUES + 1, VALUES + 1, VALUES * 1e-8])


def test_moments_follow_a_transpose_and_padding():
    expected = np.pad(VALUES.T, [(0, 1), (0, 0)])
    np.testing.assert_array_equal(
        apply_move(lambda t: t.permute(1, 0).pad(0, 3)), [expected, expected, expected * 1e-8]
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda tensor: plus_one(tensor).permute(1, 0),
        lambda tensor: concat([tensor, from_numpy(VALUES)]),
        lambda tensor: from_numpy(tensor.numpy() + 1),
    ],
)
def test_new_values_that_the_moments_cannot_follow_are_refused(function):
    with pytest.raises(ckpttool.RefusedError, match="slot exp_avg_sq"):
        apply_move(function)


@dataclass(frozen=True)
class ShiftMoments(Transform):
    def apply(self, checkpoint, report):
        (optimizer,) = checkpoint.optimizers
        state = {name: {slot: plus_one(v) for slot, v in slots.items()} for name, slots in optimizer.state.items()}
        return replace(checkpoint, optimizers=[replace(optimizer, state=state)])


def test_a_transform_must_declare_that_it_changes_slots():
    with pytest.raises(TypeError, match="only moves them"):
        apply_transforms(trained(), [ShiftMoments()], Report())


def test_weights_only_needs_no_names_to_exclude_a_tensor(tmp_path):
    source = trained("#0")
    source.weights["unused"] = from_numpy(VALUES)
    with pytest.raises(ckpttool.RefusedError, match="--weights-only"):
        ckpttool.convert(source, tmp_path / "out.safetensors", exclude="unused", with_state=True)
    ckpttool.convert(source, tmp_path / "out.safetensors", exclude="unused", with_state=False)
    assert list(ckpttool.open(tmp_path / "out.safetensors").weights) == ["w"]
