"""Real DeepSpeed resumes AutoTP and MoE runs at other degrees. The runs share one process start."""

import json
from typing import NamedTuple

import pytest
from support.ranks import ORACLES, Call, run_ranks

import ckpttool
from ckpttool.formats.deepspeed.autotp import PLANNED

pytestmark = pytest.mark.oracle

# Three key/value heads divide the vocabulary and the MLP too, which DeepSpeed still cuts by rows.
SIZES = {"vocab_size": 42, "hidden_size": 12, "intermediate_size": 9, "num_hidden_layers": 1, "head_dim": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "initializer_range": 0.3}
BF16 = {"bf16": {"enabled": True}}


def dense(model_type, tied, **more):
    return {**SIZES, "model_type": model_type, "tie_word_embeddings": tied, **more}


MIXTRAL = {**dense("mixtral", False), "num_local_experts": 4, "num_hidden_layers": 2}
QWEN3_MOE = {**dense("qwen3_moe", False), "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 5}


class Case(NamedTuple):
    config: dict | None
    before: dict
    after: dict
    settings: dict = {}  # noqa: RUF012


CASES = {
    "tp 2 to 3, tied": Case(dense("qwen2", True), {"dp": 1, "tp": 2, "zero": 1}, {"dp": 1, "tp": 3, "zero": 0}),
    "tp 3 to 2 x 2": Case(dense("llama", False), {"dp": 1, "tp": 3, "zero": 0}, {"dp": 2, "tp": 2, "zero": 2}),
    "tp 2 to 1, bf16": Case(dense("qwen3", True), {"dp": 1, "tp": 2, "zero": 2}, {"dp": 1, "tp": 1, "zero": 3}, BF16),
    **{
        f"plain {config['model_type']}": Case(config, {"dp": 1, "zero": 0}, {"dp": 1, "tp": 2, "zero": 1})
        for config in (
            dense("llama", True, attention_bias=True, mlp_bias=True),
            dense("mistral", False),
            dense("qwen2", False),
            dense("qwen3", True),
        )
    },
    "ep 2 to 4": Case(None, {"dp": 2, "ep": 2, "zero": 0}, {"dp": 4, "ep": 4, "zero": 0}),
    "ep 2 x 2 to 1": Case(None, {"dp": 4, "ep": 2, "zero": 2}, {"dp": 2, "ep": 1, "zero": 1}),
    "ep 1 to 2 x 2, bf16": Case(None, {"dp": 1, "ep": 1, "zero": 1}, {"dp": 4, "ep": 2, "zero": 2}, BF16),
    "autoep 2 to 1": Case(MIXTRAL, {"dp": 2, "ep": 2, "zero": 0}, {"dp": 1, "ep": 1, "zero": 0}),
    "autoep 2 to 4": Case(QWEN3_MOE, {"dp": 2, "ep": 2, "zero": 2}, {"dp": 4, "ep": 4, "zero": 1}),
}
EXPORTED = ["tp 2 to 3, tied", "autoep 2 to 1", "autoep 2 to 4"]


def training(case, layout, **paths):
    settings = {**case.settings, "zero_optimization": {"stage": layout["zero"], "reduce_bucket_size": 5000}}
    tp = layout.get("tp", 1)
    return Call("train", layout["dp"] * tp, case.config, settings, tp=tp, ep=layout.get("ep", 0), **paths)


def trainer_settings(tp):
    sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    zero = {"stage": 1, "reduce_bucket_size": 5000}
    return {**sizes, "zero_optimization": zero, "tensor_parallel": {"autotp_size": tp}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("parallel")


@pytest.fixture(scope="module")
def results(root):
    calls = {}
    for name, case in CASES.items():
        saved, written, again = (root / name / part for part in ("saved", "written", "again"))
        calls[name, "run"] = training(case, case.before, save=saved)
        calls[name, "reshard"] = Call("reshard", 0, saved, written, {**case.after, "config": case.config})
        calls[name, "resumed"] = training(case, case.after, load=written, save=again)
        if name in EXPORTED:
            calls[name, "exported"] = Call("exported_loss", 0, saved, root / name / "hf", case.config)
    config, saved, written = root / "config.json", root / "trainer/checkpoint-3", root / "checkpoint-3"
    config.write_text(json.dumps(dense("llama", False)))
    calls["trainer", "run"] = Call("run_trainer", 2, config, saved.parent, trainer_settings(2))
    calls["trainer", "reshard"] = Call("reshard", 0, saved, written, {"tp": 3})
    calls["trainer", "resumed"] = Call("run_trainer", 3, config, root / "resumed", trainer_settings(3), written)
    ranks = run_ranks(ORACLES / "deepspeed_parallel.py", *calls.values())
    return {key: found[0] for key, found in zip(calls, ranks, strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_the_losses_go_on(results, name):
    assert results[name, "resumed"] == pytest.approx(results[name, "run"], abs=2e-2 if CASES[name].settings else 2e-5)


@pytest.mark.parametrize("name", CASES)
def test_deepspeed_saves_again_what_it_was_given(results, root, name):
    before, after = (ckpttool.open(root / name / part) for part in ("saved", "again"))
    assert after.layout.known().items() >= CASES[name].after.items()
    assert before.tensors().keys() == after.tensors().keys()
    assert all(tensor.tobytes() == after[key].tobytes() for key, tensor in before.tensors().items())
    assert ckpttool.validate(root / name / "written").ok
    written = ckpttool.open(root / name / "written").native["deepspeed"]
    for key in "autotp", "experts":
        assert written.get(key) == after.native["deepspeed"].get(key)


@pytest.mark.parametrize("name", EXPORTED)
def test_transformers_computes_the_same_loss(results, name):
    assert results[name, "exported"] == pytest.approx(results[name, "run"][0], abs=2e-5)


def test_the_trainer_goes_on_at_another_tp(results, root):
    assert results["trainer", "resumed"]["losses"] == pytest.approx(results["trainer", "run"]["losses"], abs=1e-4)
    for folder in root / "trainer/checkpoint-3", root / "checkpoint-3":
        assert ckpttool.validate(folder).ok
        assert ckpttool.open(folder).trainer.batch_size == 12
    assert len(list((root / "checkpoint-3").glob("rng_state_*.pth"))) == 3


def test_every_planned_model_type_is_judged():
    assert {case.config["model_type"] for name, case in CASES.items() if "plain" in name} == set(PLANNED)
