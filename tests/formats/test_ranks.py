import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURES, contents, run
from support.models import logits, raw_bytes, saved, tiny, trained
from torch.nn import functional

import ckpttool


def rank(folder, number, part="model"):
    return load_file(folder / f"rank_{number:06d}" / f"{part}.safetensors")


def attend(q, k, v, head_size):
    q, k, v = (x.unflatten(-1, (-1, head_size)).transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


def test_a_llama_layer_computed_from_tp_shards_is_the_whole_layer(tmp_path):
    model = tiny("qwen2")
    model.save_pretrained(tmp_path / "in")
    run("reshard", tmp_path / "in", tmp_path / "out", "--tp", "4")
    layer, x = model.model.layers[1], torch.randn(2, 5, 48)
    attention = mlp = 0
    for number in range(4):
        shard = {name.removeprefix("model.layers.1."): t for name, t in rank(tmp_path / "out", number).items()}

        def project(name, inputs, shard=shard):
            return functional.linear(inputs, shard[f"{name}.weight"], shard.get(f"{name}.bias"))

        attention += project("self_attn.o_proj", attend(*(project(f"self_attn.{n}_proj", x) for n in "qkv"), 6))
        mlp += project("mlp.down_proj", functional.silu(project("mlp.gate_proj", x)) * project("mlp.up_proj", x))
    unrotated = (torch.ones(2, 5, 6), torch.zeros(2, 5, 6))
    torch.testing.assert_close(attention, layer.self_attn(x, unrotated, None)[0])
    torch.testing.assert_close(mlp, layer.mlp(x))


def test_a_gpt2_layer_computed_from_tp_shards_is_the_whole_layer(tmp_path):
    model = tiny("gpt2")
    model.save_pretrained(tmp_path / "in")
    run("reshard", tmp_path / "in", tmp_path / "out", "--tp", "2")
    block, x = model.transformer.h[3], torch.randn(2, 5, 24)
    shards = [{n.removeprefix("transformer.h.3."): t for n, t in rank(tmp_path / "out", r).items()} for r in range(2)]
    attention, mlp = shards[0]["attn.c_proj.bias"], shards[1]["mlp.c_proj.bias"]
    for s in shards:
        fused = x @ s["attn.c_attn.weight"] + s["attn.c_attn.bias"]
        attention = attention + attend(*fused.chunk(3, -1), 6) @ s["attn.c_proj.weight"]
        mlp = mlp + block.mlp.act(x @ s["mlp.c_fc.weight"] + s["mlp.c_fc.bias"]) @ s["mlp.c_proj.weight"]
    torch.testing.assert_close(attention, block.attn(x)[0])
    torch.testing.assert_close(mlp, block.mlp(x))


@pytest.mark.oracle
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_n_to_m_and_back_to_transformers(tmp_path, model_type):
    source = saved(tmp_path / "in", model_type)
    run("reshard", source, tmp_path / "a", "--tp", "2", "--pp", "2", "--vpp", "2", "--dp", "2")
    run("reshard", tmp_path / "a", tmp_path / "b", "--tp", "4", "--pp", "1", "--weight-files", "bin")
    assert run("inspect", tmp_path / "b", "--json").json["layout"].items() >= {"dp": 2, "tp": 4, "pp": 1}.items()
    run("convert", tmp_path / "b", tmp_path / "out", "--to", "hf")
    for other in ("a", "b", "out"):
        run("diff", source, tmp_path / other)
    assert torch.equal(logits(tmp_path / "out"), logits(source))


@pytest.fixture
def training(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    optimizer = trained(model)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}, tmp_path / "in.pt")
    model.config.to_json_file(tmp_path / "config.json")
    run("reshard", tmp_path / "in.pt", tmp_path / "out", "--tp", "4", "--pp", "2", "--config", tmp_path / "config.json")
    return model, optimizer, tmp_path / "out"


def test_slots_follow_their_parameters_and_tied_stages_hold_equal_copies(training, tmp_path):
    model, optimizer, out = training
    moment = optimizer.state[model.model.layers[4].mlp.down_proj.weight]["exp_avg"]
    assert torch.equal(rank(out, 6, "optimizer")["optim/model.layers.4.mlp.down_proj.weight/exp_avg"], moment[:, 20:30])
    first, last = rank(out, 3)["model.embed_tokens.weight"], rank(out, 7)["lm_head.weight"]
    assert torch.equal(first, last)
    assert torch.equal(first, functional.pad(model.lm_head.weight[39:], (0, 0, 0, 2)))
    assert "optim/lm_head.weight/exp_avg_sq" in rank(out, 7, "optimizer")
    run("reshard", out, tmp_path / "again", "--tp", "2", "--pp", "4", "--weight-files", "bin")
    assert torch.load(tmp_path / "again" / "rank_000000" / "model.pt")["model.embed_tokens.weight"].shape == (25, 48)
    run("convert", tmp_path / "again", tmp_path / "back.pt")
    assert contents(ckpttool.open(tmp_path / "back.pt")) == contents(ckpttool.open(tmp_path / "in.pt"))


def test_padding_that_was_trained_is_not_cut_in_silence(training, tmp_path):
    *_, out = training
    held = rank(out, 3)
    held["model.embed_tokens.weight"][-1] = 0.5
    save_file(held, out / "rank_000003" / "model.safetensors")
    refusal = run("convert", out, tmp_path / "whole.safetensors", status=2).err
    assert "padding rows were trained" in refusal
    assert "--rules" in refusal
    run("convert", out, tmp_path / "whole.safetensors", "--allow-loss")


def test_drifted_replicas_are_named_and_not_silently_picked(training, tmp_path):
    *_, out = training
    shard = rank(out, 1)
    shard["model.layers.0.input_layernorm.weight"][3] += 0.5
    save_file(shard, out / "rank_000001" / "model.safetensors")
    message = run("convert", out, tmp_path / "merged.pt", status=2).err
    assert all(part in message for part in ("layers.0.input_layernorm", "rank 0 and rank 1", "0.5", "--allow-loss"))
    assert not (tmp_path / "merged.pt").exists()
    run("validate", out, status=1)
    run("convert", out, tmp_path / "merged.pt", "--allow-loss")
    run("diff", tmp_path / "in.pt", tmp_path / "merged.pt")


def test_swapped_and_missing_ranks_are_named(training):
    *_, out = training
    (out / "rank_000002").rename(out / "held")
    assert "rank 2 of 8 is missing" in run("inspect", out, status=2).err
    (out / "rank_000001").rename(out / "rank_000002")
    (out / "held").rename(out / "rank_000001")
    assert "data of rank 2" in run("inspect", out, status=2).err


def layers_of(folder, number):
    return sorted({int(name.split(".")[2]) for name in rank(folder, number) if ".layers." in name})


def test_uneven_stages_and_virtual_chunks(tmp_path):
    source = saved(tmp_path / "in")
    run("reshard", source, tmp_path / "virtual", "--pp", "2", "--vpp", "2")
    assert [layers_of(tmp_path / "virtual", n) for n in range(2)] == [[0, 1, 3], [2, 4]]
    run("reshard", source, tmp_path / "chosen", "--pp", "3", "--stage-layers", "1,3,1")
    assert [layers_of(tmp_path / "chosen", n) for n in range(3)] == [[0], [1, 2, 3], [4]]
    assert "does not fit" in run("reshard", source, tmp_path / "x", "--pp", "2", "--stage-layers", "1,3", status=2).err
    assert "from 1 to 5" in run("reshard", source, tmp_path / "x", "--pp", "6", status=2).err


def test_refusals_give_the_degrees_that_would_work(tmp_path):
    source = saved(tmp_path / "in")
    assert "would work: 1, 2, 4, 8." in run("reshard", source, tmp_path / "x", "--tp", "16", status=2).err
    weights = load_file(source / "model.safetensors")
    save_file({**weights, "model.layers.0.odd.weight": torch.ones(4)}, source / "model.safetensors")
    assert (
        "model.layers.0.odd.weight. --tp 1 would work"
        in run("reshard", source, tmp_path / "x", "--tp", "2", status=2).err
    )
    save_file(weights, tmp_path / "bare.safetensors")
    assert (
        "num_attention_heads"
        in run("reshard", tmp_path / "bare.safetensors", tmp_path / "x", "--tp", "2", status=2).err
    )


def test_quantized_weights_stay_with_their_scales(tmp_path):
    source, module = saved(tmp_path / "in"), "model.layers.0.mlp.up_proj"
    weights = load_file(source / "model.safetensors")
    weights |= {
        f"{module}.weight": weights[f"{module}.weight"].to(torch.float8_e4m3fn),
        f"{module}.weight_scale_inv": torch.rand(2, 2),
    }
    save_file(weights, source / "model.safetensors")
    assert "scales" in run("reshard", source, tmp_path / "x", "--tp", "2", status=2).err
    assert "one quantized weight" in run("convert", source, tmp_path / "x.pt", "--exclude", "*_inv", status=2).err
    run("reshard", source, tmp_path / "stages", "--pp", "2", "--dtype", "bf16")
    kept = {name: t.dtype for name, t in rank(tmp_path / "stages", 0).items() if t.dtype != torch.bfloat16}
    assert kept == {f"{module}.weight": torch.float8_e4m3fn, f"{module}.weight_scale_inv": torch.float32}


RULES = """
layers = "blocks.{layer}."
local_layer_numbers = true
pp = 2
[[tensor]]
match = "*.gate_up"
split = 0
parts = [1, 1]
[[tensor]]
match = ["*.scalar", "*.single"]
"""


def test_a_users_rules_split_and_join_fused_halves(tmp_path):
    torch.manual_seed(0)
    shapes = {"gate_up": (48, 4), "scalar": (), "single": (1,)}
    weights = {f"blocks.{n}.{name}": torch.randn(shape) for n in range(4) for name, shape in shapes.items()}
    save_file(weights, tmp_path / "in.safetensors")
    (tmp_path / "rules.toml").write_text(RULES)
    run(
        "reshard",
        tmp_path / "in.safetensors",
        tmp_path / "out",
        "--tp",
        "6",
        "--pp",
        "2",
        "--rules",
        tmp_path / "rules.toml",
    )
    whole = weights["blocks.3.gate_up"]
    assert torch.equal(rank(tmp_path / "out", 7)["blocks.1.gate_up"], torch.cat([whole[4:8], whole[28:32]]))
    run("reshard", tmp_path / "out", tmp_path / "again", "--tp", "3")
    assert "one rank's file" in run("inspect", tmp_path / "again" / "rank_000001").err
    (tmp_path / "bare").mkdir()
    for number in range(12):
        torch.save(rank(tmp_path / "out", number), tmp_path / "bare" / f"part{number}.pt")
    run("diff", tmp_path / "in.safetensors", tmp_path / "bare", "--rules", tmp_path / "rules.toml")
    (tmp_path / "rules.toml").write_text(RULES.replace("parts", "prats"))
    assert "Did you mean parts" in run("inspect", tmp_path / "bare", "--rules", tmp_path / "rules.toml", status=2).err


def test_metas_consolidated_files(tmp_path):
    whole = torch.load(FIXTURES / "torch" / "llama.pth")
    (folder := tmp_path / "meta").mkdir()
    for number in range(2):
        axes = {name: 1 if name.endswith(("wo.weight", "w2.weight", "embeddings.weight")) else 0 for name in whole}
        shard = {name: t.chunk(2, axes[name])[number].clone() if t.ndim == 2 else t for name, t in whole.items()}
        torch.save(shard, folder / f"consolidated.{number:02d}.pth")
    (folder / "params.json").write_text(json.dumps({"dim": 32, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5}))
    assert "--rules" in run("inspect", folder, status=2).err
    joined = ckpttool.open(folder, rules="meta-llama2")
    assert {name: t.tobytes() for name, t in joined.weights.items()} == {
        name: raw_bytes(t) for name, t in whole.items()
    }
    assert "hidden_size" in run("inspect", folder, "--rules", "meta-llama3", status=2).err
    shutil.move(folder / "consolidated.01.pth", tmp_path)
    assert "last rank" in run("inspect", folder, "--rules", "meta-llama2", status=2).err


def bare_files(tmp_path, trees, rules=""):
    (tmp_path / "in").mkdir()
    for name, tree in trees.items():
        torch.save(tree, tmp_path / "in" / name)
    (tmp_path / "rules.toml").write_text(f'{rules}\n[[tensor]]\nmatch = "*.weight"\nsplit = 0\n')
    return tmp_path / "in", "--rules", tmp_path / "rules.toml"


def test_bare_files_of_two_saves_are_not_four_ranks(tmp_path):
    trees = {f"rank{r}_step{step}.pt": {"fc.weight": torch.ones(2, 3)} for r in range(2) for step in (10, 20)}
    assert "rank0_step20.pt" in run("inspect", *bare_files(tmp_path, trees), status=2).err


def test_the_rank_count_of_an_unknown_model_is_said_to_be_assumed(tmp_path):
    source, *rules = bare_files(tmp_path, {f"rank{r}.pt": {"fc.weight": torch.ones(2, 3)} for r in range(3)})
    assert "assumed: no rank's file is missing" in run("convert", source, tmp_path / "out.pt", *rules).out


def test_stages_with_their_own_learning_rates_keep_them(tmp_path):
    trees = {}
    for stage, lr in enumerate((0.1, 0.2)):
        model = torch.nn.ModuleDict({f"fc{stage}": torch.nn.Linear(3, 2, bias=False)})
        optimizer = torch.optim.SGD(model.named_parameters(), lr=lr)
        trees[f"stage{stage}.pt"] = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    source, *rules = bare_files(tmp_path, trees, "pp = 2")
    run("convert", source, tmp_path / "out.pt", *rules)
    groups = torch.load(tmp_path / "out.pt")["optimizer"]["param_groups"]
    assert [(group["param_names"], group["lr"]) for group in groups] == [(["fc0.weight"], 0.1), (["fc1.weight"], 0.2)]


@pytest.mark.parametrize("lacking", [0, 1])
@pytest.mark.parametrize(
    ("entry", "words"), [("optimizer", "but rank0.pt holds"), ("state", "optim/fc.weight/momentum_buffer")]
)
def test_bare_ranks_must_all_have_the_optimizers_state(tmp_path, lacking, entry, words):
    trees = {}
    for number in range(2):
        state = {} if number == lacking else {"fc.weight": {"momentum_buffer": torch.ones(2, 3)}}
        optimizer = {"state": state, "param_groups": [{"params": ["fc.weight"], "lr": 0.1}]}
        trees[f"rank{number}.pt"] = {"model": {"fc.weight": torch.ones(2, 3)}, "optimizer": optimizer}
    if entry == "optimizer":
        del trees[f"rank{lacking}.pt"]["optimizer"]
    source, *rules = bare_files(tmp_path, trees)
    assert words in run("convert", source, tmp_path / "out.pt", *rules, status=2).err


def test_one_ranks_torch_file_says_that_it_is_a_part(tmp_path):
    run("reshard", FIXTURES / "hf" / "llama", tmp_path / "out", "--tp", "2", "--weight-files", "bin")
    findings = ckpttool.open(tmp_path / "out" / "rank_000001" / "model.pt").findings
    assert [finding.code for finding in findings] == [ckpttool.adapter.faults.ONE_RANK.code]
