"""The real Trainer resumes from what we write, with the losses of the run that was never interrupted."""

import pytest
from support import contents
from support.ranks import ORACLES, Call, run_ranks

import ckpttool
from ckpttool import Checkpoint
from ckpttool.adapter import dtypes, zeros
from ckpttool.architectures import LiveNames, parameter_order

pytestmark = pytest.mark.oracle

HEADS = {
    "bert": ("MaskedLM", "SequenceClassification", "PreTraining"),
    "distilbert": ("MaskedLM", "SequenceClassification"),
    "t5": ("Seq2SeqLM",),
    "mt5": ("Seq2SeqLM",),
    "vit": ("ImageClassification",),
    "llama": ("CausalLM", "SequenceClassification", ""),
}
MODEL_TYPES = """
    llama mistral qwen2 qwen3 olmo olmo2 olmo3 gemma gemma2 gemma3_text granite smollm3 stablelm cohere helium xglm
    starcoder2 phi3 mixtral olmoe qwen2_moe qwen3_moe phi gpt2 gpt_bigcode gptj gpt_neox bloom opt bert distilbert t5
    mt5 vit
"""
RENAMED = "minimax minimax_m2 qwen3_next deepseek_v2 deepseek_v3 glm4_moe granitemoe granitemoeshared phimoe"
MODELS = [
    (model_type, f"AutoModel{'For' * bool(head)}{head}")
    for model_type in MODEL_TYPES.split()
    for head in HEADS.get(model_type, ("CausalLM",))
]
UNORDERED = [(kind, "AutoModelForCausalLM") for kind in RENAMED.split()]
FROZEN = ["model.layers.0."]
RUNS = {
    "sharded": (2, "llama", {"fsdp": "sharded"}),
    "full": (2, "llama", {"fsdp": "full"}),
    "ddp": (2, "llama", {}),
    "dropout": (0, "gpt2", {}),
    "lora": (2, "llama", {"lora": True}),
    "frozen": (0, "llama", {"frozen": FROZEN}),
    "experts": (0, "mixtral", {}),
    "neox": (0, "gpt_neox", {}),
    "script": (0, "llama", {"one_group": True}),
}
TRAINER = {"to": "hf-trainer"}
JOURNEYS = {
    "sharded to plain": ("sharded", [TRAINER], 2, {}),
    "sharded to plain and back": (
        "sharded",
        [TRAINER, {**TRAINER, "fsdp": "sharded"}],
        2,
        {"fsdp": "sharded"},
    ),
    "full to plain on one process": ("full", [{"dp": 1, "fsdp": "none"}], 0, {"rows": 6}),
    "plain to full": ("ddp", [{**TRAINER, "fsdp": "full"}], 2, {"fsdp": "full"}),
    "two processes to three": ("ddp", [{"dp": 3}], 3, {"rows": 2}),
    "plain to sharded on three": ("ddp", [{"dp": 3, "fsdp": "sharded"}], 3, {"fsdp": "sharded", "rows": 2}),
    "dropout through a torch file": ("dropout", [{"to": "torch"}, TRAINER], 0, {}),
    "dropout through the flat form": ("dropout", [{"to": "safetensors", "with_state": True}, TRAINER], 0, {}),
    "adapter to Gaudi and back": (
        "lora",
        [{**TRAINER, "gaudi": "yes"}, {**TRAINER, "gaudi": "no"}],
        2,
        {"lora": True},
    ),
    "adapter to sharded": ("lora", [{**TRAINER, "fsdp": "sharded"}], 2, {"lora": True, "fsdp": "sharded"}),
    "adapter to full": ("lora", [{**TRAINER, "fsdp": "full"}], 2, {"lora": True, "fsdp": "full"}),
    "frozen layer, unnamed": ("frozen", [TRAINER], 0, {"frozen": FROZEN}),
    "frozen layer, named": ("frozen", [{"to": "torch", "frozen": ["model.layers.0"]}, TRAINER], 0, {"frozen": FROZEN}),
    "fused experts": ("experts", [TRAINER], 0, {}),
    "experts to version 4 and back": (
        "experts",
        [{**TRAINER, "transformers": "4"}, {**TRAINER, "transformers": "5"}],
        0,
        {},
    ),
    "renamed head": ("neox", [TRAINER], 0, {}),
    "experts through Megatron": ("experts", [{"to": "megatron", "dp": 1, "tp": 2}, TRAINER], 0, {}),
    "sharded through DCP": ("sharded", [{"to": "dcp"}, {**TRAINER, "dp": 1}], 0, {"rows": 6}),
    "through ZeRO-3": ("ddp", [{"to": "deepspeed", "dp": 3, "zero": 3}, {**TRAINER, "dp": 1}], 0, {"rows": 6}),
}


def saved(root, run):
    return root / run / "checkpoint-3"


def written(root, journey, stage=None):
    return root / f"{journey} {len(JOURNEYS[journey][1]) - 1 if stage is None else stage}"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def results(root):
    """Everything that needs torch, in one process."""
    calls = {run: Call("train", ranks, root / run, family, **how) for run, (ranks, family, how) in RUNS.items()}
    for journey, (run, stages, ranks, how) in JOURNEYS.items():
        source = saved(root, run)
        for stage, options in enumerate(stages):
            calls[journey, stage] = Call("convert", 0, source, written(root, journey, stage), **options)
            source = written(root, journey, stage)
        calls[journey] = Call("train", ranks, root / "resumed", RUNS[run][1], resume=source, **how)
    script, regrouped = root / "script/script-3.pt", root / "regrouped"
    calls |= {
        "regroup": Call("convert", 0, script, regrouped, **TRAINER),
        "regrouped": Call("train", 0, root / "resumed", "llama", resume=regrouped),
        "loads alike": Call("loads_alike", 0, saved(root, "experts"), written(root, "fused experts")),
        "export": Call(
            "convert", 0, saved(root, "sharded"), root / "hf", to="hf", config=saved(root, "full") / "config.json"
        ),
        "export loads": Call("loads_alike", 0, saved(root, "full"), root / "hf"),
        "parameters": Call("parameters", 0, MODELS + UNORDERED),
        "lightning": Call("lightning_losses", 0, root / "lightning"),
        "rewrite": Call("convert", 0, root / "lightning/step=3.ckpt", root / "rewritten.ckpt"),
        "lightning resumed": Call("lightning_losses", 0, root / "resumed", root / "rewritten.ckpt"),
        "draws": Call("draws", 0, written(root, "two processes to three") / "rng_state_2.pth"),
    }
    return {
        name: ranks[0] for name, ranks in zip(calls, run_ranks(ORACLES / "trainer.py", *calls.values()), strict=True)
    }


@pytest.mark.parametrize("journey", JOURNEYS)
def test_trainer_resumes_with_the_same_losses(results, root, journey):
    assert len(results[journey]) == 4
    assert results[journey] == pytest.approx(results[JOURNEYS[journey][0]], rel=0, abs=1e-6)
    assert [
        str(finding) for finding in ckpttool.validate(written(root, journey)).findings if finding.severity != "note"
    ] == []


def test_a_scripts_single_group_is_divided_for_trainer(results):
    assert results["regrouped"] == pytest.approx(results["script"], rel=0, abs=1e-6)
    assert any("scheduler.pt at step 3, with the peak rate 0.02" in line for line in results["regroup"])


def test_from_pretrained_loads_fused_experts_and_exports(results):
    assert results["loads alike"]
    assert results["export loads"]


def test_both_fsdp_forms_read_as_the_same_state(results, root):
    config = saved(root, "full") / "config.json"
    full, sharded = (ckpttool.open(saved(root, run), config=config) for run in ("full", "sharded"))
    assert contents(full) == contents(sharded)
    assert full.ties == sharded.ties == {"lm_head.weight": "model.embed_tokens.weight"}


def test_a_new_rank_draws_what_seeding_would_give(results):
    restored, seeded = results["draws"]
    assert restored == seeded


def test_lightning_resumes_from_a_rewritten_file(results, root):
    assert results["lightning resumed"] == results["lightning"][3:]
    assert not ckpttool.open(root / "rewritten.ckpt").optimizers[0].unnamed


@pytest.mark.parametrize(("model_type", "auto_class"), MODELS)
def test_the_catalogue_gives_the_live_order_and_groups(results, model_type, auto_class):
    truth = results["parameters"][f"{model_type} {auto_class}"]
    weights = {name: zeros(dtypes.FLOAT32, shape) for name, shape in truth["saved"].items()}
    names = LiveNames(saved := Checkpoint(weights, config=truth["config"]))
    live = names.to_live(saved)
    assert parameter_order(live).names == truth["live"]
    assert set(parameter_order(live).trainer_groups()[0]) == set(truth["decay"])
    assert names.to_saved(live).weights.keys() == weights.keys()


@pytest.mark.parametrize(("model_type", "auto_class"), UNORDERED)
def test_live_names_need_only_the_models_type(results, model_type, auto_class):
    truth = results["parameters"][f"{model_type} {auto_class}"]
    weights = {name: zeros(dtypes.FLOAT32, shape) for name, shape in truth["saved"].items()}
    names = LiveNames(saved := Checkpoint(weights), {"model_type": model_type})
    live = names.to_live(saved)
    assert live.weights.keys() == set(truth["live"]) != weights.keys()
    assert names.to_saved(live).weights.keys() == weights.keys()
