"""Real DeepSpeed resumes what is written. Its runs share one process start, and each test judges one of them."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import pytest
from support import contents, run, writable_copy
from support.deepspeed_samples import (
    OLD_REWARD,
    PIPELINE,
    REWARD,
    ZERO1,
    ZERO2,
    ZERO3,
    assert_as_deepspeed_wrote,
    there_and_back,
    truth,
)
from support.ranks import ORACLES, Call, run_ranks

import ckpttool
from ckpttool.formats.deepspeed.stages import partition_balanced

pytestmark = pytest.mark.oracle

LLAMA, GPT2, DEEP_GPT2 = (sample.parent / "config.json" for sample in (ZERO3, ZERO2, PIPELINE))
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 8}}
REORDERED = {"round_robin_gradients": True, "parameter_alignment": True}
FROZEN = {"frozen": ["model.embed_tokens.weight", "model.layers.0.self_attn.k_proj.weight"]}
# A pipeline computes the gradient's norm differently at stages 0 and 1.
UNCLIPPED = {"gradient_clipping": 0.0}
UNIVERSAL = "deepspeed-universal"


class Source(NamedTuple):
    """A fixture, or a run that DeepSpeed makes first."""

    config: Path
    settings: dict
    fixture: Path | None = None
    ranks: int = 1
    zero: int = 0
    zero_settings: dict = {}  # noqa: RUF012
    model: dict = {}  # noqa: RUF012


SOURCES = {
    "zero1": Source(GPT2, BF16, ZERO1),
    "zero2": Source(GPT2, {}, ZERO2),
    "zero3": Source(LLAMA, {}, ZERO3),
    "pipeline": Source(DEEP_GPT2, BF16, PIPELINE),
    "zero0": Source(GPT2, BF16),
    "fused": Source(GPT2, BF16, model={"fused": True}),
    "reordered": Source(GPT2, FP16, ranks=3, zero=2, zero_settings=REORDERED),
    "frozen": Source(LLAMA, BF16, ranks=2, zero=3, zero_settings={"sub_group_size": 600}, model=FROZEN),
    "wrapped": Source(LLAMA, {}, ranks=2, zero=3, model={"wrapped": True}),
    "elastic": Source(LLAMA, {}, ranks=2, zero=2, zero_settings={"elastic_checkpoint": True}),
    "pipeline0": Source(DEEP_GPT2, UNCLIPPED, ranks=2, model={"stages": 2}),
    "dcp": Source(LLAMA, {}),
}
RESUMES = {
    "2 to 3 ranks": ("zero3", {"dp": 3, "zero": 3}),
    "4 ranks to 1": ("zero2", {"dp": 1, "zero": 2}),
    "stage 3 to 2": ("zero3", {"dp": 2, "zero": 2}),
    "stage 1 to 3": ("zero1", {"dp": 3, "zero": 3}),
    "stage 2 to 0": ("zero2", {"dp": 1, "zero": 0}),
    "stage 1 to 0 in bf16": ("zero1", {"dp": 1, "zero": 0}),
    "stage 0 to 2": ("zero0", {"dp": 2, "zero": 2}),
    "fused stage 0 again": ("fused", {"dp": 1, "zero": 0}),
    "fused stage 0 to 3": ("fused", {"dp": 1, "zero": 3}),
    "round robin, aligned": ("reordered", {"dp": 2, "zero": 2}),
    "sub-groups, frozen": ("frozen", {"dp": 3, "zero": 3}),
    "frozen to stage 2": ("frozen", {"dp": 1, "zero": 2}),
    "checkpoint_wrapper": ("wrapped", {"dp": 1, "zero": 2}),
    "universal for stage 2": ("zero3", {"dp": 2, "zero": 2, "to": UNIVERSAL}),
    "universal for stage 3": ("zero2", {"dp": 2, "zero": 3, "to": UNIVERSAL}),
    "pipeline in 3 stages": ("pipeline", {"dp": 1, "pp": 3, "zero": 1}),
    "pipeline in 1 stage": ("pipeline", {"dp": 2, "pp": 1, "zero": 1}),
    "pipeline from stage 0": ("pipeline0", {"dp": 1, "pp": 3, "zero": 1}),
    "from DCP": ("dcp", {"dp": 2, "zero": 3, "to": "deepspeed"}),
}
TRAINER_RESUMES = {
    "ZeRO 3 to 2": ("zero", {"dp": 1, "zero": 2}),
    "plain to ZeRO": ("plain", {"dp": 2, "zero": 3, "to": "deepspeed"}),
    "LoRA to ZeRO": ("lora", {"dp": 2, "zero": 2, "to": "deepspeed"}),
    "LoRA in ZeRO 3 to 2": ("zero lora", {"dp": 1, "zero": 2}),
    "ZeRO to plain": ("zero", {"dp": 1, "to": "hf-trainer"}),
}
EXPORTED = ("2 to 3 ranks", "4 ranks to 1", "stage 1 to 3", "round robin, aligned", "frozen to stage 2")
CONVERTED = ("2 to 3 ranks", "stage 0 to 2")
PIPELINES = [(random.Random(n).choices([0, 3, 40, 40, 97], k=2 + n % 13), 1 + n % 5) for n in range(200)]


def ds_config(stage, settings=None, zero_settings=None):
    zero = {"stage": stage, "reduce_bucket_size": 50000, "allgather_bucket_size": 50000, "overlap_comm": False}
    return {
        "train_batch_size": 12,
        "gradient_clipping": 1.0,
        "zero_optimization": zero | (zero_settings or {}),
        "zero_allow_untested_optimizer": True,
        **(settings or {}),
    }


def trainer_config(stage):
    sizes = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    return None if stage is None else ds_config(stage, sizes, {"stage3_gather_16bit_weights_on_model_save": True})


def calls_in(folder):
    for name, source in SOURCES.items():
        if name == "dcp":
            yield name, Call("train_plain", 1, source.config, folder / name)
        elif not source.fixture:
            settings = ds_config(source.zero, source.settings, source.zero_settings)
            yield name, Call("train", source.ranks, source.config, settings, save=folder / name, **source.model)
    for title, (name, layout) in RESUMES.items():
        source, is_universal = SOURCES[name], layout.get("to") == UNIVERSAL
        settings = ds_config(layout["zero"], source.settings, source.zero_settings)
        settings["checkpoint"] = {"load_universal": is_universal}
        ranks = 3 if is_universal else layout["dp"] * layout.get("pp", 1)
        model = {**source.model, "stages": layout.get("pp", 0)}
        yield None, Call("reshard", 0, source.fixture or folder / name, folder / title, layout)
        yield title, Call("train", ranks, source.config, settings, folder / title, folder / f"{title} again", **model)
    yield "zero", Call("run_trainer", 2, LLAMA, folder / "zero", trainer_config(3))
    yield "plain", Call("run_trainer", 1, LLAMA, folder / "plain")
    yield "lora", Call("run_trainer", 1, LLAMA, folder / "lora", lora=True)
    yield "zero lora", Call("run_trainer", 2, LLAMA, folder / "zero lora", trainer_config(3), lora=True)
    yield None, Call("reshard", 0, folder / "zero lora/checkpoint-3", folder / "adapter", {"to": "hf"})
    yield "exported adapter", Call("adapter_logits", 0, LLAMA, folder / "adapter")
    yield "saved adapter", Call("adapter_logits", 0, LLAMA, folder / "zero lora/checkpoint-3")
    for title, (name, layout) in TRAINER_RESUMES.items():
        written, settings = folder / title / "checkpoint-3", trainer_config(layout.get("zero"))
        yield None, Call("reshard", 0, folder / name / "checkpoint-3", written, layout)
        yield (
            title,
            Call("run_trainer", layout["dp"], LLAMA, folder / f"{title} again", settings, written, lora="lora" in name),
        )
    for title in EXPORTED:
        yield None, Call("zero_to_fp32", 0, folder / title, folder / f"{title}.safetensors")
    for title in CONVERTED:
        yield None, Call("to_universal", 0, folder / title / "global_step3", folder / f"{title} universal" / "tag")
    yield "boundaries", Call("boundaries", 0, PIPELINES)
    for sample in REWARD, OLD_REWARD:
        classifier = folder / sample.parent.name
        run("convert", sample, classifier, "--to", "hf", "--names", "sequence-classification")
        yield classifier.name, Call("scores", 0, classifier, truth(sample)["reward_input_ids"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("deepspeed")


@pytest.fixture(scope="module")
def results(folder):
    names, calls = zip(*calls_in(folder), strict=True)
    found = run_ranks(ORACLES / "deepspeed_runs.py", *calls)
    return {name: by_rank[0] for name, by_rank in zip(names, found, strict=True)}


@pytest.mark.parametrize("title", RESUMES)
def test_the_next_losses_are_those_of_the_original_run(results, title):
    name = RESUMES[title][0]
    source = SOURCES[name]
    expected = truth(source.fixture)["next_losses"] if source.fixture else results[name]["losses"]
    # In 16 bits, gradients are rounded before they are averaged, so the number of ranks shows in the losses.
    assert results[title]["losses"] == pytest.approx(
        expected, abs=1e-3 if source.settings.keys() & {"bf16", "fp16"} else 5e-6
    )
    assert results[title]["samples"] == 36
    assert results[title]["client"] == (None if name in ("dcp", "pipeline") else 36)


@pytest.mark.parametrize("title", RESUMES)
def test_what_deepspeed_saves_after_loading_is_the_source_bit_for_bit(results, folder, title):
    name = RESUMES[title][0]
    source, again = ckpttool.open(SOURCES[name].fixture or folder / name), ckpttool.open(folder / f"{title} again")
    # Stage 0 does not record that its first layer is a tie.
    found = {
        key.replace("tied_modules.embed", "0") if name == "pipeline0" else key: v for key, v in contents(again).items()
    }
    assert found == contents(source)
    assert (again.trainer.step, again.trainer.loss_scale) == (3, source.trainer.loss_scale)
    for key in "lr", "weight_decay", "betas":
        ours, theirs = ([group.settings.get(key) for group in c.optimizers[0].groups] for c in (again, source))
        assert json.dumps(ours) == json.dumps(theirs)


@pytest.mark.parametrize("name", [name for name, source in SOURCES.items() if not source.fixture and name != "dcp"])
def test_what_deepspeed_wrote_is_sound_and_named(results, folder, name):
    assert run("validate", folder / name, "--strict", "--json").json["ok"]
    assert not ckpttool.open(folder / name).optimizers[0].unnamed


@pytest.mark.parametrize("name", ["elastic", "fused", "zero0", "pipeline0"])
def test_the_files_come_back_as_deepspeed_wrote_them(results, folder, name, tmp_path):
    """This is the only check of the elastic form, which DeepSpeed cannot load into a torch optimizer."""
    assert_as_deepspeed_wrote(there_and_back(folder / name, tmp_path), folder / name)


@pytest.mark.parametrize("title", TRAINER_RESUMES)
def test_the_trainer_resumes(results, folder, title):
    assert len(results[title]["losses"]) == 3
    assert results[title]["losses"] == pytest.approx(results[TRAINER_RESUMES[title][0]]["losses"], abs=3e-6)
    assert run("validate", folder / title / "checkpoint-3", "--json").json["ok"]


def test_a_trainers_adapter_is_exported_from_the_zero_files(results, folder, tmp_path):
    assert results["exported adapter"] == results["saved adapter"]
    # Trainer has been known to save ZeRO-3's adapter with nothing in it.
    hollow = writable_copy(folder / "zero lora/checkpoint-3", tmp_path / "checkpoint-3")
    (hollow / "adapter_model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    assert "--to hf" in run("validate", hollow, status=1).out
    run("convert", hollow, tmp_path / "mended", "--to", "hf")
    run("diff", tmp_path / "mended", folder / "adapter")


def test_layers_in_checkpoint_wrapper_have_the_models_own_names(results, folder):
    assert ckpttool.open(folder / "wrapped").weights.keys() == ckpttool.open(ZERO3).weights.keys()


@pytest.mark.parametrize("title", EXPORTED)
def test_zero_to_fp32_reads_the_output(results, folder, title):
    name = RESUMES[title][0]
    source, theirs = (
        ckpttool.open(SOURCES[name].fixture or folder / name),
        ckpttool.open(folder / f"{title}.safetensors"),
    )
    state = source.optimizers[0].state
    assert theirs.weights.keys() == source.with_aliases().keys()
    for key, tensor in theirs.weights.items():
        owner = source.ties.get(key, key)
        assert (tensor.numpy() == state.get(owner, {}).get("master", source[owner]).numpy()).all()


@pytest.mark.parametrize("title", CONVERTED)
def test_ds_to_universal_reads_the_output_and_is_read(results, folder, title):
    theirs = ckpttool.open(folder / f"{title} universal")
    assert theirs.format == UNIVERSAL
    assert contents(theirs) == contents(ckpttool.open(folder / title))


def test_layers_are_divided_as_deepspeed_divides_them(results):
    assert [partition_balanced(sizes, stages) for sizes, stages in PIPELINES] == results["boundaries"]


@pytest.mark.parametrize(("sample", "tolerance"), [(REWARD, 1e-2), (OLD_REWARD, 1e-6)])
def test_transformers_gives_a_reward_models_scores(results, sample, tolerance):
    found = results[sample.parent.name]
    assert found["unmatched"] == []
    assert found["scores"] == pytest.approx(truth(sample)["reward_at_last_token"], abs=tolerance)


def test_pytorch_resumes_zero_checkpoints_as_dcp(tmp_path):
    """In fp32 PyTorch repeats the run. From bf16 it trains the masters, so the rounding of the run shows."""
    tolerances = {ZERO2: 5e-6, ZERO3: 5e-6, ZERO1: 5e-4}
    calls = []
    for sample in tolerances:
        run("convert", sample, folder := tmp_path / sample.parent.name, "--to", "dcp")
        calls.append(Call("train_plain", 0, sample.parent / "config.json", load=folder))
    for (sample, tolerance), (found,) in zip(
        tolerances.items(), run_ranks(ORACLES / "deepspeed_runs.py", *calls), strict=True
    ):
        assert found["losses"] == pytest.approx(truth(sample)["next_losses"], abs=tolerance)
