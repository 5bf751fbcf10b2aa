"""Real Lightning resumes what is written from its folders. The runs share one process start."""

import pytest
from support.ranks import ORACLES, Call, run_ranks

pytestmark = pytest.mark.oracle

SAVE = "epoch=0-step=3.ckpt"
# The strategy, which for DeepSpeed is its stage; the precision; and the layout to resume with.
RUNS = {
    "zero2": (2, "32-true", {"dp": 3, "zero": 3}),
    "zero3": (3, "bf16-true", {"dp": 1, "zero": 2}),
    "fsdp": ("fsdp", "32-true", {"dp": 3}),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    calls = {}
    for name, (strategy, precision, layout) in RUNS.items():
        root = tmp_path_factory.mktemp(name)
        saved, folder, file, weights = root / "run" / SAVE, root / "new.ckpt", root / "one.ckpt", root / "weights.ckpt"
        calls |= {
            (name, "run"): Call("fit", 2, strategy, saved.parent, precision=precision),
            (name, "reshard"): Call("reshard", 0, saved, folder, layout),
            (name, "folder"): Call("fit", layout["dp"], layout.get("zero", strategy), root / "a", folder, precision),
            (name, "convert"): Call("convert", 0, saved, file, {}),
            (name, "file"): Call("fit", 0, None, root / "b", file),
            (name, "strip"): Call("convert", 0, saved, weights, {"with_state": False}),
            (name, "loaded"): Call("loaded_loss", 0, file),
            (name, "weights"): Call("loaded_loss", 0, weights),
        }
    calls |= {
        ("fsdp", "cross"): Call("reshard", 0, file, root / "zero.ckpt", {"dp": 2, "to": "lightning-deepspeed"}),
        ("fsdp", "deepspeed"): Call("fit", 2, 2, root / "c", root / "zero.ckpt"),
    }
    ranks = run_ranks(ORACLES / "lightning_runs.py", *calls.values())
    return {key: found[0] for key, found in zip(calls, ranks, strict=True)}


def tolerance(name):
    return 2e-2 if "bf16" in RUNS[name][1] else 1e-6


@pytest.mark.parametrize(
    ("name", "form"),
    [*((name, form) for name in RUNS for form in ("folder", "file")), ("fsdp", "deepspeed")],
)
def test_the_trainer_goes_on(results, name, form):
    losses = pytest.approx(results[name, "run"]["losses"], abs=tolerance(name))
    assert results[name, form] == {"losses": losses, "updates": 3, "step": 6}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("form", ["loaded", "weights"])
def test_load_from_checkpoint_takes_the_file(results, name, form):
    assert results[name, form] == pytest.approx(results[name, "run"]["losses"][0], abs=tolerance(name))
