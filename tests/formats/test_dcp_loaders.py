import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpttool


@pytest.mark.parametrize(
    ("state", "code", "words"),
    [
        ({"dp_rank_0": b"a", "dp_rank_1": b"b"}, "dcp-rank-state", "exclude_from_loading dataloader"),
        ({"_num_yielded": 3, "_sampler_iter_state": {"samples_yielded": 6}}, "dcp-loader-position", "skip"),
    ],
)
def test_validate_says_what_a_resume_on_other_ranks_needs(tmp_path, state, code, words):
    dcp.save({"model": {"weight": torch.ones(8, 2)}, "dataloader": state}, checkpoint_id=tmp_path)
    (finding,) = ckpttool.validate(tmp_path, expect={"dp": 4}).findings
    assert finding.code == code
    assert words in finding.remedy
    assert not ckpttool.validate(tmp_path, expect={"dp": 2 if "dp_rank_0" in state else 1}).findings
