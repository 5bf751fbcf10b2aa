import hashlib
import json
import pickle
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FIXTURES, contents, corpus, run, writable_copy
from support.torch_files import load_tree, save_tree

import ckpttool
from ckpttool.adapter import (
    Checkpoint,
    Global,
    Group,
    Instance,
    Layout,
    MemorySource,
    Optimizer,
    Report,
    WriteRequest,
    dtypes,
    from_numpy,
    full,
    stream,
)
from ckpttool.engine.local import LocalFile
from ckpttool.engine.location import locate
from ckpttool.formats.dcp import Dcp, blobs
from ckpttool.formats.dcp.container import Piece, Sharded, by_rows, flatten, read_folder, unflatten, write_folder
from ckpttool.formats.dcp.dtensors import _local_ranges
from ckpttool.formats.dcp.index import Blob, index_bytes, read_index
from ckpttool.formats.torch.container import save

SAMPLES = FIXTURES / "dcp"
TIED = SAMPLES / "fsdp2-tied"
MATRIX = from_numpy(np.arange(24, dtype=np.float32).reshape(6, 4))


def digests(checkpoint):
    return {key: hashlib.sha1(data).hexdigest()[:12] for key, (_, _, data) in contents(checkpoint).items()}


def write(folder, tree, *, planned=True):
    entries, paths = flatten(tree)
    request = WriteRequest("", Layout(), True, Report(), {})
    folder.mkdir(exist_ok=True)
    for file in write_folder(entries, request, paths=paths if planned else None):
        (folder / file.path).write_bytes(b"".join(stream(file.segments)))
    return folder


def findings(path, status):
    return {finding["code"]: finding for finding in run("validate", path, "--json", status=status).json["findings"]}


def rows(*ranges):
    return Sharded(MATRIX.dtype, MATRIX.shape, [Piece(n, (a, 0), MATRIX[a:b]) for n, (a, b) in enumerate(ranges)])


@pytest.mark.parametrize("name", ["fsdp2-tied", "dtensor-files", "dtensor-fsdp2-tp2"])
def test_samples_hold_the_live_runs_tensors(name):
    checkpoint = ckpttool.open(SAMPLES / name)
    assert digests(checkpoint) == json.loads((SAMPLES / "digests.json").read_text())[name]
    assert (checkpoint.trainer.step, checkpoint.trainer.scheduler["last_epoch"]) == (3, 3)
    assert [group.settings["weight_decay"] for group in checkpoint.optimizers[0].groups] == [0.01, 0.0]
    assert not [f for f in findings(SAMPLES / name, 0).values() if f["severity"] != "note"]


def test_a_weight_stored_twice_is_a_tie_and_is_stored_twice_again(tmp_path):
    assert ckpttool.open(TIED).ties == {"lm_head.weight": "model.embed_tokens.weight"}
    run("reshard", TIED, tmp_path / "out", "--dp", 3, "--check")
    assert "model.lm_head.weight" in read_folder(locate(tmp_path / "out")).entries
    assert ckpttool.open(tmp_path / "out").ties == {"lm_head.weight": "model.embed_tokens.weight"}


def test_equal_weights_that_train_apart_are_not_tied(tmp_path):
    names = ["embed.weight", "head.weight"]
    optimizer = {"state": {n: {"momentum_buffer": MATRIX} for n in names}, "param_groups": [{"params": names}]}
    write(tmp_path, {"model": dict.fromkeys(names, MATRIX), "optim": optimizer})
    assert list(ckpttool.open(tmp_path).weights) == names


def test_the_mesh_is_given_only_where_the_chunks_show_it():
    assert ckpttool.open(TIED).layout == Layout(2, 1, 1)
    assert ckpttool.open(SAMPLES / "dtensor-fsdp2-tp2").layout == Layout()


def test_each_ranks_generator_is_kept_and_its_loss_reported(tmp_path):
    states = ckpttool.open(SAMPLES / "dtensor-files").trainer.rng
    assert len({state["extra_state.rng"].tobytes() for state in states}) == 2
    assert "RNG state of every rank but the first" in run("reshard", SAMPLES / "dtensor-files", tmp_path / "o").text


def test_sharded_tensors_are_joined():
    checkpoint = ckpttool.open(SAMPLES / "sharded-tensor")
    assert checkpoint["fc.weight"].numpy().tolist() == np.arange(20.0).reshape(5, 4).tolist()
    assert [label for label, _ in checkpoint.replicas[0].copies] == ["rank 0", "rank 1"]


@pytest.mark.parametrize(
    ("sample", "file", "code", "words"),
    [
        ("fsdp2-tied", ".metadata", "file-missing", "hidden"),
        ("fsdp2-tied", "__1_0.distcp", "rank-missing", "of rank 1"),
        ("dtensor-fsdp2-tp2", "rank3.pt", "rank-missing", "rank 3 of 4"),
        ("dtensor-files", "optim_world_size_2_rank_0.pt", "rank-missing", "rank 0 of 2"),
        ("sharded-tensor", "rank1.pt", "shard-tiling", "[3:5, :]"),
    ],
)
def test_a_missing_file_is_named(tmp_path, sample, file, code, words):
    folder = writable_copy(SAMPLES / sample, tmp_path / "in")
    (folder / file).unlink()
    assert words in str(findings(folder, 1)[code])
    run("convert", folder, tmp_path / "out.safetensors", "--with-state", status=2)


def test_a_rank_file_copied_over_another_is_an_error(tmp_path):
    folder = writable_copy(SAMPLES / "dtensor-fsdp2-tp2", tmp_path / "in")
    (folder / "rank3.pt").write_bytes((folder / "rank1.pt").read_bytes())
    assert "gap" in findings(folder, 1)["shard-tiling"]["message"]


@pytest.mark.parametrize(
    ("ranges", "words"), [([(0, 2), (3, 6)], "covers [2:3, :]"), ([(0, 4), (3, 6)], "overlap at [3:4")]
)
def test_gaps_and_overlaps_say_where(tmp_path, ranges, words):
    finding = findings(write(tmp_path, {"model": {"weight": rows(*ranges)}}), 1)["shard-tiling"]
    assert words in finding["message"]
    assert finding["tensor"] == "model.weight"


@pytest.mark.parametrize("place", ["data", "pickle", "directory"])
def test_damage_is_found_in_a_blob_that_is_only_compared_with_its_like(tmp_path, place):
    file = write(tmp_path, {"model": {"weight": rows((0, 2), (2, 4), (4, 6))}}) / "__2_0.distcp"
    data = bytearray(file.read_bytes())
    marks = {"data": MATRIX[4:].tobytes(), "pickle": b"FloatStorage", "directory": b"PK\x01\x02"}
    data[data.index(marks[place])] ^= 1
    file.write_bytes(data)
    (finding,) = (f for f in findings(tmp_path, 1).values() if f["severity"] == "error")
    assert finding["file"] == str(file)
    assert finding["tensor"].endswith("weight")


def test_a_rank_file_from_an_earlier_step_is_an_error(tmp_path):
    def save(folder, step):
        scalar = full(dtypes.FLOAT32, (), step)
        state = {f"w{n}": {"step": Sharded(scalar.dtype, (), [Piece(n % 3, (), scalar)])} for n in range(6)}
        model = {name: by_rows(MATRIX, 3) for name in state}
        return write(folder, {"model": model, "optim": {"state": state, "param_groups": [{"params": list(state)}]}})

    old, new = save(tmp_path / "old", 10), save(tmp_path / "new", 20)
    (new / "__1_0.distcp").write_bytes((old / "__1_0.distcp").read_bytes())
    assert "step 10 on rank 1" in findings(new, 1)["step-mismatch"]["message"]
    assert "__1_0.distcp" in run("convert", new, tmp_path / "out.safetensors", status=2).err


def test_a_file_left_by_a_larger_world_is_a_warning(tmp_path):
    folder = writable_copy(TIED, tmp_path / "in")
    (folder / "__2_0.distcp").write_bytes(b"left over")
    assert findings(folder, 0)["dcp-stray-file"]["severity"] == "warning"
    assert ckpttool.open(folder).layout.dp == 2


@pytest.mark.parametrize(
    ("blob", "words"),
    [
        (Blob("../other", 0, 10, (0, 0), (6, 4)), "leads outside"),
        (Blob("__0_0.distcp", 0, 1 << 50, (0, 0), (6, 4)), "cut short"),
        (Blob("__0_0.distcp", 0, 0, (0, 0), (6, 4)), "SAFETENSORS"),
        (Blob("__0_0.distcp", 7, 500, (0, 0), (6, 4)), "model.weight"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, blob, words):
    folder = write(tmp_path / "in", {"model": {"weight": MATRIX}})
    index = read_index(locate(folder / ".metadata"))
    index.entries["model.weight"].blobs[:] = [blob]
    (folder / ".metadata").write_bytes(index_bytes(index.entries.items(), index.paths, {}))
    assert words in run("inspect", folder, status=2).err


def test_a_hostile_index_is_not_run(tmp_path):
    folder = writable_copy(TIED, tmp_path / "in")
    (folder / ".metadata").write_bytes(pickle.dumps(eval))
    assert "unsafe-pickle" in findings(folder, 1)


def test_without_planner_data_the_keys_give_the_nesting(tmp_path):
    checkpoint = ckpttool.open(write(tmp_path, read_folder(locate(TIED)).tree(), planned=False))
    assert contents(checkpoint) == contents(ckpttool.open(TIED))
    assert (checkpoint.trainer.step, checkpoint.trainer.scheduler["last_epoch"]) == (3, 3)


@pytest.mark.parametrize("middle", ["middle.pt", "middle.safetensors"])
def test_there_and_back_keeps_every_key_and_value(tmp_path, middle):
    tree = read_folder(locate(TIED)).tree()
    source = write(tmp_path / "in", {"app": {**tree, "loader": {"workers": [{"index": 7, "order": (3, 1)}]}}})
    run("convert", source, tmp_path / middle, "--with-state")
    run("convert", tmp_path / middle, tmp_path / "out", "--to", "dcp")
    before, after = (
        {key: value.tobytes() if hasattr(value, "tobytes") else value for key, value in folder.entries.items()}
        for folder in (read_folder(locate(source)), read_folder(locate(tmp_path / "out")))
    )
    assert after == before


def test_reshard_cuts_as_fsdp_over_tensor_parallelism_and_stages(tmp_path):
    layers = {f"model.layers.{n}.mlp.{name}.weight": MATRIX for n in range(2) for name in ("up_proj", "down_proj")}
    source = write(tmp_path / "in", {"model": layers})
    run("reshard", source, tmp_path / "out", "--dp", 2, "--tp", 2, "--pp", 2, "--rules", "llama")
    pieces = read_folder(locate(tmp_path / "out")).pieces
    found = {key: [(piece.rank, piece.offsets) for piece in pieces[f"model.{key}"]] for key in layers}
    assert found["model.layers.0.mlp.up_proj.weight"] == [(0, (0, 0)), (1, (3, 0)), (2, (2, 0)), (3, (5, 0))]
    assert found["model.layers.1.mlp.down_proj.weight"] == [(4, (0, 0)), (5, (0, 2)), (6, (3, 0)), (7, (3, 2))]
    assert ckpttool.open(tmp_path / "out").layout == Layout(2, 2, 2)


def test_nest_moves_keys_and_refuses_unknown_ones(tmp_path):
    run("convert", TIED, tmp_path / "out", "--to", "dcp", "--nest", "model=", "--nest", "optimizer=app.optim")
    assert {"lm_head.weight", "app.optim.param_groups.0.lr"} <= read_folder(locate(tmp_path / "out")).entries.keys()
    assert contents(ckpttool.open(tmp_path / "out")) == contents(ckpttool.open(TIED))
    assert "optimizer" in run("convert", TIED, tmp_path / "o", "--to", "dcp", "--nest", "optim=x", status=2).err


@pytest.mark.parametrize("style", ["flat", "indices"])
def test_every_style_of_optimizer_keys_reads_back(tmp_path, style):
    run("convert", TIED, tmp_path / "out", "--to", "dcp", "--optimizer-keys", style)
    before, after = ckpttool.open(TIED), ckpttool.open(tmp_path / "out")
    assert contents(after) == contents(before)
    assert after.optimizers[0].groups == before.optimizers[0].groups


def test_the_checkpoints_counters_win_over_the_stored_ones(tmp_path):
    checkpoint = ckpttool.open(TIED)
    checkpoint.trainer.step, checkpoint.trainer.scheduler = 5, {**checkpoint.trainer.scheduler, "last_epoch": 5}
    for file in Dcp().lay_out(checkpoint, WriteRequest("", Layout(), True, Report(), {})):
        (tmp_path / file.path).write_bytes(b"".join(stream(file.segments)))
    entries = read_folder(locate(tmp_path)).entries
    assert (entries["step"], entries["scheduler.last_epoch"], entries["scheduler.milestones.4"]) == (5, 5, 1)


def test_experts_are_fused_on_request(tmp_path):
    names = [f"layers.0.mlp.experts.{n}.{part}_proj.weight" for n in range(2) for part in ("gate", "up", "down")]
    source = write(tmp_path / "in", {"model": {name: full(dtypes.FLOAT32, (3, 2), n) for n, name in enumerate(names)}})
    run("convert", source, tmp_path / "out", "--to", "dcp", "--transformers", "5", "--assume", "model_type=olmoe")
    fused = read_folder(locate(tmp_path / "out")).entries["model.layers.0.mlp.experts.gate_up_proj"]
    assert fused.numpy()[:, ::3, 0].tolist() == [[0, 1], [3, 4]]


def test_empty_dicts_come_back_though_dcp_has_no_key_for_them(tmp_path):
    loops = {"fit_loop": {"state_dict": {}, "done": 3}, "test_loop": {"state_dict": {}}}
    save_tree({"state_dict": {"weight": MATRIX}, "loops": loops}, tmp_path / "in.ckpt")
    ckpttool.convert(tmp_path / "in.ckpt", tmp_path / "dcp", to="dcp")
    ckpttool.convert(tmp_path / "dcp", tmp_path / "out.ckpt")
    assert list(read_folder(locate(tmp_path / "dcp")).entries) == ["state_dict.weight", "loops.fit_loop.done"]
    assert load_tree(tmp_path / "out.ckpt")["loops"] == loops


def test_master_weights_become_the_weights(tmp_path):
    master = full(dtypes.FLOAT32, (2, 3), 1.001)
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0}
    optimizer = Optimizer("sgd", [Group(["w"], settings)], {"w": {"master": master, "momentum_buffer": master}})
    source = Checkpoint({"w": full(dtypes.BFLOAT16, (2, 3), 1)}, optimizers=[optimizer])
    ckpttool.convert(source, tmp_path / "out", to="dcp")
    written = ckpttool.open(tmp_path / "out")
    assert written["w"].tobytes() == master.tobytes()
    assert list(written.optimizers[0].state["w"]) == ["momentum_buffer"]


def test_a_run_folder_means_its_newest_complete_save(tmp_path):
    for step in (900, 1000, 1100):
        write(tmp_path / f"step-{step}", {"model": {"weight": MATRIX}, "step": step})
    (tmp_path / "step-1100" / ".metadata").unlink()
    assert ckpttool.open(tmp_path).trainer.step == 1000
    assert ".metadata" in findings(tmp_path, 1)["unfinished-save"]["message"]


def test_the_folders_inside_a_trainers_checkpoint_are_no_run(tmp_path):
    write(tmp_path / "optimizer_0", {"step": 1})
    assert Dcp().saves(locate(tmp_path)) == []


def test_like_blobs_are_parsed_once_and_read_together(tmp_path, monkeypatch):
    tall = from_numpy(np.arange(4000, dtype=np.float32).reshape(1000, 4))
    write(
        tmp_path, {"weight": Sharded(tall.dtype, tall.shape, [Piece(0, (n, 0), tall[n : n + 1]) for n in range(1000)])}
    )
    calls, read_into, load = [], LocalFile.read_into, blobs.load
    monkeypatch.setattr(LocalFile, "read_into", lambda *arguments: calls.append("read") or read_into(*arguments))
    monkeypatch.setattr(blobs, "load", lambda *arguments: calls.append("parse") or load(*arguments))
    folder = read_folder(locate(tmp_path))
    assert calls.count("parse") == 1
    assert calls.count("read") < 10
    assert [checksum.crc32 for checksum in folder.checksums] == [zlib.crc32(row) for row in tall.numpy()]


def test_blobs_on_slow_storage_cost_one_request_each(tmp_path):
    class Remote(MemorySource):
        max_gap, requests = 1 << 17, 0

        def read_into(self, offset, buffer):
            self.requests += 1
            super().read_into(offset, buffer)

    wide = {f"w{n}": full(dtypes.FLOAT32, (1 << 16,), n) for n in range(20)}
    entries = read_index(locate(write(tmp_path, wide) / ".metadata")).entries
    source = Remote((tmp_path / "__0_0.distcp").read_bytes())
    wanted = [blobs.BlobRequest(key, entry.dtype, entry.blobs[0]) for key, entry in entries.items()]
    found = list(blobs.BlobReader().read(source, wanted))
    assert source.requests <= 22
    assert [tensor[-1].numpy() for _, tensor in found] == list(range(20))


def test_nesting_is_the_inverse_of_flattening():
    tree = {"a.b": {"c": [MATRIX, {"d": (1, 2)}], "e": [1, [2]]}, "f": Instance(None)}
    entries, paths = flatten(tree)
    assert list(entries) == ["a.b.c.0", "a.b.c.1.d", "a.b.e", "f"]
    assert unflatten(entries, paths) == tree


@given(st.integers(0, 40), st.integers(1, 4), st.integers(1, 4), st.integers(1, 4))
def test_placements_deal_out_every_index_once(length, dp, tp, stripes):
    held = [_local_ranges(length, [(0, stripes), (1, 1)], (dp, tp), (d, t)) for t in range(tp) for d in range(dp)]
    indices = [index for runs in held for part in runs for index in part]
    assert (indices if stripes == tp else sorted(indices)) == list(range(length))


@pytest.mark.corpus
@pytest.mark.parametrize("case", ["ddp2-raw-optim", "fsdp2-ws2-rank-metadata", "pp2-flat-optim", "fsdp2-ws3-uneven"])
def test_reshard_keeps_the_keys_that_the_script_asks_for(tmp_path, case):
    source = corpus(f"dcp/{case}") / "checkpoint"
    run("reshard", source, tmp_path / "out", "--dp", 5)
    assert read_folder(locate(tmp_path / "out")).paths == read_folder(locate(source)).paths
    assert contents(ckpttool.open(tmp_path / "out")) == contents(ckpttool.open(source))
    assert next(iter(ckpttool.open(source).optimizers[0].state)) in ("tok_embeddings.weight", "logit_affine")


def test_missing_settings_are_given_by_the_keys_that_other_writers_take(tmp_path):
    optimizer = Optimizer("adamw", [Group(["w"], {})], {"w": {"exp_avg": MATRIX, "exp_avg_sq": MATRIX}}, step=3)
    source = Checkpoint({"w": MATRIX}, optimizers=[optimizer], config={"eps": 0.5})
    with pytest.raises(ckpttool.RefusedError, match="adam_beta1, adam_beta2, adam_epsilon"):
        ckpttool.convert(source, tmp_path / "bare", to="dcp")
    facts = {"learning_rate": 0.1, "weight_decay": 0, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-6}
    ckpttool.convert(source, tmp_path / "out", to="dcp", assume=facts)
    settings = ckpttool.open(tmp_path / "out").optimizers[0].groups[0].settings
    assert [settings[key] for key in ("lr", "weight_decay", "betas", "eps")] == [0.1, 0, (0.8, 0.9), 1e-6]
    with pytest.raises(ckpttool.adapter.UsageError, match="learning_rate"):
        ckpttool.convert(source, tmp_path / "bad", to="dcp", assume={"learning_rate": "fast"})


def test_an_untied_head_that_equals_the_embedding_stays_untied(tmp_path):
    weights = {name: from_numpy(MATRIX.numpy()) for name in ("embed_tokens.weight", "lm_head.weight")}
    ckpttool.convert(Checkpoint(weights), tmp_path / "ours", to="dcp")
    assert not ckpttool.open(tmp_path / "ours").ties
    theirs = write(tmp_path / "theirs", {"model": weights})
    assert ckpttool.open(theirs).ties
    assert not ckpttool.open(theirs, assume={"tie_word_embeddings": False}).ties
    (theirs / "config.json").write_text('{"tie_word_embeddings": false}')
    assert not ckpttool.open(theirs).ties


def test_resharding_does_not_make_an_unordered_state_dict_name_the_indices(tmp_path):
    weights = {"a.weight": full(dtypes.FLOAT32, (2, 2), 1), "b.weight": full(dtypes.FLOAT32, (2, 2), 2)}
    state = {f"#{index}": {"momentum_buffer": full(dtypes.FLOAT32, (2, 2), 2 - index)} for index in range(2)}
    optimizer = Optimizer("sgd", [Group(list(state), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0})], state)
    ckpttool.convert(Checkpoint(weights, optimizers=[optimizer]), tmp_path / "in", to="dcp")
    (tmp_path / "order").write_text("b.weight a.weight")
    run("reshard", tmp_path / "in", tmp_path / "out", "--dp", "2", "--param-order", tmp_path / "order")
    assert ckpttool.open(tmp_path / "out").optimizers[0].params == ["b.weight", "a.weight"]


def test_rank_files_that_differ_after_the_rank_stay_apart(tmp_path):
    optimizer = {"state": {"fc.weight": {"exp_avg": MATRIX}}, "param_groups": [{"params": ["fc.weight"]}]}
    for rank in range(2):
        save_tree({"fc.weight": MATRIX}, tmp_path / f"rank_{rank}_model.pt")
        save_tree(optimizer, tmp_path / f"rank_{rank}_optim.pt")
    assert list(ckpttool.open(tmp_path, source_format="dcp").tensors()) == [
        "model/fc.weight",
        "optim/fc.weight/exp_avg",
    ]


@pytest.mark.parametrize("ranks", [[0], [2], [1, 2, 3]])
def test_an_unknown_call_is_reported_once_whichever_ranks_have_it(tmp_path, ranks):
    folder = writable_copy(SAMPLES / "dtensor-fsdp2-tp2", tmp_path / "in")
    request = WriteRequest("", Layout(), True, Report(), {"keep_calls": True})
    for file in (folder / f"rank{rank}.pt" for rank in ranks):
        tree = {**load_tree(file), "hook": Instance(Global("my_library", "run"), ("text",))}
        file.write_bytes(b"".join(stream(save(tree, request))))
    (finding,) = [finding for finding in ckpttool.validate(folder).findings if finding.code == "unknown-call"]
    assert finding.file.endswith(f"rank{ranks[0]}.pt")
