"""The names that the docs show, on which programs may rely."""

import pytest

import ckpttool
import ckpttool.adapter

PACKAGE = """
    Checkpoint CkptError DamagedError InternalError Layout RefusedError Tensor UnsupportedError UsageError catalogue
    convert diff inspect latest list_formats list_run open prune reshard seal validate verify
"""
ADAPTER = """
    Checkpoint Crc32Of DamagedError Digest Format Group Location Match Move Optimizer OutputFile RefusedError Rule
    Source Split UnsupportedError UsageError adam_moments assemble complete_groups concat dtypes expect faults
    in_torch_terms interleave missing_fact read_ahead rearrange schedules sort_groups stored striped tree_json
    zero_moments
"""


@pytest.mark.parametrize(
    ("module", "names"), [(ckpttool, PACKAGE), (ckpttool.adapter, ADAPTER)], ids=["api", "adapter"]
)
def test_the_public_names(module, names):
    assert [name for name in names.split() if not hasattr(module, name)] == []
