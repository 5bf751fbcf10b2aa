"""--assume and --config: one table, one precedence, and no fact that is silently ignored."""

import json

import numpy as np
import pytest
from support import FIXTURES, ROOT, run, writable_copy
from support.synthetic import llama

import ckpttool
from ckpttool import Checkpoint
from ckpttool.adapter import from_numpy, stream
from ckpttool.checkpoint.facts import NAMES
from ckpttool.formats.safetensors import container

TRAINER = FIXTURES / "hf-trainer/llama-ddp2/checkpoint-5"
LLMC = next(path for path in sorted((FIXTURES / "llmc").rglob("model_*.bin")) if any(path.parent.glob("state_*")))
RESUMABLE = ["hf-trainer", "dcp", "deepspeed", "megatron"]


def without_settings(*keys):
    source = ckpttool.open(TRAINER)
    source.native, source.trainer.learning_rate, source.trainer.scheduler = {}, None, None
    source.optimizers[0].rule.pop("schedule", None)
    for group in source.optimizers[0].groups:
        for key in keys:
            del group.settings[key]
    return source


def settings_of(path):
    return ckpttool.open(path).optimizers[0].groups[0].settings


@pytest.mark.parametrize(
    "fact",
    ["adam_epsilon=abc", "adam_beta2=1", "learning_rate=nan", "step=-1", "vocab_size=96.5", "grad_accum=true"],
)
def test_a_value_of_the_wrong_type_or_range_is_a_usage_error(tmp_path, fact):
    result = run("convert", TRAINER, tmp_path / "out", "--to", "deepspeed", "--assume", fact, status=2)
    assert f"{fact.partition('=')[0]} must be" in result.err


def test_a_whole_float_is_a_count_and_an_exponent_a_float(tmp_path):
    ckpttool.convert(Checkpoint(ckpttool.open(TRAINER).weights), tmp_path / "bare.safetensors")
    facts = ["vocab_size=96.0", "num_attention_heads=4.0", "rms_norm_eps=1e-5", "rope_theta=10000"]
    run("convert", tmp_path / "bare.safetensors", tmp_path / "out", "--to", "hf", *(f"--assume={f}" for f in facts))
    text = (tmp_path / "out/config.json").read_text()
    assert '"vocab_size": 96\n' in text.replace(",", "")
    assert json.loads(text)["rms_norm_eps"] == 1e-5


@pytest.mark.parametrize("command", ["inspect", "validate", "list", "latest"])
@pytest.mark.parametrize(("key", "meant"), [("vocab_sise", "vocab_size"), ("hiden_act", "hidden_act")])
def test_an_unknown_key_is_refused_with_the_nearest(command, key, meant):
    text = run(command, TRAINER.parent, "--assume", f"{key}=4", status=2).text
    assert f"Did you mean {meant}?" in text
    assert "--config" in text


@pytest.mark.parametrize("target", RESUMABLE)
@pytest.mark.parametrize(
    "fact", ["learning_rate=1e-5", "adam_epsilon=0.5", "betas=[0.5,0.6]", "step=0", "rope_theta=5", "grad_accum=7"]
)
def test_a_fact_that_the_files_contradict_is_refused(tmp_path, target, fact):
    assert (
        "the files store" in run("convert", TRAINER, tmp_path / "out", "--to", target, "--assume", fact, status=2).err
    )


def test_a_config_cannot_contradict_the_numbers_that_the_model_computes_with():
    config = json.loads((TRAINER / "config.json").read_text())
    assert ckpttool.open(TRAINER, config={**config, "use_cache": None, "max_position_embeddings": 9999})
    with pytest.raises(ckpttool.UsageError, match="--config gives rms_norm_eps as 0"):
        ckpttool.open(TRAINER, config={**config, "rms_norm_eps": 0.5})


def test_a_fact_that_agrees_with_the_files_is_fine(tmp_path):
    stored = settings_of(TRAINER)
    facts = {"lr": stored["lr"], "adam_epsilon": stored["eps"], "step": 5, "vocab_size": 96, "hidden_act": "silu"}
    ckpttool.convert(TRAINER, tmp_path / "out", to="hf", assume=facts, sync=False)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert not config.keys() & {"lr", "learning_rate", "adam_epsilon", "step"}


@pytest.mark.parametrize("target", RESUMABLE)
def test_every_writer_asks_for_the_same_settings_and_takes_them(tmp_path, target):
    source = without_settings("lr", "initial_lr", "betas", "eps")
    with pytest.raises(ckpttool.RefusedError, match="learning_rate, adam_beta1, adam_beta2, adam_epsilon"):
        ckpttool.convert(source, tmp_path / "out", to=target)
    facts = {"learning_rate": "1e-5", "betas": [0.5, 0.25], "eps": 0.125}
    ckpttool.convert(source, tmp_path / "out", to=target, assume=facts, sync=False)
    settings = settings_of(tmp_path / "out")
    assert (settings["lr"], tuple(settings["betas"]), settings["eps"]) == (1e-5, (0.5, 0.25), 0.125)


@pytest.mark.parametrize(
    ("name", "target", "fact"),
    [
        ("out", "hf", "learning_rate=1e-5"),
        ("out", "hf", "global_batch_size=4"),
        ("out", "hf", "grad_accum=1"),
        ("out", "llmc", "learning_rate=1e-5"),
        ("out", "infinitrain", "save_steps=7"),
        ("out.safetensors", "safetensors", "adam_beta2=0.99"),
        ("out.safetensors", "safetensors", "sgd_momentum=0.9"),
        ("out", "lbann", "loss_factor=2"),
    ],
)
def test_a_fact_that_would_change_nothing_is_refused(tmp_path, name, target, fact):
    flags = ["--to", target, "--allow-loss", "--assume", fact, *["--lbann-names", "keep"] * (target == "lbann")]
    assert "would change nothing" in run("convert", LLMC, tmp_path / name, *flags, status=2).err
    assert not (tmp_path / name).exists()


def test_a_step_is_written_where_the_target_has_one(tmp_path):
    template = next(path for path in sorted((FIXTURES / "lbann").rglob("*.shared.*")) if path.is_dir())
    source = ckpttool.open(template)
    weights = Checkpoint(source.weights, naming=source.naming)
    ckpttool.convert(weights, tmp_path / "out", to="lbann", template=template, assume={"step": 1}, sync=False)
    assert ckpttool.open(tmp_path / "out").trainer.step == 1 != source.trainer.step
    with pytest.raises(ckpttool.UsageError, match="would change nothing"):
        ckpttool.convert(weights, tmp_path / "files", to="lbann", assume={"step": 0})
    with pytest.raises(ckpttool.UsageError, match="the files store"):
        ckpttool.convert(template, tmp_path / "reset", to="lbann", assume={"step": 0})


def test_a_given_decay_spares_what_the_source_never_decayed():
    opened = ckpttool.open(LLMC, assume={"weight_decay": 0.1})
    decays = {name: settings["weight_decay"] for name, settings in opened.optimizers[0].settings_of().items()}
    assert decays == {name: 0.1 * (weight.ndim > 1) for name, weight in opened.weights.items()}


def test_a_config_keeps_keys_that_are_named_like_facts(tmp_path):
    source = llama()
    source.config |= {"padded_vocab_size": 7, "learning_rate": 0.5}
    ckpttool.convert(source, tmp_path / "flat.safetensors", sync=False)
    ckpttool.convert(tmp_path / "flat.safetensors", tmp_path / "out", to="hf", sync=False)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["padded_vocab_size"], config["learning_rate"]) == (7, 0.5)


def test_facts_that_a_stored_file_has_in_its_config_are_still_facts(tmp_path):
    config = {"n_head": 2, "padded_vocab_size": 8, "grad_accum": 2, "adam_epsilon": "abc"}
    note = {"version": 1, "form": "weights", "ties": {}, "config": config, "naming": None}
    segments = container.save({"w": from_numpy(np.ones(2))}, {"ckpttool": json.dumps(note)})
    (tmp_path / "old.safetensors").write_bytes(b"".join(stream(segments)))
    opened = ckpttool.open(tmp_path / "old.safetensors")
    assert (opened.config, opened.facts) == ({"n_head": 2}, {"padded_vocab_size": 8, "grad_accum": 2})


def test_a_fact_for_two_checkpoints_goes_to_the_one_that_lacks_it(tmp_path):
    source = writable_copy(TRAINER, tmp_path / "copy")
    (source / "training_args.bin").unlink()
    assert ckpttool.diff(TRAINER, source, assume={"grad_accum": 7}, weights_only=True).identical


def test_the_docs_list_every_fact():
    page = (ROOT / "docs/facts.md").read_text()
    assert [name for name in NAMES if f"`{name}`" not in page] == []


def test_the_rotary_base_is_one_fact_under_either_spelling():
    source = llama()
    source.config["rope_theta"] = 10000.0
    for given in ({"config": {"rope_parameters": {"rope_theta": 5.0}}}, {"assume": {"rope_theta": 5}}):
        with pytest.raises(ckpttool.UsageError, match="gives rope_theta as 5"):
            ckpttool.convert(source, "out.pt", dry_run=True, **given)


def test_a_vocabulary_that_no_tensor_has_cannot_replace_the_stored_one():
    source = Checkpoint({"table": from_numpy(np.ones((8, 2)))}, config={"vocab_size": 7})
    assert ckpttool.convert(source, "out.pt", assume={"vocab_size": 8}, dry_run=True)
    with pytest.raises(ckpttool.UsageError, match="the files store 7"):
        ckpttool.convert(source, "out.pt", assume={"vocab_size": 5}, dry_run=True)


@pytest.mark.parametrize("target", ["hf-trainer", "megatron"])
def test_adams_step_is_asked_for_and_taken(tmp_path, target):
    source = without_settings()
    source.trainer.step = source.optimizers[0].step = None
    for slots in source.optimizers[0].state.values():
        del slots["step"]
    with pytest.raises(ckpttool.RefusedError, match="--assume step=N"):
        ckpttool.convert(source, tmp_path / "out", to=target)
    ckpttool.convert(source, tmp_path / "out", to=target, assume={"step": 9}, sync=False)
    assert ckpttool.open(tmp_path / "out").optimizers[0].step == 9
