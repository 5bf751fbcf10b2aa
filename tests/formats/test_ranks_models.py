"""Rank folders of catalogued models: transformers' plans, pipelines of several stacks, experts and copied heads."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import FIXTURES, contents, run, writable_copy
from support.models import LLAMA, raw_bytes, saved, tiny, trained
from support.ranks import ORACLES, Call, run_ranks

import ckpttool
from ckpttool.architectures import LiveNames, plans

SMALL = {"num_hidden_layers": 2, "pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 1}
EXPERTS = {**SMALL, "num_experts_per_tok": 2, "num_local_experts": 4}
MODELS = {
    "gemma2": SMALL,
    "phi3": SMALL,
    "qwen2": {**SMALL, "num_key_value_heads": 2},
    "qwen3_moe": SMALL,
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS,
    "llama4_text": {**EXPERTS, "intermediate_size_mlp": 28},
    "deepseek_v3": SMALL,
}
UNUSUAL = {
    "hrm_text": {**SMALL, "num_key_value_heads": 8},
    "ergo": {**EXPERTS, "moe_intermediate_size": 20},
    "olmo_hybrid": {**SMALL, "num_hidden_layers": 4},
}


def rank(folder, number, part="model"):
    return load_file(folder / f"rank_{number:06d}" / f"{part}.safetensors")


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.oracle
def test_transformers_runs_on_the_shards_and_they_are_its_own(tmp_path):
    copied = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "kv"}
    cases = [
        *((name, 2, 1, {}) for name in ("gemma2", "phi3", "qwen3_moe", "llama4_text")),
        *((name, 2, 2, {}) for name in ("mixtral", "gpt_oss", "deepseek_v3")),
        ("qwen2", 4, 1, {"tp_plan": copied}),
    ]
    calls = []
    for name, tp, ep, plan in cases:
        source = saved(tmp_path / name, name, **MODELS[name])
        ckpttool.reshard(source, tmp_path / f"{name}-ranks", tp=tp, ep=ep, sync=False)
        calls.append(Call("run_shards", tp, source, tmp_path / f"{name}-ranks", tp_size=tp, ep_size=ep, **plan))
    for case, ranks in zip(cases, run_ranks(ORACLES / "tensor_parallel.py", *calls), strict=True):
        for result in ranks:
            assert (result["differing"], result["split"] >= 8, result["error"] < 1e-4) == ([], True, True), case


def training(tmp_path, model_type):
    """A script's own save, which has the names that the model has in memory."""
    model = tiny(model_type, **MODELS[model_type])
    optimizer = trained(model)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in.pt")
    model.config.to_json_file(tmp_path / "config.json")
    moments = {name: optimizer.state[weight]["exp_avg"] for name, weight in model.named_parameters()}
    return moments, (tmp_path / "in.pt", tmp_path / "out", "--config", tmp_path / "config.json")


def assert_merges_back(tmp_path, folder):
    run("convert", folder, tmp_path / "back.pt", "--force")
    assert contents(ckpttool.open(tmp_path / "back.pt")) == contents(ckpttool.open(tmp_path / "in.pt"))


def test_stacked_experts_are_dealt_out_with_their_moments(tmp_path):
    moments, arguments = training(tmp_path, "gpt_oss")
    assert "dp 2, tp 2" in run("reshard", *arguments, "--tp", "2", "--ep", "4", "--pp", "2").out
    name, router = "model.layers.1.mlp.experts.gate_up_proj_bias", "model.layers.1.mlp.router.weight"
    held = rank(tmp_path / "out", 6, "optimizer")
    assert torch.equal(held[f"optim/{name}/exp_avg"], moments[name][2:3])
    assert torch.equal(held[f"optim/{router}/exp_avg"], moments[router])
    assert_merges_back(tmp_path, tmp_path / "out")
    run("reshard", tmp_path / "out", tmp_path / "again", "--ep", "2", "--pp", "1", "--weight-files", "bin")
    assert_merges_back(tmp_path, tmp_path / "again")


def test_each_saved_expert_lives_on_one_rank(tmp_path):
    source = saved(tmp_path / "in", "qwen3_moe", **MODELS["qwen3_moe"])
    run("reshard", source, tmp_path / "out", "--ep", "2")
    held = [{name.split(".")[5] for name in rank(tmp_path / "out", n) if ".experts." in name} for n in range(2)]
    assert held == [{"0", "1"}, {"2", "3"}]
    run("diff", source, tmp_path / "out")
    assert "would work: 1, 2, 4." in run("reshard", source, tmp_path / "x", "--ep", "3", status=2).err
    assert "--dp 2" in run("reshard", source, tmp_path / "x", "--ep", "2", "--dp", "3", status=2).err
    assert "llama has no experts" in run("reshard", FIXTURES / "hf/llama", tmp_path / "x", "--ep", "2", status=2).err


@pytest.mark.parametrize("release", ["4.57.1", "5.5.0"])
def test_an_older_releases_plan_cuts_each_expert(tmp_path, release):
    source = saved(tmp_path / "in", "mixtral", **EXPERTS)
    edit(source / "config.json", transformers_version=release)
    run("reshard", source, tmp_path / "out", "--tp", "2")
    whole, held = load_file(source / "model.safetensors"), rank(tmp_path / "out", 1)
    for part, axis in (("w1", 0), ("w3", 0), ("w2", 1)):
        name = f"model.layers.1.block_sparse_moe.experts.3.{part}.weight"
        assert torch.equal(held[name], whole[name].chunk(2, axis)[1])


def test_copied_heads_are_compared_and_merge_back(tmp_path):
    moments, arguments = training(tmp_path, "qwen2")
    run("reshard", *arguments, "--tp", "8")
    name, out = "model.layers.1.self_attn.v_proj.bias", tmp_path / "out"
    for number in range(8):
        moment = rank(out, number, "optimizer")[f"optim/{name}/exp_avg"]
        assert torch.equal(moment, moments[name].chunk(2)[number // 4])
    assert_merges_back(tmp_path, out)
    (bare := tmp_path / "bare").mkdir()
    for number in range(8):
        torch.save(rank(out, number), bare / f"part{number}.pt")
    joined = ckpttool.open(bare, rules="llama", assume={"num_attention_heads": 8, "num_key_value_heads": 2})
    assert joined[name].tobytes() == ckpttool.open(out)[name].tobytes()
    held = rank(out, 6)
    held[name][0] += 1
    save_file(held, out / "rank_000006" / "model.safetensors")
    assert "rank 4 and rank 6" in run("convert", out, tmp_path / "drifted.pt", status=2).err


def test_what_the_plan_does_not_say_is_refused_by_model_type(tmp_path, monkeypatch):
    source = saved(tmp_path / "stablelm", "stablelm", **SMALL)
    assert "stablelm has no plan" in run("reshard", source, tmp_path / "x", "--tp", "2", status=2).err
    run("reshard", source, tmp_path / "out", "--tp", "2", "--rules", "llama")
    source = saved(tmp_path / "phi3", "phi3", **SMALL)
    monkeypatch.delitem(plans.STYLES, "rowwise_split_input")
    with pytest.raises(ckpttool.CkptError, match=r"model type phi3 splits .* style rowwise_split_input"):
        ckpttool.reshard(source, tmp_path / "x", tp=2)


def stages_of(folder):
    return {name: at["stage"] for name, at in json.loads((folder / "ranks.json").read_text())["placements"].items()}


def test_an_encoder_comes_before_its_decoder_and_each_has_the_tied_embedding(tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=20, num_layers=2, num_heads=4)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "in")
    run("reshard", tmp_path / "in", tmp_path / "out", "--pp", "3", "--stage-layers", "2,1,1")
    stages = stages_of(tmp_path / "out")
    assert {stage for name, stage in stages.items() if name.startswith("encoder.")} == {0}
    ends = ("decoder.embed_tokens", "decoder.final_layer_norm", "lm_head")
    assert [stages[f"{name}.weight"] for name in ends] == [1, 2, 2]
    run("diff", tmp_path / "in", tmp_path / "out")


def test_unlike_layers_are_divided_by_size(tmp_path):
    settings = {**MODELS["deepseek_v3"], "num_hidden_layers": 4}
    source = saved(tmp_path / "heavy", "deepseek_v3", **settings, intermediate_size=2000)
    run("reshard", source, tmp_path / "out", "--pp", "2")
    assert stages_of(tmp_path / "out")["model.layers.1.self_attn.o_proj.weight"] == 1
    source = saved(tmp_path / "heavier", "deepseek_v3", **settings, intermediate_size=20000)
    assert "--stage-layers 1,3" in run("reshard", source, tmp_path / "x", "--pp", "2", status=2).err
    run("reshard", source, tmp_path / "x", "--pp", "2", "--stage-layers", "1,3")


def test_a_tower_goes_first_and_is_not_cut_by_the_language_models_plan(tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 3, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(vision_config=vision, text_config={**LLAMA, "model_type": "llama"})
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "in")
    run("reshard", tmp_path / "in", tmp_path / "out", "--pp", "2", "--tp", "2", "--stage-layers", "1,4")
    first = {name for name, stage in stages_of(tmp_path / "out").items() if stage == 0}
    whole, held = load_file(tmp_path / "in" / "model.safetensors"), rank(tmp_path / "out", 1)
    assert first == {name for name in whole if "language_model" not in name or "embed_t" in name or ".0." in name}
    assert all(torch.equal(held[name], whole[name]) for name in whole if "vision_tower" in name)
    assert held["language_model.model.layers.0.self_attn.k_proj.weight"].shape == (12, 48)
    run("diff", tmp_path / "in", tmp_path / "out")


def test_an_old_config_that_gives_its_tower_the_whole_models_type(tmp_path):
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 48, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(vision_config=vision, text_config={**LLAMA, **SMALL})
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(tmp_path / "in")
    old = {"transformers_version": "4.46.3", "vision_config": {**vision, "model_type": "qwen2_vl"}}
    edit(tmp_path / "in" / "config.json", **old)
    run("reshard", tmp_path / "in", tmp_path / "out", "--tp", "2", "--pp", "2")
    assert rank(tmp_path / "out", 3)["model.layers.1.self_attn.q_proj.weight"].shape == (24, 48)


def test_an_optimizer_with_no_names_is_copied_to_data_parallel_ranks(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model[1].parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in.pt")
    assert ckpttool.open(tmp_path / "in.pt").optimizers[0].unnamed
    run("reshard", tmp_path / "in.pt", tmp_path / "out", "--dp", "2")
    assert_merges_back(tmp_path, tmp_path / "out")


def test_version_2_gives_back_what_torch_saved(tmp_path):
    run("convert", FIXTURES / "own-v2" / "ranks", tmp_path / "back.pt")
    original, back = torch.load(FIXTURES / "own-v2" / "original.pt"), torch.load(tmp_path / "back.pt")
    assert back["optimizer"].pop("param_groups") == original["optimizer"].pop("param_groups")
    torch.testing.assert_close(back, original, rtol=0, atol=0)
    run("diff", FIXTURES / "own-v2" / "experts", FIXTURES / "own-v2" / "experts.safetensors")


@pytest.mark.parametrize("change", [{"copies": 3}, {"copies": 0}, {"expert_rank": 2}, {"by_expert": "yes"}])
def test_a_placement_that_no_ranks_have_is_malformed(tmp_path, change):
    manifest = writable_copy(FIXTURES / "own-v2" / "ranks", tmp_path / "ranks") / "ranks.json"
    placements = json.loads(manifest.read_text())["placements"]
    edit(manifest, placements={name: entry | change for name, entry in placements.items()})
    assert "[malformed]" in run("validate", manifest.parent, status=1).out


@pytest.mark.oracle
@pytest.mark.parametrize("model_type", ["hrm_text", "ergo", "olmo_hybrid"])
def test_tensors_that_are_saved_fused_turned_or_in_unequal_pieces_go_both_ways(tmp_path, model_type):
    model = tiny(model_type, **UNUSUAL[model_type])
    model.save_pretrained(tmp_path / "in")
    stored = ckpttool.open(tmp_path / "in")
    names = LiveNames(stored)
    live = names.to_live(stored)
    assert {name: tensor.tobytes() for name, tensor in live.with_aliases().items()} == {
        name: raw_bytes(tensor) for name, tensor in model.state_dict().items()
    }
    assert contents(names.to_saved(live)) == contents(stored)


def test_each_part_of_a_tensor_that_is_saved_fused_is_cut_alone(tmp_path):
    source = saved(tmp_path / "in", "hrm_text", **UNUSUAL["hrm_text"])
    run("reshard", source, tmp_path / "out", "--tp", "2")
    name = "model.L_module.layers.0.attn.gqkv_proj.weight"
    halves = [part.chunk(2)[1] for part in load_file(source / "model.safetensors")[name].chunk(4)]
    assert torch.equal(rank(tmp_path / "out", 1)[name], torch.cat(halves))
