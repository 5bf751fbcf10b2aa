"""The names that programs may rely on. One may be added here, on purpose, but never taken away."""

import shutil
import sys
from importlib import metadata

import pytest

import ckpttool
import ckpttool.adapter
from ckpttool import registry
from ckpttool.entry_points import entry_points

PACKAGE = """
    Checkpoint CkptError DamagedError InternalError Layout RefusedError Tensor UnsupportedError UsageError convert diff
    inspect latest list_formats list_run open prune reshard seal validate verify
"""
ADAPTER = """
    Action Block Check Checkpoint Checksum Compare Crc32Of DType DamagedError Digest Facts Finding Format Gap Global
    Group Instance Job Layout Location Match MemorySource Move Operation Optimizer Option Ordered OutputFile
    Packed ReadRequest Reader Ref RefusedError Replicas Report Rule Save Segment Size Source Split Tensor
    TrainerState UnsupportedError UsageError View WriteRequest assemble bytes_of cast checked_shape
    complete_groups concat
    counted dtypes even_sizes expect faults file_of follows from_bytes from_numpy full interleave item json_file limits
    loaded locate mapped missing_fact natural_order parse_size read_ahead rearrange rebuilt renamed
    require_names require_ranks require_scalar round_up row_major size_of some stage_layers stored stream
    striped tree_json unknown_choice unwrapped_names walk weighted_sum without wrapper_entries zeros
"""


@pytest.mark.parametrize(
    ("module", "names"), [(ckpttool, PACKAGE), (ckpttool.adapter, ADAPTER)], ids=["api", "adapter"]
)
def test_the_public_names(module, names):
    assert sorted(module.__all__) == names.split()
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("zipped", [False, True])
def test_entry_points_are_those_that_the_standard_library_finds(tmp_path, monkeypatch, zipped):
    for place, version in (("first", "2.0"), ("second", "1.0")):
        about = tmp_path / place / f"some_format-{version}.dist-info"
        about.mkdir(parents=True)
        (about / "METADATA").write_text(f"Name: some-format\nVersion: {version}\n")
        text = f"[other]\na = b:c\n\n[{registry.GROUP}]\n# x = y\n {place} = some:Format [extra]\n[last]\nd = e:f\n"
        (about / "entry_points.txt").write_text(text)
    first = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "first") if zipped else str(tmp_path / "first")
    monkeypatch.setattr(sys, "path", [first, str(tmp_path / "second"), *sys.path])
    found = entry_points(registry.GROUP)
    assert ("first", "some:Format [extra]") in found
    assert sorted(found) == sorted((entry.name, entry.value) for entry in metadata.entry_points(group=registry.GROUP))
