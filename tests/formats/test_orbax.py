"""Orbax and flax, judged by what JAX held when it saved, and by what tensorstore writes."""

import hashlib
import json
import os
import shutil
import sys

import numpy as np
import pytest
import tensorstore as ts
from support import FIXTURES, run, writable_copy

import ckpttool
from ckpttool.adapter import ReadRequest, from_numpy
from ckpttool.formats.orbax.train_state import interpret

ORBAX = FIXTURES / "orbax"


def digest(tensor):
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(tensor.tobytes()).hexdigest()[:12]}"


def errors(path):
    return [finding.code for finding in ckpttool.validate(path).findings if finding.severity == "error"]


ADAM = {"exp_avg": "opt_state.1.0.mu.{}", "exp_avg_sq": "opt_state.1.0.nu.{}"}
NNX_ADAM = {"exp_avg": "optimizer.opt_state.0.mu.{}.value", "exp_avg_sq": "optimizer.opt_state.0.nu.{}.value"}


@pytest.mark.parametrize(
    ("case", "step", "weight", "slots"),
    [
        *((case, step, "params.{}", ADAM) for case, step in [("run", 2), ("zarr3", 3), ("msgpack", 2)]),
        ("zarr2_plain", 3, "params.{}", {"momentum_buffer": "opt_state.0.trace.{}"}),
        ("with_nnx", 1, "model.{}.value", NNX_ADAM),
    ],
)
def test_every_array_is_what_jax_held(case, step, weight, slots):
    checkpoint, truth = ckpttool.open(ORBAX / case), json.loads((ORBAX / f"{case}.json").read_text())
    found = {weight.format(name): tensor for name, tensor in checkpoint.weights.items()}
    for name, entry in checkpoint.optimizers[0].state.items():
        found |= {slots[slot].format(name): tensor for slot, tensor in entry.items()}
    found |= {f"{name}.value": tensor for rng in checkpoint.trainer.rng for name, tensor in rng.items()}
    arrays = {name: text for name, text in truth.items() if not text.startswith(("int32 []", "uint32 []"))}
    assert {name: digest(tensor) for name, tensor in found.items() if tensor.ndim} == arrays
    assert checkpoint.trainer.step == step


def test_a_run_is_listed_and_pruned_around_an_unfinished_save(tmp_path):
    folder = writable_copy(ORBAX / "run", tmp_path / "run")
    shutil.copytree(folder / "checkpoint_0002", folder / "checkpoint_0003.orbax-checkpoint-tmp")
    listed = ckpttool.list_run(folder).checkpoints
    assert [(entry.step, entry.state) for entry in listed] == [(1, "complete"), (2, "complete"), (3, "broken")]
    assert errors(listed[2].path) == ["unfinished-save"]
    assert ckpttool.latest(folder, order="step") == str(folder / "checkpoint_0002")
    (folder / "checkpoint_0001/notes.txt").write_text("mine")
    assert not ckpttool.prune(folder, 1, order="step").to_delete
    (folder / "checkpoint_0001/notes.txt").unlink()
    ckpttool.prune(folder, 1, order="step", yes=True)
    assert sorted(os.listdir(folder)) == ["checkpoint_0002", "checkpoint_0003.orbax-checkpoint-tmp"]


def test_the_step_with_the_best_metric_is_kept(tmp_path):
    folder = writable_copy(ORBAX / "run", tmp_path / "run")
    for step in 1, 2:
        file = folder / f"checkpoint_000{step}/_CHECKPOINT_METADATA"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"metrics": {"loss": step}}))
    assert ckpttool.prune(folder, 1, order="step").plan[0].kept == "it may have the best loss"


def test_folders_may_be_numbered_by_a_loop_from_zero(tmp_path):
    for step in 1, 2:
        writable_copy(ORBAX / f"run/checkpoint_000{step}", tmp_path / str(step - 1))
    assert errors(tmp_path) == []
    assert [entry.step for entry in ckpttool.prune(tmp_path, 1, order="step").to_delete] == [0]


def test_the_weights_outlive_a_lost_item(tmp_path):
    folder = writable_copy(ORBAX / "run/checkpoint_0002", tmp_path / "save")
    shutil.rmtree(folder / "data")
    run("convert", folder, tmp_path / "out.safetensors")
    assert ckpttool.open(tmp_path / "out.safetensors").weights.keys() == {"dense.bias", "dense.kernel", "value"}


def test_pytorch_resumes_with_adams_step(tmp_path):
    import torch

    facts = {"learning_rate": 0.1, "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8, "weight_decay": 0}
    ckpttool.convert(ORBAX / "run", tmp_path / "out.pt", with_state=True, assume=facts)
    saved = torch.load(tmp_path / "out.pt")
    optimizer = torch.optim.AdamW(map(torch.nn.Parameter, saved["model"].values()))
    optimizer.load_state_dict(saved["optimizer"])
    assert [entry["step"] for entry in optimizer.state.values()] == [2, 2, 2]


def test_flax_files_make_a_run():
    assert [entry.step for entry in ckpttool.list_run(ORBAX / "msgpack").checkpoints] == [1, 2]


@pytest.mark.parametrize("lost", ["data", "state", "state/_METADATA", "state/manifest.ocdbt", "state/ocdbt.process_0"])
def test_a_lost_part_is_damage(tmp_path, lost):
    folder = writable_copy(ORBAX / "run/checkpoint_0002", tmp_path / "save")
    shutil.move(folder / lost, tmp_path / "away")
    assert errors(folder) == ["file-missing"]


@pytest.mark.parametrize("stores_fill", [True, None, False])
def test_a_missing_chunk_is_damage_unless_fill_values_were_left_out(tmp_path, stores_fill):
    folder = writable_copy(ORBAX / "zarr2_plain", tmp_path / "save")
    (folder / "params.dense.bias/0").unlink()
    metadata = json.loads((folder / "_METADATA").read_text())
    (folder / "_METADATA").write_text(json.dumps(metadata | {"store_array_data_equal_to_fill_value": stores_fill}))
    if stores_fill is False:
        assert not ckpttool.open(folder)["dense.bias"].numpy().any()
    else:
        assert errors(folder) == ["file-missing"]


def test_without_tensorstore_only_ocdbt_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert "ckpttool[orbax]" in run("inspect", ORBAX / "run", status=2).err
    run("validate", ORBAX / "zarr2_plain")


INNER = {"name": "sharding_indexed", "configuration": {"chunk_shape": [2, 2], "codecs": ["bytes", "zstd"]}}
GRID = {"name": "regular", "configuration": {"chunk_shape": [4, 6]}}


@pytest.mark.parametrize(
    ("driver", "metadata"),
    [
        ("zarr", {"chunks": [3, 4], "compressor": {"id": "zstd"}}),
        ("zarr", {"chunks": [7, 2], "compressor": None, "dimension_separator": "/"}),
        ("zarr", {"chunks": [5, 5], "compressor": {"id": "gzip"}}),
        ("zarr3", {"chunk_grid": GRID, "codecs": [INNER]}),
    ],
)
def test_edge_chunks_left_out_chunks_and_a_deep_index(tmp_path, driver, metadata):
    values = np.random.default_rng(0).normal(size=(7, 9)).astype("f4")
    values[:4, :4] = 0
    config = {"max_decoded_node_bytes": 100, "max_inline_value_bytes": 20}
    store = {"driver": "ocdbt", "base": f"file://{tmp_path}/", "path": "a b:c/", "config": config}
    spec = {"driver": driver, "kvstore": store, "metadata": metadata}
    ts.open(spec, create=True, dtype=ts.float32, shape=values.shape, fill_value=0).result().write(values).result()
    leaf = {"key_metadata": [{"key": "a b:c"}], "value_metadata": {"value_type": "jax.Array"}}
    (tmp_path / "_METADATA").write_text(json.dumps({"tree_metadata": {"": leaf}, "use_zarr3": driver == "zarr3"}))
    assert np.array_equal(ckpttool.open(tmp_path)["a b:c"].numpy(), values)


def array(*shape):
    return from_numpy(np.ones(shape, "f4"))


PARAMS = {"dense": {"kernel": array(3, 2), "bias": array(2)}}
MOMENTS = {"count": 4, "mu": PARAMS, "nu": PARAMS}


def read(tree, **facts):
    return interpret(tree, "flax", "file", ReadRequest(facts, {}))


@pytest.mark.parametrize(
    ("state", "slots", "kind"),
    [
        ({"0": {"trace": PARAMS}, "1": None}, ["momentum_buffer"], "sgd"),
        ({"0": None, "1": {"trace": PARAMS}}, ["trace"], None),
        ({"0": {"nu": PARAMS}, "1": None, "2": {"trace": PARAMS}}, ["square_avg", "trace"], None),
        ({"0": MOMENTS | {"nu_max": PARAMS}}, ["exp_avg", "exp_avg_sq", "nu_max"], None),
        ({"0": {"count": 4, "v_row": PARAMS, "v_col": PARAMS, "v": PARAMS}}, ["v_row", "v_col", "v"], "adafactor"),
        ({"mini_step": 0, "inner_opt_state": MOMENTS, "acc_grads": PARAMS}, ["exp_avg", "exp_avg_sq"], "adamw"),
        (
            {"mini_step": 1, "inner_opt_state": MOMENTS, "acc_grads": PARAMS},
            ["exp_avg", "exp_avg_sq", "acc_grads"],
            None,
        ),
    ],
)
def test_a_slot_has_pytorchs_name_only_where_it_means_the_same(state, slots, kind):
    (optimizer,) = read({"step": 8, "params": PARAMS, "opt_state": state}).optimizers
    assert (list(optimizer.state["dense.kernel"]), optimizer.presumed_kind()) == (slots, kind)


def test_the_user_names_the_optimizer():
    assert ckpttool.open(ORBAX / "run").optimizers[0].kind == "adamw"
    for kind in "adam", "radam", "adamax":
        assert ckpttool.open(ORBAX / "run", assume={"optimizer": kind}).optimizers[0].kind == kind


def test_adamax_has_adams_fields():
    (optimizer,) = read({"params": PARAMS, "opt_state": MOMENTS}, optimizer="adamax").optimizers
    assert list(optimizer.state["dense.bias"]) == ["exp_avg", "exp_inf"]


def test_each_of_two_equal_models_gets_its_own_optimizer_or_none():
    state = {"params": PARAMS, "opt_state": MOMENTS}
    checkpoint = read({"actor": state, "critic": state})
    assert [o.params[0] for o in checkpoint.optimizers] == ["actor.params.dense.kernel", "critic.params.dense.kernel"]
    assert read({"a": PARAMS, "b": PARAMS, "opt_state": MOMENTS}).optimizers[0].params == ["#0", "#1"]


def test_a_models_own_names_are_not_taken_for_training_state():
    tree = {"model": {"opt": PARAMS, "scale": array(), "norm": {"count": array(), "mu": array(2)}}, "head": array(2)}
    checkpoint = read(tree)
    assert len(checkpoint.weights) == 6
    assert "model.opt.dense.kernel" in checkpoint.weights
