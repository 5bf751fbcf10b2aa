"""PyTorch saves, ckpttool converts, and PyTorch resumes on another mesh."""

import hashlib
import json

import pytest
from support import contents, run, writable_copy
from support.ranks import ORACLES, Call, run_ranks

import ckpttool
from ckpttool.adapter import Checkpoint, Group, Optimizer, TrainerState, stream
from ckpttool.formats.codecs.flat import METADATA_KEY, flatten
from ckpttool.formats.safetensors import container as safetensors

pytestmark = pytest.mark.oracle
SCRIPT = ORACLES / "dcp_training.py"
SAVES = {
    "fsdp-tp": (4, {"tp": 2, "layers": 2}),
    "tied": (2, {"tied": True, "milestones": False}),
    "raw": (2, {"how": "raw", "ddp": True}),
    "rank-index": (2, {"how": "rank-metadata", "flat": True}),
    "hsdp-files": (4, {"how": "one-file", "replicas": 2}),
}
JOURNEYS = {
    "to 3 ranks": ("fsdp-tp", [["reshard", "out", "--dp", 3]], 3, {"layers": 2}),
    "cut for stages": ("fsdp-tp", [["reshard", "out", "--dp", 2, "--tp", 3, "--pp", 2]], 2, {"layers": 2, "tp": 2}),
    "to one file": ("fsdp-tp", [["convert", "out.pt"]], 0, {"layers": 2}),
    "tied to one file": ("tied", [["convert", "out.pt"]], 0, {"tied": True, "milestones": False}),
    "to one file and back": (
        "tied",
        [["convert", "one.pt"], ["convert", "out", "--to", "dcp"]],
        3,
        {"tied": True, "milestones": False},
    ),
    "indices to names": ("raw", [["reshard", "out", "--dp", 2, "--optimizer-keys", "names"]], 3, {}),
    "rank indices to one": ("rank-index", [["reshard", "out", "--dp", 1]], 3, {"flat": True}),
    "rank files to flat keys": ("hsdp-files", [["reshard", "out", "--optimizer-keys", "flat"]], 3, {"flat": True}),
    "from another framework": ("foreign", [["convert", "out", "--to", "dcp"]], 3, {}),
}


def as_another_framework(source, destination):
    """What Megatron or DeepSpeed would give: no nesting, no switches and one step count."""
    checkpoint = ckpttool.open(source)
    (own,) = checkpoint.optimizers
    groups = [
        Group(params, {key: settings[key] for key in ("lr", "betas", "eps", "weight_decay")})
        for params, settings in own.groups
    ]
    state = {name: {slot: slots[slot] for slot in ("exp_avg", "exp_avg_sq")} for name, slots in own.state.items()}
    trainer = TrainerState(3, scheduler=checkpoint.trainer.scheduler)
    bare = Checkpoint(checkpoint.weights, optimizers=[Optimizer("adamw", groups, state, 3)], trainer=trainer)
    tensors, description = flatten(bare, with_state=True)
    destination.write_bytes(b"".join(stream(safetensors.save(tensors, {METADATA_KEY: json.dumps(description)}))))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    calls = [Call("save", ranks, folder / name, **settings) for name, (ranks, settings) in SAVES.items()]
    results = run_ranks(SCRIPT, *calls, Call("save_odd_tensors", 0, folder / "odd"))
    return folder, {name: by_rank[0] for name, by_rank in zip([*SAVES, "odd"], results, strict=True)}


@pytest.fixture(scope="module")
def resumed(saved, tmp_path_factory):
    as_another_framework(saved[0] / "raw", saved[0] / "foreign")
    calls = []
    for source, steps, ranks, settings in JOURNEYS.values():
        path, scratch = saved[0] / source, tmp_path_factory.mktemp("journey")
        for command, name, *options in steps:
            run(command, path, scratch / name, *options)
            path = scratch / name
        calls.append(Call("load" if ranks else "load_file", ranks, path, **settings))
    return dict(zip(JOURNEYS, run_ranks(SCRIPT, *calls), strict=True))


@pytest.mark.parametrize("name", SAVES)
def test_what_pytorch_saved_is_read_bit_for_bit(saved, name):
    found = contents(ckpttool.open(saved[0] / name))
    assert {key: hashlib.sha1(data).hexdigest()[:12] for key, (*_, data) in found.items()} == saved[1][name]["digests"]
    run("validate", saved[0] / name, "--strict")


def test_strides_dtypes_and_empty_tensors(saved):
    weights = ckpttool.open(saved[0] / "odd").weights
    assert {name: tensor.tobytes().hex() for name, tensor in weights.items()} == saved[1]["odd"]


def test_what_dcp_load_misses_is_reported(saved, tmp_path):
    assert "dcp-raw-optimizer" in run("validate", saved[0] / "raw", "--json").out
    assert "dcp-rank-index" in run("validate", saved[0] / "rank-index", "--json").out
    folder = writable_copy(saved[0] / "rank-index", tmp_path / "in")
    (folder / "__1.metadata").unlink()
    assert "rank 1 of 2 is missing" in run("inspect", folder, status=2).err


@pytest.mark.parametrize("journey", JOURNEYS)
def test_pytorch_resumes_bit_for_bit_with_the_same_losses(saved, resumed, journey):
    source = JOURNEYS[journey][0]
    truth = saved[1]["raw" if source == "foreign" else source]
    for found in resumed[journey]:
        assert (found["step"], found["digests"]) == (3, truth["digests"])
        assert found["losses"] == pytest.approx(truth["losses"], rel=1e-6)
