"""Each kind of damage to a Megatron checkpoint is named."""

import shutil

import pytest
from support import run, writable_copy
from support.megatron import LLAMA, MOE, edit_all, imported, rank_file, set_args
from support.torch_files import edit_tree

import ckpttool
from ckpttool.adapter import concat, dtypes, from_numpy, full

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def llama(tmp_path):
    return writable_copy(LLAMA, tmp_path / "llama")


def finding(path, code):
    found = [finding for finding in ckpttool.validate(path).findings if finding.code == code]
    assert found, ckpttool.validate(path).findings
    return str(found[0])


@pytest.mark.parametrize("source", [LLAMA, MOE], ids=["megatron", "megatron-dist"])
def test_megatrons_own_files_are_clean(source):
    assert run("validate", source, "--strict", "--json").json["ok"]


def test_a_missing_rank(llama):
    shutil.rmtree(rank_file(llama, "mp_rank_01").parent)
    assert "mp_rank_01 of TP 2" in finding(llama, "rank-missing")


def test_a_rank_left_by_another_layout(llama):
    shutil.copytree(rank_file(llama).parent, llama / "iter_0000003/mp_rank_02")
    assert "mp_rank_02" in finding(llama, "layout-mismatch")


@pytest.mark.parametrize("converted", [False, True])
def test_a_duplicate_rank(llama, converted):
    if converted:
        edit_all(llama, lambda tree: tree.pop("rng_state"))
    shutil.copyfile(rank_file(llama), rank_file(llama, "mp_rank_01"))
    assert "mp_rank_01/model_optim_rng.pt" in finding(llama, "rank-duplicate")


def test_a_duplicate_optimizer_file(llama):
    shutil.copyfile(*(rank_file(llama, rank, "distrib_optim.pt") for rank in ("mp_rank_00", "mp_rank_01")))
    assert "optim/" in finding(llama, "megatron-optimizer-displaced")


def test_ranks_from_different_steps(llama):
    edit_tree(rank_file(llama, "mp_rank_01"), lambda tree: tree.update(iteration=2))
    assert "mp_rank_01/model_optim_rng.pt: it is from iteration 2" in finding(llama, "step-mismatch")


def test_a_cut_off_file(llama):
    path = rank_file(llama, "mp_rank_01", "distrib_optim.pt")
    path.write_bytes(path.read_bytes()[:-2000])
    assert "mp_rank_01/distrib_optim.pt" in finding(llama, "truncated")


def test_a_rank_that_lacks_a_tensor(llama):
    edit_tree(rank_file(llama, "mp_rank_01"), lambda tree: tree["model"].pop("decoder.layers.2.mlp.linear_fc2.weight"))
    assert "decoder.layers.2.mlp.linear_fc2.weight" in finding(llama, "shard-tiling")


def nudged(tree, key):
    values = tree["model"][key].numpy()
    values.flat[5] += 0.25
    tree["model"][key] = from_numpy(values)


def test_replicas_that_differ(tmp_path):
    source = imported(tmp_path / "source", {"tp": 2})
    edit_tree(rank_file(source, "mp_rank_01"), lambda tree: nudged(tree, "decoder.layers.1.pre_mlp_layernorm.weight"))
    message = finding(source, "replicas-differ")
    assert all(part in message for part in ("layers.1.pre_mlp_layernorm", "mp_rank_00 and mp_rank_01", "0.25"))
    assert "--allow-loss" in run("reshard", source, tmp_path / "out", "--tp", 1, status=2).err


def test_tied_copies_that_differ(tmp_path):
    source = imported(tmp_path / "source", {"pp": 2}, tie_word_embeddings=True)
    edit_tree(rank_file(source, "mp_rank_00_001"), lambda tree: nudged(tree, "output_layer.weight"))
    assert "output_layer.weight" in finding(source, "replicas-differ")


def test_displaced_flat_state_stops_only_what_needs_it(tmp_path):
    def displace(tree):
        for buffer in tree[0].values():
            for slot in ("param", "exp_avg", "exp_avg_sq"):
                buffer[slot] = concat([buffer[slot][64:], buffer[slot][:64]])

    run("reshard", LLAMA, llama := tmp_path / "llama", "--tp", 1, "--assume", "vocab_size=64")
    edit_all(llama, lambda tree: tree["args"].state.pop("ckpttool_config"))
    edit_tree(rank_file(llama, name="distrib_optim.pt"), displace)
    assert "--weights-only" in run("reshard", llama, tmp_path / "out", "--pp", 2, status=2).err
    run("reshard", llama, tmp_path / "out", "--pp", 2, "--weights-only")


def test_an_optimizer_that_does_not_fit_gets_no_names(tmp_path):
    source = imported(tmp_path / "source", {"tp": 2})
    edit_all(source, lambda tree: tree["optimizer"]["param_groups"][0]["params"].pop(0))
    assert "has 17 parameters, not 18" in finding(source, "megatron-optimizer-unmatched")
    assert all(name.startswith("#") for name in ckpttool.open(source).optimizers[0].state)
    assert "--weights-only" in run("reshard", source, tmp_path / "out", "--tp", 1, status=2).err
    run("convert", source, tmp_path / "hf", "--to", "hf")


@pytest.mark.parametrize("form", ["megatron", "megatron-dist"])
def test_a_custom_group_with_no_list_of_members_is_not_passed_over(tmp_path, form):
    def add_group(tree):
        groups = tree["optimizer"]["optimizer"]["param_groups"]
        groups.append({**groups[0], "lr": groups[0]["lr"] * 10, "lr_mult": 10.0})

    run("reshard", LLAMA, source := tmp_path / "source", "--to", form)
    edit_all(source, add_group)
    assert "groups 0 and 2" in finding(source, "megatron-optimizer-unmatched")
    assert "--weights-only" in run("reshard", source, tmp_path / "out", "--pp", 2, status=2).err
    run("reshard", source, tmp_path / "out", "--pp", 2, "--weights-only")


def test_missing_optimizer_files(llama, tmp_path):
    rank_file(llama, "mp_rank_01", "distrib_optim.pt").unlink()
    assert "mp_rank_01/distrib_optim.pt" in finding(llama, "file-missing")
    rank_file(llama, "mp_rank_00", "distrib_optim.pt").unlink()
    assert "distrib_optim.pt" in finding(llama, "file-missing")
    assert "distrib_optim.pt" in run("reshard", llama, tmp_path / "out", "--pp", 2, status=2).err
    assert "distrib_optim.pt" in run("convert", llama, tmp_path / "out", "--to", "dcp", status=2).err
    run("convert", llama, tmp_path / "weights.safetensors")


def test_an_unknown_tensor_is_not_joined_by_guessing(llama):
    edit_all(
        llama, lambda tree: tree["model"].update({"decoder.layers.0.adapter.weight": full(dtypes.FLOAT32, (2, 2), 1)})
    )
    assert "decoder.layers.0.adapter.weight" in run("inspect", llama, status=2).err


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (lambda tree: tree.pop("opt_param_scheduler"), "megatron-needs-flag", "opt_param_scheduler"),
        (lambda tree: tree["args"].state.update(consumed_train_samples=0), "megatron-data-position", "36 samples"),
        (lambda tree: tree["args"].state.update(padded_vocab_size=128), "megatron-args-mismatch", "64 rows"),
        (lambda tree: tree["args"].state.update(num_layers=6), "layout-mismatch", "hold 4"),
        (lambda tree: tree["args"].state.update(tensor_model_parallel_size=10**9), "over-limit", "tensor_model"),
        (lambda tree: tree["model"].pop("output_layer.weight"), "malformed", "not tied"),
    ],
)
def test_what_would_stop_or_change_a_resume(llama, change, code, message):
    edit_all(llama, change)
    assert message in finding(llama, code)


def test_the_tracker_file(llama):
    (llama / TRACKER).write_text("10\n")
    assert "iter_0000010" in finding(llama, "unfinished-save")
    assert ckpttool.open(llama).trainer.step == 3
    (llama / TRACKER).write_text("2")
    assert "older than iter_0000003" in finding(llama, "megatron-tracker")
    (llama / TRACKER).unlink()
    assert "missing" in finding(llama, "megatron-tracker")


def test_a_renamed_folder(llama):
    (llama / "iter_0000003").rename(llama / "iter_0000004")
    assert "iteration 3" in finding(llama / "iter_0000004", "step-mismatch")


@pytest.mark.parametrize("name", ["common.pt", "metadata.json", ".metadata", "__1_0.distcp"])
def test_a_missing_file_of_torch_dist(tmp_path, name):
    source = writable_copy(MOE, tmp_path / "source")
    (source / "iter_0000003" / name).unlink()
    assert name in run("validate", source, status=1).out


def test_other_backends_and_expert_degrees_are_refused_by_name(tmp_path):
    source = writable_copy(MOE, tmp_path / "source")
    (source / "iter_0000003/metadata.json").write_text('{"sharded_backend": "zarr"}')
    assert "zarr" in run("inspect", source, status=2).err
    run("reshard", MOE, tmp_path / "ranks", "--to", "megatron")
    set_args(tmp_path / "ranks", expert_tensor_parallel_size=2)
    assert "experts have TP 2" in run("inspect", tmp_path / "ranks", status=2).err


def test_force_replaces_one_checkpoint_and_nothing_else(llama):
    run("reshard", LLAMA, llama, "--pp", 2, "--force")
    assert ckpttool.open(llama).layout.pp == 2
    (llama / "iter_0000003/mp_rank_00_000/notes.txt").write_text("mine")
    assert "notes.txt" in run("reshard", LLAMA, llama, "--force", status=2).err


@pytest.mark.parametrize(
    ("arg", "fact"), [("num_attention_heads", "num_attention_heads"), ("num_query_groups", "num_key_value_heads")]
)
def test_a_head_count_that_the_args_lack_is_asked_for(llama, tmp_path, arg, fact):
    heads = ckpttool.open(llama).config[fact]
    set_args(llama, **{arg: None})
    with pytest.raises(ckpttool.RefusedError, match=f"--assume {fact}="):
        ckpttool.convert(llama, tmp_path / "out", to="megatron-dist")
    ckpttool.convert(llama, tmp_path / "out", to="megatron-dist", assume={fact: heads})
    assert ckpttool.open(tmp_path / "out").native["megatron"]["args"][arg] == heads
