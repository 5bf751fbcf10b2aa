"""Every family file against transformers' models and the catalogue, and families from outside the tree."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import contents
from support.megatron import hf_folder, rank_file
from support.torch_files import load_tree

import ckpttool
from ckpttool.adapter import from_numpy
from ckpttool.architectures import dimensions, find_family, model_classes, recognise, rules_for, shipped_families
from ckpttool.formats.megatron import names as megatron_names

GUIDE = Path(__file__).parents[2] / "docs" / "add-an-architecture.md"
VARIANT = re.search(r"```toml\n(.*?)```", GUIDE.read_text(), re.S)[1]
TYPES = [family.model_type for family in shipped_families()]


@pytest.mark.oracle
@pytest.mark.parametrize("model_type", TYPES)
def test_a_family_file_describes_the_real_model(tmp_path, model_type):
    import torch
    from support.models import TOKENS, logits, tiny

    family, model = (
        find_family(model_type),
        tiny(model_type, **({"sliding_window": None} if model_type in ("mistral", "mixtral") else {})),
    )
    model.save_pretrained(tmp_path / "hf")
    source = ckpttool.open(tmp_path / "hf")
    found, rules = recognise(source), rules_for(source, None)
    assert (found.family, found.unexpected()) == (family, [])
    required = [row.name.format(layer=1, expert=1) for row in found.mappings if not row.module.optional]
    assert set(required) <= {name.removesuffix(".weight") for name in source.weights}
    for key in ("hidden_size", "num_hidden_layers", "num_attention_heads"):
        assert dimensions(source)[key] == getattr(model.config, key)

    known = model_classes(source.config)[0]
    assert family.spec.class_name == type(model).__name__ == known.name
    assert family.spec.base_prefix == f"{model.base_model_prefix}." == f"{known.entry['base']}."
    for row in found.mappings:
        style = known.nodes.get(re.sub(r"\{\w+\}", "#", row.name), {}).get("tp")
        if style in ("colwise", "rowwise") and family.spec.lends_names:
            assert rules.rule_for(row.name.format(layer=0) + ".weight").split == ("colwise", "rowwise").index(style)

    for naming in family.spec.namings:
        other, back = tmp_path / f"{naming}.safetensors", tmp_path / naming
        ckpttool.convert(source, other, names=naming, with_state=True, sync=False)
        ckpttool.convert(other, back, to="hf", sync=False)
        assert torch.equal(logits(back), model(TOKENS).logits)
    if family.spec.lends_names:
        ckpttool.reshard(source, tmp_path / "ranks", to="ranks", tp=2, pp=2, sync=False)
        assert contents(ckpttool.open(tmp_path / "ranks")) == contents(source)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("model_type", "guess"), [(name, "llama" if name in ("mistral", "gemma") else name) for name in TYPES]
)
def test_without_a_model_type_the_tensors_choose_one_that_loads_them(tmp_path, model_type, guess):
    from support.models import saved

    source = ckpttool.open(saved(tmp_path / "hf", model_type))
    del source.config["model_type"], source.config["architectures"]
    ckpttool.convert(source, tmp_path / "out", to="hf", sync=False)
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == guess


def test_megatron_knows_each_module_and_splits_it_as_the_family_does():
    for row in (row for family in shipped_families() for row in family.mappings["megatron"]):
        text = row.name.format(layer=0, expert=0)
        (name,) = [name for name in map(megatron_names.parse, (text, f"{text}.weight")) if name.is_known]
        if row.module.split:
            assert name.split(megatron_names.Cuts(True, True)).axis == ("column", "row").index(row.module.split)


def meta_logits(weights, tokens, config):
    """The model that Meta's names describe: rotary pairs are adjacent, and the MLP is w2(silu(w1 x) * w3 x)."""
    import torch
    from torch.nn import functional

    size, count = config.head_dim, tokens.shape[1]
    angles = torch.outer(
        torch.arange(count), config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    )

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def rotate(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

    x = weights["tok_embeddings.weight"][tokens]
    for layer in (f"layers.{number}." for number in range(config.num_hidden_layers)):
        h = norm(x, layer + "attention_norm")
        q, k, v = (linear(h, f"{layer}attention.w{part}").unflatten(-1, (-1, size)).transpose(1, 2) for part in "qkv")
        mixed = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), layer + "attention.wo")
        h, mlp = norm(x, layer + "ffn_norm"), layer + "feed_forward.w"
        x = x + linear(functional.silu(linear(h, mlp + "1")) * linear(h, mlp + "3"), mlp + "2")
    return linear(norm(x, "norm"), "output")


@pytest.mark.oracle
def test_metas_names_compute_what_transformers_does(tmp_path):
    import torch
    from support.models import TOKENS, tiny

    model = tiny("llama")
    model.save_pretrained(tmp_path / "hf")
    ckpttool.convert(tmp_path / "hf", tmp_path / "meta.pth", names="meta", sync=False)
    found = meta_logits(torch.load(tmp_path / "meta.pth"), TOKENS, model.config)
    torch.testing.assert_close(found, model(TOKENS).logits, atol=1e-4, rtol=0)


def command(environment, *arguments, status=0):
    program = [sys.executable, "-c", "from ckpttool.cli import main; main()", *map(str, arguments)]
    done = subprocess.run(program, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return " ".join(done.stderr.split())


def variant_model(folder, *further, **changes):
    llama = hf_folder(folder.with_name(folder.name + "-llama"), **changes)
    model = ckpttool.open(llama)
    for number, name in enumerate(("query_norm.weight", "key_norm.weight", *further)):
        for layer in range(4):
            values = np.arange(4, dtype=np.float32) + 10 * layer + number
            model.weights[f"model.layers.{layer}.self_attn.{name}"] = from_numpy(values)
    model.config |= {"model_type": "my_llama", "architectures": ["MyLlamaForCausalLM"]}
    ckpttool.convert(model, folder, to="hf", allow_loss=True, sync=False)
    return folder


def test_the_guides_variant_needs_no_python(tmp_path):
    package, record = tmp_path / "site/my_package", tmp_path / "site/my_package-1.dist-info"
    for folder in (package, record):
        folder.mkdir(parents=True)
    (package / "my_llama.toml").write_text(VARIANT)
    (record / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[ckpttool.architectures]\nmy_llama = my_package\n")
    installed, source = {"PYTHONPATH": str(package.parent)}, variant_model(tmp_path / "hf")

    assert "my_llama has llama's names" in command({}, "convert", source, tmp_path / "no", "--to", "megatron", status=2)
    command(installed, "reshard", source, tmp_path / "megatron", "--to", "megatron", "--tp", 2)
    tree = load_tree(rank_file(tmp_path / "megatron", "mp_rank_01"))
    assert tree["model"]["decoder.layers.2.self_attention.k_layernorm.weight"].numpy().tolist() == [21, 22, 23, 24]
    assert tree["args"].state["qk_layernorm"]
    command(installed, "convert", tmp_path / "megatron", tmp_path / "back", "--to", "hf")
    assert (tmp_path / "back/config.json").read_text() == (source / "config.json").read_text()
    command(installed, "reshard", source, tmp_path / "ranks", "--to", "ranks", "--tp", 2, "--pp", 2)
    for copy in ("back", "ranks"):
        assert contents(ckpttool.open(tmp_path / copy)) == contents(ckpttool.open(source))
    scaled = variant_model(tmp_path / "scaled", logit_scale=0.5)
    assert "logit_scale=0.5" in command(installed, "convert", scaled, tmp_path / "no", "--to", "megatron", status=2)


def test_a_row_may_name_a_single_tensor(tmp_path):
    source, found = variant_model(tmp_path / "hf", "sinks"), {"CKPTTOOL_ARCHITECTURES": str(tmp_path)}
    text = VARIANT.replace("[layer]\n", '[layer]\n"self_attn.sinks" = { split = "column" }\n')
    (tmp_path / "my_llama.toml").write_text(text + '"self_attention.offset" = "self_attn.sinks"\n')
    command(found, "convert", source, tmp_path / "out.safetensors", "--names", "megatron")
    written = ckpttool.open(tmp_path / "out.safetensors")
    assert written["decoder.layers.1.self_attention.offset"].numpy().tolist() == [12, 13, 14, 15]
    assert "no place for" in command(found, "convert", source, tmp_path / "no", "--to", "megatron", status=2)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"llama"', '"lama"', "Did you mean llama"),
        ('"llama"', '"{own}"', "leads back to"),
        ("class_name =", "# ", "missing required field `class_name`"),
        ("[layer]", "[layer", "not valid"),
        ("namings.meta", "namings.mta", "does not inherit"),
        ('key_norm" = {}', 'key_norm" = { splt = "row" }', "Did you mean split"),
        ('key_norm" = {}', 'key_norm" = { pad = 1 }', "Expected `bool`, got `int`"),
        ('= "self_attn.key_norm"', '= "self_attn.key_nrom"', "Did you mean model.layers.{layer}.self_attn.key_norm"),
        ('= "self_attn.key_norm"', '= "self_attn.query_norm"', "another row holds too"),
        ('= "self_attn.key_norm"', '= { hf = ["self_attn.key_norm"], steps = [{ fuse = [1, 1] }] }', "`fuse`"),
    ],
)
def test_a_wrong_file_is_refused_with_its_name(tmp_path, monkeypatch, old, new, complaint):
    path = tmp_path / f"{tmp_path.name}.toml"
    path.write_text(VARIANT.replace(old, new.replace("{own}", path.stem)))
    monkeypatch.setenv("CKPTTOOL_ARCHITECTURES", str(tmp_path))
    with pytest.raises(ckpttool.UsageError, match=re.escape(complaint)) as refusal:
        find_family(path.stem)
    assert path.name in str(refusal.value)


def test_an_adapter_inside_a_known_module_is_not_split_like_it(tmp_path):
    model = ckpttool.open(hf_folder(tmp_path / "hf"))
    model.weights["model.layers.0.self_attn.q_proj.lora_A.weight"] = from_numpy(np.ones((2, 12), np.float32))
    with pytest.raises(ckpttool.RefusedError, match=r"no rule in llama covers .*lora_A"):
        ckpttool.reshard(model, tmp_path / "out", to="ranks", tp=2)


def test_query_norms_under_metas_names_are_never_taken_for_a_llamas(tmp_path):
    ckpttool.convert(hf_folder(tmp_path / "hf"), tmp_path / "meta.safetensors", names="meta", with_state=True)
    model = ckpttool.open(tmp_path / "meta.safetensors")
    model.weights["layers.0.attention.q_norm.weight"] = from_numpy(np.ones(4, np.float32))
    with pytest.raises(ckpttool.UnsupportedError, match="how it is arranged under meta names is not known"):
        ckpttool.convert(model, tmp_path / "out", to="hf", allow_loss=True)


def test_a_family_needs_no_derived_buffers(tmp_path, monkeypatch):
    (tmp_path / "plain_variant.toml").write_text('extends = "llama"\nclass_name = "PlainForCausalLM"\nderived = []')
    monkeypatch.setenv("CKPTTOOL_ARCHITECTURES", str(tmp_path))
    model = ckpttool.open(hf_folder(tmp_path / "hf"))
    model.config |= {"model_type": "plain_variant", "architectures": ["PlainForCausalLM"]}
    ckpttool.reshard(model, tmp_path / "out", to="ranks", tp=2)
    assert ckpttool.open(tmp_path / "out")["lm_head.weight"].tobytes() == model["lm_head.weight"].tobytes()
