"""The rank files of DCP's HuggingFaceStorageWriter are joined, and one of them never passes as a whole model."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from support import run
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

WEIGHTS = {"a.weight": torch.arange(8.0).reshape(4, 2), "b.weight": torch.arange(4.0)}


def save_rank(rank, path):
    pieces = {name: weight.chunk(2)[rank] for name, weight in WEIGHTS.items()}
    offsets = {name: {"saved_offsets": [2 * rank, 0][: piece.ndim]} for name, piece in pieces.items()}
    path.parent.mkdir(exist_ok=True)
    save_file(pieces, path, {"DCP_SHARDING_INFO": json.dumps(offsets), "format": "pt"})
    return path


def assert_converts_whole(source, out, *flags):
    run("convert", source, out, *flags)
    assert all(torch.equal(load_file(out)[name], weight) for name, weight in WEIGHTS.items())
    run("validate", out)


@pytest.mark.parametrize("with_config", [False, True])
def test_rank_files_are_joined_and_one_alone_is_refused(tmp_path, with_config):
    folder = tmp_path / "ranks"
    files = [save_rank(rank, folder / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors") for rank in range(2)]
    if with_config:
        (folder / "config.json").write_text("{}")
    for path in (*files, save_rank(0, tmp_path / "renamed/model.safetensors").parent):
        assert "all ranks in one folder" in run("convert", path, tmp_path / "out.pt", status=2).err
        assert "all ranks in one folder" in run("validate", path, status=2).text
    assert_converts_whole(folder, tmp_path / "joined.safetensors", "--assume", "world_size=2")
    (tmp_path / "whole").mkdir()
    consolidate_safetensors_files(str(folder), str(tmp_path / "whole"), dict.fromkeys(WEIGHTS, 1))
    assert_converts_whole(tmp_path / "whole", tmp_path / "out.safetensors")


@pytest.mark.parametrize("places", [None, {"a.weight": 1, "b.weight": 2}])
def test_a_save_of_one_process_is_whole(tmp_path, places):
    dcp.save(WEIGHTS, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "in"), places))
    assert_converts_whole(tmp_path / "in", tmp_path / "out.safetensors")
    if not places:
        assert_converts_whole(next((tmp_path / "in").glob("*.safetensors")), tmp_path / "file.safetensors")


def test_ranks_that_wrote_over_one_another_are_found_out_by_the_index(tmp_path):
    dcp.save(WEIGHTS, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "in")))
    save_rank(0, next((tmp_path / "in").glob("*.safetensors")))
    assert "24 bytes of the 48" in run("convert", tmp_path / "in", tmp_path / "out.pt", status=2).err


def save_boxes(folder, boxes, whole):
    folder.mkdir(exist_ok=True)
    for rank, (top, bottom, left, right) in enumerate(boxes, 1):
        metadata = {"DCP_SHARDING_INFO": json.dumps({"wte.weight": {"saved_offsets": [top, left]}})}
        piece = whole[top:bottom, left:right].clone()
        save_file({"wte.weight": piece}, folder / f"shard-0000{rank}-model-00001-of-00001.safetensors", metadata)


def test_overlaps_are_compared_and_a_gap_is_an_error(tmp_path):
    whole, boxes = torch.arange(24.0).reshape(6, 4), [(0, 4, 0, 3), (0, 4, 2, 4), (3, 6, 0, 4), (3, 6, 0, 4)]
    save_boxes(tmp_path / "in", boxes, whole)
    run("convert", tmp_path / "in", tmp_path / "out.safetensors", "--assume", "world_size=4")
    assert torch.equal(load_file(tmp_path / "out.safetensors")["wte.weight"], whole)
    save_boxes(tmp_path / "in", boxes[:1], whole + 1)
    assert "replicas-differ" in run("validate", tmp_path / "in", status=1).text
    next((tmp_path / "in").glob("shard-00002-*")).unlink()
    assert "gap" in run("validate", tmp_path / "in", status=1).text


def test_lost_last_ranks_are_found_by_the_config_or_the_world_size(tmp_path):
    whole = torch.arange(24.0).reshape(6, 4)
    save_boxes(tmp_path, [(0, 2, 0, 4)], whole)
    assert "only the first rank" in run("validate", tmp_path, status=2).text
    run("validate", tmp_path, "--assume", "world_size=1")
    save_boxes(tmp_path, [(0, 2, 0, 4), (2, 4, 0, 4)], whole)
    assert "last-rank-assumed" in run("validate", tmp_path).text
    assert "rank-missing" in run("validate", tmp_path, "--assume", "world_size=3", status=1).text
    (tmp_path / "config.json").write_text('{"vocab_size": 6}')
    assert "rank-missing" in run("validate", tmp_path, status=1).text
    save_boxes(tmp_path, [(0, 2, 0, 4), (2, 4, 0, 4), (4, 6, 0, 4)], whole)
    assert "last-rank-assumed" not in run("validate", tmp_path).text


def test_a_write_needs_proof_that_the_last_rank_is_there(tmp_path):
    mlp, source = (
        {"mlp.up_proj.weight": torch.rand(32, 16), "mlp.down_proj.weight": torch.rand(16, 32)},
        tmp_path / "in",
    )
    source.mkdir()
    for rank in range(4):
        offsets = {name: {"saved_offsets": [rank * len(whole) // 4, 0]} for name, whole in mlp.items()}
        pieces = {name: whole.chunk(4)[rank].clone() for name, whole in mlp.items()}
        file = source / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        save_file(pieces, file, {"DCP_SHARDING_INFO": json.dumps(offsets)})
    run("convert", source, tmp_path / "whole.safetensors")
    assert torch.equal(load_file(tmp_path / "whole.safetensors")["mlp.up_proj.weight"], mlp["mlp.up_proj.weight"])
    for lost in (4, 3):
        next(source.glob(f"shard-0000{lost}-*")).unlink()
        assert "world_size" in run("convert", source, tmp_path / "part.safetensors", status=2).text
