"""megatron-core continues what transformers trained, for each family with experts, latents or layers of its own."""

import json

import numpy as np
import pytest
from support.ranks import ORACLES, Call, run_ranks

import ckpttool

pytestmark = pytest.mark.oracle
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA = {"pad_token_id": None, "sliding_window": 3, "query_pre_attn_scalar": 10}
TP, PP, EP = {"tp": 2, "pp": 1, "ep": 1}, {"tp": 1, "pp": 2, "ep": 1}, {"tp": 1, "pp": 1, "ep": 2}
FILES, DIST = {"to": "megatron", "dp": 1}, {"to": "megatron-dist", "dp": 1}
MODELS = {
    "deepseek_v3": {"rope_parameters": {**YARN, "mscale": 0.9, "mscale_all_dim": 0.7}, "n_shared_experts": 2},
    "deepseek_v2": {"q_lora_rank": None, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    "qwen2_moe": {"decoder_sparse_step": 2},
    "qwen3_moe": {"norm_topk_prob": True, "rope_parameters": YARN},
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True, "head_dim": 8, "routed_scaling_factor": 1.5},
    "gpt_oss": {"sliding_window": 3, "swiglu_limit": 1.0},
    "phi3": {"sliding_window": 3, "partial_rotary_factor": 0.5, "head_dim": 8},
    "olmoe": {},
    "gemma2": {**GEMMA, "attn_logit_softcapping": None, "final_logit_softcapping": None},
}
# Each layout is made from the one before it, and the first from transformers' files.
LAYOUTS = {
    "deepseek_v3": [FILES | TP | {"zero": 1}, DIST | EP, FILES | PP | {"zero": 0}],
    "deepseek_v2": [DIST | TP, FILES | EP | {"zero": 1}],
    "qwen2_moe": [FILES | TP | {"zero": 1}, DIST | PP],
    "qwen3_moe": [DIST | EP],
    "glm4_moe": [FILES | EP, DIST | TP],
    "gpt_oss": [FILES | TP | {"ep": 2, "zero": 1}, DIST | PP],
    "phi3": [FILES | TP],
    "olmoe": [FILES | EP],
    "gemma2": [FILES | TP | {"transformer_impl": "local", "zero": 1}],
}
CASES = [(name, number) for name, layouts in LAYOUTS.items() for number in range(len(layouts))]


def batch(step):
    import torch

    return torch.tensor([[(17 * step + 29 * b + 5 * t * t + 3 * t * b + 1) % 64 for t in range(9)] for b in range(12)])


def trained(model_type, folder):
    """Saves a model, with its experts stacked, after two steps. Returns its logits, and the next three losses."""
    import torch
    from support.models import tiny

    model = tiny(model_type, vocab_size=64, num_hidden_layers=2, max_position_embeddings=64, **MODELS[model_type])
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(std=0.1)
    groups = [
        {"params": [(n, p) for n, p in model.named_parameters() if (p.ndim > 1 and "bias" not in n) == decays]}
        | {"weight_decay": 0.1 * decays}
        for decays in (False, True)
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-6), []
    for step in range(5):
        if step == 2:
            model.save_pretrained(folder)
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}, folder / "s.pt")
            logits = model(batch(0)[:, :-1]).logits.detach().numpy()
        optimizer.zero_grad()
        tokens = batch(step)
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return logits, losses[2:]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, calls, expected = tmp_path_factory.mktemp("families"), [], {}
    for name, layouts in LAYOUTS.items():
        expected[name] = trained(name, root / name)
        source, options = root / name / "s.pt", {"config": root / name, "make_vocab_size_divisible_by": 8}
        for number, layout in enumerate(layouts):
            ckpttool.reshard(source, target := root / f"{name} {number}", sync=False, **options, **layout)
            source, options = target, {}
            calls.append(
                Call("logits_and_losses", ckpttool.open(target).native["megatron"]["args"]["world_size"], target, 64)
            )
    results = run_ranks(ORACLES / "megatron_core.py", *calls)
    return root, expected, {case: result[0] for case, result in zip(CASES, results, strict=True)}


@pytest.mark.parametrize(("name", "number"), CASES)
def test_megatron_computes_and_trains_as_transformers_does(runs, name, number):
    root, expected, found = runs
    logits, losses = found[name, number]
    if logits is not None:
        np.testing.assert_allclose(logits, expected[name][0], atol=2e-5)
    assert losses == pytest.approx(expected[name][1], abs=2e-5)
    assert ckpttool.validate(root / f"{name} {number}").ok


@pytest.mark.parametrize("name", LAYOUTS)
def test_megatrons_own_args_give_a_config_that_computes_the_same(runs, tmp_path, name):
    import transformers
    from support.megatron import set_args

    root, expected, _ = runs
    ckpttool.reshard(root / f"{name} 0", tmp_path / "run", to="megatron", sync=False)
    set_args(tmp_path / "run", ckpttool_config={})
    facts = {"vocab_size": 64, **({"model_type": name} if name == "phi3" else {})}
    ckpttool.convert(tmp_path / "run", tmp_path / "hf", to="hf", assume=facts, sync=False)
    assert json.loads((tmp_path / "hf/config.json").read_text())["model_type"] == name
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_allclose(model(batch(0)[:, :-1]).logits.detach(), expected[name][0], atol=1e-6)
