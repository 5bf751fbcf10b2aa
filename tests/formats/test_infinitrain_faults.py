"""What InfiniTrain's own loader aborts on or, worse, misses."""

import shutil

import pytest
from support import run, writable_copy
from support.llmc import GPT2_RUN, LLAMA_RUN, SEED_RUN, array, edit, findings, records, write_records


@pytest.fixture
def llama(tmp_path):
    return writable_copy(LLAMA_RUN, tmp_path / "step")


@pytest.fixture
def gpt2(tmp_path):
    return writable_copy(GPT2_RUN, tmp_path / "step")


def swap(step, first, second):
    first, second = step / f"rank_{first:06d}", step / f"rank_{second:06d}"
    spare = first.rename(step / "spare")
    second.rename(first)
    spare.rename(second)


def nudge(path, name):
    found = records(path)
    values = array(found[name]).copy()
    values.flat[3] += 0.5
    write_records(path, found | {name: (*found[name][:2], values.tobytes())})


@pytest.mark.parametrize("path", [LLAMA_RUN, GPT2_RUN, SEED_RUN])
def test_real_saves_are_sound(path):
    assert {finding["severity"] for finding in findings(path, status=0).values()} <= {"note"}


def test_a_missing_rank(llama):
    shutil.rmtree(llama / "rank_000005")
    assert "rank 5 of 8" in findings(llama, status=1)["rank-missing"]["message"]


def test_a_rank_that_is_a_copy_of_another(gpt2, tmp_path):
    shutil.copytree(gpt2 / "rank_000000", gpt2 / "rank_000001", dirs_exist_ok=True)
    assert "rank 1 holds the same weights as rank 0" in findings(gpt2, status=1)["rank-duplicate"]["message"]
    run("convert", gpt2, tmp_path / "out.safetensors", status=2)


@pytest.mark.parametrize(
    ("ranks", "code"), [((0, 2), "rank-counter"), ((1, 5), "shard-tiling"), ((2, 3), "replicas-differ")]
)
def test_swapped_ranks(llama, ranks, code):
    swap(llama, *ranks)
    assert code in findings(llama, status=1)


def test_a_rank_from_another_step(llama):
    edit(llama / "rank_000006/trainer_state.json", '"global_step": 3', '"global_step": 2')
    assert "rank_000006" in findings(llama, status=1)["step-mismatch"]["file"]


def test_an_optimizer_from_another_step(llama):
    path = llama / "rank_000003/optimizer.ckpt"
    write_records(path, records(path) | {"adam.t": (8, (), (2).to_bytes(8, "little"))})
    assert findings(llama, status=1)["step-mismatch"]["file"] == str(path)


def test_a_last_tensor_that_is_cut_off(llama):
    path = llama / "rank_000007/model.ckpt"
    last = list(records(path))[-1]
    path.write_bytes(path.read_bytes()[:-4])
    found = findings(llama, status=1)["truncated"]
    assert (found["file"], found["tensor"]) == (str(path), last)


def test_trailing_bytes_are_harmless(llama):
    path = llama / "rank_000007/optimizer.ckpt"
    path.write_bytes(path.read_bytes() + bytes(5))
    assert findings(llama, status=0)["unread-bytes"]["file"] == str(path)


def test_replicas_that_differ_are_named_and_not_picked_from(gpt2, tmp_path):
    nudge(gpt2 / "rank_000001/model.ckpt", "transformer.h.1.ln_2.weight")
    found = findings(gpt2, status=1)["replicas-differ"]
    assert found["tensor"] == "model/transformer.h.1.ln_2.weight"
    assert "rank 0 and rank 1" in found["message"]
    assert "0.5" in found["message"]
    assert "--allow-loss" in run("reshard", gpt2, tmp_path / "out", "--tp", 4, status=2).err


def test_under_sequence_parallelism_replicas_may_drift(gpt2):
    nudge(gpt2 / "rank_000001/model.ckpt", "transformer.h.1.ln_2.weight")
    for path in gpt2.glob("*/trainer_state.json"):
        edit(path, '"sp_size": 1', '"sp_size": 2')
    assert findings(gpt2, status=0)["replicas-drifted"]["severity"] == "warning"


def test_an_optimizer_file_missing_from_one_rank_or_from_all(llama, tmp_path):
    (llama / "rank_000004/optimizer.ckpt").unlink()
    assert "rank_000004" in findings(llama, status=1)["file-missing"]["file"]
    for path in llama.glob("*/optimizer.ckpt"):
        path.unlink()
    assert "optimizer.ckpt is missing" in findings(llama, status=1)["will-not-load"]["message"]
    assert "moments" in run("reshard", llama, tmp_path / "out", status=2).err
    run("convert", llama, tmp_path / "hf", "--to", "hf", "--assume=rope_theta=5e5", "--assume=rms_norm_eps=1e-5")


@pytest.mark.parametrize(
    ("text", "code"),
    [(None, "file-missing"), ("", "file-empty"), ('{\n  "global_step": 3,', "truncated"), ("{}", "malformed")],
)
def test_a_broken_trainer_state(gpt2, text, code):
    path = gpt2 / "rank_000001/trainer_state.json"
    path.unlink() if text is None else path.write_text(text)
    assert findings(gpt2, status=1)[code]["file"] == str(path)


def test_degrees_that_the_files_contradict(gpt2):
    for path in gpt2.glob("*/trainer_state.json"):
        edit(path, '"tp_size": 2', '"tp_size": 1')
    assert "layout-mismatch" in findings(gpt2, status=1)


def test_a_missing_key_and_an_extra_one(tmp_path):
    run("reshard", SEED_RUN, tmp_path / "step", "--infinitrain-mode", "pth")
    path = tmp_path / "step/model.pth"
    found = records(path)
    write_records(path, found | {"scale": found["transformer.ln_f.bias"]})
    assert findings(path.parent, status=0)["unknown-tensor"]["tensor"] == "scale"
    del found["transformer.h.1.mlp.c_fc.bias"]
    write_records(path, found)
    assert findings(path.parent, status=1)["shard-tiling"]["tensor"] == "transformer.h.1.mlp.c_fc.bias"


def test_a_wrong_prefix_is_an_error_that_a_rewrite_mends(gpt2, tmp_path):
    for path in gpt2.glob("*/model.ckpt"):
        write_records(path, {f"module.{name}": record for name, record in records(path).items()})
    assert "module." in findings(gpt2, status=1)["will-not-load"]["message"]
    run("reshard", gpt2, tmp_path / "out")
    run("validate", tmp_path / "out")


def test_a_mask_that_is_not_causal(gpt2):
    for path in gpt2.glob("*/model.ckpt"):
        nudge(path, "transformer.h.0.attn.bias")
    assert findings(gpt2, status=1)["wrong-mask"]["tensor"] == "transformer.h.0.attn.bias"


def test_bin_mode_under_ddp_cannot_resume_until_it_is_rewritten(tmp_path):
    for rank in range(2):
        state = writable_copy(SEED_RUN, tmp_path / f"step/rank_00000{rank}") / "trainer_state.json"
        for key, old, new in (("ddp_size", 1, 2), ("data_batch_stride", 1, 2), ("data_batch_idx", 6, 6 + rank)):
            edit(state, f'"{key}": {old}', f'"{key}": {new}')
    assert "bin-under-ddp" in findings(tmp_path / "step", status=0)
    run("reshard", tmp_path / "step", tmp_path / "out")
    assert "module.lm_head.weight" in records(tmp_path / "out/rank_000001/model.pth")


def test_a_position_that_is_not_the_steps(llama):
    for rank in range(8):
        counter = 6 + rank // 2 % 2
        edit(llama / f"rank_00000{rank}/trainer_state.json", f'batches": {counter}', f'batches": {counter + 6}')
    assert "6 global batches" in findings(llama, status=0)["data-position"]["message"]


def test_a_lost_scheduler(llama):
    for path in llama.glob("*/trainer_state.json"):
        edit(path, '  "last_lr": 0.01,\n', "")
    assert "no-scheduler-file" in findings(llama, status=0)


@pytest.mark.parametrize(
    ("expected", "code", "status"),
    [("tp=1", "resume-aborts", 1), ("zero=1", "resume-aborts", 1), ("vpp=2", "resume-changes", 0)],
)
def test_a_resume_in_another_layout(expected, code, status):
    assert code in findings(LLAMA_RUN, "--expect", expected, status=status)


def test_bin_mode_is_recognised_whatever_became_of_its_trainer_state(tmp_path):
    state = writable_copy(SEED_RUN, tmp_path / "step") / "trainer_state.json"
    state.write_text(state.read_text(), encoding="utf-16")
    assert "trainer_state.json: byte 0 is not valid UTF-8" in run("inspect", state.parent, status=2).err
    state.write_text("")
    assert findings(state.parent, status=1)["file-empty"]["file"] == str(state)


def test_a_noted_fact_that_is_no_number_is_damage(llama):
    for file in llama.rglob("trainer_state.json"):
        file.write_text(file.read_text().replace("{", '{"ckpttool": "vpp=two",', 1))
    assert "vpp=two" in run("validate", llama, status=1).text
