import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import FIXTURES, codes, contents, run, writable_copy
from support.torch_files import edit_tree, load_tree

import ckpttool

RUN = FIXTURES / "verl/run"
STEP = RUN / "global_step_2"


@pytest.fixture
def step(tmp_path):
    return writable_copy(RUN, tmp_path / "run") / STEP.name


@pytest.mark.parametrize("dp", [1, 3, 5, 16])
def test_a_step_is_resharded_whole(tmp_path, dp):
    ckpttool.reshard(RUN, tmp_path / "out", dp=dp, sync=False)
    assert (tmp_path / "out/latest_checkpointed_iteration.txt").read_text() == "2"
    for part in ("actor", "critic"):
        written = ckpttool.open(tmp_path / "out", part=part)
        assert written.layout.dp == dp
        assert written.tensors().keys() == ckpttool.open(STEP / part).tensors().keys()
    assert ckpttool.diff(RUN, tmp_path / "out").differences == []
    assert not codes(tmp_path / "out", "error")
    ckpttool.reshard(RUN, tmp_path / "out", dp=2, sync=False, force=True)
    assert contents(ckpttool.open(tmp_path / "out")) == contents(ckpttool.open(RUN))


def test_each_rank_keeps_extra_state_of_its_own(tmp_path, step):
    names = [f"actor/extra_state_world_size_2_rank_{rank}.pt" for rank in range(2)]
    for rank, name in enumerate(names):
        edit_tree(step / name, lambda tree, rank=rank: tree.update(position=rank))
    run("reshard", step, tmp_path / "out", "--dp", 2)
    assert [load_tree(tmp_path / "out" / step.name / name)["position"] for name in names] == [0, 1]
    assert "every rank gets rank 0's" in run("reshard", step, tmp_path / "more", "--dp", 3, status=2).err
    run("reshard", step, tmp_path / "more", "--dp", 3, "--allow-loss")


def test_the_output_cannot_be_named_after_another_step(tmp_path):
    assert "step 2" in run("reshard", RUN, tmp_path / "global_step_7", "--dp", 3, status=2).err
    run("reshard", RUN, tmp_path / "global_step_2", "--dp", 3)
    assert (tmp_path / "global_step_2/critic/optim_world_size_3_rank_2.pt").exists()


def test_a_model_folder_is_the_actor_or_the_chosen_part(tmp_path):
    for part, flags, kind in (("actor", (), "CausalLM"), ("critic", ("--part", "critic"), "TokenClassification")):
        run("convert", RUN, tmp_path / part, "--to", "hf", *flags)
        assert json.loads((tmp_path / part / "config.json").read_text())["architectures"] == [f"Qwen2For{kind}"]
    assert "actor" in run("inspect", RUN, "--part", "reward", status=2).err


@pytest.mark.parametrize(
    ("name", "code"),
    [("critic/optim_world_size_2_rank_1.pt", "rank-missing"), ("data.pt", "file-missing")],
)
def test_a_lost_file_is_an_error(step, name, code):
    (step / name).unlink()
    assert codes(step, "error") == {code}


def test_swapped_ranks_are_an_error(step):
    first, second = (step / f"actor/model_world_size_2_rank_{rank}.pt" for rank in range(2))
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    assert codes(step, "error") == {"rank-duplicate"}


def test_flat_entries_that_fit_no_wrap_policy_are_not_cut(step, tmp_path):
    for file in step.glob("actor/optim*"):
        tree = torch.load(file)
        tree["state"][1].update(exp_avg=torch.zeros(3), exp_avg_sq=torch.zeros(3))
        torch.save(tree, file)
    assert "wrap policy" in run("reshard", step, tmp_path / "out", "--dp", 3, status=2).err


def test_the_tracker_is_not_taken_for_megatrons(step):
    shutil.copytree(step, step.with_name("global_step_1"))
    assert run("latest", step.parent).out.strip() == str(step)
    assert "iter_" not in run("list", step.parent).out


def test_supervised_training_keeps_its_place_in_the_data(step, tmp_path):
    source = shutil.copytree(step / "actor", tmp_path / "sft/global_step_2")
    for rank in range(2):
        torch.save({"_num_yielded": 2, "_sampler_iter_state": {"samples_yielded": 12}}, source / f"data_{rank}.pt")
    run("reshard", source.parent, tmp_path / "out", "--dp", 3)
    assert torch.load(tmp_path / "out/global_step_2/data_2.pt")["_sampler_iter_state"] == {"samples_yielded": 8}
    assert "data_*.pt" in run("reshard", source, tmp_path / "five", "--dp", 5, status=2).err


@pytest.mark.oracle
def test_it_resumes_at_another_world_size_and_lora_is_exported(tmp_path):
    import transformers

    script = Path(__file__).parents[1] / "oracles/verl_runs.py"
    done = subprocess.run(
        [sys.executable, "-P", script, tmp_path, "fsdp1", "fsdp2-lora"], capture_output=True, check=True
    )
    for uninterrupted, *resumed in json.loads(done.stdout.splitlines()[-1]).values():
        assert resumed == [pytest.approx(uninterrupted, rel=1e-4)] * len(resumed)

    source = tmp_path / "fsdp2-lora"
    (source / "global_step_2/actor/lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 4}')
    run("convert", source, tmp_path / "apart", "--to", "hf")
    run("convert", source, tmp_path / "merged", "--merge-lora")
    models = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("apart", "merged"))
    torch.testing.assert_close(*(model(torch.arange(9)[None]).logits for model in models))
    assert (tmp_path / "apart/lora_adapter/adapter_model.safetensors").exists()

    (tmp_path / "apart/lora_adapter/mine.txt").touch()
    assert "lora_adapter" in run("convert", source, tmp_path / "apart", "--merge-lora", "--force", status=2).err
    (tmp_path / "apart/lora_adapter/mine.txt").unlink()
    run("convert", source, tmp_path / "apart", "--merge-lora", "--force")
    assert not [*(tmp_path / "apart").glob("*adapter*")]
