"""--set changes a value in every place that a format has for it, or says why it cannot."""

import json
import warnings

import pytest
import torch
from support import FIXTURES, contents, corpus, run

import ckpttool
from ckpttool.formats.lbann import small_files
from ckpttool.tensors.inert import walk
from ckpttool.tensors.source import MemorySource

SAMPLES = {
    f"{file.parent.name}/{sample['path']}": sample
    for file in sorted(FIXTURES.glob("*/samples.json"))
    for sample in json.loads(file.read_text())
}
MEGATRON, LBANN = FIXTURES / "megatron/moe_dist_ep2", FIXTURES / "lbann/distributed_2r_adam"
TRAINER = FIXTURES / next(name for name in SAMPLES if name.startswith("hf-trainer/llama-ddp2"))
ZERO = FIXTURES / next(name for name in SAMPLES if name.startswith("deepspeed/zero2_gpt2"))
SCHEDULERS = {
    "StepLR": {"step_size": 2, "gamma": 0.5},
    "MultiStepLR": {"milestones": [2, 5, 5], "gamma": 0.5},
    "ExponentialLR": {"gamma": 0.9},
    "CosineAnnealingLR": {"T_max": 12, "eta_min": 0.001},
    "LinearLR": {"total_iters": 8},
    "ConstantLR": {"total_iters": 5},
    "PolynomialLR": {"total_iters": 11, "power": 2},
}


def changed(source, folder, **values):
    result = ckpttool.convert(source, folder / "out", set=values, sync=False)
    assert ckpttool.validate(folder / "out").ok
    before, after = ckpttool.open(source), ckpttool.open(folder / "out")
    assert after.format == before.format
    assert any(entry.kind == "changed" for entry in result.report)
    return before, after


def settings(checkpoint, key):
    return [group.settings[key] for optimizer in checkpoint.optimizers for group in optimizer.groups]


@pytest.mark.parametrize(
    "source",
    [
        *(TRAINER, ZERO, MEGATRON, LBANN),
        *(FIXTURES / name for name in ("lightning/fsdp", "lightning/zero2", "verl/run/global_step_2")),
        *(FIXTURES / name for name in ("accelerate/two-models", "bigdl/local_mlp_adam_history_v24")),
    ],
    ids=lambda path: str(path.relative_to(FIXTURES)),
)
def test_every_stored_rate_scales_with_the_peak(tmp_path, source):
    before, after = changed(source, tmp_path, learning_rate=0.7)
    first = before.optimizers[0].groups[0].settings
    peak = first.get("max_lr", first.get("initial_lr", first["lr"]))
    assert settings(after, "lr") == pytest.approx([rate * 0.7 / peak for rate in settings(before, "lr")])
    assert contents(after) == contents(before)
    stale = [
        path for path, value in walk([after.native, after.trainer.scheduler]) if type(value) is float and value == peak
    ]
    assert not [path for path in stale if "lr" in str(path) and not {"critic", "parts", "scheduler_1.bin"} & set(path)]


def script(name, steps, peak=0.1, **given):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias], "lr": peak / 4}], lr=peak)
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **given)
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
    states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    return {**states, "step": steps, "args": {"lr": peak}}


@pytest.mark.parametrize("step", [1, 7])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_new_step_has_the_rates_that_torch_reaches(tmp_path, name, step):
    torch.save(script(name, 3, **SCHEDULERS[name]), tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--set", f"step={step}")
    found, expected = torch.load(tmp_path / "out.pt", weights_only=False), script(name, step, **SCHEDULERS[name])
    rates = expected["scheduler"].pop("_last_lr")
    assert found["scheduler"].pop("_last_lr") == pytest.approx(rates)
    assert [group["lr"] for group in found["optimizer"]["param_groups"]] == pytest.approx(rates)
    assert (found["scheduler"], found["step"]) == (expected["scheduler"], step)
    assert found["optimizer"]["state"][0]["step"] == 3


def test_one_cycle_has_its_peak_in_the_groups(tmp_path):
    torch.save(script("OneCycleLR", 3, max_lr=[0.4, 0.2], total_steps=9), tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--set", "lr=0.04")
    found, expected = torch.load(tmp_path / "out.pt"), script("OneCycleLR", 3, max_lr=[0.04, 0.02], total_steps=9)
    for ours, theirs in zip(found["optimizer"]["param_groups"], expected["optimizer"]["param_groups"], strict=True):
        assert [ours.pop(key) for key in ("betas", "params")] == [theirs.pop(key) for key in ("betas", "params")]
        assert ours == pytest.approx(theirs)
    assert "--allow-loss" in run("convert", tmp_path / "in.pt", tmp_path / "2.pt", "--set", "step=5", status=2).err


def test_a_first_weight_decay_spares_the_group_without_a_matrix(tmp_path):
    tree = script("StepLR", 1, step_size=2)
    for group in tree["optimizer"]["param_groups"]:
        group["weight_decay"] = 0
    torch.save(tree, tmp_path / "in.pt")
    assert settings(changed(tmp_path / "in.pt", tmp_path, weight_decay=0.2)[1], "weight_decay") == [0.2, 0]


def test_megatrons_args_and_scheduler(tmp_path):
    _, after = changed(MEGATRON, tmp_path, lr=0.1, weight_decay=0.3, betas=[0.5, 0.6], step=11, samples=140)
    args, scheduler = after.native["megatron"]["args"], after.trainer.scheduler
    keys = ("lr", "min_lr", "weight_decay", "end_weight_decay", "adam_beta2", "iteration", "consumed_train_samples")
    assert [args[key] for key in keys] == pytest.approx([0.1, 0.01, 0.3, 0.3, 0.6, 11, 140])
    assert [scheduler[key] for key in ("max_lr", "min_lr", "start_wd", "num_steps")] == pytest.approx(
        [0.1, 0.01, 0.3, 132]
    )
    # Step 11 is halfway down the cosine from step 2 to step 20.
    assert settings(after, "lr") == pytest.approx([0.055] * len(settings(after, "lr")))
    assert set(settings(after, "weight_decay")) == {0.3, 0}
    assert after.optimizers[0].step == 3
    assert (tmp_path / "out/iter_0000011").is_dir()


def test_a_change_reaches_another_format(tmp_path):
    run("convert", TRAINER, tmp_path / "out", "--to", "megatron", "--set", "lr=0.5", "--set", "rope_theta=7")
    after = ckpttool.open(tmp_path / "out")
    assert (after.trainer.scheduler["max_lr"], after.native["megatron"]["args"]["rotary_base"]) == (0.5, 7)


def test_lbann_cannot_record_that_its_moments_are_from_other_betas(tmp_path):
    tighter = ["--set", "betas=[0.9,0.5]"]
    refusal = run("convert", LBANN, tmp_path / "refused", *tighter, status=2).err
    assert "adam-bound" in refusal
    assert "--reset-optimizer" in refusal
    assert not (tmp_path / "refused").exists()
    assert "lost: " in run("convert", LBANN, tmp_path / "kept", *tighter, "--allow-loss").text
    assert "[adam-bound]" in run("validate", tmp_path / "kept", status=1).text
    run("convert", LBANN, tmp_path / "reset", *tighter, "--reset-optimizer")
    run("validate", tmp_path / "reset")
    _, after = changed(LBANN, tmp_path, adam_beta2=0.9999)
    assert all(betas[1] == pytest.approx(0.9999) for betas in settings(after, "betas"))


def test_lbanns_mini_batch_size(tmp_path):
    before, after = changed(LBANN, tmp_path, mini_batch_size=4)
    old, new = (
        {name: n.value for name, n in small_files.dataset_fields(MemorySource(data.tobytes()))[0]}
        for data in (each.native["lbann"]["files"]["training_dc.bin"] for each in (before, after))
    )
    assert (new["mini_batch_size"], new["stride_to_next_mini_batch"], new["current_pos"]) == (4, 4, old["current_pos"])
    assert new["num_iterations_per_epoch"] == -(-old["total_samples"] // 4)
    assert (
        ckpttool.open(next((tmp_path / "out").rglob("model.bin"))).trainer.batch_size == after.trainer.batch_size == 4
    )


@pytest.mark.parametrize("values", [{"step": 7}, {"samples": 56}])
@pytest.mark.parametrize("name", ["distributed_2r_adam", "v0104_xml_both_2r_adam"])
def test_lbanns_data_position(tmp_path, name, values):
    _, after = changed(FIXTURES / "lbann" / name, tmp_path, **values)
    (data,) = (data for name, data in after.native["lbann"]["files"].items() if name.startswith("training_dc"))
    new = {name: n.value for name, n in small_files.dataset_fields(MemorySource(data.tobytes()))[0]}
    # An epoch is two mini-batches of 8.
    assert (after.trainer.epoch, after.trainer.samples, new["current_pos"], new["current_mini_batch_idx"]) == (
        3,
        56,
        8,
        1,
    )


@pytest.mark.oracle
def test_lightning_resumes_at_the_new_step_and_rate(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(2, 1), []

        def training_step(self, batch):
            self.seen += [self.global_step, self.optimizers().param_groups[0]["lr"]]
            return self.layer(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}
            ]

    def fit(steps, resume=None):
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
        trainer, module = lightning.Trainer(accelerator="cpu", max_steps=steps, **quiet), Module()
        with warnings.catch_warnings(action="ignore"):
            trainer.fit(module, torch.utils.data.DataLoader(torch.ones(3, 2)), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.seen

    fit(3)
    run("convert", tmp_path / "3.ckpt", tmp_path / "new.ckpt", "--set", "step=5", "--set", "lr=32")
    assert fit(7, tmp_path / "new.ckpt") == pytest.approx([5, 1, 6, 0.5])


@pytest.mark.parametrize("layers", [[1, 0, 1], [1]])
def test_deepspeeds_experts_follow_their_layers(tmp_path, layers):
    source = FIXTURES / "deepspeed/moe_zero2_ep2/checkpoint"
    ckpttool.convert(source, tmp_path / "out", layers=layers, sync=False)
    assert ckpttool.validate(tmp_path / "out").ok
    before, after = (contents(ckpttool.open(path)) for path in (source, tmp_path / "out"))
    for new, old in enumerate(layers):
        own = {
            key.replace(f"blocks.{new}.", f"blocks.{old}."): t for key, t in after.items() if f"blocks.{new}." in key
        }
        assert own == {key: tensor for key, tensor in before.items() if f"blocks.{old}." in key}


def test_rotary_scaling_keeps_the_base(tmp_path):
    run("convert", TRAINER, tmp_path / "a", "--set", "rope_theta=7")
    run("convert", tmp_path / "a", tmp_path / "b", "--set", 'rope_scaling={"rope_type":"linear","factor":2.0}')
    written = json.loads((tmp_path / "b/config.json").read_text())
    assert written["rope_parameters"] == {"rope_type": "linear", "factor": 2, "rope_theta": 7}


def test_nanogpt_builds_the_edited_model(tmp_path):
    source = next(corpus("torch/nanogpt-compiled/checkpoint").iterdir())
    result = run("convert", source, tmp_path / "out.pt", "--layers", "0,1,0", "--resize-vocab", 160)
    saved = torch.load(tmp_path / "out.pt", weights_only=False)
    assert (saved["model_args"]["n_layer"], saved["model_args"]["vocab_size"]) == (3, 160)
    assert all(name.startswith("_orig_mod.") for name in saved["model"])
    assert "vocab_size=160" in result.out


@pytest.mark.parametrize(
    ("source", "flags", "reason"),
    [
        (TRAINER, "--set learning_rat=1", "learning_rate"),
        (TRAINER, "--set lr=fast", "must be a number"),
        (TRAINER, "--set hidden_size=64", "the tensors have"),
        (TRAINER, "--set attention_bias=true", "which the checkpoint lacks"),
        (TRAINER, "--set hidden_act=3", "cannot be 3"),
        (TRAINER, "--set vocab_size=9", "--resize-vocab"),
        (TRAINER, "--set samples=24", "derives the data position from the step"),
        (TRAINER, "--set max_grad_norm=2", "its own arguments"),
        (TRAINER, "--set mini_batch_size=2", "no place"),
        (TRAINER, "--set lr=1 --to hf", "output with training state"),
        (TRAINER, "--set lr=1 --to llmc", "command line"),
        (TRAINER, "--set rope_theta=7 --to dcp", "stores no config"),
        (TRAINER, "--assume lr=7 --to dcp", "--set"),
        (ZERO, "--set step=9", "--set current_rate"),
        (FIXTURES / "lbann/shared_3r_rmsprop_many_layers", "--set mini_batch_size=5", "read again"),
    ],
)
def test_refusals(tmp_path, source, flags, reason):
    with pytest.raises(AssertionError, match=reason):
        run("convert", source, tmp_path / "out", *flags.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("source", [MEGATRON, ZERO])
@pytest.mark.parametrize("samples", [0, 4800])
def test_a_position_that_was_set_is_no_mismatch(source, samples, tmp_path):
    changed(source, tmp_path, samples=samples)
    ckpttool.reshard(tmp_path / "out", tmp_path / "again", sync=False)
    assert ckpttool.validate(tmp_path / "again", strict=True).ok


@pytest.mark.parametrize("flags", [[LBANN, "--to", "lbann"], [ZERO, "--to", "llmc"], [ZERO, "--to", "infinitrain"]])
def test_a_type_that_the_format_would_widen_is_refused(flags, tmp_path):
    result = run("convert", flags[0], tmp_path / "out", *flags[1:], "--dtype", "fp16", status=2)
    assert "cannot be float16" in result.err
