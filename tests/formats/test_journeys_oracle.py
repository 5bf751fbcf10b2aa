"""A Trainer run goes to ZeRO-3, to FSDP2 and back, with no flag for the model, and keeps its losses."""

import pytest
from support.ranks import ORACLES, Call, run_ranks

import ckpttool

pytestmark = [pytest.mark.oracle, pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "qwen3_next", "llava"])]

FIRST, SECOND = "plain/checkpoint-2", "zero3/checkpoint-4"
ZERO_3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("journeys")


@pytest.fixture(scope="module")
def losses(root):
    calls = {
        "uninterrupted": Call("in_trainer", 0, root, "plain", save_at=2),
        "to ZeRO-3": Call("convert", 0, root, FIRST, "for-zero3", to="deepspeed", dp=2, zero=3),
        "ZeRO-3": Call("in_trainer", 2, root, "zero3", "for-zero3", save_at=4, deepspeed=ZERO_3, ddp_backend="gloo"),
        "to DCP": Call("convert", 0, root, SECOND, "for-fsdp2", to="dcp", dp=2),
        "FSDP2": Call("in_fsdp2", 2, root, "for-fsdp2"),
        "to Trainer": Call("convert", 0, root, "for-fsdp2", "for-trainer", to="hf-trainer"),
        "Trainer": Call("in_trainer", 0, root, "again", "for-trainer"),
    }
    return {
        name: ranks[0] for name, ranks in zip(calls, run_ranks(ORACLES / "journeys.py", *calls.values()), strict=True)
    }


@pytest.mark.parametrize(("leg", "first"), [("ZeRO-3", 3), ("FSDP2", 5), ("Trainer", 5)])
def test_each_leg_resumes_with_the_uninterrupted_losses(losses, kind, leg, first):
    expected = {step: loss for step, loss in losses["uninterrupted"][kind].items() if int(step) >= first}
    assert len(expected) > 2
    assert losses[leg][kind] == pytest.approx(expected, rel=0, abs=2e-5)


@pytest.mark.usefixtures("losses")
def test_an_output_is_the_same_model_as_its_source(root, kind):
    for source, output in (FIRST, "for-zero3"), (SECOND, "for-fsdp2"), (SECOND, "for-trainer"):
        differences = ckpttool.diff(root / kind / source, root / kind / output).differences
        assert [found for found in differences if found.name.startswith(("model/", "optim/"))] == []
        assert [
            str(found) for found in ckpttool.validate(root / kind / output).findings if found.severity == "error"
        ] == []


@pytest.mark.usefixtures("losses")
def test_an_export_has_the_names_that_transformers_saves(root, kind, tmp_path):
    ckpttool.convert(root / kind / "for-zero3", tmp_path / "hf", to="hf", sync=False)
    saved = ckpttool.open(root / kind / FIRST / "model.safetensors")
    assert ckpttool.open(tmp_path / "hf").weights.keys() == saved.weights.keys()


@pytest.mark.usefixtures("losses")
def test_verify_takes_an_output_for_its_source(root, kind):
    result = ckpttool.verify(root / kind / FIRST, against=root / kind / "for-zero3")
    assert result.ok, result.reason
