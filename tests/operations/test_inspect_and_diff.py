import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import FIXTURES, run
from support.models import saved
from support.synthetic import llama

from ckpttool.adapter import Checkpoint, Group, Optimizer, Replicas, Report, from_numpy
from ckpttool.architectures.translation import translate
from ckpttool.engine.runner import Resources
from ckpttool.operations.diff import compare

DDP = FIXTURES / "torch" / "ddp.pth.tar"


def test_inspect_fits_one_screen_with_layers_folded(tmp_path):
    out = run("inspect", saved(tmp_path / "in", num_hidden_layers=12)).out
    assert len(out.splitlines()) < 30
    assert "model.layers.{0..11}.mlp.up_proj.weight" in out
    assert "llama, 12 layers, width 48, 8 heads, 4 KV heads" in out


def test_inspect_json_and_statistics():
    report = run("inspect", DDP, "--json", "--stats", "--match", "fc.w*").json
    assert (report["format"], report["step"], report["layout"]["tp"]) == ("torch", 4, None)
    (entry,) = report["tensors"]
    weight = torch.load(DDP, weights_only=False)["state_dict"]["module.fc.weight"].double()
    assert (entry["name"], entry["dtype"], entry["shape"]) == ("fc.weight", "float32", [10, 16])
    expected = {
        "min": weight.min(),
        "max": weight.max(),
        "mean": weight.mean(),
        "std": weight.std(correction=0),
        "norm": weight.norm(),
    }
    assert {key: entry["stats"][key] for key in expected} == pytest.approx(
        {key: v.item() for key, v in expected.items()}
    )


def test_moving_bytes_imports_nothing_heavy(tmp_path):
    script = (
        "import sys, ckpttool; ckpttool.inspect(sys.argv[1]).to_json(); ckpttool.convert(sys.argv[1], sys.argv[2]);"
        "print(*{'torch', 'numpy', 'h5py', 'ml_dtypes', 'fsspec'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, FIXTURES / "torch" / "llama.pth", tmp_path / "out.safetensors"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == ""


def test_names_cannot_steer_a_terminal(tmp_path):
    save_file({"w\x1b[2J\n::error::": torch.tensor([torch.nan])}, tmp_path / "in.safetensors")
    for command, status in (("inspect", 0), ("validate", 1)):
        out = run(command, tmp_path / "in.safetensors", status=status).out
        assert "\x1b" not in out
        assert r"w\x1b[2J\n::error::" in out


def test_diff_lists_structure_and_then_values_from_the_worst(tmp_path):
    same = {"nan": torch.tensor([torch.nan]), "a": torch.ones(4), "b": torch.ones(4)}
    save_file(
        {**same, "gone": torch.ones(1), "shape": torch.ones(2), "type": torch.ones(2)}, tmp_path / "a.safetensors"
    )
    changed = {"a": torch.tensor([1, 1, 1.5, 1.25]), "b": torch.tensor([1.0, -3, 1, 1])}
    torch.save({**same, **changed, "shape": torch.ones(1, 2), "type": torch.ones(2).half()}, tmp_path / "b.pt")
    found = run("diff", tmp_path / "a.safetensors", tmp_path / "b.pt", "--json", status=1).json["differences"]
    assert [(d["kind"], d["name"], d["differing"], d["max_abs"]) for d in found] == [
        ("only in A", "model/gone", None, None),
        ("shape", "model/shape", None, None),
        ("dtype", "model/type", None, None),
        ("values", "model/b", 1, 4.0),
        ("values", "model/a", 2, 0.5),
    ]
    assert found[-1]["max_rel"] == pytest.approx(1 / 3)


def test_diff_tolerances(tmp_path):
    run("convert", DDP, tmp_path / "half.pt", "--dtype", "bf16")
    run("diff", DDP, tmp_path / "half.pt", status=1)
    run("diff", DDP, tmp_path / "half.pt", "--rtol", "1e-4", status=1)
    run("diff", DDP, tmp_path / "half.pt", "--rtol", "0.004")


def test_diff_sees_optimizer_and_trainer_state(tmp_path):
    tree = torch.load(DDP, weights_only=False)
    tree["epoch"] += 1
    tree["optimizer"]["param_groups"][0]["momentum"] = 0.5
    tree["optimizer"]["state"][0]["momentum_buffer"] += 1
    torch.save(tree, tmp_path / "changed.pt")
    names = {d["name"] for d in run("diff", DDP, tmp_path / "changed.pt", "--json", status=1).json["differences"]}
    assert names == {"optim/conv1.weight/momentum_buffer", "epoch", "optimizer momentum"}
    run("diff", DDP, tmp_path / "changed.pt", "--weights-only")


def test_diff_points_out_a_wrapper_prefix(tmp_path):
    weights = torch.nn.Linear(2, 3).state_dict()
    save_file(weights, tmp_path / "plain.safetensors")
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in weights.items()}
    torch.save(wrapped, tmp_path / "wrapped.pt")
    assert "prefix module._orig_mod." in run("diff", tmp_path / "plain.safetensors", tmp_path / "wrapped.pt").out
    torch.save({"w": torch.ones(1), "_orig_mod.w": torch.zeros(1)}, tmp_path / "both.pt")
    assert [t["name"] for t in run("inspect", tmp_path / "both.pt", "--json").json["tensors"]] == ["w", "_orig_mod.w"]


def differing(a, b):
    return [(d.kind, d.name) for d in compare(a, b, Resources()).differences]


def test_diff_sees_an_alias_of_another_tensor():
    weights = {"a": from_numpy(np.ones(2)), "b": from_numpy(np.zeros(2))}
    assert differing(Checkpoint(weights, {"c": "a"}), Checkpoint(weights, {"c": "b"})) == [("values", "model/c")]


def test_diff_sees_tensors_that_the_family_has_no_name_for():
    plain, one, other = (translate(llama(), "meta", Report()) for _ in range(3))
    one.weights["value_head.weight"], other.weights["value_head.weight"] = (from_numpy(np.full(2, n)) for n in (1, 2))
    assert differing(one, plain) == differing(one, llama()) == [("only in A", "model/value_head.weight")]
    other.weights["rope.freqs"] = from_numpy(np.ones(2))
    assert differing(one, other) == [("values", "model/value_head.weight")]


def test_diff_sees_a_stored_head_that_the_config_calls_tied():
    both, tied = llama(), llama()
    both.config["tie_word_embeddings"] = tied.config["tie_word_embeddings"] = True
    assert differing(both, translate(translate(tied, "hf", Report()), "meta", Report())) == [
        ("values", "model/lm_head.weight")
    ]


def test_diff_sees_a_replica_that_drifted():
    def saved_on_two_ranks(second):
        first = from_numpy(np.ones(2))
        copies = [("rank 0", first), ("rank 1", from_numpy(np.array(second)))]
        return Checkpoint({"norm": first}, replicas=[Replicas("model/norm", copies)])

    assert differing(saved_on_two_ranks([1.0, 1]), saved_on_two_ranks([1.0, 2])) == [("values", "model/norm")]
    assert differing(saved_on_two_ranks([1.0, 2]), saved_on_two_ranks([1.0, 2])) == []


def test_diff_sees_rarer_settings_and_slots_that_are_numbers():
    def trained(maximize, product):
        optimizer = Optimizer("nadam", [Group(["w"], {"maximize": maximize})], {"w": {"mu_product": product}})
        return Checkpoint({"w": from_numpy(np.ones(2))}, optimizers=[optimizer])

    found = differing(trained(False, 0.5), trained(True, 0.25))
    assert found == [("state", "optimizer maximize"), ("state", "optimizer mu_product")]
