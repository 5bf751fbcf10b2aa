"""The names that programs may rely on. One may be added here, on purpose, but never taken away."""

import pytest

import ckpttool
import ckpttool.adapter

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
