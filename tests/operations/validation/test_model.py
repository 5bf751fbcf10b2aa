"""The rules on a model's tensors, names and config, each firing and silent."""

from dataclasses import replace

import pytest
from support.faulty import SHAPES, UP, Container, codes, findings, weights_only

from ckpttool.adapter import Checkpoint, drop_weights, dtypes, rename_weights
from ckpttool.tensors.tensor import zeros


def test_empty_weights_beside_a_real_config_name_the_likely_cause(checkpoint):
    model = weights_only(checkpoint)
    model.weights["model.norm._extra_state"] = zeros(dtypes.UINT8, [0])
    assert findings(model) == []
    model.weights = dict.fromkeys(SHAPES, zeros(dtypes.BFLOAT16, [0]))
    assert {(f.code, "ZeRO-3" in f.remedy) for f in findings(model)} == {("empty-weight", True)}


def test_no_tensors():
    assert codes(Checkpoint()) == {"no-tensors"}


@pytest.mark.parametrize(
    "change", [{"hidden_size": 16}, {"vocab_size": 51}, {"num_hidden_layers": 10**12}, {"num_key_value_heads": "two"}]
)
def test_the_config_against_the_tensors(checkpoint, change):
    checkpoint.config.update(change)
    assert codes(checkpoint) == {"config-mismatch"}


def test_layers_of_different_shapes(checkpoint):
    model = weights_only(checkpoint)
    model.weights[UP] = model.weights[UP].transposed()
    assert [(f.code, f.tensor) for f in findings(model)] == [("config-mismatch", f"model/{UP}")]


@pytest.mark.parametrize("name", [UP, "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"])
def test_a_missing_tensor(checkpoint, name):
    assert [(f.code, f.tensor) for f in findings(drop_weights(checkpoint, [name]))] == [
        ("tensor-missing", f"model/{name}")
    ]


def test_a_missing_layer_shows_without_a_config(checkpoint):
    gapped = drop_weights(checkpoint, [name for name in SHAPES if ".layers.1." in name])
    assert [(f.code, f.tensor) for f in findings(replace(gapped, config={}))] == [
        ("tensor-missing", "model/model.layers.1.*")
    ]


def test_other_models_with_a_familys_names_need_not_have_its_tensors(checkpoint):
    checkpoint.config["model_type"] = "olmo2"
    assert findings(drop_weights(checkpoint, [name for name in SHAPES if "input_layernorm" in name])) == []


def test_a_headless_model_needs_no_head(checkpoint):
    checkpoint.config["architectures"] = ["LlamaModel"]
    assert (
        findings(rename_weights(drop_weights(checkpoint, ["lm_head.weight"]), lambda name: name.removeprefix("model.")))
        == []
    )


def test_a_wrapper_prefix_is_wrong_only_for_a_framework(checkpoint):
    wrapped = rename_weights(checkpoint, lambda name: f"module.{name}")
    assert codes(wrapped) == {"wrapper-prefix"}
    assert codes(wrapped, Container) == set()


def test_tied_copies_must_be_equal(checkpoint):
    model = weights_only(checkpoint)
    model.config["tie_word_embeddings"] = True
    assert codes(model) == {"tie-broken"}
    model.weights["lm_head.weight"] = model.weights["model.embed_tokens.weight"]
    assert codes(model) == set()
