"""The model that `verify` builds from LBANN's layer graph."""

import pytest
from support import FIXTURES, run

import ckpttool

SAMPLES = FIXTURES / "lbann"


def test_a_branching_graph_trains_on_with_the_losses_that_lbann_printed():
    result = ckpttool.verify(
        SAMPLES / "shared_1r_residual", data=SAMPLES / "shared_1r_residual.data.safetensors", batch_size=8
    )
    assert result.ok, result.reason
    assert result.losses == pytest.approx([2.15377, 2.06609, 1.99457], abs=1e-5)


@pytest.mark.parametrize("case", ["distributed_2r_adam", "v0103_both_2r_adam", "v0104_xml_both_2r_adam"])
def test_each_version_needs_no_model(case):
    assert "divides the variance by n - 1" in run("verify", SAMPLES / case).text


def test_a_graph_that_cannot_be_built_says_why():
    refusal = run("verify", SAMPLES / "shared_3r_rmsprop_many_layers", status=2).err
    assert "it starts from label, image, not from one input" in refusal
    assert "--model" in refusal
