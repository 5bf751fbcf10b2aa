"""Models that come to a framework under another's names, or with less than its model has."""

import json

import pytest
from support.llmc import hf_llama

import ckpttool

LLAMA_FACTS = {"n_heads": 8, "norm_eps": 1e-5, "rope_theta": 500000.0}


def bare(source, path, **options):
    """The tensors alone, as in a file that another program wrote."""
    ckpttool.convert(source, path, to="torch", sync=False, **options)
    written = ckpttool.open(path)
    return ckpttool.Checkpoint(written.weights, written.ties)


@pytest.mark.parametrize("target", ["hf", "megatron", "infinitrain", "llmc"])
def test_metas_flag_for_scaled_rope_is_never_ignored(tmp_path, target):
    source = bare(hf_llama(tmp_path / "hf"), tmp_path / "meta.pth", names="meta")
    with pytest.raises(ckpttool.CkptError, match="rope_scaling is needed because use_scaled_rope"):
        ckpttool.convert(source, tmp_path / "out", to=target, config={**LLAMA_FACTS, "use_scaled_rope": True})


def test_metas_scaling_is_taken_when_given(tmp_path):
    source = bare(hf_llama(tmp_path / "hf"), tmp_path / "meta.pth", names="meta")
    scaling = {"rope_type": "linear", "factor": 2.0}
    facts = {**LLAMA_FACTS, "use_scaled_rope": True, "rope_scaling": scaling}
    ckpttool.convert(source, tmp_path / "out", to="hf", config=facts)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["rope_scaling"] == scaling
