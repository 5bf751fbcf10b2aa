"""`verify` continues each real framework's run with the losses that the framework itself reported."""

import json

import pytest
from support import FIXTURES, corpus, run
from support.resuming import formula_tokens, trainer_tokens

import ckpttool

RECORDED = json.loads((FIXTURES / "verify/next_losses.json").read_text())
FP32, NARROW = 1e-5, 1e-3
DEEPSPEED_RATES = "0.0085,0.008,0.0075"
PIPELINE_NAMES = {r"^(tied_modules\.embed|0)\.": "transformer."}
# Trainer divides some models' summed loss by 16 labels a row, though 15 are predicted.
SIXTEEN_LABELS = {"loss_factor": 15 / 16}


def read(path):
    return json.loads(path.read_text())


def assert_continues(result, losses, tolerance=FP32):
    assert result.ok, result.reason
    assert result.losses == pytest.approx(losses, abs=tolerance)


@pytest.mark.parametrize(
    ("case", "facts"),
    [
        ("llama_dp2_tp2_pp2", ["rope_theta=500000", "rms_norm_eps=1e-5"]),
        ("gpt2_tp2_adam", ["vocab_size=101"]),
        ("gpt2_seed_bin_sgd", []),
    ],
)
def test_infinitrain(case, facts):
    folder = FIXTURES / "infinitrain" / case
    flags = ["--data", folder / "tokens.bin", "--batch-size", 4, "--seq-len", 8, "--steps", 3, "--json"]
    result = run(
        "verify", folder / "checkpoint_step_000003", *flags, "--reload", *(f"--assume={fact}" for fact in facts)
    ).json
    assert result["ok"]
    assert result["losses"] == pytest.approx(read(folder / "run.json")["losses"][3:], abs=FP32)
    assert [step["loss"] for step in result["reloaded_steps"]] == result["losses"][2:]
    assert not any("is one safetensors file" in entry["message"] for entry in result["report"])


@pytest.mark.parametrize("case", ["zero2_gpt2_fp32_dp4", "zero3_llama_fp32_dp2", "zero1_gpt2_bf16_dp2"])
def test_deepspeed(case, tmp_path):
    folder = FIXTURES / "deepspeed" / case
    data = formula_tokens(tmp_path / "rows.npy", read(folder / "config.json")["vocab_size"], 8)
    result = ckpttool.verify(folder / "checkpoint", config=folder, data=data, lr=DEEPSPEED_RATES, reload=True)
    assert_continues(result, read(folder / "truth.json")["next_losses"], FP32 if "fp32" in case else NARROW)


@pytest.mark.parametrize(("case", "tolerance"), [("moe_dist_ep2", FP32), ("llama_legacy_distopt_tp2_dp2", NARROW)])
def test_megatron_with_its_own_schedule_and_position(case, tolerance, tmp_path):
    data = formula_tokens(tmp_path / "rows.npy", 64, 9)
    result = ckpttool.verify(FIXTURES / "megatron" / case, data=data, seq_len=8, reload=True)
    assert_continues(result, read(FIXTURES / "megatron/next_losses.json")[case], tolerance)
    assert result.steps[0].learning_rate > result.steps[1].learning_rate > result.steps[2].learning_rate


@pytest.mark.parametrize(
    ("case", "assume"),
    [("bigdl_adam", {}), ("bigdl_sgd", {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "dampening": 0.9})],
)
def test_bigdl_from_its_stored_layers(case, assume):
    folder = FIXTURES / "verify" / case
    result = ckpttool.verify(
        folder / "checkpoint", data=folder / "batch.safetensors", steps=5, assume=assume, reload=True
    )
    # Adding eps as PyTorch does would be 3e-6 off.
    assert_continues(result, RECORDED[case], 5e-7)


@pytest.mark.parametrize(
    ("case", "assume", "tolerance"),
    [
        pytest.param("llama-ddp2", {"grad_accum": 2}, FP32, id="dropout masks of two ranks"),
        pytest.param("olmoe-fused-experts", {}, FP32, id="experts that are fused only while running"),
        pytest.param("v4-llama-bin-bf16", SIXTEEN_LABELS, NARROW, id="bfloat16 moments"),
    ],
)
def test_trainer(case, assume, tolerance, tmp_path):
    folder = FIXTURES / "hf-trainer" / case / "checkpoint-5"
    data = trainer_tokens(tmp_path / "rows.npy", read(folder / "config.json")["vocab_size"])
    assert_continues(ckpttool.verify(folder, data=data, assume=assume, reload=True), RECORDED[case], tolerance)


def cases(group, key):
    return [(path.parent, truth) for path in sorted(corpus(group).glob("*/truth.json")) if key in (truth := read(path))]


@pytest.mark.corpus
def test_every_infinitrain_case():
    for folder, truth in cases("infinitrain", "losses_resumed_steps_4_to_6"):
        model = truth["model"]
        result = ckpttool.verify(
            folder / truth["path"],
            data=folder / "inputs/tokens.bin",
            batch_size=4,
            seq_len=8,
            reload=True,
            lr=truth["lr_per_step"][3:] if "lr_per_step" in truth else None,
            assume={"vpp": truth["vpp"], "vocab_size": model["vocab_size"], "num_attention_heads": model["n_head"]},
        )
        # Under sequence parallelism each rank has trained its own norms, and one model can use only one of them.
        assert_continues(result, truth["losses_resumed_steps_4_to_6"], 5e-3 if truth["sequence_parallel"] else FP32)
        assert truth["sequence_parallel"] == any("differ in" in m and "rank" in m for _, m in result.report), folder


@pytest.mark.corpus
def test_every_deepspeed_case(tmp_path):
    for folder, truth in cases("deepspeed", "next_losses"):
        prefixes = {f"^{old}".replace(".", r"\."): new for old, new in truth.get("hf_prefix_map", {}).items()}
        result = ckpttool.verify(
            folder / "checkpoint",
            config=folder,
            data=formula_tokens(tmp_path / "rows.npy", read(folder / "config.json")["vocab_size"], 8),
            lr=DEEPSPEED_RATES,
            reload=True,
            exclude=truth["buffers"],
            rename=prefixes and {**prefixes, **PIPELINE_NAMES},
        )
        assert_continues(result, truth["next_losses"], FP32 if truth["precision"] == "fp32" else NARROW)


@pytest.mark.corpus
def test_every_megatron_case(tmp_path):
    for folder, truth in cases("megatron", "next_losses"):
        data = formula_tokens(tmp_path / "rows.npy", truth["vocab_size"], 9)
        result = ckpttool.verify(folder / "checkpoint", data=data, seq_len=8, reload=True)
        assert_continues(result, truth["next_losses"], FP32 if truth["precision"] == "fp32" else NARROW)


@pytest.mark.corpus
@pytest.mark.parametrize("case", ["llama-gqa", "llama-fsdp2-full", "llama-sharded-12l", "gpt2-tied", "gpt2-run-folder"])
def test_more_trainer_cases(case, tmp_path):
    folder = corpus(f"hf-trainer/{case}")
    truth = read(folder / "truth.json")
    data = trainer_tokens(tmp_path / "rows.npy", truth["config_args"]["vocab_size"])
    result = ckpttool.verify(
        folder / "checkpoint", data=data, assume=SIXTEEN_LABELS if "gpt2" in case else {}, reload=True
    )
    assert_continues(result, list(truth["next_losses"].values())[:3])


@pytest.mark.corpus
@pytest.mark.parametrize(
    "case",
    ["local_lenet_bn_sgd_v24", "local_lstm_adam_v24", "local_mlp_f64_unnamed_v24", "distri_two_optims_overwrite_v24"],
)
def test_bigdl_layers_train_on_made_up_data(case):
    result = ckpttool.verify(corpus(f"bigdl/{case}/checkpoint"), reload=True)
    assert result.ok, result.reason
    assert all(step.update_norm > 0 for step in result.steps)
