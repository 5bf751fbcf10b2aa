"""Each target gets the names that its loader takes, and buffers are not parameters."""

import pytest
from support import run

import ckpttool
from ckpttool import Checkpoint
from ckpttool.adapter import Group, Optimizer, RefusedError, dtypes, full
from ckpttool.architectures import weight_kinds, with_saved_names

EXPERTS = "model.layers.0.mlp.experts"
APART = [f"{EXPERTS}.{number}.{part}_proj.weight" for number in range(2) for part in ("gate", "up", "down")]
FUSED = [f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"]


def trained(names, untrained=(), **config):
    weights = {name: full(dtypes.FLOAT32, (2, 2), number) for number, name in enumerate([*names, *untrained])}
    state = {name: {"exp_avg": weights[name], "exp_avg_sq": weights[name]} for name in names}
    group = Group(list(names), {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0})
    return Checkpoint(weights, optimizers=[Optimizer("adamw", [group], state, step=1)], config=config)


def written(source, path, **options):
    ckpttool.convert(source, path, sync=False, **options)
    return ckpttool.open(path)


@pytest.mark.parametrize("to", ["dcp", "deepspeed", "torch"])
@pytest.mark.parametrize(
    ("release", "asked", "names"),
    [("5.3.0", None, FUSED), (None, None, FUSED), ("4.57.1", None, APART), ("4.57.1", 5, FUSED), ("5.3.0", 4, APART)],
)
def test_experts_are_stacked_for_the_release(tmp_path, to, release, asked, names):
    source = trained(APART, model_type="qwen3_moe", transformers_version=release)
    output = written(source, tmp_path / "out", to=to, transformers=asked, with_state=True)
    assert list(output.weights) == output.optimizers[0].params == names
    written(source, tmp_path / "flat", to="safetensors", with_state=True)
    differences = ckpttool.diff(tmp_path / "flat", tmp_path / "out").differences
    assert [found for found in differences if found.name.startswith(("model/", "optim/"))] == []


@pytest.mark.parametrize(("made_with", "config_says", "names"), [(4, "5.3.0", APART), (5, "4.57.1", FUSED)])
def test_a_scripts_own_names_count_for_more_than_its_config(tmp_path, made_with, config_says, names):
    source = trained(APART, model_type="qwen3_moe", transformers_version=config_says)
    written(source, tmp_path / "run", to="dcp", transformers=made_with)
    assert list(written(tmp_path / "run", tmp_path / "out", to="deepspeed").weights) == names


def test_a_changed_expert_shows_across_the_two_forms(tmp_path):
    source = trained(APART, model_type="qwen3_moe")
    written(source, tmp_path / "fused", to="dcp")
    source.weights[APART[4]] = full(dtypes.FLOAT32, (2, 2), 9)
    written(source, tmp_path / "apart", to="dcp", transformers=4)
    differences = ckpttool.diff(tmp_path / "fused", tmp_path / "apart").differences
    assert [found.name for found in differences] == [f"model/{APART[4]}"]


def test_a_version_is_not_promised_for_an_unknown_model(tmp_path):
    with pytest.raises(RefusedError, match="experts is not known"):
        written(trained(APART, model_type="my_moe"), tmp_path / "out", to="dcp", transformers=5)


def test_the_catalogue_tells_buffers_under_saved_and_live_names():
    names = [f"model.layers.0.{module}.e_score_correction_bias" for module in ("block_sparse_moe", "mlp")]
    for name in names:
        kinds = weight_kinds(trained(["lm_head.weight"], [name, "model.norm.weight"], model_type="minimax_m2"))
        assert list(kinds.values()) == ["parameter", "buffer", "frozen"]


def test_zero_3_asks_what_an_unknown_untrained_tensor_is(tmp_path):
    source, how = (
        trained(["head.weight"], ["body.weight", "centres"]),
        {"to": "deepspeed", "layout": ckpttool.Layout(zero=3)},
    )
    source.format = "torch"
    with pytest.raises(RefusedError, match="which centres is"):
        written(source, tmp_path / "out", **how)
    assert written(source, tmp_path / "buffer", buffers=["centres"], **how).native["deepspeed"]["buffers"] == [
        "centres"
    ]
    assert written(source, tmp_path / "frozen", frozen=["centres"], **how).native["deepspeed"]["buffers"] == []


def test_inspect_does_not_count_statistics(tmp_path):
    weights = {
        f"bn.{name}": full(dtypes.FLOAT32, (3,), 1) for name in ("weight", "bias", "running_mean", "running_var")
    }
    written(Checkpoint({**weights, "bn.num_batches_tracked": full(dtypes.INT64, (), 1)}), tmp_path / "net.pt")
    assert "6 in 2 tensors, besides 3 buffers" in run("inspect", tmp_path / "net.pt").out


def test_a_tied_weights_state_has_the_name_that_the_model_lists_first(tmp_path):
    source = trained(["lm_head.weight"], model_type="llama", architectures=["LlamaForCausalLM"])
    source.ties = {"model.embed_tokens.weight": "lm_head.weight"}
    assert written(source, tmp_path / "out", to="dcp").optimizers[0].params == ["model.embed_tokens.weight"]
    written(source, tmp_path / "flat", to="safetensors", with_state=True)
    assert ckpttool.diff(tmp_path / "flat", tmp_path / "out").compared == 3


def test_what_transformers_never_saves_is_missed(tmp_path):
    source = trained(["model.shared.weight"], model_type="marian", architectures=["MarianMTModel"])
    with pytest.raises(RefusedError, match="embed_positions"):
        written(source, tmp_path / "out", to="dcp")


def test_rows_that_do_not_divide_are_saved_as_torch_chunks_them():
    live = Checkpoint({"model.layers.0.linear_attn.conv1d.weight": full(dtypes.FLOAT32, (8, 1, 4), 1)})
    live.config = {"model_type": "olmo_hybrid"}
    assert [tensor.shape[0] for tensor in with_saved_names(live).weights.values()] == [3, 3, 2]


def test_a_model_with_no_state_keeps_its_saved_names_in_a_torch_file(tmp_path):
    model = Checkpoint(trained(APART).weights, config={"model_type": "qwen3_moe"})
    assert list(written(model, tmp_path / "model.bin").weights) == APART
    assert list(written(model, tmp_path / "dcp", to="dcp").weights) == FUSED


def test_the_class_may_be_named_in_the_text_config(tmp_path):
    text = {"model_type": "qwen2_vl_text", "architectures": ["Qwen2VLForConditionalGeneration"]}
    source = trained(["model.norm.weight"], model_type="qwen2_vl", transformers_version="4.57.1", text_config=text)
    assert list(written(source, tmp_path / "out", to="dcp").weights) == ["model.language_model.norm.weight"]


def test_dcp_fuses_an_older_models_experts_on_request(tmp_path):
    source = trained(APART, model_type="qwen3_moe", transformers_version="4.57.1")
    assert list(written(source, tmp_path / "out", to="dcp", fuse_experts=True).weights) == FUSED
