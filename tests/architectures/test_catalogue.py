"""The catalogue says what transformers does, and says nothing where it cannot know."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.models import LLAMA

from ckpttool import Checkpoint, validate
from ckpttool.adapter import dtypes, zeros
from ckpttool.architectures import LiveNames, best_fit, parameter_orders
from ckpttool.architectures.catalogue import look_up, release_of
from ckpttool.architectures.catalogue.entry import by_template, template_of
from ckpttool.architectures.catalogue.generator.merging import add_release
from ckpttool.architectures.catalogue.generator.observing import observe
from ckpttool.architectures.catalogue.store import ModelType

pytestmark = pytest.mark.oracle
RELEASE = release_of({"transformers_version": transformers.__version__})
SMALL = {"num_hidden_layers": 3, "vocab_size": 110, "pad_token_id": 0}
TOWERS = {"text_config": {"model_type": "qwen2", **SMALL}, "vision_config": {"model_type": "siglip_vision_model"}}


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM", "LlavaForConditionalGeneration"])
def test_the_generator_makes_the_shipped_entry(name):
    model_class = getattr(transformers, name)
    seen = list(observe(model_class.config_class(), [model_class]))
    (made,) = add_release(ModelType({}, {}, []), RELEASE, seen).records
    shipped = look_up(model_class.config_class.model_type).records
    assert [made.entry] == [record.entry for record in shipped if record.name == name and RELEASE in record.releases]


def build(name, **settings):
    """A model on the meta device, and what `save_pretrained` would store of it."""
    from transformers.core_model_loading import revert_weight_conversion

    model_class = getattr(transformers, name)
    with torch.device("meta"):
        model = model_class(model_class.config_class(**settings, architectures=[name]))
    unique = {id(tensor): (key, tensor) for key, tensor in reversed(model.state_dict(keep_vars=True).items())}
    saved = revert_weight_conversion(model, dict(unique.values()))
    weights = {key: zeros(dtypes.FLOAT32, tuple(saved[key].shape)) for key in sorted(saved)}
    return model, Checkpoint(weights, config=model.config.to_dict())


def shapes(checkpoint):
    return {name: tensor.shape for name, tensor in checkpoint.weights.items()}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DeepseekV3ForCausalLM", SMALL | {"first_k_dense_replace": 1, "q_lora_rank": None, "n_routed_experts": 8}),
        ("Gemma3ForCausalLM", SMALL | {"attention_bias": True, "tie_word_embeddings": False}),
        ("GptOssForCausalLM", SMALL | {"num_local_experts": 4}),
        ("BartForConditionalGeneration", {"encoder_layers": 2, "decoder_layers": 3}),
        ("T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu"}),
        ("SwinForImageClassification", {"qkv_bias": False}),
        ("LlavaForConditionalGeneration", TOWERS),
        ("BlipForConditionalGeneration", {"text_config": {"tie_word_embeddings": False}}),
        ("BlipForConditionalGeneration", {"tie_word_embeddings": False}),
    ],
)
def test_a_real_model_fits_in_its_order_and_misses_a_lost_weight(name, settings):
    model, saved = build(name, **settings)
    assert not best_fit(saved.config, shapes(saved)).faults
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    names = [key for key, _ in model.named_parameters()]
    groups = [key for key in names if key in decayed], [key for key in names if key not in decayed]
    assert [order.trainer_groups() for order in parameter_orders(LiveNames(saved).to_live(saved))] == [groups]
    lost = [key for key, shape in shapes(saved).items() if ".1." in key and len(shape) > 1][-1]
    del saved.weights[lost]
    assert best_fit(saved.config, shapes(saved)).missing == [lost]


@pytest.mark.parametrize(("version", "is_known"), [("4.31.0", False), ("4.44.2", True), ("9.0.0", True)])
def test_a_release_before_the_catalogue_has_no_order(version, is_known):
    _, saved = build("LlamaForCausalLM", **SMALL)
    saved.config["transformers_version"] = version
    assert bool(parameter_orders(saved)) == is_known


@pytest.mark.oracle
def test_sizes_that_only_look_wrong_are_no_errors(tmp_path):
    small = {**LLAMA, "pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 1}
    extra_rows = transformers.MllamaTextConfig(**small, cross_attention_layers=[1])
    no_rows = transformers.MobileBertConfig(**small, embedding_size=48, intra_bottleneck_size=16)
    for model in (transformers.MllamaForCausalLM(extra_rows), transformers.MobileBertForMaskedLM(no_rows)):
        model.save_pretrained(tmp_path / model.config.model_type)
        assert validate(tmp_path / model.config.model_type).ok


@given(st.lists(st.lists(st.sampled_from(["0", "12", ".", "a", "expert_", "\0", "#"]), max_size=7).map("".join)))
def test_names_taken_together_have_the_templates_that_each_has_alone(names):
    expected = {template_of(name): [n for n in names if template_of(n) == template_of(name)] for name in names}
    assert by_template(names) == expected
