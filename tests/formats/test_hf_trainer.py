"""Trainer checkpoints: what is read, what is written for another run, and what is wrong with damaged ones."""

import json
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import contents, corpus, run, writable_copy
from support.hf_trainer import LLAMA, LORA, OLD, OLMOE, RNG_FILES, edit_json, problems, removing, write
from support.torch_files import edit_tree, load_tree, save_tree

import ckpttool
from ckpttool import Checkpoint
from ckpttool.adapter import Global, Instance, Report, TrainerState, cast, dtypes, from_bytes, full
from ckpttool.formats.hf_trainer.batches import batch_for


@pytest.fixture
def llama(tmp_path):
    return writable_copy(LLAMA, tmp_path / "checkpoint-5")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_run_is_described():
    checkpoint = ckpttool.open(LLAMA)
    trainer, (optimizer,) = checkpoint.trainer, checkpoint.optimizers
    assert (trainer.step, trainer.batch_size, trainer.samples, checkpoint.layout.dp) == (5, 8, 40, 2)
    assert (len(trainer.rng), trainer.loss) == (2, 4.559345722198486)
    assert optimizer.rule == {
        "max_grad_norm": 1.0,
        "schedule": {"shape": "linear", "peak": 0.003, "position": 5, "warmup": 2, "end": 9},
    }
    attention = [f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkvo"]
    assert optimizer.groups[0].params[:5] == ["model.embed_tokens.weight", *attention]


def test_a_schedule_that_the_arguments_do_not_explain_is_unknown(llama):
    edit_tree(llama / "scheduler.pt", lambda tree: tree.update(_last_lr=[0.001, 0.001]))
    assert "schedule" not in ckpttool.open(llama).optimizers[0].rule


def test_an_evaluation_that_diverged_is_not_the_best_loss(llama):
    edit_json(llama / "trainer_state.json", log_history=[{"eval_loss": loss} for loss in (float("nan"), 2.5, 3.0)])
    assert ckpttool.open(llama).trainer.best_loss == 2.5


def test_a_fused_entry_is_divided_among_the_experts():
    checkpoint, fused = ckpttool.open(OLMOE), load_tree(OLMOE / "optimizer.pt")["state"]
    gate_up, down = [slots["exp_avg"].numpy() for slots in fused.values() if slots["exp_avg"].ndim == 3][-2:]
    last, rows = len(down) - 1, down.shape[2]
    for part, wanted in ("gate", gate_up[last, :rows]), ("up", gate_up[last, rows:]), ("down", down[last]):
        found = checkpoint[f"optim/model.layers.1.mlp.experts.{last}.{part}_proj.weight/exp_avg"]
        np.testing.assert_array_equal(found.numpy(), wanted)


def test_factored_moments_of_fused_experts_stay_whole(tmp_path, out):
    def factor(tree):
        for slots in tree["state"].values():
            shape = slots.pop("exp_avg").shape
            if len(shape) > 1:
                del slots["exp_avg_sq"]
                slots["exp_avg_sq_row"] = full(dtypes.FLOAT32, shape[:-1], 1)
                slots["exp_avg_sq_col"] = full(dtypes.FLOAT32, shape[:-2] + shape[-1:], 2)

    source = writable_copy(OLMOE, tmp_path / "source")
    edit_tree(source / "optimizer.pt", factor)
    assert "cannot be divided" in ckpttool.open(source).optimizers[0].named_by
    write(source, out)
    assert contents(ckpttool.open(out)) == contents(ckpttool.open(source))
    assert "--param-order" in write(source, tmp_path / "old", "--transformers", "4", status=2)


@pytest.mark.parametrize("source", [LLAMA, LORA, OLMOE, OLD], ids=lambda path: path.parent.name)
def test_the_flat_form_loses_nothing(source, tmp_path, out):
    run("convert", source, tmp_path / "flat.safetensors", "--with-state")
    assert "made up" not in write(tmp_path / "flat.safetensors", out)
    assert {path.name for path in out.iterdir()} == {path.name for path in source.iterdir()}
    assert contents(ckpttool.open(out)) == contents(ckpttool.open(source))
    assert load_tree(out / "optimizer.pt")["param_groups"] == load_tree(source / "optimizer.pt")["param_groups"]
    assert load_tree(out / "scheduler.pt") == load_tree(source / "scheduler.pt")
    for name in ("trainer_state.json", "adapter_config.json" if source == LORA else "config.json"):
        written, original = (json.loads((folder / name).read_text()) for folder in (out, source))
        assert written.keys() - original.keys() <= {"rope_theta", "torch_dtype"}
        assert original.items() <= written.items()


@pytest.mark.parametrize("form", ["full", "sharded"])
@pytest.mark.parametrize("source", [LLAMA, LORA, OLMOE], ids=lambda path: path.parent.name)
def test_fsdp_forms_hold_the_same_state(source, form, out):
    run("reshard", source, out, "--dp", "3", "--fsdp", form)
    checkpoint = ckpttool.open(out)
    assert contents(checkpoint) == contents(ckpttool.open(source))
    assert (checkpoint.layout.dp, problems(out)) == (3, {})


def test_reshard_keeps_the_fsdp_form_and_convert_leaves_it(tmp_path, out):
    write(LLAMA, out, "--fsdp", "sharded")
    run("reshard", out, tmp_path / "four", "--dp", "4")
    assert len(list((tmp_path / "four/optimizer_0").glob("*.distcp"))) == 4
    assert "without FSDP" in write(out, tmp_path / "plain")
    assert (tmp_path / "plain/optimizer.pt").is_file()


def test_experts_of_an_unknown_model_are_not_moved_between_versions(tmp_path, out):
    write(OLMOE, out, "--fsdp", "sharded")
    (out / "config.json").unlink()
    assert "--assume model_type=" in write(out, tmp_path / "old", "--transformers", "4", status=2)
    assert "is not known" in write(out, tmp_path / "old", "--transformers", "4", "--assume", "model_type=x", status=2)


def test_fused_moments_without_a_config_ask_for_the_models_type(tmp_path, out):
    source = writable_copy(OLMOE, tmp_path / "checkpoint-5")
    for name in "config.json", "generation_config.json":
        (source / name).unlink()
    assert list(problems(source)) == ["trainer-not-loaded"]
    assert "--assume model_type=" in problems(source)["trainer-not-loaded"].remedy
    for target in (["hf-trainer"], ["hf-trainer", "--transformers", "4"], ["deepspeed", "--frozen", "lm_head"]):
        assert "--assume model_type=" in run("convert", source, out, "--to", *target, status=2).err
    write(source, out, "--assume", "model_type=olmoe")
    assert (contents(ckpttool.open(out)), problems(out)) == (contents(ckpttool.open(OLMOE)), {})


def test_fused_moments_of_an_unknown_model_stay_with_version_5(tmp_path, out):
    source = writable_copy(OLMOE, tmp_path / "source")
    edit_json(source / "config.json", model_type="some_new_moe")
    assert "is not known" in write(source, out, "--transformers", "4", status=2)
    assert "from_pretrained" in write(source, out, status=2)
    write(source, out, "--allow-loss")


def test_moments_of_single_experts_show_version_4_without_a_config(tmp_path, out):
    write(OLMOE, out, "--transformers", "4", "--fsdp", "sharded")
    (out / "config.json").unlink()
    assert "--assume model_type=" in write(out, tmp_path / "new", "--transformers", "5", status=2)
    write(out, tmp_path / "old")
    assert contents(ckpttool.open(tmp_path / "old")) == contents(ckpttool.open(OLMOE))


def test_the_two_copies_of_full_fsdp_must_agree(out):
    write(LLAMA, out, "--fsdp", "full")
    edit_tree(
        out / "pytorch_model_fsdp.bin", lambda tree: tree.update({"model.norm.weight": full(dtypes.FLOAT32, (32,), 3)})
    )
    assert problems(out)["replicas-differ"].tensor == "model/model.norm.weight"


def test_every_new_rank_gets_a_stream_of_its_own(llama, out):
    devices = [from_bytes(bytes([device]) * 16) for device in range(2)]
    for rank in range(2):
        edit_tree(llama / f"rng_state_{rank}.pth", lambda tree: tree.update(cuda=devices))
    text = run("reshard", llama, out, "--dp", "4").text
    assert "per_device_train_batch_size=2 and gradient_accumulation_steps=1" in " ".join(text.split())
    assert "will not be those of the uninterrupted run" in " ".join(text.split())
    states = [load_tree(out / f"rng_state_{rank}.pth") for rank in range(4)]
    assert states[0]["cpu"].tobytes() == load_tree(LLAMA / "rng_state_0.pth")["cpu"].tobytes()
    for (first, one), (second, other) in combinations(enumerate(states), 2):
        assert one["cpu"].tobytes() != other["cpu"].tobytes()
        assert one["cuda"][first].tobytes() != other["cuda"][second].tobytes()
    assert (ckpttool.open(out).trainer.samples, problems(out)) == (40, {})


def test_one_process_gets_one_device_state_and_accumulates(llama, out):
    edit_tree(llama / "rng_state_0.pth", lambda tree: tree.update(cuda=[from_bytes(b"a" * 16), from_bytes(b"b" * 16)]))
    assert "gradient_accumulation_steps=4" in run("reshard", llama, out, "--dp", "1").text
    assert load_tree(out / "rng_state.pth")["cuda"].tobytes() == b"a" * 16


def test_a_batch_that_cannot_be_kept_is_reported(out):
    text = " ".join(run("reshard", LLAMA, out, "--dp", "3").text.split())
    assert "no batch size keeps 8 samples per update on 3 processes" in text


@given(*[st.integers(1, 12)] * 4)
def test_the_advice_keeps_the_batch_in_no_more_memory(rows, accumulation, before, after):
    total = rows * accumulation * before
    native = {
        "state": {"train_batch_size": rows},
        "arguments": {"gradient_accumulation_steps": accumulation},
        "processes": before,
    }
    report = Report()
    batch = batch_for(Checkpoint(trainer=TrainerState(batch_size=total), native={"hf-trainer": native}), after, report)
    assert batch.rows <= rows
    assert (batch.rows * batch.accumulation * after == total) != any("will move" in e.message for e in report.entries)


def test_an_adapter_moves_to_gaudi_and_back(tmp_path, out):
    write(LORA, out, "--gaudi", "yes")
    assert len(load_tree(out / "optimizer.pt")["param_groups"]) == len(load_tree(out / "scheduler.pt")["base_lrs"]) == 1
    assert json.loads((out / "gaudi_config.json").read_text())["use_fused_adam"] is False
    edit_tree(out / "rng_state.pth", lambda tree: tree.update(hpu=from_bytes(b"state")))
    maker = Global("optimum.habana.transformers.training_args", "GaudiTrainingArguments")
    save_tree(Instance(maker, state={"gradient_accumulation_steps": 1}, how="new"), out / "training_args.bin")
    assert (ckpttool.open(out).details["Gaudi"], problems(out)) == (True, {})

    run("reshard", out, tmp_path / "more", "--dp", "2")
    assert [state.tobytes() for state in load_tree(tmp_path / "more/rng_state_1.pth")["hpu"]] == [b"state"] * 2
    back = tmp_path / "back"
    write(out, back, "--gaudi", "no")
    assert load_tree(back / "optimizer.pt")["param_groups"] == load_tree(LORA / "optimizer.pt")["param_groups"]
    assert "hpu" not in load_tree(back / "rng_state.pth")
    assert not {"gaudi_config.json", "training_args.bin"} & {path.name for path in back.iterdir()}


def test_gaudi_gets_version_4_config_keys_and_no_rng_file_that_would_stop_it(llama, out):
    edit_json(llama / "config.json", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 777.0})
    assert "without hpu state" in write(llama, out, "--gaudi", "yes")
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (777.0, {"rope_type": "linear", "factor": 2.0})
    assert (list(out.glob("rng_state*")), list(problems(out))) == ([], ["trainer-rng"])


@pytest.fixture
def foreign():
    """What a script with one group, bfloat16 weights and master copies would save."""
    source = ckpttool.open(LLAMA)
    state = {name: {**source.optimizers[0].state[name], "master": weight} for name, weight in source.weights.items()}
    return {
        "model": {name: cast(weight, dtypes.BFLOAT16, name) for name, weight in source.weights.items()},
        "optimizer": {
            "state": state,
            "param_groups": [
                {"params": sorted(state), "lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0}
            ],
        },
        "step": 5,
    }


def test_another_frameworks_state_is_reordered_with_masters_as_weights(foreign, tmp_path, out):
    text = write(save_tree(foreign, tmp_path / "script.pt"), out, "--config", LLAMA, "--assume", "save_steps=7")
    assert all(part in text for part in ("master weights", "scheduler.pt at step 5"))
    written, original = (load_tree(folder / "optimizer.pt") for folder in (out, LLAMA))
    for index, slots in original["state"].items():
        assert written["state"][index]["exp_avg"].tobytes() == slots["exp_avg"].tobytes()
    assert contents(ckpttool.open(out)) == contents(ckpttool.open(LLAMA))
    assert json.loads((out / "trainer_state.json").read_text())["save_steps"] == 7
    assert "save_steps" not in json.loads((out / "config.json").read_text())
    assert "base_lrs" not in load_tree(out / "scheduler.pt")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda groups: groups[0].pop("lr"), "--assume learning_rate="),
        (lambda groups: groups[0].pop("weight_decay"), "--assume weight_decay="),
        (lambda groups: groups[0].update(decoupled_weight_decay=False, weight_decay=0.1), "decouples"),
        (lambda groups: groups.append({**groups[0], "lr": 0.5, "params": [groups[0]["params"].pop(0)]}), "lr differ"),
    ],
)
def test_what_trainer_would_train_differently_is_refused(foreign, tmp_path, out, change, complaint):
    change(foreign["optimizer"]["param_groups"])
    assert complaint in write(save_tree(foreign, tmp_path / "script.pt"), out, "--config", LLAMA, status=2)
    assert not out.exists()


def test_moments_without_a_step_count_take_the_runs_or_are_refused(foreign, tmp_path, out):
    for slots in foreign["optimizer"]["state"].values():
        del slots["step"]
    assert "taken 5 steps" in write(save_tree(foreign, tmp_path / "script.pt"), out, "--config", LLAMA)
    assert contents(ckpttool.open(out)) == contents(ckpttool.open(LLAMA))
    del foreign["step"]
    bare = save_tree(foreign, tmp_path / "bare.pt")
    assert "step count" in write(bare, tmp_path / "other", "--config", LLAMA, status=2)


def test_a_wrong_form_is_a_usage_error(out):
    assert "Did you mean sharded?" in write(LLAMA, out, "--fsdp", "shard", status=2)


def test_a_folder_of_accelerates_save_state_opens(llama):
    (llama / "scheduler.pt").rename(llama / "scheduler.bin")
    (llama / "optimizer.pt").rename(llama / "optimizer.bin")
    removing("trainer_state.json", "training_args.bin", *RNG_FILES)(llama)
    checkpoint = ckpttool.open(llama)
    assert (checkpoint.trainer.step, checkpoint.trainer.scheduler["last_epoch"]) == (5, 5)
    assert contents(checkpoint) == contents(ckpttool.open(LLAMA))


@pytest.mark.corpus
def test_a_frozen_layer_is_named_once_the_user_says_which():
    case = corpus("hf-trainer/llama-frozen")
    assert len(ckpttool.open(case / "checkpoint").optimizers[0].unnamed) == 20
    (optimizer,) = ckpttool.open(case / "checkpoint", frozen=["model.embed_tokens", "model.layers.1"]).optimizers
    truth = json.loads((case / "truth.json").read_text())["optimizer_groups"]
    assert [group.params for group in optimizer.groups] == truth
