"""The rules that read values: each fires on its fault alone, and stays silent on what only looks like it."""

import math
import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.faulty import (
    GATE,
    RANDOM,
    SHAPES,
    UP,
    Container,
    altered,
    codes,
    findings,
    weights_only,
)

from ckpttool.adapter import (
    Checkpoint,
    MemorySource,
    Optimizer,
    Replicas,
    Source,
    concat,
    dtypes,
    faults,
    from_numpy,
    stored,
)
from ckpttool.engine.resources import Resources
from ckpttool.engine.runner import run
from ckpttool.operations.validation.values import ValueScan
from ckpttool.tensors.tensor import zeros

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.complex64]


def test_a_sound_checkpoint_has_no_findings(checkpoint):
    assert findings(checkpoint) == findings(checkpoint, Container) == []


def test_one_run_reports_every_fault(checkpoint, optimizer):
    optimizer.state[UP]["exp_avg"] = altered(optimizer.state[UP]["exp_avg"], 5, np.nan)
    optimizer.state[GATE]["exp_avg_sq"] = altered(optimizer.state[GATE]["exp_avg_sq"], 5, -1e-9)
    checkpoint.config["num_hidden_layers"], checkpoint.trainer.scheduler["last_epoch"] = 4, 3
    assert codes(checkpoint) == {"non-finite", "negative-moment", "config-mismatch", "step-mismatch"}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_non_finite_values_in_any_block(dtype, value):
    tensor = from_numpy(RANDOM.astype(dtype))
    assert findings(Checkpoint({"a.weight": tensor}), memory="64KiB") == []
    (found,) = findings(Checkpoint({"a.weight": altered(tensor, [0, 40_001, -1], value)}), memory="64KiB")
    assert (found.code, found.tensor) == ("non-finite", "model/a.weight")
    assert ("3 NaN" if math.isnan(value) else "3 Inf") in found.message


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, np.float16, np.float32])
def test_the_largest_values_are_finite(dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    assert codes(Checkpoint({"w": from_numpy(np.array([largest, -largest], dtype))})) == set()
    assert codes(Checkpoint({"w": from_numpy(np.array([largest, np.nan], dtype))})) == {"non-finite"}


@pytest.mark.parametrize(
    ("name", "values", "fires"),
    [
        ("causal_mask", [0, -np.inf, 1], False),
        ("h.0.attn.bias", [0, -np.inf, -np.inf], False),
        ("some_buffer", [0, -np.inf, 0], False),
        ("observer.min_val", [np.inf], False),
        ("causal_mask", [0, np.nan], True),
        ("causal_mask", [0, np.inf], True),
        ("fc.bias", [0.5, -np.inf], True),
    ],
)
def test_only_masks_may_hold_negative_infinity(name, values, fires):
    assert codes(Checkpoint({name: from_numpy(np.array(values, np.float32))})) == ({"non-finite"} if fires else set())


def test_zero_weights(checkpoint):
    model = weights_only(checkpoint)
    model.weights[UP] = zeros(dtypes.BFLOAT16, SHAPES[UP])
    assert [(f.code, f.tensor) for f in findings(model)] == [("zero-weight", f"model/{UP}")]
    assert codes(replace(model, config={})) == {"zero-tensor"}
    model.trainer.step = 0
    assert codes(model) == set()
    model.weights = {name: zeros(dtypes.BFLOAT16, shape) for name, shape in SHAPES.items()}
    assert "zero-weight" in codes(replace(model, config={}))


def test_fresh_biases_and_lora_b_may_be_zero():
    fresh = {"fc.bias": [300], "fc.lora_B.weight": [300, 4], "cls_token": [1, 1, 8], "bn.weight": [300]}
    weights = {name: zeros(dtypes.FLOAT32, shape) for name, shape in fresh.items()}
    assert codes(Checkpoint({**weights, "fc.weight": from_numpy(RANDOM)})) == set()


@pytest.mark.parametrize("memory", ["64KiB", None])
def test_a_lost_write_is_told_from_padding_and_pruning(memory):
    def scan(index):
        return findings(Checkpoint({"fc.weight": altered(from_numpy(RANDOM), index, 0)}), memory=memory)

    (found,) = scan(slice(1000, 1000 + 2048))
    assert (found.code, found.message) == ("zeroed-range", "8,192 bytes from element 1,000 on are all zero")
    assert scan(slice(290 * 210, None)) == scan(slice(0, 210)) == scan(slice(None, None, 2)) == []
    assert scan(np.flatnonzero(np.arange(RANDOM.size) % 210 < 150)) == []


class Counting(Source):
    def __init__(self, data):
        self.inner, self.name, self.size, self.reads = MemorySource(data), "counting", len(data), []

    def read_into(self, offset, buffer):
        self.reads.append(len(buffer))
        self.inner.read_into(offset, buffer)


@pytest.mark.parametrize("column_major", [False, True])
def test_each_byte_is_read_once_and_in_long_runs(column_major):
    source = Counting(RANDOM.tobytes() * 3 + (RANDOM**2).tobytes())
    strides = (1, 300) if column_major else None
    weight, *rest = (stored(source, n * RANDOM.nbytes, dtypes.FLOAT32, RANDOM.shape, strides) for n in range(4))
    state = {"w": dict(zip(("master", "exp_avg", "exp_avg_sq"), rest, strict=True))}
    assert findings(Checkpoint({"w": weight}, optimizers=[Optimizer(state=state)]), jobs=1, memory="1MiB") == []
    assert sum(source.reads) == source.size
    assert len(source.reads) < 150


def test_the_scan_can_be_sent_to_other_machines(checkpoint):
    jobs = ValueScan(checkpoint).jobs
    results = run(pickle.loads(pickle.dumps(jobs)), Resources()).values
    assert pickle.loads(pickle.dumps(results)) == run(jobs, Resources()).values


def test_shards_that_end_mid_row_are_scanned_whole():
    flat = altered(from_numpy(RANDOM), 1001, np.nan).flatten()
    assert codes(Checkpoint({"w": concat([flat[:1001], flat[1001:]]).reshape(300, 210)})) == {"non-finite"}


def test_drifted_replicas_name_tensor_ranks_and_gap():
    norm = from_numpy(np.ones(12, np.float32))
    checkpoint = Checkpoint({"norm": norm}, replicas=[Replicas("model/norm", [("rank 0", norm), ("rank 1", norm)])])
    assert findings(checkpoint) == []
    checkpoint.replicas[0].copies[1] = "rank 1", altered(norm, 4, 1.25)
    (found,) = findings(checkpoint)
    assert (found.code, found.tensor) == ("replicas-differ", "model/norm")
    assert all(part in found.message for part in ("rank 0", "rank 1", "0.25"))


@pytest.mark.parametrize("rule", [faults.REPLICAS_DRIFTED, faults.STATISTICS_DIFFER, faults.TRAINED_PADDING])
def test_copies_that_may_differ_are_no_error(rule):
    ours, theirs = from_numpy(RANDOM), altered(from_numpy(RANDOM), 4, 9)
    for other, expected in (ours, []), (theirs, [(rule.code, False)]):
        checkpoint = Checkpoint(
            {"w": ours}, replicas=[Replicas("model/w", [("rank 0", ours), ("rank 1", other)], rule)]
        )
        assert [(f.code, f.severity == "error") for f in findings(checkpoint)] == expected
