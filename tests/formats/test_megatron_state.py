"""Megatron's training state: the args, the scheduler, the optimizer's counts and the loss scale."""

import pytest
from support import corpus, run
from support.deepspeed_samples import ZERO3
from support.megatron import LLAMA, edit_all, rank_file
from support.torch_files import load_tree

import ckpttool
from ckpttool.adapter import dtypes, full


def test_args_scheduler_and_data_position_follow_the_layout(tmp_path):
    result = run("reshard", LLAMA, tmp_path / "out", "--dp", 4, "--pp", 2, "--vpp", 2, "--dtype", "fp32")
    tree = load_tree(rank_file(tmp_path / "out", "mp_rank_01_001"))
    expected = {"world_size": 16, "rank": 9, "data_parallel_size": 4, "num_layers_per_virtual_pipeline_stage": 1}
    expected |= {"global_batch_size": 12, "micro_batch_size": 3, "consumed_train_samples": 36, "bf16": False}
    assert {key: tree["args"].state[key] for key in expected} == expected
    assert tree["opt_param_scheduler"] == load_tree(rank_file(LLAMA))["opt_param_scheduler"]
    assert "rng_state" not in tree
    assert "--no-load-rng" in result.text


def test_converting_keeps_the_distributed_optimizer(tmp_path):
    run("convert", LLAMA, tmp_path / "out", "--to", "megatron-dist")
    assert ckpttool.open(tmp_path / "out").details["optimizer_sharding"] == "fully_reshardable"


@pytest.mark.corpus
def test_an_imported_optimizer_keeps_its_own_count(tmp_path):
    source = corpus("deepspeed/zero0_gpt2_bf16_dp2") / "checkpoint"
    ckpttool.convert(source, tmp_path / "out", to="megatron", assume={"num_attention_heads": 2})
    found = ckpttool.open(tmp_path / "out")
    assert (found.trainer.step, found.optimizers[0].step) == (3, 4)
    assert ckpttool.validate(tmp_path / "out").ok


def test_parameters_at_different_steps_are_not_given_one_in_silence(tmp_path):
    source = ckpttool.open(ZERO3, config=ZERO3.parent / "config.json")
    source.optimizers[0].state["model.layers.0.mlp.down_proj.weight"]["step"] = 1
    with pytest.raises(ckpttool.RefusedError, match="steps 1, 3"):
        ckpttool.convert(source, tmp_path / "out", to="megatron")


def test_betas_of_one_group_alone_are_a_loss(tmp_path):
    source = ckpttool.open(ZERO3, config=ZERO3.parent / "config.json")
    source.optimizers[0].groups[1].settings["betas"] = (0.5, 0.6)
    report = ckpttool.convert(source, tmp_path / "out", to="megatron", allow_loss=True).report
    assert any(entry.kind == "lost" and "betas of" in entry.message for entry in report)


def test_an_fp16_run_keeps_its_loss_scale(tmp_path):
    run("reshard", LLAMA, tmp_path / "half", "--dtype", "fp16", "--zero", 0)
    scaler = {"scale": full(dtypes.FLOAT32, (1,), 4096), "growth_tracker": 5, "hysteresis_tracker": 1}
    edit_all(tmp_path / "half", lambda tree: tree["optimizer"].update(grad_scaler=scaler))
    run("reshard", tmp_path / "half", tmp_path / "out", "--to", "megatron-dist")
    assert ckpttool.open(tmp_path / "out").trainer.loss_scale == 4096
    assert load_tree(tmp_path / "out/iter_0000003/common.pt")["optimizer"]["grad_scaler"]["growth_tracker"] == 5
