"""Reading, resharding and exporting Megatron checkpoints, against numpy references and Megatron's own files."""

import json
import resource
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import contents, corpus, run, writable_copy
from support.megatron import (
    LLAMA,
    MOE,
    TRUE_SIZE,
    edit_all,
    hf_folder,
    imported,
    llama_config,
    llama_weights,
    rank_file,
    set_args,
)
from support.torch_files import load_tree

import ckpttool
from ckpttool.adapter import Tensor, from_bytes, from_numpy, tree_json
from ckpttool.formats.megatron.dist_reading import _restore_shape
from ckpttool.formats.megatron.grid import Grid, assign_chunks, chunk_sizes
from ckpttool.formats.megatron.names import Dialect

FORMATS = ("megatron", "megatron-dist")
WEIGHTS = llama_weights(llama_config())


def state_of(path):
    """The tensors, without `step` slots, which the distributed optimizer keeps in its groups."""
    return {key: value for key, value in contents(ckpttool.open(path)).items() if not key.endswith("/step")}


def test_qkv_rows_go_by_query_group_and_gates_by_rank(tmp_path):
    out = imported(tmp_path / "out", {"tp": 2, "pp": 2})
    for tp in range(2):
        tree = load_tree(rank_file(out, f"mp_rank_0{tp}_001"))
        q, k, v = (WEIGHTS[f"model.layers.3.self_attn.{part}_proj.weight"] for part in "qkv")
        group = np.concatenate([q[16 * tp : 16 * tp + 16], k[4 * tp : 4 * tp + 4], v[4 * tp : 4 * tp + 4]])
        np.testing.assert_array_equal(tree["model"]["decoder.layers.1.self_attention.linear_qkv.weight"].numpy(), group)
        halves = [WEIGHTS[f"model.layers.3.mlp.{part}_proj.weight"][10 * tp : 10 * tp + 10] for part in ("gate", "up")]
        fused = np.concatenate(halves)
        np.testing.assert_array_equal(tree["model"]["decoder.layers.1.mlp.linear_fc1.weight"].numpy(), fused)
        # The matrices of two layers come in the order projection, QKV, fc1, fc2.
        np.testing.assert_array_equal(tree["optimizer"]["state"][6]["exp_avg"].numpy(), -fused)


def test_padding_is_recomputed_from_the_true_vocabulary(tmp_path):
    source = hf_folder(tmp_path / "hf")
    for tp, rows in ((1, 256), (2, 256), (4, 512), (1, 256)):
        out = tmp_path / f"{source.name}-{tp}"
        ckpttool.reshard(source, out, to="megatron", tp=tp)
        tree, source = load_tree(rank_file(out)), out
        assert tree["args"].state["padded_vocab_size"] == rows
        assert tree["model"]["output_layer.weight"].shape == (rows // tp, 12)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("tied", [False, True])
def test_a_hugging_face_model_comes_back_with_no_flags(tmp_path, form, tied):
    source = hf_folder(tmp_path / "hf", tie_word_embeddings=tied, model_type="mistral", eos_token_id=7)
    run("reshard", source, tmp_path / "out", "--to", form, "--tp", 2, "--pp", 2, "--vpp", 2, "--check")
    assert (tmp_path / "out" / "latest_checkpointed_iteration.txt").read_text() == "release"
    run("validate", tmp_path / "out", "--strict")
    run("convert", tmp_path / "out", tmp_path / "back", "--to", "hf")
    assert contents(ckpttool.open(tmp_path / "back")) == contents(ckpttool.open(source))
    assert json.loads((tmp_path / "back/config.json").read_text()) == json.loads((source / "config.json").read_text())


def test_the_true_vocabulary_is_asked_for_only_where_it_matters(tmp_path):
    assert "--assume vocab_size=" in run("convert", LLAMA, tmp_path / "hf", "--to", "hf", status=2).err
    assert "--assume vocab_size=" in run("reshard", LLAMA, tmp_path / "one", "--tp", 1, status=2).err
    run("reshard", LLAMA, tmp_path / "stages", "--pp", 2)
    run("reshard", LLAMA, tmp_path / "four", "--tp", 4)
    assert (
        "padding rows"
        in run("convert", LLAMA, tmp_path / "hf", "--to", "hf", "--assume", "vocab_size=60", status=2).err
    )


def test_first_and_last_stages_hold_equal_copies_of_a_tied_embedding(tmp_path):
    source = one = imported(tmp_path / "1", {}, tie_word_embeddings=True)
    assert "output_layer.weight" not in load_tree(rank_file(one))["model"]
    for pp in (2, 4):
        ckpttool.reshard(source, source := tmp_path / str(pp), pp=pp)
        first, *middle, last = (load_tree(rank_file(source, f"mp_rank_00_00{stage}")) for stage in range(pp))
        embedding = first["model"]["embedding.word_embeddings.weight"].numpy()
        np.testing.assert_array_equal(last["model"]["output_layer.weight"].numpy(), embedding)
        head = last["optimizer"]["param_groups"][0]["params"][-1]
        np.testing.assert_array_equal(last["optimizer"]["state"][head]["exp_avg"].numpy(), -embedding)
        assert all(key.startswith("decoder.layers.") for tree in middle for key in tree["model"])
        assert state_of(source) == state_of(one)


def layers_in(run_folder, stage, key):
    """Which of the source's layers a chunk holds, known by their values."""
    model = load_tree(rank_file(run_folder, f"mp_rank_00_00{stage}"))[key]
    weights = llama_weights(llama_config(num_hidden_layers=10))
    layer_of = {weights[f"model.layers.{n}.input_layernorm.weight"].tobytes(): n for n in range(10)}
    return [layer_of[tensor.tobytes()] for name, tensor in model.items() if name.endswith("input_layernorm.weight")]


def test_uneven_stages_are_placed_kept_or_refused(tmp_path):
    out = imported(tmp_path / "out", {"pp": 3, "vpp": 2, "last_stage_layers": 2}, num_hidden_layers=10)
    placed = [[layers_in(out, stage, f"model{chunk}") for chunk in range(2)] for stage in range(3)]
    assert placed == [[[0, 1], [5, 6]], [[2, 3], [7, 8]], [[4], [9]]]
    run("reshard", out, tmp_path / "dist", "--to", "megatron-dist")
    run("reshard", tmp_path / "dist", tmp_path / "kept", "--to", "megatron")
    assert layers_in(tmp_path / "kept", 2, "model1") == [9]
    assert "--last-stage-layers" in run("reshard", out, tmp_path / "no", "--pp", 4, status=2).err
    run("reshard", out, tmp_path / "even", "--pp", 2, "--vpp", 1)
    assert layers_in(tmp_path / "even", 1, "model") == [5, 6, 7, 8, 9]
    assert (
        load_tree(rank_file(tmp_path / "even", "mp_rank_00_000"))["args"].state["decoder_last_pipeline_num_layers"]
        is None
    )


@given(
    st.integers(1, 24), st.integers(2, 4), st.integers(1, 3), st.none() | st.integers(1, 6), st.sampled_from([1, 2, 4])
)
def test_every_tensor_is_dealt_once_for_each_holder(layers, pp, vpp, first, ep):
    args = {"pipeline_model_parallel_size": pp, "virtual_pipeline_model_parallel_size": vpp}
    args |= {"expert_model_parallel_size": ep, "decoder_first_pipeline_num_layers": first}
    try:
        sizes = chunk_sizes(args, layers)
    except ValueError:
        assume(False)
    routers = [f"decoder.layers.{n}.mlp.router.weight" for n in range(layers)]
    experts = [
        f"decoder.layers.{n}.mlp.experts.local_experts.{e}.linear_fc2.weight" for n in range(layers) for e in range(4)
    ]
    held = assign_chunks([*experts, *routers], Grid.of_args(args), sizes, Dialect())
    counts = Counter(name for chunks in held.values() for chunk in chunks for name in chunk.values())
    assert counts == dict.fromkeys(routers, ep) | dict.fromkeys(experts, 1)
    in_turn = [name for chunk in range(vpp) for stage in range(pp) for name in held[stage, 0][chunk].values()]
    assert [name for name in in_turn if "router" in name] == routers


@pytest.mark.parametrize(
    ("args", "layers", "sizes"),
    [
        (
            {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True},
            6,
            [1, 2, 2, 1],
        ),
        ({"pipeline_model_parallel_layout": "Et*3|(tt|)*2,L"}, 7, [3, 2, 2, 0]),
    ],
)
def test_megatrons_other_ways_to_cut_a_pipeline(args, layers, sizes):
    assert chunk_sizes({"pipeline_model_parallel_size": 4, **args}, layers) == sizes


LAYOUTS = [
    {"tp": 1, "pp": 4, "zero": 0},
    {"tp": 4, "pp": 2, "vpp": 2, "zero": 1, "transformer_impl": "transformer_engine"},
    {"tp": 2, "pp": 2, "vpp": 1, "zero": 0, "transformer_impl": "legacy"},
    {"to": "megatron-dist", "tp": 1, "zero": 0},
    {"to": "megatron-dist", "pp": 1, "zero": 1},
    {"to": "megatron", "tp": 2, "transformer_impl": "local"},
]


def test_a_chain_of_layouts_and_dialects_ends_in_megatrons_own_bytes(tmp_path):
    source = LLAMA
    for number, layout in enumerate(LAYOUTS):
        ckpttool.reshard(source, source := tmp_path / str(number), **layout, **TRUE_SIZE)
        assert state_of(source) == state_of(LLAMA)
        assert ckpttool.validate(source).ok
    ours, theirs = (load_tree(rank_file(folder, "mp_rank_01", "distrib_optim.pt"))[0] for folder in (source, LLAMA))
    assert list(ours) == list(theirs)
    for key, expected in next(iter(theirs.values())).items():
        found = next(iter(ours.values()))[key]
        assert found.tobytes() == expected.tobytes() if isinstance(found, Tensor) else found == expected


@pytest.mark.parametrize("ep", [1, 2, 4])
@pytest.mark.parametrize("zero", [0, 1])
def test_experts_are_dealt_to_their_ranks(tmp_path, ep, zero):
    ckpttool.reshard(MOE, tmp_path / "out", to="megatron", tp=2, pp=2, ep=ep, zero=zero, **TRUE_SIZE)
    found = {key: value for key, value in state_of(tmp_path / "out").items() if not key.endswith("/master")}
    assert found == state_of(MOE)
    tree = load_tree(rank_file(tmp_path / "out", "mp_rank_01_001" + f"_00{ep - 1}" * (ep > 1)))
    last = ckpttool.open(MOE)["decoder.layers.1.mlp.experts.local_experts.3.linear_fc2.weight"].numpy()
    key = f"decoder.layers.0.mlp.experts.local_experts.{4 // ep - 1}.linear_fc2.weight"
    np.testing.assert_array_equal(tree["model"][key].numpy(), last[:, 6:])
    assert isinstance(tree["optimizer"], list) == (ep > 1)


def test_transformer_engine_names_order_and_extra_state_are_kept(tmp_path):
    out = imported(tmp_path / "out", {"transformer_impl": "transformer_engine"})
    tree = load_tree(rank_file(out))
    keys = [key.removeprefix("decoder.layers.0.") for key in tree["model"] if ".0." in key and "_extra" not in key]
    assert keys == [
        "self_attention.linear_proj.weight",
        *("self_attention.linear_qkv.layer_norm_weight", "self_attention.linear_qkv.weight"),
        *("mlp.linear_fc1.layer_norm_weight", "mlp.linear_fc1.weight", "mlp.linear_fc2.weight"),
    ]
    assert "step" in tree["optimizer"]["param_groups"][0]
    assert "step" not in tree["optimizer"]["state"][0]
    edit_all(
        out, lambda tree: tree["model"].update({"decoder.layers.3.mlp.linear_fc2._extra_state": from_bytes(b"fp8")})
    )
    run("reshard", out, tmp_path / "two", "--tp", 2, "--pp", 2)
    model = load_tree(rank_file(tmp_path / "two", "mp_rank_01_001"))["model"]
    assert model["decoder.layers.1.mlp.linear_fc2._extra_state"].tobytes() == b"fp8"
    assert model["decoder.layers.1.mlp.linear_fc1.layer_norm_weight"].shape == (12,)


def test_grouped_experts_keep_their_keys(tmp_path):
    source = writable_copy(MOE, tmp_path / "source")
    set_args(source, transformer_impl="transformer_engine", moe_grouped_gemm=True)
    run("reshard", source, tmp_path / "out", "--to", "megatron")
    model = load_tree(rank_file(tmp_path / "out", "mp_rank_00_001"))["model"]
    keys = [
        key.removeprefix("decoder.layers.0.") for key in model if ".0." in key and "mlp" in key and "_extra" not in key
    ]
    grouped = [f"mlp.experts.linear_fc{linear}.weight{expert}" for linear in (1, 2) for expert in (0, 1)]
    assert keys == ["pre_mlp_layernorm.weight", "mlp.router.weight", *grouped]
    assert state_of(tmp_path / "out") == state_of(MOE)


@pytest.mark.parametrize("version", [0, 1.0])
def test_the_oldest_names_and_qkv_orders(tmp_path, version):
    changes = {"num_key_value_heads": 8, "tie_word_embeddings": True}
    out = imported(tmp_path / "out", {"tp": 2, "pp": 2, "transformer_impl": "legacy"}, **changes)
    expected = contents(ckpttool.open(out))

    def aged(key, tensor):
        if "query_key_value.weight" not in key:
            return tensor
        rows = tensor.numpy().reshape(4, 3, 4, 12)
        return from_numpy(rows.transpose((0, 2, 1, 3) if version else (1, 0, 2, 3)).reshape(48, 12))

    def age(tree):
        model = tree["model"]["language_model"]
        model["transformer"] = {
            key.replace("self_attention", "attention").replace("_norm", "_layernorm"): aged(key, value)
            for key, value in model.pop("encoder").items()
        }
        tree["checkpoint_version"] = version
        del tree["optimizer"]

    edit_all(out, age)
    assert "word_embeddings_for_head" in load_tree(rank_file(out, "mp_rank_00_001"))["model"]
    assert contents(ckpttool.open(out)) == {key: value for key, value in expected.items() if key.startswith("model/")}
    run("reshard", out, tmp_path / "new", "--pp", 1)
    assert "final_layernorm.weight" in load_tree(rank_file(tmp_path / "new"))["model"]["language_model"]["encoder"]


@pytest.mark.corpus
def test_a_pre_core_model_is_written_as_megatron_wrote_it(tmp_path):
    source = corpus("megatron/llama_oldmodel_tp2_pp2") / "checkpoint"
    ckpttool.reshard(source, tmp_path / "one", tp=1, pp=1, **TRUE_SIZE)
    ckpttool.reshard(tmp_path / "one", tmp_path / "back", tp=2, pp=2)
    for rank in ("mp_rank_00_000", "mp_rank_01_001"):
        ours, theirs = (load_tree(rank_file(folder, rank)) for folder in (tmp_path / "back", source))
        encoders = [tree["model"]["language_model"]["encoder"] for tree in (ours, theirs)]
        assert list(encoders[0]) == list(encoders[1])
        assert ours["model"]["language_model"].keys() == theirs["model"]["language_model"].keys()
        optimizers = [tree_json.encode(tree["optimizer"], lambda t: t.tobytes().hex()) for tree in (ours, theirs)]
        as_dicts = [{**tree, "state": dict(tree["state"]["items"])} for tree in optimizers]
        assert as_dicts[0] == as_dicts[1]


def test_flattened_shards_are_put_back_in_their_grid():
    whole = np.arange(2 * 6 * 4, dtype=np.float32).reshape(2, 6, 4)
    flattened = [[[whole[layer, row : row + 2].ravel()] for row in (0, 2, 4)] for layer in range(2)]
    np.testing.assert_array_equal(
        _restore_shape(from_numpy(np.array(flattened)), whole.shape, "moment", None).numpy(), whole
    )


def test_files_without_args_are_laid_out_by_their_names(tmp_path):
    for name, layout in (("stages", {"pp": 2, "ep": 1}), ("experts", {"ep": 2})):
        ckpttool.reshard(MOE, tmp_path / name, to="megatron", **layout)
        edit_all(tmp_path / name, lambda tree: tree.pop("args"))
        assert ckpttool.open(tmp_path / name).layout.known().items() >= layout.items()
        assert state_of(tmp_path / name) == state_of(MOE)


@pytest.mark.parametrize("source", [LLAMA, MOE], ids=FORMATS)
def test_the_flat_form_loses_nothing(tmp_path, source):
    checkpoint = ckpttool.open(source)
    ckpttool.reshard(source, tmp_path / "direct")
    run("convert", source, tmp_path / "flat.safetensors", "--with-state")
    ckpttool.reshard(tmp_path / "flat.safetensors", tmp_path / "back", to=checkpoint.format)
    for folder in ("direct", "back"):
        again = ckpttool.open(tmp_path / folder)
        assert contents(again) == contents(checkpoint)
        assert again.layout == checkpoint.layout
        assert [group.settings for group in again.optimizers[0].groups] == [
            group.settings for group in checkpoint.optimizers[0].groups
        ]
        found, expected = (
            tree_json.encode(c.trainer.known(), lambda t: t.tobytes().hex()) for c in (again, checkpoint)
        )
        assert found == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--tp", 3, "--assume", "vocab_size=64"), "4 heads in 2 query groups"),
        (("--pp", 3), "4 layers cannot be shared"),
        (("--vpp", 2), "more than one pipeline stage"),
        (("--ep", 2), "0 experts"),
        (("--dp", 5), "global batch of 12"),
        (("--exclude", "*.2.mlp.linear_fc2.*"), "needs a whole model"),
        (("--rename", "linear_proj=out"), "no place for"),
        (("--pp", 2, "--last-stage-layers", "x"), "positive whole number"),
    ],
)
def test_impossible_requests_are_refused(tmp_path, arguments, message):
    assert message in run("reshard", LLAMA, tmp_path / "out", *arguments, status=2).err
    assert not (tmp_path / "out").exists()


def test_512_rank_files_under_a_limit_of_1024_open_files(tmp_path):
    sizes = {"num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 16, "intermediate_size": 16}
    source = imported(tmp_path / "source", {"make_vocab_size_divisible_by": 1}, **sizes, vocab_size=32)

    def reshard(*arguments):
        subprocess.run(
            [sys.executable, "-m", "ckpttool", "reshard", *map(str, arguments), "--no-sync"],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)),
            check=True,
        )

    reshard(source, tmp_path / "many", "--tp", 16, "--pp", 32, "--zero", 1)
    assert len(list(tmp_path.glob("many/*/mp_rank_*/*.pt"))) == 2 * 512
    reshard(tmp_path / "many", tmp_path / "back", "--tp", 1, "--pp", 1, "--zero", 0)
    assert state_of(tmp_path / "back") == state_of(source)
