"""Damaged, incomplete and ambiguous BigDL files."""

import shutil

import numpy as np
import pytest
from support import codes, contents, run, writable_copy
from support.bigdl import DISTRI, GRAPH, SAMPLES, SGD, sidecar

import ckpttool
from ckpttool.adapter import (
    DamagedError,
    MemorySource,
    stream,
)
from ckpttool.formats.bigdl import checksums, java, protobuf
from ckpttool.formats.bigdl.java_writer import serialize


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


def test_an_altered_byte_is_refused_with_its_offset_in_a_source_and_a_template(tmp_path):
    copy = writable_copy(SGD, tmp_path / "run")
    offset = next(ckpttool.open(SGD)["fc1.weight"].views()).offset + 3
    flip(copy / "model.7", offset)
    complaint = f"model.7: the 512 bytes at offset {offset // 512 * 512:,}"
    assert complaint in run("convert", copy, tmp_path / "out.safetensors", status=2).err
    assert complaint in run("convert", SGD, tmp_path / "out", "--to", "bigdl", "--template", copy, status=2).err
    (copy / ".model.7.crc").unlink()
    assert not codes(copy, "error")


def test_the_md5_is_checked(tmp_path):
    copy = writable_copy(GRAPH, tmp_path / "saved")
    (copy / ".model.bin.crc").unlink()
    flip(copy / "model.bin", 100)
    assert "MD5" in run("convert", copy, tmp_path / "out.safetensors", status=2).err
    assert "MD5" in run("convert", GRAPH, tmp_path / "out", "--to", "bigdl", "--template", copy, status=2).err


@pytest.mark.parametrize("size", [1, 511, 512, 513, 512 * 37, (3 << 20) + 7])
def test_sidecars_of_any_size(size):
    data = np.random.default_rng(size).bytes(size)
    assert b"".join(stream(checksums.sidecar_of([data[:100], data[100:]]))) == sidecar(data)
    checksums.require_intact(MemorySource(data), MemorySource(sidecar(data)))
    with pytest.raises(DamagedError, match=f"offset {(size - 1) // 512 * 512:,} "):
        checksums.require_intact(MemorySource(data[:-1] + bytes([data[-1] ^ 1])), MemorySource(sidecar(data)))


def test_every_cut_is_refused_with_an_offset():
    for file, parse in (
        (SGD / "model.7", java.parse),
        (GRAPH / "model.bin", protobuf.weight_arrays),
        (SAMPLES / "temporal/model.bigdl", protobuf.parse),
    ):
        data = file.read_bytes()
        for stop in range(4, len(data) - 40, 29):
            with pytest.raises(DamagedError, match=r"file: .*offset \d"):
                parse(MemorySource(data[:stop], "file"))


def test_nesting_does_not_use_pythons_stack():
    link = java.JavaClass("Link", 1, java.SERIALIZABLE, [("L", "next", "LLink;")])
    link.lineage = [link]
    head = b"".join(stream(serialize(java.JavaObject(link, next=None))))[:-1]
    found, depth = java.parse(MemorySource(head + b"\x73\x71\x00\x7e\x00\x00" * 5000 + b"\x70")), 0
    while found := found.fields["next"]:
        depth += 1
    assert depth == 5000


def test_files_are_told_apart_by_content(tmp_path):
    for source, encoding in ((SGD / "model.7", "Java serialization"), (SAMPLES / "lstm/model.bigdl", "protobuf")):
        assert ckpttool.open(shutil.copyfile(source, tmp_path / "file.pt")).details["encoding"] == encoding
    assert ckpttool.open(SGD / "state.7").trainer.step == 6
    lone = shutil.copyfile(SGD / "state.7", tmp_path / "state.7")
    assert "trainer state, not a model" in run("inspect", lone, status=2).err


def test_incomplete_and_mixed_snapshots(tmp_path):
    folder = next(writable_copy(DISTRI, tmp_path / "run").iterdir())
    (folder / "optimMethod-head.4").unlink()
    assert "bigdl-no-partner" in codes(folder / "model.4", "warning")
    (folder / "optimMethod-body.4").unlink()
    assert ckpttool.open(tmp_path / "run").trainer.step == 1
    shutil.copyfile(folder / "optimMethod-head.2", folder / "optimMethod-head.4")
    assert codes(folder / "model.4", "error") == {"step-mismatch"}


def test_the_user_picks_among_weight_files_that_all_fit(tmp_path):
    shutil.copyfile(GRAPH / "model.bigdl", tmp_path / "net.bigdl")
    for name in ("epoch1.bin", "epoch2.bin"):
        shutil.copyfile(GRAPH / "model.bin", tmp_path / name)
    assert "--bigdl-weights" in run("inspect", tmp_path / "net.bigdl", status=2).err
    assert contents(ckpttool.open(tmp_path / "net.bigdl", bigdl_weights="epoch2.bin")) == contents(ckpttool.open(GRAPH))
