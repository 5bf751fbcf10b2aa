"""Each generic rule fires on its fault alone, and stays silent on what only looks like it."""

import math
import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.faulty import (
    GATE,
    SHAPES,
    UP,
    Container,
    altered,
    bfloat16,
    codes,
    findings,
    moments,
    sound,
)
from support.torch_files import save_tree

import ckpttool
from ckpttool.adapter import (
    Checkpoint,
    Group,
    Layout,
    MemorySource,
    Optimizer,
    Replicas,
    Source,
    concat,
    dtypes,
    faults,
    from_numpy,
    full,
    renamed,
    stored,
    without,
)
from ckpttool.engine.resources import Resources
from ckpttool.engine.runner import run
from ckpttool.model.tensor import zeros
from ckpttool.operations.validation.values import ValueScan

RANDOM = np.random.default_rng(0).normal(size=(300, 210)).astype(np.float32)
FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.complex64]


@pytest.fixture
def checkpoint():
    return sound()


@pytest.fixture
def optimizer(checkpoint):
    return checkpoint.optimizers[0]


def weights_only(checkpoint):
    return Checkpoint(checkpoint.weights, config=checkpoint.config)


def adam_state(slots, step, kind="adamw", **settings):
    return Checkpoint(optimizers=[Optimizer(kind, [Group(["#0"], settings)], {"#0": slots}, step)])


def swap_second_moments(optimizer):
    one, other = optimizer.state[UP], optimizer.state[GATE]
    one["exp_avg_sq"], other["exp_avg_sq"] = other["exp_avg_sq"], one["exp_avg_sq"]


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


def test_empty_weights_beside_a_real_config_name_the_likely_cause(checkpoint):
    model = weights_only(checkpoint)
    model.weights["model.norm._extra_state"] = zeros(dtypes.UINT8, [0])
    assert findings(model) == []
    model.weights = dict.fromkeys(SHAPES, zeros(dtypes.BFLOAT16, [0]))
    assert {(f.code, "ZeRO-3" in f.remedy) for f in findings(model)} == {("empty-weight", True)}


def test_no_tensors():
    assert codes(Checkpoint()) == {"no-tensors"}


@pytest.mark.parametrize(
    "change", [{"hidden_size": 16}, {"vocab_size": 51}, {"num_hidden_layers": 10**12}, {"num_key_value_heads": "two"}]
)
def test_the_config_against_the_tensors(checkpoint, change):
    checkpoint.config.update(change)
    assert codes(checkpoint) == {"config-mismatch"}


def test_layers_of_different_shapes(checkpoint):
    model = weights_only(checkpoint)
    model.weights[UP] = model.weights[UP].transposed()
    assert [(f.code, f.tensor) for f in findings(model)] == [("config-mismatch", f"model/{UP}")]


@pytest.mark.parametrize("name", [UP, "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"])
def test_a_missing_tensor(checkpoint, name):
    assert [(f.code, f.tensor) for f in findings(without(checkpoint, [name]))] == [("tensor-missing", f"model/{name}")]


def test_a_missing_layer_shows_without_a_config(checkpoint):
    gapped = without(checkpoint, [name for name in SHAPES if ".layers.1." in name])
    assert [(f.code, f.tensor) for f in findings(replace(gapped, config={}))] == [
        ("tensor-missing", "model/model.layers.1.*")
    ]


def test_other_models_with_a_familys_names_need_not_have_its_tensors(checkpoint):
    checkpoint.config["model_type"] = "olmo2"
    assert findings(without(checkpoint, [name for name in SHAPES if "input_layernorm" in name])) == []


def test_a_headless_model_needs_no_head(checkpoint):
    checkpoint.config["architectures"] = ["LlamaModel"]
    assert findings(renamed(without(checkpoint, ["lm_head.weight"]), lambda name: name.removeprefix("model."))) == []


def test_a_wrapper_prefix_is_wrong_only_for_a_framework(checkpoint):
    wrapped = renamed(checkpoint, lambda name: f"module.{name}")
    assert codes(wrapped) == {"wrapper-prefix"}
    assert codes(wrapped, Container) == set()


def test_tied_copies_must_be_equal(checkpoint):
    model = weights_only(checkpoint)
    model.config["tie_word_embeddings"] = True
    assert codes(model) == {"tie-broken"}
    model.weights["lm_head.weight"] = model.weights["model.embed_tokens.weight"]
    assert codes(model) == set()


@pytest.mark.parametrize(
    ("optimizer_step", "scheduler_step", "loss_scale", "framework", "container"),
    [
        (300, 300, None, None, None),
        (300, 600, None, None, "step-doubtful"),
        (200, 200, None, "step-mismatch", "step-doubtful"),
        (400, 300, None, "step-mismatch", "step-doubtful"),
        (300, 400, None, "step-mismatch", "step-doubtful"),
        (301, 300, None, "step-mismatch", None),
        (75, 75, None, "step-mismatch", None),
        (290, 290, 1024.0, None, None),
        (200, 200, 1024.0, "step-mismatch", "step-doubtful"),
        (200, None, None, "step-doubtful", "step-doubtful"),
    ],
)
def test_steps_of_trainer_optimizer_and_scheduler(optimizer_step, scheduler_step, loss_scale, framework, container):
    checkpoint = sound(300)
    checkpoint.optimizers[0].step, checkpoint.trainer.scheduler["last_epoch"] = optimizer_step, scheduler_step
    checkpoint.trainer.loss_scale = loss_scale
    assert codes(checkpoint) == {framework} - {None}
    assert codes(checkpoint, Container) == {container} - {None}


def test_an_optimizer_may_declare_a_step_that_it_took_at_start_up(checkpoint, optimizer):
    optimizer.step, optimizer.rule["extra_steps"] = 8, 1
    assert codes(checkpoint) == set()


def test_a_scripts_file_name_against_its_step(checkpoint):
    assert codes(checkpoint, Container, "step_7.pt") == codes(checkpoint, Container, "epoch_2.pt") == set()
    assert codes(checkpoint, Container, "step_700.pt") == {"step-doubtful"}


def test_parameters_from_another_save(checkpoint, optimizer):
    optimizer.state[UP]["step"] = from_numpy(np.float32(4))
    assert [(f.code, f.tensor) for f in findings(checkpoint)] == [("step-doubtful", f"optim/{UP}/step")]


def test_the_learning_rate(checkpoint, optimizer):
    optimizer.groups[0].settings["lr"] = 1e-3
    assert codes(checkpoint) == {"lr-mismatch"}
    optimizer.groups[0].settings["lr"] = math.nan
    assert "non-finite" in codes(checkpoint)


def test_optimizer_and_scheduler_are_both_there_or_both_absent(checkpoint, optimizer):
    assert codes(replace(checkpoint, optimizers=[])) == {"optimizer-missing"}
    checkpoint.trainer.scheduler = None
    assert codes(checkpoint) == {"scheduler-missing"}
    assert codes(replace(checkpoint, optimizers=[])) == set()
    del optimizer.groups[0].settings["initial_lr"]
    assert codes(checkpoint) == set()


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
    assert codes(replace(checkpoint, weights=without(checkpoint, [UP]).weights, config={})) == {"orphaned-state"}
    optimizer.groups[0].params.remove(UP)
    assert codes(checkpoint) == {"orphaned-state"}


def test_more_unnamed_entries_than_weights(checkpoint, optimizer):
    state = {f"#{number}": slots for number, slots in enumerate(optimizer.state.values())}
    unnamed = Checkpoint(checkpoint.weights, optimizers=[Optimizer(state=state)])
    assert codes(unnamed) == set()
    assert codes(without(unnamed, [UP])) == {"orphaned-state"}


@pytest.mark.parametrize(
    ("states", "layout", "fires"),
    [
        (4, Layout(4), False),
        (3, Layout(4), True),
        (0, Layout(4), False),
        (2, Layout(4, 2), False),
        (1, Layout(1, 2), True),
    ],
)
def test_random_states_cover_the_ranks(checkpoint, states, layout, fires):
    checkpoint.trainer.rng, checkpoint.layout = [[rank] for rank in range(states)], layout
    assert codes(checkpoint) == ({"rng-incomplete"} if fires else set())


@pytest.mark.parametrize(("samples", "fires"), [(56, False), (51, False), (0, True), (112, True)])
def test_the_data_position(checkpoint, samples, fires):
    checkpoint.trainer.samples = samples
    assert codes(checkpoint) == ({"samples-mismatch"} if fires else set())


def test_a_diverged_run(checkpoint):
    checkpoint.trainer.loss = math.nan
    assert codes(checkpoint) == {"diverged"}


@pytest.mark.parametrize(("last", "codes"), [(0.09, []), (0.08, ["lr-mismatch"])])
def test_the_last_of_chained_schedulers_sets_the_rate(tmp_path, last, codes):
    chain = [{"last_epoch": 1, "_last_lr": [rate]} for rate in (0.1, last)]
    optimizer = {"state": {}, "param_groups": [{"params": [0], "lr": 0.09}]}
    scheduler = {"_schedulers": chain, "_last_lr": [last]}
    save_tree({"model": sound(1).weights, "optimizer": optimizer, "scheduler": scheduler}, tmp_path / "a.pt")
    assert [finding.code for finding in ckpttool.validate(tmp_path / "a.pt").findings] == codes
