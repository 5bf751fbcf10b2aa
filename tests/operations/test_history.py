"""Seeing a run: which saves are valid, where it diverged, and what a fine-tune changed."""

import pytest
import torch
from support import FIXTURES, run
from support.models import tiny, trained

pytestmark = pytest.mark.oracle


def make_run(folder, losses, scales):
    torch.manual_seed(0)
    weights = {f"layers.{n}.weight": torch.randn(8, 8) for n in range(3)}
    for step, (loss, scale) in enumerate(zip(losses, scales, strict=True), 1):
        model = {name: weight * scale for name, weight in weights.items()}
        torch.save(
            {"model": model, "step": step * 10, "loss": loss, "grad_norm": step / 2}, folder / f"step_{step}0.pt"
        )
    return weights


@pytest.mark.parametrize(
    ("losses", "scales", "seen"),
    [([6, 5, 100, 90], [1, 1, 1, 1], "5 to 90"), ([None] * 4, [1, 1, 300, 300], "300 times")],
)
def test_the_last_good_save_stays(tmp_path, losses, scales, seen):
    make_run(tmp_path, [loss and float(loss) for loss in losses], scales)
    marks = [entry["diverged"] for entry in run("list", tmp_path, "--stats", "--json").json["checkpoints"]]
    assert [bool(mark) for mark in marks] == [False, False, True, True]
    with pytest.warns(UserWarning, match=f"since step_20.pt.*{seen}"):
        run("latest", tmp_path)
    run("prune", tmp_path, "--keep", 1, "--yes")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_20.pt", "step_40.pt"]


@pytest.mark.parametrize("has_losses", [True, False])
def test_a_slow_divergence_keeps_the_best_save(tmp_path, has_losses):
    losses = [6.0, *(5 * 20 ** (n / 30) for n in range(31))]
    make_run(tmp_path, losses if has_losses else [None] * 32, [1, *(300 ** (n / 30) for n in range(31))])
    with pytest.warns(UserWarning, match="may have diverged"):
        run("latest", tmp_path)
    run("prune", tmp_path, "--keep", 1, "--yes")
    assert (tmp_path / "step_20.pt").exists()
    assert len(list(tmp_path.iterdir())) == 3


def test_a_spike_that_passed_keeps_nothing(tmp_path):
    make_run(tmp_path, [5.0, 40.0, 4.0], [1, 2, 4])
    run("prune", tmp_path, "--keep", 1, "--yes")
    assert [path.name for path in tmp_path.iterdir()] == ["step_30.pt"]


def test_stats_and_their_page(tmp_path):
    weights = make_run(tmp_path, [5.0, 100.0], [1, 300])
    first = run("list", tmp_path, "--stats", "--json", "--html", tmp_path / "run.html").json["checkpoints"][0]
    assert first["grad_norm"] == 0.5
    assert first["weight_norm"] == pytest.approx(torch.stack(list(weights.values())).norm().item())
    assert first["layer_norms"]["2"] == pytest.approx(weights["layers.2.weight"].norm().item())
    assert "Diverged by step 20" in (tmp_path / "run.html").read_text()
    assert "diverged: since step_10.pt" in run("list", tmp_path, "--stats").out


def test_check_reads_every_save(tmp_path):
    make_run(tmp_path, [5.0, 4.0], [1, 1])
    run("list", tmp_path, "--check")
    state = torch.load(tmp_path / "step_10.pt")
    state["model"]["layers.1.weight"][0, 0] = torch.nan
    torch.save(state, tmp_path / "step_10.pt")
    assert "broken" not in run("list", tmp_path).out
    assert [e["state"] for e in run("list", tmp_path, "--check", "--json", status=1).json["checkpoints"]] == [
        "broken",
        "complete",
    ]


def test_what_a_fine_tune_changed(tmp_path):
    model = tiny("llama")
    torch.save(model.state_dict(), tmp_path / "base.pt")
    optimizer, attention = trained(tiny("llama")), model.model.layers[3].self_attn
    with torch.no_grad():
        attention.q_proj.weight *= 1.5
    torch.save({"model": model.bfloat16().state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "tuned.pt")
    changes = run("diff", tmp_path / "base.pt", tmp_path / "tuned.pt", "--json", status=1).json["changes"]
    assert [layer for layer, change in changes["by_layer"].items() if change["changed"]] == ["3"]
    assert changes["by_kind"]["attention"] == {"tensors": 20, "changed": 1, "relative": pytest.approx(0.5, abs=0.01)}
    lines = run("diff", tmp_path / "base.pt", tmp_path / "tuned.pt", status=1).out.splitlines()
    assert sum("optim" in line for line in lines[:-1]) == sum("dtype" in line for line in lines) == 1


def test_an_adapter_must_be_merged_to_show_what_it_changed():
    folder = FIXTURES / "hf-trainer"
    remarks = run("diff", folder / "llama-ddp2", folder / "llama-lora", "--json", status=1).out
    assert "B is only an adapter" in remarks
