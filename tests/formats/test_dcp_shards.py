"""One rank's file from DCP's HuggingFaceStorageWriter never passes as a whole model."""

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


def assert_converts_whole(source, out):
    run("convert", source, out)
    assert all(torch.equal(load_file(out)[name], weight) for name, weight in WEIGHTS.items())
    run("validate", out)


@pytest.mark.parametrize("with_config", [False, True])
def test_rank_files_are_refused_until_they_are_consolidated(tmp_path, with_config):
    folder = tmp_path / "ranks"
    files = [save_rank(rank, folder / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors") for rank in range(2)]
    if with_config:
        (folder / "config.json").write_text("{}")
    for path in (*files, folder, save_rank(0, tmp_path / "renamed/model.safetensors").parent):
        assert "consolidate_safetensors_files" in run("convert", path, tmp_path / "out.pt", status=2).err
        assert "consolidate_safetensors_files" in run("validate", path, status=2).text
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
