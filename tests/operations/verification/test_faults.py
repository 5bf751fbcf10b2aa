"""Faults that keep every shape intact, and sound conversions that must not be taken for them."""

import shutil

import pytest
import torch
from support import FIXTURES, models, run
from support.resuming import LLAMA, trained_llama

import ckpttool
from ckpttool.tensors.tensor import concat

UP = "model.layers.{}.mlp.up_proj.weight"


class Run:
    def __init__(self, folder):
        self.next_losses = trained_llama(folder)
        self.folder, self.path, self.data = folder, folder / "run.pt", folder / "rows.npy"

    def edited(self, path, edit):
        state = torch.load(self.path)
        group = state["optimizer"]["param_groups"][0]
        edit(state, {name: state["optimizer"]["state"][index] for index, name in enumerate(group["param_names"])})
        torch.save(state, path)
        return path

    def verify(self, path=None, **arguments):
        return ckpttool.verify(path or self.path, config=self.folder, **arguments)

    def resharded(self, path, to, **degrees):
        ckpttool.reshard(self.path, path, to=to, config=self.folder, allow_loss=True, **degrees)
        return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"))


def assert_parts(result, tensor, text):
    assert not result.ok
    assert (result.failed_step, result.failed_tensor) == (26, tensor), result.reason
    assert text in result.reason


def test_the_sound_run_continues(trained):
    result = trained.verify(data=trained.data, reload=True)
    assert result.ok, result.reason
    assert result.losses == pytest.approx(trained.next_losses, abs=1e-6)


@pytest.mark.parametrize(
    ("to", "degrees"),
    [
        ("infinitrain", {"tp": 2, "pp": 2}),
        ("megatron", {"tp": 2, "pp": 2, "vpp": 2}),
        ("megatron-dist", {}),
        ("deepspeed", {"dp": 3, "zero": 2}),
        ("dcp", {"dp": 2}),
        ("hf-trainer", {}),
    ],
)
def test_a_sound_conversion_trains_the_same(trained, tmp_path, to, degrees):
    result = trained.verify(against=trained.resharded(tmp_path / "out", to, **degrees), data=trained.data)
    assert result.ok, result.reason
    assert [step.loss for step in result.against_steps] == pytest.approx(trained.next_losses, abs=1e-6)


def test_swapped_tp_ranks(trained, tmp_path):
    out = trained.resharded(tmp_path / "out", "infinitrain", tp=2)
    for old, new in (("rank_000000", "aside"), ("rank_000001", "rank_000000"), ("aside", "rank_000001")):
        (out / old).rename(out / new)
    assert_parts(trained.verify(against=out), "model.embed_tokens.weight", "the loss is")


def test_a_wrong_qkv_order(trained, tmp_path):
    checkpoint = ckpttool.open(trained.resharded(tmp_path / "sound", "megatron"))
    own = ckpttool.open(trained.path)
    stacked = [own[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkv"]
    checkpoint.weights["decoder.layers.1.self_attention.linear_qkv.weight"] = concat(stacked, 0)
    ckpttool.convert(checkpoint, tmp_path / "out", to="megatron")
    assert_parts(trained.verify(against=tmp_path / "out"), "model.layers.1.self_attn.q_proj.weight", "the loss is")


def test_a_wrong_virtual_pipeline_size(trained, tmp_path):
    out = trained.resharded(tmp_path / "out", "infinitrain", pp=2, vpp=2)
    flags = ["verify", trained.path, "--config", trained.folder, "--against", out, "--json"]
    assert "the files store 2" in run(*flags, "--against-assume", "vpp=1", status=2).text
    for path in out.rglob("trainer_state.json"):
        path.write_text(path.read_text().replace("vpp=2", ""))
    assert run(*flags, "--against-assume", "vpp=2").json["ok"]
    result = run(*flags, "--against-assume", "vpp=1", status=1).json
    assert (result["failed_step"], result["failed_tensor"]) == (26, "model.layers.1.self_attn.q_proj.weight")


def zero_moments(_, slots):
    for slot in ("exp_avg", "exp_avg_sq"):
        slots[UP.format(2)][slot].zero_()


def move_moments(_, slots):
    first, second = slots[UP.format(1)], slots[UP.format(3)]
    for slot in ("exp_avg", "exp_avg_sq"):
        first[slot], second[slot] = second[slot], first[slot]


def reset_step(_, slots):
    for entry in slots.values():
        entry["step"].zero_()


def reset_rate(state, _):
    state["optimizer"]["param_groups"][0]["lr"] = 1e-2


@pytest.mark.parametrize(
    ("edit", "tensor", "text"),
    [
        (zero_moments, UP.format(2), f"exp_avg of {UP.format(2)} differs"),
        (move_moments, UP.format(1), f"exp_avg of {UP.format(1)} differs"),
        (reset_step, "model.embed_tokens.weight", "step count is 25 against 0"),
        (reset_rate, "model.embed_tokens.weight", "the learning rate is 0.005 against 0.01"),
    ],
)
def test_optimizer_faults_leave_the_first_loss_alone_but_are_found(trained, tmp_path, edit, tensor, text):
    result = trained.verify(against=trained.edited(tmp_path / "bad.pt", edit))
    assert result.losses[0] == result.against_steps[0].loss
    assert_parts(result, tensor, text)


def test_given_rates_do_not_hide_a_reset_one(trained, tmp_path):
    result = trained.verify(against=trained.edited(tmp_path / "bad.pt", reset_rate), lr=1e-3)
    assert "store different learning rates" in result.reason


def test_a_cast_passes_and_still_shows_a_fault(trained, tmp_path):
    ckpttool.convert(trained.path, tmp_path / "sound.pt", dtype="bf16", with_state=True)
    result = trained.verify(against=tmp_path / "sound.pt")
    assert result.ok, result.reason
    assert result.losses != [step.loss for step in result.against_steps]
    ckpttool.convert(
        trained.edited(tmp_path / "bad.pt", move_moments), tmp_path / "cast.pt", dtype="bf16", with_state=True
    )
    assert trained.verify(against=tmp_path / "cast.pt").failed_tensor == UP.format(1)


def test_an_export_is_compared_by_its_weights_but_a_lost_optimizer_fails(trained, tmp_path):
    ckpttool.convert(trained.path, tmp_path / "model", to="hf", config=trained.folder)
    result = trained.verify(against=tmp_path / "model")
    assert result.ok
    assert "only the weights are compared" in result.reason
    assert not trained.verify(against=trained.edited(tmp_path / "bad.pt", lambda state, _: state.pop("optimizer"))).ok


def test_loss_spike_after_resharding(trained, tmp_path):
    ckpttool.reshard(trained.path, tmp_path / "sound", to="ranks", tp=2, config=trained.folder)
    assert trained.verify(tmp_path / "sound", data=trained.data).ok
    new = models.tiny("llama", **LLAMA).state_dict()
    reset = trained.edited(tmp_path / "reset.pt", lambda state, _: state.update(model=new))
    ckpttool.reshard(reset, tmp_path / "bad", to="ranks", tp=2, config=trained.folder)
    result = trained.verify(tmp_path / "bad", data=trained.data)
    assert not result.ok
    assert "that the checkpoint recorded" in result.reason


def test_a_finite_first_loss_and_then_nan(trained, tmp_path):
    path = trained.edited(tmp_path / "bad.pt", lambda _, slots: slots[UP.format(1)]["exp_avg_sq"][3, 5].fill_(-1))
    result = trained.verify(path, data=trained.data)
    assert result.losses[0] == pytest.approx(trained.next_losses[0])
    assert_parts(result, UP.format(1), "exp_avg_sq has negative values")


def test_an_infinite_moment_which_no_loss_shows(trained, tmp_path):
    path = trained.edited(tmp_path / "bad.pt", lambda _, s: s[UP.format(0)]["exp_avg_sq"][0, 0].fill_(torch.inf))
    result = trained.verify(path)
    assert (result.ok, result.failed_tensor) == (False, UP.format(0))


def test_an_exploding_first_update(trained, tmp_path):
    path = trained.edited(tmp_path / "bad.pt", lambda _, slots: slots[UP.format(2)]["exp_avg_sq"].zero_())
    assert_parts(trained.verify(path, data=trained.data), UP.format(2), "the first update explodes")


def test_a_scheduler_that_was_saved_as_none(tmp_path):
    folder = FIXTURES / "deepspeed/zero3_llama_fp32_dp2"
    warm_up = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.017, "warmup_num_steps": 10, "warmup_type": "linear"}}
    for name, scheduler in (("sound", {"last_batch_iteration": 5}), ("bad", None)):
        shutil.copytree(folder / "checkpoint", tmp_path / name)
        for path in (tmp_path / name).glob("*/*model_states.pt"):
            state = torch.load(path, weights_only=False)
            state["ds_config"]["scheduler"] = warm_up
            torch.save({**state, "lr_scheduler": scheduler}, path)
    result = ckpttool.verify(tmp_path / "sound", against=tmp_path / "bad", config=folder)
    assert [step.learning_rate for step in result.steps] == pytest.approx([0.0085, 0.0102, 0.0119])
    assert result.failed_step == 5
    assert "the learning rate is 0.0102 against 0.0017" in result.reason


def test_a_lost_scheduler_of_unknown_shape(trained, tmp_path):
    result = trained.verify(against=trained.edited(tmp_path / "bad.pt", lambda state, _: state.update(scheduler=None)))
    assert not result.ok
    assert "no scheduler state" in result.reason


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda model: model.pop("model.norm.weight"), "lacks 1 tensor of the model: model.norm.weight"),
        (lambda model: model.update(extra=torch.ones(2)), "does not use extra"),
        (lambda model: model.update({"model.norm.weight": torch.ones(31)}), "has the shape [31]"),
    ],
)
def test_loading_is_strict(trained, tmp_path, edit, text):
    model = torch.load(trained.path)["model"]
    edit(model)
    torch.save(model, tmp_path / "bad.pt")
    assert text in run("verify", tmp_path / "bad.pt", "--config", trained.folder, status=1).out


def test_a_replica_that_training_would_not_see(trained, tmp_path):
    sound = trained.resharded(tmp_path / "sound", "megatron", tp=2)
    path = next(sound.glob("*/mp_rank_01/*.pt"))
    state = torch.load(path, weights_only=False)
    state["model"]["decoder.final_layernorm.weight"][3] += 1
    torch.save(state, path)
    assert "differ in 1 of 32 elements" in trained.verify(sound).reason


def test_convert_verifies_before_it_commits(trained, tmp_path):
    flags = ["--config", trained.folder, "--verify"]
    assert "verified" in run("reshard", trained.path, tmp_path / "a", "--to", "megatron", "--tp", 2, *flags).out
    assert "verified" in run("convert", tmp_path / "a", tmp_path / "b", "--to", "hf", "--allow-loss", *flags).out
    swap = ["--rename", "up_proj=was_up", "--rename", "gate_proj=up_proj", "--rename", "was_up=gate_proj"]
    failed = run("convert", trained.path, tmp_path / "c.pt", "--with-state", *swap, *flags, status=2)
    assert "failed --verify" in failed.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_config_that_is_spelled_differently_is_no_fault(tmp_path):
    source = models.saved(tmp_path / "gpt2", "gpt2", n_layer=1, n_inner=40)
    ckpttool.convert(source, tmp_path / "megatron", to="megatron", allow_loss=True)
    flags = ["--to", "hf", "--assume", "vocab_size=50", "--verify"]
    assert "verified" in run("convert", tmp_path / "megatron", tmp_path / "back", *flags).out


def test_a_key_that_a_config_json_has_lost_is_not_borrowed(tmp_path):
    sound = models.saved(tmp_path / "sound", "llama", hidden_act="relu")
    path = shutil.copytree(sound, tmp_path / "bad") / "config.json"
    path.write_text(path.read_text().replace('"hidden_act": "relu",', ""))
    assert not ckpttool.verify(sound, against=path.parent).ok


def test_a_factory_that_returns_one_model_twice_hides_nothing(tmp_path):
    model = torch.nn.Embedding(11, 7)
    torch.save(model.state_dict(), tmp_path / "sound.pt")
    model.weight.data[10].neg_()
    torch.save(model.state_dict(), tmp_path / "bad.pt")
    setup = model, lambda _, rows: torch.arange(rows), lambda model, batch: model(batch).square().mean()
    result = ckpttool.verify(tmp_path / "sound.pt", against=tmp_path / "bad.pt", model=lambda: setup)
    assert (result.ok, result.failed_tensor) == (False, "weight")


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda state, _: state["optimizer"]["param_groups"][0].update(eps=1.001e-8), "eps of model.embed_tokens"),
        (lambda state, _: state["optimizer"]["param_groups"][0].update(weight_decay=1e-12), "weight_decay of"),
    ],
)
def test_settings_that_three_steps_do_not_show(trained, tmp_path, edit, text):
    reason = trained.verify(against=trained.edited(tmp_path / "bad.pt", edit)).reason
    assert f"would diverge in a longer run: {text}" in reason


def test_a_scheduler_that_parts_only_later(trained, tmp_path):
    sound = trained.edited(tmp_path / "sound.pt", lambda state, _: state["scheduler"].update(patience=100))
    bad = trained.edited(tmp_path / "bad.pt", lambda state, _: state["scheduler"].update(patience=200))
    assert "the scheduler's patience is 100 against 200" in trained.verify(sound, against=bad).reason


def test_convert_does_not_blame_the_output_for_the_source(trained, tmp_path):
    source = trained.edited(tmp_path / "run.pt", lambda state, _: state["model"].update(seen=torch.ones(1)))
    with pytest.raises(ckpttool.CkptError, match=r"the source cannot be resumed.*does not use seen"):
        ckpttool.convert(source, tmp_path / "out.pt", config=trained.folder, verify=True)
