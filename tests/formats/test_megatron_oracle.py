"""megatron-core and transformers judge what we write. All of Megatron's runs share one process start."""

import json
from itertools import product

import numpy as np
import pytest
from support import FIXTURES, contents, corpus
from support.megatron import LLAMA, MOE
from support.ranks import ORACLES, Call, run_ranks

import ckpttool

pytestmark = pytest.mark.oracle
RECORDED = json.loads((FIXTURES / "megatron" / "next_losses.json").read_text())
FORMATS = ("megatron", "megatron-dist")
MODELS = [*product(("llama", "gpt2"), FORMATS), ("qwen3", "megatron"), ("mixtral", "megatron-dist")]
BUCKETED = {"overlap_grad_reduce": True, "ddp_bucket_size": 1000}


def batch(step, vocabulary):
    import torch

    rows = [[(17 * step + 29 * b + 5 * t * t + 3 * t * b + 1) % vocabulary for t in range(9)] for b in range(12)]
    return torch.tensor(rows)


def loss_of(model, step, vocabulary):
    import torch

    tokens = batch(step, vocabulary)
    return torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())


def tiny(family, vocabulary):
    import torch
    import transformers

    torch.manual_seed(0)
    if family == "gpt2":
        dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        config = transformers.GPT2Config(
            vocab_size=vocabulary, n_positions=11, n_embd=24, n_layer=3, n_head=4, **dropout
        )
    else:
        rope = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope |= {"original_max_position_embeddings": 8192}
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=vocabulary,
            hidden_size=24,
            intermediate_size=44,
            num_hidden_layers=2,
            num_attention_heads=8,
            num_key_value_heads=2,
            head_dim=6,
            rms_norm_eps=1e-3,
            max_position_embeddings=16384,
            rope_parameters={"rope_theta": 500000.0, **(rope if family == "llama" else {"rope_type": "default"})},
        )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def trained(family, folder):
    """Saves a model after two steps of AdamW, and returns the losses of the next three."""
    import torch

    model = tiny(family, 64)
    groups = [
        {"params": [(n, p) for n, p in model.named_parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr=0.02, betas=(0.8, 0.9)), []
    for step in range(5):
        if step == 2:
            model.save_pretrained(folder)
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}, folder / "s.pt")
        optimizer.zero_grad()
        (loss := loss_of(model, step, 64)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses[2:]


RESHARDED = {
    "tp 2, mixed precision": (LLAMA, 2, {"tp": 2, "dp": 1, "zero": 0}),
    "virtual pipeline, flat buffers": (LLAMA, 2, {"tp": 1, "pp": 2, "vpp": 2, "dp": 1}),
    "more tp than query groups": (LLAMA, 4, {"tp": 4, "dp": 1}),
    "fully reshardable": (LLAMA, 2, {"to": "megatron-dist", "tp": 1, "dp": 2}),
    "torch_dist, mixed precision": (LLAMA, 2, {"to": "megatron-dist", "tp": 2, "dp": 1, "zero": 0}),
    "ep 2, flat buffers": (MOE, 2, {"to": "megatron", "zero": 1}),
    "ep 1": (MOE, 1, {"to": "megatron", "ep": 1, "dp": 1}),
    "torch_dist, ep 2": (MOE, 2, {"ep": 2}),
}
UNEVEN = {"pp": 2, "last_stage_layers": 1}
IMPORTED = {
    "llama, tp 2": ("llama", {"to": "megatron", "tp": 2}),
    "tied gpt2, uneven stages": ("gpt2", {"to": "megatron", **UNEVEN}),
    "tied gpt2, flat buffers": ("gpt2", {"to": "megatron", "zero": 1, **UNEVEN}),
    "tied gpt2, torch_dist": ("gpt2", {"to": "megatron-dist", "zero": 1, **UNEVEN}),
}
FLAT = {"distrib_optim_sharding_type": "dp_reshardable"}
SAVED_AGAIN = {
    "flat, experts": ("ep 2, flat buffers", FLAT, {}),
    "flat, virtual pipeline": ("virtual pipeline, flat buffers", FLAT, {}),
    "flat, tied, several buckets": ("tied gpt2, torch_dist", FLAT, BUCKETED),
    "gathered": ("tied gpt2, flat buffers", {"distrib_optim_sharding_type": "dp_zero_gather_scatter"}, {}),
    "a key for each shard": ("torch_dist, ep 2", {"singleton_local_shards": True}, {}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of each scenario, what it should give, and what Megatron's first rank gave."""
    root, calls, expected = tmp_path_factory.mktemp("megatron"), {}, {}
    for family, form in MODELS:
        model = tiny(family, 67).eval()
        model.save_pretrained(root / family)
        ckpttool.reshard(root / family, root / f"{family} {form}", to=form, tp=2)
        calls[f"{family} {form}"] = Call("logits", 2, root / f"{family} {form}", 67)
        expected[f"{family} {form}"] = model(batch(0, 67)[:, :-1]).logits.detach().numpy()
    for name, (source, ranks, layout) in RESHARDED.items():
        ckpttool.reshard(source, root / name, assume={"vocab_size": 64}, **layout)
        calls[name], expected[name] = Call("losses", ranks, root / name, 64), RECORDED[source.name]
    continued = {family: trained(family, root / f"trained {family}") for family in ("llama", "gpt2")}
    for name, (family, layout) in IMPORTED.items():
        folder = root / f"trained {family}"
        ckpttool.reshard(folder / "s.pt", root / name, config=folder, make_vocab_size_divisible_by=8, **layout)
        calls[name], expected[name] = Call("losses", 2, root / name, 64), continued[family]
    for name, (source, metadata, overrides) in SAVED_AGAIN.items():
        calls[name], expected[name] = Call("saved_again", 2, root / source, root / name, metadata, **overrides), source
    results = run_ranks(ORACLES / "megatron_core.py", *calls.values())
    return {name: (root / name, expected[name], result[0]) for name, result in zip(calls, results, strict=True)}


@pytest.mark.parametrize(("family", "form"), MODELS)
def test_megatron_at_tp_2_computes_the_logits_of_transformers(runs, family, form):
    _, expected, found = runs[f"{family} {form}"]
    assert np.shape(found) == (12, 8, 256)
    np.testing.assert_allclose(np.array(found)[..., :67], expected, atol=5e-6)


@pytest.mark.parametrize("name", RESHARDED)
def test_megatron_resumes_a_resharded_run(runs, name):
    _, expected, found = runs[name]
    assert found == pytest.approx(expected, abs=1e-3 if RESHARDED[name][0] == LLAMA else 1e-5)


@pytest.mark.parametrize("name", IMPORTED)
def test_megatron_continues_the_training_of_transformers(runs, name):
    _, expected, found = runs[name]
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", SAVED_AGAIN)
def test_what_megatron_saves_again_reads_as_the_same_state(runs, name):
    folder, source, _ = runs[name]
    assert contents(ckpttool.open(folder)) == contents(ckpttool.open(runs[source][0]))
    assert ckpttool.validate(folder).ok


def exported_loss(source, folder, rows, vocabulary):
    import transformers

    ckpttool.convert(source, folder, to="hf", assume={"vocab_size": rows})
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values())
    return loss_of(model, 3, vocabulary).item()


@pytest.mark.parametrize(("source", "tolerance"), [(LLAMA, 5e-4), (MOE, 2e-6)], ids=["llama", "mixtral"])
def test_transformers_reproduces_the_loss_from_an_export(tmp_path, source, tolerance):
    assert exported_loss(source, tmp_path / "hf", 64, 64) == pytest.approx(RECORDED[source.name][0], abs=tolerance)


@pytest.mark.corpus
def test_transformers_reproduces_every_recorded_loss_of_the_corpus(tmp_path):
    cases = sorted(truth.parent for truth in corpus("megatron").glob("*/truth.json"))
    assert cases
    for case in cases:
        truth = json.loads((case / "truth.json").read_text())
        loss = exported_loss(case / "checkpoint", tmp_path / case.name, truth["padded_vocab_size"], truth["vocab_size"])
        assert loss == pytest.approx(truth["first_next_loss_in_transformers_fp32"], abs=2e-6), case.name
