"""AutoTP and MoE checkpoints, without DeepSpeed."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FIXTURES, contents, run, writable_copy

import ckpttool
from ckpttool.adapter import from_numpy
from ckpttool.formats.deepspeed import affine, moe

AUTOTP, MOE, AUTOEP = (
    FIXTURES / "deepspeed" / name / "checkpoint"
    for name in ("autotp_qwen2_zero1_tp2", "moe_zero2_ep2", "autoep_mixtral_zero0_ep2")
)
QWEN, MIXTRAL = (["--config", sample.parent / "config.json"] for sample in (AUTOTP, AUTOEP))
TAG = "global_step3"


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(sum), st.integers(0, 2))
def test_a_map_survives_its_stored_form_and_joins_what_it_cut(sizes, axis):
    shape = tuple(sum(sizes) if n == axis else n + 1 for n in range(3))
    whole, cut = np.arange(np.prod(shape)).reshape(shape), affine.along(shape, axis, sizes)
    info = {"affine_map": {"params": {affine.pattern_of("a.b"): cut.to_tree()}}}
    assert affine.read_map(info, "a.b", len(sizes), None) == cut
    shards = [cut.shard(from_numpy(whole), rank, "a.b") for rank in range(len(sizes))]
    assert [shard.shape[axis] for shard in shards] == sizes
    assert np.array_equal(cut.join(shards, "a.b", [], sizes).numpy(), whole)


@pytest.mark.parametrize("change", [{"scale": 0.5}, {"source": [0, [1, 2]]}, {"other": 1}])
def test_a_piece_that_is_no_plain_box_is_refused(change):
    tree = affine.along((4, 2), 0, [2, 2]).to_tree()
    tree["ranks"][0]["pieces"][0] |= change
    with pytest.raises(ckpttool.UnsupportedError, match="plain box"):
        affine.read_map({"affine_map": {"params": {"^w$": tree}}}, "w", 2, None)


@pytest.mark.parametrize(
    ("source", "there", "back"),
    [
        (AUTOTP, ["--tp", 3, "--dp", 2, "--zero", 0, *QWEN], ["--tp", 2, "--dp", 1, "--zero", 1]),
        (AUTOTP, ["--tp", 1, "--zero", 3], ["--tp", 2, "--zero", 1, *QWEN]),
        (MOE, ["--ep", 4, "--dp", 8, "--zero", 1], ["--ep", 2, "--dp", 2, "--zero", 2]),
        (MOE, ["--ep", 1, "--dp", 3, "--zero", 0], ["--ep", 2, "--dp", 2, "--zero", 2]),
        (AUTOEP, ["--ep", 1, *MIXTRAL], ["--ep", 2]),
    ],
)
def test_there_and_back(source, there, back, tmp_path):
    run("reshard", source, tmp_path / "there", *there, "--check")
    run("reshard", tmp_path / "there", tmp_path / "back", *back)
    before, after = ckpttool.open(source), ckpttool.open(tmp_path / "back")
    assert contents(after) == contents(before)
    assert (after.layout, after.optimizers[0].groups) == (before.layout, before.optimizers[0].groups)
    assert after.trainer.samples == before.trainer.samples == 36


def test_large_groups_of_experts_are_cut_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(moe, "MAX_GROUP_SIZE", 180)
    run("reshard", MOE, tmp_path / "one", "--ep", 1)
    written = ckpttool.open(tmp_path / "one")
    assert [group.settings["name"] for group in written.optimizers[0].groups] == ["dense", "ep_size_1", "ep_size_1"]
    assert len(written.trainer.scheduler["base_lrs"]) == 3
    run("reshard", tmp_path / "one", tmp_path / "back", "--ep", 2)
    assert ckpttool.diff(MOE, tmp_path / "back").identical
    monkeypatch.setattr(moe, "MAX_GROUP_SIZE", 1000)
    assert "Keep --ep 1" in run("reshard", tmp_path / "one", tmp_path / "out", "--ep", 2, status=2).err


@pytest.mark.parametrize(
    ("source", "flags", "said"),
    [
        (AUTOTP, ["--tp", 3], "num_key_value_heads"),
        (AUTOTP, ["--tp", 4, *QWEN], "at most the number of key/value heads"),
        (AUTOTP, ["--tp", 3, "--assume", "num_key_value_heads=2"], "does not give its 2 shards"),
        (AUTOTP, ["--zero", 3], "stages 0 to 2"),
        (AUTOTP, ["--ep", 2], "experts' files"),
        (MOE, ["--ep", 3, "--dp", 3], "4 experts do not divide"),
        (MOE, ["--ep", 4], "Pass --dp 4"),
        (MOE, ["--tp", 2], "AutoTP"),
        (AUTOEP, ["--zero", 1], "groups of their own"),
        (FIXTURES / "deepspeed/zero2_gpt2_fp32_dp4/checkpoint", ["--tp", 2, "--assume", "model_type=gpt2"], "gpt2"),
    ],
)
def test_what_cannot_be_proved_is_refused(source, flags, said, tmp_path):
    assert said in run("reshard", source, tmp_path / "out", *flags, status=2).err


def test_another_formats_tp_is_not_taken_for_autotp(tmp_path):
    run("reshard", AUTOTP, tmp_path / "dcp", "--to", "dcp", *QWEN)
    assert ckpttool.open(tmp_path / "dcp").layout.tp == 2
    run("reshard", tmp_path / "dcp", tmp_path / "out", "--to", "deepspeed", "--dp", 2)
    assert ckpttool.open(tmp_path / "out").layout.tp == 1


@pytest.mark.parametrize("source", [AUTOTP, MOE, AUTOEP])
def test_every_file_is_needed(source, tmp_path):
    tag = writable_copy(source, tmp_path / "in") / TAG
    for file in sorted(tag.iterdir()):
        file.rename(tmp_path / "aside")
        assert not ckpttool.validate(tag).ok, file.name
        (tmp_path / "aside").rename(file)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (AUTOTP, "mp_rank_0{}_model_states.pt"),
        (AUTOTP, "zero_pp_rank_0_mp_rank_0{}_optim_states.pt"),
        (MOE, "layer_0_expert_{}_mp_rank_00_model_states.pt"),
        (MOE, "layer_{}_expert_1_mp_rank_00_model_states.pt"),
        (MOE, "zero_pp_rank_{}_mp_rank_00_optim_states.pt"),
        (AUTOEP, "layer_0_expert_{}_mp_rank_00_model_states.pt"),
        (AUTOEP, "expp_rank_{}_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_file_in_anothers_place_is_an_error(source, name, tmp_path):
    tag = writable_copy(source, tmp_path / "in") / TAG
    shutil.copy(tag / name.format(0), tag / name.format(1))
    assert not ckpttool.validate(tag).ok


@pytest.mark.parametrize(("source", "config", "lost"), [(AUTOTP, QWEN, "zero_pp*"), (AUTOEP, MIXTRAL, "expp*")])
def test_the_model_exports_without_the_optimizers_files(source, config, lost, tmp_path):
    for file in (writable_copy(source, tmp_path / "in") / TAG).glob(lost):
        file.unlink()
    run("convert", source, tmp_path / "whole", "--to", "hf", *config)
    run("convert", tmp_path / "in", tmp_path / "torn", "--to", "hf", *config)
    assert ckpttool.diff(tmp_path / "whole", tmp_path / "torn").identical
