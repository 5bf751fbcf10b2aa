"""Models, data, saving and refusals of `verify`."""

import json
import math
import struct
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from support import FIXTURES, contents, models, run
from support.resuming import formula_tokens, perceptron, trained_perceptron

import ckpttool
from ckpttool.checkpoint.optimizers.schedules import rate
from ckpttool.operations.verification import Setup

INFINITRAIN = FIXTURES / "infinitrain/llama_dp2_tp2_pp2"
STEP = INFINITRAIN / "checkpoint_step_000003"
TOKENS = {"data": INFINITRAIN / "tokens.bin", "batch_size": 4, "seq_len": 8}
LOSSES = json.loads((INFINITRAIN / "run.json").read_text())["losses"]
FACTORY = "support.resuming:perceptron"
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.saved(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


def test_the_report_has_each_step_and_what_was_assumed():
    flags = ["--data", TOKENS["data"], "--eval-data", TOKENS["data"], "--batch-size", 4, "--seq-len", 8]
    text = run("verify", STEP, *flags, "--reload").out
    for expected in ("grad norm", "samples/s", "load time", "evaluation loss", "assumed: rope_theta", "ok: 3 steps"):
        assert expected in text
    assert f"{LOSSES[3]:.5f}" in text
    result = run("verify", STEP, *flags, "--json", "--reload").json
    assert [step["step"] for step in result["steps"]] == [4, 5, 6]
    assert result["eval_after"] < result["eval_before"]


def test_expected_losses():
    assert ckpttool.verify(STEP, expect_loss=LOSSES[3:], **TOKENS).ok
    result = ckpttool.verify(STEP, expect_loss=f"{LOSSES[3]},{LOSSES[4] + 1e-3}", **TOKENS)
    assert (result.ok, result.failed_step) == (False, 5)


def test_synthetic_data_follows_the_seed(llama):
    first, again, other = (ckpttool.verify(llama, seed=seed).losses for seed in (1, 1, 2))
    assert first == again != other


def test_every_kind_of_token_file_is_continued(tmp_path):
    tokens = np.fromfile(TOKENS["data"], np.uint32, offset=1024)
    np.save(tmp_path / "a.npy", tokens.astype(">i2"))
    windows = np.lib.stride_tricks.sliding_window_view(tokens, 9)[::8]
    np.save(tmp_path / "b.npy", np.asfortranarray(windows))
    save_file({"tokens": torch.from_numpy(tokens.astype(np.int64))}, tmp_path / "c.safetensors")
    header = struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0")
    (tmp_path / "d.bin").write_bytes(header + tokens.astype("<u2").tobytes())
    for path in tmp_path.iterdir():
        result = ckpttool.verify(STEP, **{**TOKENS, "data": path})
        assert result.losses == pytest.approx(LOSSES[3:], abs=1e-5), path


def test_text_goes_through_the_checkpoints_tokenizer(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(50)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    folder = models.saved(tmp_path / "model", num_hidden_layers=1)
    tokens = np.arange(200) * 7 % 50
    (tmp_path / "text.txt").write_text(" ".join(f"w{n}" for n in tokens))
    assert "no tokenizer" in run("verify", folder, "--data", tmp_path / "text.txt", status=2).err
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    np.save(tmp_path / "tokens.npy", tokens)
    text, numbers = (ckpttool.verify(folder, data=tmp_path / name) for name in ("text.txt", "tokens.npy"))
    assert text.losses == numbers.losses


def test_uneven_replicas_are_weighted_by_their_tokens(llama, tmp_path):
    tokens = torch.randint(50, (7, 9), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(9) < torch.tensor([9, 2, 3, 9, 1, 1, 5])[:, None]).long()
    save_file({"input_ids": tokens, "attention_mask": mask}, tmp_path / "rows.safetensors")
    arguments = {"data": tmp_path / "rows.safetensors", "lr": 1e-2}
    whole, *cut = (ckpttool.verify(llama, replicas=count, **arguments) for count in (1, 3, 7))
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    assert whole.losses[0] == pytest.approx(model(tokens, mask, labels=tokens.masked_fill(mask == 0, -100)).loss.item())
    for result in cut:
        assert result.losses == pytest.approx(whole.losses, abs=1e-5)
        assert result.steps[0].grad_norm == pytest.approx(whole.steps[0].grad_norm, rel=1e-5)


def test_a_kept_save_has_the_sources_format_and_continues_the_run(tmp_path):
    result = ckpttool.verify(STEP, save=tmp_path / "saved", save_after=1, **TOKENS)
    saved = ckpttool.open(tmp_path / "saved")
    assert (result.saved_step, saved.trainer.step, saved.format) == (4, 4, "infinitrain")
    assert saved.layout == ckpttool.open(STEP).layout
    assert ckpttool.validate(tmp_path / "saved").ok
    assert ckpttool.verify(tmp_path / "saved", steps=2, **TOKENS).losses == pytest.approx(LOSSES[4:], abs=1e-5)
    assert "already exists" in run("verify", STEP, "--save", tmp_path / "saved", status=2).err


@pytest.mark.parametrize(
    ("source", "config"),
    [
        ("megatron/moe_dist_ep2", None),
        ("megatron/llama_legacy_distopt_tp2_dp2", None),
        ("hf-trainer/olmoe-fused-experts", None),
        ("deepspeed/zero1_gpt2_bf16_dp2/checkpoint", FIXTURES / "deepspeed/zero1_gpt2_bf16_dp2"),
    ],
)
def test_weights_go_back_exactly_where_they_came_from(source, config, tmp_path):
    result = ckpttool.verify(FIXTURES / source, config=config, lr=0, steps=1, save=tmp_path / "saved", reload=False)
    assert result.ok, result.reason
    before, after = (contents(ckpttool.open(path)) for path in (FIXTURES / source, tmp_path / "saved"))
    assert before.keys() == after.keys()
    for key in before:
        assert (before[key] == after[key]) == (key.startswith("model/") or key.endswith("/master")), key


def test_a_saved_schedule_and_position_go_on(tmp_path):
    arguments = {"data": formula_tokens(tmp_path / "rows.npy", 64, 9), "seq_len": 8}
    whole = ckpttool.verify(FIXTURES / "megatron/moe_dist_ep2", save=tmp_path / "saved", save_after=1, **arguments)
    rest = ckpttool.verify(tmp_path / "saved", steps=2, **arguments)
    assert rest.losses == whole.losses[1:]
    assert rest.steps[1].learning_rate == pytest.approx(whole.steps[2].learning_rate)


def test_a_writer_that_loses_state_fails_the_reload(llama, monkeypatch):
    from ckpttool.operations import verification

    def forgetful(state, *arguments, **keywords):
        del state.optimizers[0].state["model.norm.weight"]
        return ckpttool.convert(state, *arguments, **keywords)

    monkeypatch.setattr(verification, "convert", forgetful)
    unasked = ckpttool.verify(llama)
    assert (unasked.ok, unasked.saved_step) == (True, None)
    assert not ckpttool.verify(llama, save_after=1).ok
    result = ckpttool.verify(llama, reload=True)
    assert (result.ok, result.failed_tensor) == (False, "model.norm.weight")


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.8, dampening=0.3, weight_decay=0.1),
        partial(torch.optim.SGD, lr=0.1, momentum=0.8, nesterov=True),
        partial(torch.optim.Adam, lr=0.02, weight_decay=0.3, amsgrad=True, betas=(0.7, 0.8)),
        partial(torch.optim.AdamW, lr=0.02, weight_decay=0.3),
        partial(torch.optim.Adagrad, lr=0.05, lr_decay=0.1),
        partial(torch.optim.RMSprop, lr=0.01, momentum=0.5, centered=True),
        torch.optim.Adadelta,
        torch.optim.Adamax,
        torch.optim.NAdam,
        torch.optim.RAdam,
    ],
)
def test_the_users_model_continues_with_each_optimizer(make, tmp_path):
    losses = trained_perceptron(tmp_path / "run.pt", make)
    result = run("verify", tmp_path / "run.pt", "--model", FACTORY, "--json", "--reload").json
    assert result["losses"] == pytest.approx(losses, abs=1e-6)


def test_a_factory_names_the_groups_and_supplies_a_frozen_part(tmp_path):
    groups = [["2.bias"], ["2.weight", "0.bias"]]
    model, batches, loss = perceptron()
    optimizer = torch.optim.Adam([{"params": map(model.get_parameter, names)} for names in groups], lr=0.02)
    optimizer.param_groups[1]["lr"] = 0.05
    for step in range(3):
        if step == 1:
            kept = {name: value for name, value in model.state_dict().items() if name != "0.weight"}
            torch.save({"model": kept, "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
        optimizer.zero_grad()
        (last := loss(model, batches(step, 4))).backward()
        optimizer.step()
    result = ckpttool.verify(
        tmp_path / "run.pt", model=lambda: Setup(*perceptron(), groups, ["0.weight"]), steps=2, reload=True
    )
    assert result.ok, result.reason
    assert result.losses[1] == pytest.approx(last.item(), abs=1e-6)
    assert "lacks 1 tensor" in ckpttool.verify(tmp_path / "run.pt", model=perceptron).reason


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("BertForMaskedLM", {**SMALL, "vocab_size": 40}),
        ("BertForTokenClassification", {**SMALL, "vocab_size": 40}),
        ("BertModel", {**SMALL, "vocab_size": 40}),
        ("GPTNeoXForCausalLM", {**SMALL, "vocab_size": 40}),
        ("LlamaForSequenceClassification", {**SMALL, "vocab_size": 40, "num_labels": 1}),
        ("T5ForConditionalGeneration", {**SMALL, "vocab_size": 40, "d_ff": 12, "d_kv": 4, "decoder_start_token_id": 0}),
        ("ViTForImageClassification", {**SMALL, "image_size": 8, "patch_size": 4}),
        ("ResNetForImageClassification", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
    ],
)
def test_other_architectures(name, sizes, tmp_path):
    torch.manual_seed(0)
    build = getattr(transformers, name)
    build(build.config_class(**sizes)).save_pretrained(tmp_path / "model")
    result = ckpttool.verify(tmp_path / "model", seq_len=8, save=tmp_path / "saved")
    assert result.ok, result.reason
    assert all(math.isfinite(step.loss) and step.update_norm > 0 for step in result.steps)
    assert not any(build.from_pretrained(tmp_path / "saved", output_loading_info=True)[1].values())


def test_remote_code_is_never_run(tmp_path):
    folder = models.saved(tmp_path / "model", num_hidden_layers=1)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    assert ckpttool.verify(folder, steps=1).ok
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "own"}))
    assert "remote code is never run" in run("verify", folder, status=2).err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--memory", "100KB"], "needs about"),
        (["--steps", 0], "--steps must be at least 1"),
        (["--lr", "fast"], "--lr takes numbers"),
        (["--replicas", 5, "--batch-size", 4], "cannot be cut into 5"),
        (["--device", "abacus"], "the device abacus cannot be used"),
        (["--data", "absent.bin"], "no such data file"),
        (["--data", TOKENS["data"], "--seq-len", 8], "the data holds the token"),
        (["--data", TOKENS["data"], "--seq-len", 100_000, "--memory", "99TiB"], "a row needs 100001"),
        (["--model", "support.resuming:absent"], "has no function absent"),
        (["--model", FACTORY], "--names or --rename"),
        (["--assume", "optimizer=adamx"], "Did you mean"),
        (["--against", STEP, "--against-assume", "eps=0.1"], "--against-assume cannot set adam_epsilon"),
        (["--assume", "betas=0.9"], "betas=[0.9,0.95]"),
    ],
)
def test_refusals(llama, flags, text):
    assert text in run("verify", llama, *flags, status=2).err


def test_an_unknown_model_asks_for_a_factory(tmp_path):
    trained_perceptron(tmp_path / "run.pt", torch.optim.Adam)
    assert "--model package.module:factory" in run("verify", tmp_path / "run.pt", status=2).err


def test_without_torch_it_says_how_to_install_it():
    script = "import sys; sys.modules['torch'] = None; from ckpttool.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "verify", STEP], capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "pip install 'ckpttool[verify]'" in done.stderr


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("linear", {"shape": "linear"}),
        ("cosine", {"shape": "cosine"}),
        ("constant_with_warmup", {"shape": "constant"}),
        ("inverse_sqrt", {"shape": "inverse_sqrt"}),
        ("polynomial", {"shape": "polynomial", "power": 1.0, "floor": 1e-7}),
    ],
)
def test_schedules_match_those_of_transformers(name, shape):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler = transformers.get_scheduler(name, optimizer, num_warmup_steps=3, num_training_steps=11)
    for updates in range(12):
        assert rate({**shape, "peak": 0.3, "warmup": 3, "end": 11}, updates) == pytest.approx(
            scheduler.get_last_lr()[0]
        )
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("case", ["distributed_2r_adam", "shared_2r_sgd"])
def test_a_factory_may_keep_the_checkpoints_own_names(case, tmp_path):
    def factory(checkpoint):
        model = torch.nn.Module()
        for name, weight in checkpoint.weights.items():
            model._parameters[name] = torch.nn.Parameter(torch.empty(weight.shape))

        def loss(model, batch):
            return sum((value - batch.mean()).square().mean() for value in model.parameters()) / 100

        return model, lambda step, rows: torch.randn(rows), loss

    source = ckpttool.open(FIXTURES / "lbann" / case)
    result = ckpttool.verify(FIXTURES / "lbann" / case, model=factory, save=tmp_path / "saved")
    assert result.ok, result.reason
    saved = ckpttool.open(tmp_path / "saved")
    assert (saved.format, saved.trainer.step) == (source.format, source.trainer.step + 2)


def test_a_first_group_with_no_rate_does_not_stop_the_others(tmp_path):
    def make(parameters):
        first, *others = parameters
        return torch.optim.Adam([{"params": [first], "lr": 0.0}, {"params": others}], lr=0.01)

    losses = trained_perceptron(tmp_path / "run.pt", make)
    groups = [["0.weight"], ["0.bias", "2.weight", "2.bias"]]
    result = ckpttool.verify(tmp_path / "run.pt", model=lambda: (*perceptron(), groups), reload=True)
    assert result.losses == pytest.approx(losses, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments"), [("StepLR", (2, 0.5)), ("ExponentialLR", (0.7,)), ("CosineAnnealingLR", (11, 1e-3))]
)
def test_a_pytorch_scheduler_goes_on(name, arguments, tmp_path):
    model, batches, loss = perceptron()
    optimizer, rates = torch.optim.Adam(model.parameters(), lr=0.01), []
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, *arguments)
    for step in range(7):
        if step == 4:
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            torch.save({key: part.state_dict() for key, part in parts.items()}, tmp_path / "run.pt")
        rates += scheduler.get_last_lr()
        loss(model, batches(step, 4)).backward()
        optimizer.step()
        scheduler.step()
    result = ckpttool.verify(tmp_path / "run.pt", model=perceptron, reload=True)
    assert result.ok, result.reason
    assert [step.learning_rate for step in result.steps] == pytest.approx(rates[4:])


def test_a_factory_keeps_its_default_arguments(tmp_path):
    losses = trained_perceptron(tmp_path / "run.pt", torch.optim.Adam)
    assert ckpttool.verify(
        tmp_path / "run.pt", model=lambda make=perceptron: make(), expect_loss=losses, reload=True
    ).ok


def test_a_wrong_tokenizer_folder_is_named(llama, tmp_path):
    (tmp_path / "text.txt").write_text("some words")
    with pytest.raises(ckpttool.UsageError, match="absent: --tokenizer must be a folder"):
        ckpttool.verify(llama, data=tmp_path / "text.txt", tokenizer=tmp_path / "absent")


def test_a_new_optimizer_may_differ_from_the_stored_one_and_be_regrouped_by_the_save():
    source, facts = FIXTURES / "hf-trainer/llama-ddp2", {"optimizer": "sgd", "sgd_momentum": 0.9, "lr": 0.01}
    with pytest.raises(ckpttool.UsageError, match="the files store"):
        ckpttool.verify(source, assume=facts)
    result = ckpttool.verify(source, assume=facts, weights_only=True, reload=True)
    assert result.ok
    assert (result.optimizer[:3], result.reloaded_steps[0].learning_rate) == ("sgd", 0.01)
