"""The rules on an optimizer's moments, master weights and slots, each firing and silent."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.faulty import GATE, RANDOM, SHAPES, UP, altered, bfloat16, codes, findings, moments

from ckpttool.adapter import Checkpoint, Group, Optimizer, drop_weights, dtypes, from_numpy, full
from ckpttool.tensors.tensor import zeros


def adam_state(slots, step, kind="adamw", **settings):
    return Checkpoint(optimizers=[Optimizer(kind, [Group(["#0"], settings)], {"#0": slots}, step)])


def swap_second_moments(optimizer):
    one, other = optimizer.state[UP], optimizer.state[GATE]
    one["exp_avg_sq"], other["exp_avg_sq"] = other["exp_avg_sq"], one["exp_avg_sq"]


def test_one_negative_second_moment_beside_sound_weights(checkpoint, optimizer):
    slots = optimizer.state[UP]
    slots["exp_avg"], slots["exp_avg_sq"] = altered(slots["exp_avg"], 3, 0), altered(slots["exp_avg_sq"], 3, -0.0)
    assert findings(checkpoint) == []
    slots["exp_avg_sq"] = altered(slots["exp_avg_sq"], 9, -1e-12)
    assert [(f.code, f.tensor) for f in findings(checkpoint)] == [("negative-moment", f"optim/{UP}/exp_avg_sq")]


def test_swapped_second_moments_break_the_bound(checkpoint, optimizer):
    swap_second_moments(optimizer)
    assert {(f.code, f.tensor) for f in findings(checkpoint)} == {
        ("adam-bound", f"optim/{name}/exp_avg_sq") for name in (UP, GATE)
    }


def test_without_betas_or_names_the_bound_is_a_warning(optimizer):
    def bare():
        state = {f"#{number}": slots for number, slots in enumerate(optimizer.state.values())}
        return findings(Checkpoint(optimizers=[Optimizer(state=state)]))

    assert bare() == []
    swap_second_moments(optimizer)
    assert {(f.code, f.severity, "exp_avg" in f.message) for f in bare()} == {("adam-bound-likely", "warning", True)}


@settings(max_examples=40)
@given(st.sampled_from([0, 0.5, 0.9, 0.99]), st.sampled_from([0.9, 0.95, 0.999]), st.integers(1, 60))
def test_the_gradients_that_reach_the_bound_pass(beta1, beta2, step):
    # Cauchy-Schwarz is an equality for these.
    gradients = [np.full(4, (beta1 / beta2) ** age, np.float32) for age in reversed(range(step))]
    slots = moments(gradients, (beta1, beta2))
    assert codes(adam_state(slots, step, betas=(beta1, beta2))) == set()
    slots["exp_avg"] = from_numpy(slots["exp_avg"].numpy() * 2)
    assert codes(adam_state(slots, step, betas=(beta1, beta2))) == {"adam-bound"}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_moments_kept_in_low_precision_pass(dtype):
    mean = square = np.zeros(RANDOM.shape[1], dtype)
    for gradient in (RANDOM + 1) * np.logspace(-25, 0, RANDOM.shape[1], dtype=np.float32):
        mean = (0.9 * mean.astype(np.float32) + 0.1 * gradient).astype(dtype)
        square = (0.999 * square.astype(np.float32) + 0.001 * gradient**2).astype(dtype)
    assert ((square == 0) & (mean != 0)).any()
    slots = {"exp_avg": from_numpy(mean), "exp_avg_sq": from_numpy(square)}
    assert codes(adam_state(slots, len(RANDOM), betas=(0.9, 0.999))) == set()


def test_optimizers_that_only_resemble_adam_have_no_bound():
    slots = {"exp_avg": full(dtypes.FLOAT32, [4], 1), "exp_avg_sq": full(dtypes.FLOAT32, [4], 1e-6)}
    assert codes(adam_state(slots, 5, betas=(0.9, 0.999))) == {"adam-bound"}
    assert codes(adam_state({**slots, "s": slots["exp_avg"]}, 5, betas=(0.9, 0.999))) == set()
    assert codes(adam_state(slots, 5, betas=(0.9, 0.99, 0.999))) == set()
    assert codes(adam_state(slots, 5, "adafactor", betas=(0.9, 0.999))) == set()


def test_betas_that_were_only_assumed_prove_nothing():
    checkpoint = adam_state(moments([np.ones(4, np.float32)]), 1, betas=(0.9, 0.95))
    assert codes(checkpoint) == {"adam-bound"}
    checkpoint.optimizers[0].rule["assumed_betas"] = True
    assert codes(checkpoint) == set()


def test_a_scheduled_beta_widens_the_bound():
    slots = moments([np.ones(4, np.float32)], (0.85, 0.999))
    assert codes(adam_state(slots, 1, betas=(0.95, 0.999))) == {"adam-bound"}
    assert codes(adam_state(slots, 1, betas=(0.95, 0.999), base_momentum=0.85, max_momentum=0.95)) == set()


@pytest.mark.parametrize(
    ("weight", "fires"),
    [
        (bfloat16(RANDOM), False),
        (bfloat16(RANDOM, 0), False),
        (bfloat16(RANDOM, 0xFFFF), False),
        (from_numpy(RANDOM.astype(np.float16)), False),
        (from_numpy(RANDOM), False),
        (bfloat16(RANDOM, 0x28000), True),
        (bfloat16(np.roll(RANDOM, 64)), True),
        (altered(from_numpy(RANDOM.astype(np.float16)), -1, 9), True),
        (altered(from_numpy(RANDOM), 7, RANDOM[0, 7] * 1.0001), True),
    ],
)
def test_a_weight_is_its_master_rounded_either_way(weight, fires):
    checkpoint = Checkpoint({"w": weight}, optimizers=[Optimizer(state={"w": {"master": from_numpy(RANDOM)}})])
    assert codes(checkpoint) == ({"master-mismatch"} if fires else set())


def test_zero_moments(checkpoint, optimizer):
    def clear(name, *slots):
        optimizer.state[name].update(dict.fromkeys(slots, zeros(dtypes.FLOAT32, SHAPES[name])))

    clear(GATE, "exp_avg", "exp_avg_sq")
    assert codes(checkpoint) == set()
    clear(UP, "exp_avg")
    assert codes(checkpoint) == {"zero-moments"}
    for name in SHAPES:
        clear(name, "exp_avg", "exp_avg_sq")
    assert [finding.code for finding in findings(checkpoint)] == ["zero-moments"]


def test_missing_slots(checkpoint, optimizer):
    del optimizer.state[UP]["exp_avg_sq"]
    assert [(f.code, f.tensor) for f in findings(checkpoint)] == [("slot-missing", f"optim/{UP}/exp_avg_sq")]
    del optimizer.state[UP]
    assert codes(checkpoint) == {"no-history"}
    optimizer.groups[0].params.remove(UP)
    assert codes(checkpoint) == set()
    optimizer.state.clear()
    assert codes(checkpoint) == {"slot-missing"}


@pytest.mark.parametrize("named", [True, False])
def test_transposed_slots(checkpoint, optimizer, named):
    if not named:
        optimizer.state = {f"#{number}": slots for number, slots in enumerate(optimizer.state.values())}
        optimizer.groups[0].params[:] = optimizer.state
    assert codes(checkpoint) == set()
    slots = optimizer.state[UP if named else f"#{list(SHAPES).index(UP)}"]
    slots.update({slot: tensor.transposed() for slot, tensor in slots.items()})
    assert codes(checkpoint) == {"slot-shape"}


def test_state_for_a_weight_that_is_not_there(checkpoint, optimizer):
    assert codes(replace(checkpoint, weights=drop_weights(checkpoint, [UP]).weights, config={})) == {"orphaned-state"}
    optimizer.groups[0].params.remove(UP)
    assert codes(checkpoint) == {"orphaned-state"}


def test_more_unnamed_entries_than_weights(checkpoint, optimizer):
    state = {f"#{number}": slots for number, slots in enumerate(optimizer.state.values())}
    unnamed = Checkpoint(checkpoint.weights, optimizers=[Optimizer(state=state)])
    assert codes(unnamed) == set()
    assert codes(drop_weights(unnamed, [UP])) == {"orphaned-state"}
