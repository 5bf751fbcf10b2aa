"""What `inspect` says of a model, and what `validate` says of its tokenizer and class."""

import json

import peft
import pytest
import tokenizers
import transformers
from support import run
from support.models import LLAMA, logits, saved, tiny

pytestmark = pytest.mark.oracle


def test_experts_and_active_parameters(tmp_path):
    model = tiny(
        "qwen2_moe", num_experts=5, num_experts_per_tok=2, moe_intermediate_size=12, shared_expert_intermediate_size=16
    )
    model.save_pretrained(tmp_path)
    routed = sum(p.numel() for layer in model.model.layers for p in layer.mlp.experts.parameters())
    shown = run("inspect", tmp_path, "--json").json["architecture"]
    assert (shown["num_local_experts"], shown["active_parameters"]) == (5, model.num_parameters() - routed * 3 // 5)
    assert "5 experts, 2 experts per token" in run("inspect", tmp_path).out


def test_towers(tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", **LLAMA}, vision_config=vision | {"intermediate_size": 8}
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.save_pretrained(tmp_path)
    shown = run("inspect", tmp_path, "--json").json["architecture"]
    assert shown["num_hidden_layers"] == 5
    assert {tower["type"]: tower["parameters"] for tower in shown["towers"]} == {
        "llama": model.model.language_model.num_parameters(),
        "clip_vision_model": model.model.vision_tower.num_parameters(),
    }


def test_an_adapter(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base"))
    peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=7, target_modules=["v_proj", "q_proj"])).save_pretrained(
        tmp_path / "lora"
    )
    assert (
        f"LoRA; base {tmp_path}/base; rank 3; alpha 7; targets q_proj, v_proj" in run("inspect", tmp_path / "lora").out
    )


@pytest.mark.parametrize("wrapper", ["FSDPLlamaForCausalLM", "OptimizedModule"])
@pytest.mark.parametrize("tied", [False, True])
def test_an_export_mends_a_wrapper_class(tmp_path, wrapper, tied):
    folder = saved(tmp_path / "model", tie_word_embeddings=tied)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [wrapper]}))
    assert [finding["code"] for finding in run("validate", folder, "--json").json["findings"]] == ["wrapper-class"]
    run("convert", folder, tmp_path / "out", "--to", "hf")
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert logits(tmp_path / "out").equal(logits(folder))
    run("diff", folder, tmp_path / "out")


def with_tokenizer(folder, size=50, added=(), **special):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=special)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(saved(folder))
    return folder


def codes(folder, status):
    return [finding["code"] for finding in run("validate", folder, "--json", status=status).json["findings"]]


def test_a_tokenizer_may_not_outgrow_the_embedding(tmp_path):
    assert codes(with_tokenizer(tmp_path / "full", 49, ["<pad>"]), 0) == []
    assert codes(with_tokenizer(tmp_path / "image", image_token="<image>"), 0) == []
    assert codes(with_tokenizer(tmp_path / "run/step_5", 50, ["<pad>"]), 1) == ["tokenizer-too-large"]
    assert run("latest", tmp_path / "run").out.strip().endswith("step_5")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_torn_tokenizer(tmp_path, name, kept):
    data = (with_tokenizer(tmp_path) / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * kept)])
    assert codes(tmp_path, 1) == ["tokenizer-broken"]


def test_a_lost_vocabulary(tmp_path):
    (with_tokenizer(tmp_path) / "tokenizer.json").unlink()
    assert codes(tmp_path, 1) == ["tokenizer-broken"]


@pytest.mark.parametrize(
    ("pieces", "end", "found"), [(50, None, []), (51, None, ["too-large"]), (50, -1, ["broken"]), (50, -4, ["broken"])]
)
def test_sentencepiece(tmp_path, pieces, end, found):
    (saved(tmp_path) / "tokenizer.model").write_bytes((b"\x0a\x03\x0a\x01a" * pieces + b"\x12\x02\x18\x02")[:end])
    assert codes(tmp_path, len(found)) == [f"tokenizer-{code}" for code in found]
