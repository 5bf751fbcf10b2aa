"""Reading and writing InfiniTrain's step folders, judged by what it wrote itself and by independent readers."""

import json
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
from support import FIXTURES, contents, corpus, run, writable_copy
from support.infinitrain import ACCUMULATION, SINGLE, TOKENS, reshard
from support.llmc import (
    GPT2_RUN,
    LLAMA_RUN,
    SEED_RUN,
    STEP,
    array,
    counters,
    edit,
    hf_llama,
    records,
    saved,
    with_adam,
    write_records,
)

import ckpttool

UNRECORDED = ("--assume", "rope_theta=500000", "--assume", "rms_norm_eps=1e-5")


@pytest.fixture
def single(tmp_path):
    reshard(LLAMA_RUN, tmp_path / "single", *SINGLE, *ACCUMULATION)
    return tmp_path / "single"


@pytest.mark.parametrize(("source", "facts"), [(LLAMA_RUN, ()), (GPT2_RUN, ()), (GPT2_RUN, TOKENS), (SEED_RUN, ())])
def test_nothing_is_lost_through_the_flat_form(tmp_path, source, facts):
    run("convert", source, tmp_path / "flat.safetensors", "--with-state", *facts)
    reshard(tmp_path / "flat.safetensors", tmp_path / "out", "--to", "infinitrain", "--check")
    assert saved(tmp_path / "out") == saved(source)


@pytest.mark.corpus
def test_every_generation_and_mode_is_rewritten_as_it_was(tmp_path):
    cases = [path for path in sorted(corpus("infinitrain").iterdir()) if "_sp_" not in path.name]
    assert len(cases) > 20
    for case in cases:
        vpp = json.loads((case / "truth.json").read_text())["vpp"]
        ckpttool.reshard(case / "checkpoint" / STEP, tmp_path / case.name, assume={"vpp": vpp}, sync=False)
        assert saved(tmp_path / case.name) == saved(case / "checkpoint" / STEP), case.name


@pytest.mark.corpus
@pytest.mark.parametrize(
    ("source", "target", "arguments"),
    [
        ("seed_llama_single_pth", "seed_llama_single_bin", ("--infinitrain-mode", "bin")),
        ("seed_llama_single_bin", "seed_llama_single_pth", ("--infinitrain-mode", "pth")),
        ("seed_llama_single_bin", "seed_early_llama_single_pth", ("--infinitrain-generation", "seed-early")),
    ],
)
def test_another_mode_or_generation_has_the_real_ones_records(tmp_path, source, target, arguments):
    source, target = (corpus(f"infinitrain/{case}/checkpoint/{STEP}") for case in (source, target))
    mode = () if "--infinitrain-mode" in arguments else ("--infinitrain-mode", "pth")
    mode = mode or (UNRECORDED if "llama" in str(source) and "bin" in arguments else ())
    reshard(source, tmp_path / "out", *arguments, *mode, "--assume", "n_head=4", "--assume", "block_size=16")
    ours, theirs = saved(tmp_path / "out"), saved(target)
    if "model.bin" in ours:
        # Nothing records the multiplier that the MLP's width came from.
        assert ours.pop("model.bin")[1024:] == theirs.pop("model.bin")[1024:]
    assert ours == theirs


def test_one_rank_and_back_gives_the_real_files(tmp_path, single):
    reshard(single, tmp_path / "back", "--dp", 2, "--tp", 2, "--pp", 2)
    assert saved(tmp_path / "back") == saved(LLAMA_RUN)


def test_queries_keys_and_values_are_each_split_alone(single):
    name = "transformer.h.0.attn.c_attn.weight"
    shares = [array(records(LLAMA_RUN / f"rank_00000{rank}/model.ckpt")[f"module.{name}"]) for rank in (4, 5)]
    expected = np.concatenate([share[rows] for rows in (slice(8), slice(8, 12), slice(12, 16)) for share in shares])
    assert np.array_equal(array(records(single / "model.ckpt")[name.replace("h.0", "h.1")]), expected)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (("--dp", 1, "--pp", 1), [6]),
        (("--dp", 2, "--pp", 1), [6, 7]),
        (("--dp", 4, "--pp", 1), [12, 13, 14, 15]),
        (("--dp", 1), [3, 3]),
        (("--dp", 4), [12, 13, 14, 15] * 2),
    ],
)
def test_the_counter_changes_unit_with_the_layout(tmp_path, layout, expected):
    result = reshard(LLAMA_RUN, tmp_path / "out", "--tp", 1, *layout, *ACCUMULATION)
    leaves = sorted((tmp_path / "out").glob("rank_*")) or [tmp_path / "out"]
    assert [counters(leaf)["consumed_batches"] for leaf in leaves] == expected
    assert ("divided by 2" in result.text) == (layout == ("--dp", 4, "--pp", 1))


def test_leaving_a_pipeline_asks_for_the_accumulation(tmp_path):
    assert "--assume grad_accum=" in reshard(LLAMA_RUN, tmp_path / "out", "--pp", 1, status=2).err


def test_a_pipeline_that_we_wrote_remembers_the_accumulation(tmp_path, single):
    reshard(single, tmp_path / "pp2", "--dp", 2, "--pp", 2)
    reshard(tmp_path / "pp2", tmp_path / "back", *SINGLE)
    assert counters(tmp_path / "back")["consumed_batches"] == counters(single)["consumed_batches"]


def test_a_known_global_batch_gives_samples_and_must_divide(tmp_path):
    assert ckpttool.open(LLAMA_RUN).trainer.samples is None
    assert ckpttool.open(LLAMA_RUN).trainer.batches == 3
    assert ckpttool.open(LLAMA_RUN, assume={"global_batch_size": 4}).trainer.samples == 12
    result = reshard(LLAMA_RUN, tmp_path / "out", "--dp", 3, "--assume", "global_batch_size=4", status=2)
    assert "global batch of 4" in result.err


def test_a_counter_that_does_not_follow_from_the_step_is_carried_or_asked_about(tmp_path, single):
    edit(single / "trainer_state.json", '"consumed_batches": 6', '"consumed_batches": 10')
    reshard(single, tmp_path / "dp2", "--dp", 2)
    assert counters(tmp_path / "dp2/rank_000001")["consumed_batches"] == 11
    assert "grad_accum" in reshard(single, tmp_path / "pp2", "--pp", 2, status=2).err
    reshard(single, tmp_path / "pp2", "--pp", 2, "--assume", "grad_accum=2")
    assert counters(tmp_path / "pp2/rank_000001")["consumed_batches"] == 5


def test_the_seed_keeps_its_generation_and_its_best_loss_on_the_last_stage(tmp_path):
    reshard(SEED_RUN, tmp_path / "out", "--dp", 2, "--pp", 2)
    states = [counters(tmp_path / f"out/rank_00000{rank}") for rank in range(4)]
    assert [state["best_loss"] for state in states] == [0, 0, 4.56287, 4.56287]
    assert [(state["data_batch_idx"], state["data_batch_stride"]) for state in states] == [(6, 2), (7, 2)] * 2
    assert {state["last_lr"] for state in states} == {0.1}
    mask = array(records(tmp_path / "out/rank_000003/model.pth")["module.transformer.h.0.attn.bias"])
    assert np.array_equal(mask, np.tril(np.ones((1, 1, 16, 16))))
    reshard(tmp_path / "out", tmp_path / "back", *SINGLE, *ACCUMULATION, "--infinitrain-mode", "bin")
    assert saved(tmp_path / "back") == saved(SEED_RUN)


def test_virtual_stages_take_layers_in_turn_and_are_remembered(tmp_path):
    source = with_adam(hf_llama(tmp_path / "hf", layers=7))
    reshard(source, tmp_path / "out", "--to", "infinitrain", "--pp", 2, "--vpp", 2)
    original = ckpttool.open(source)
    for rank, layers in enumerate(([0, 1, 4, 5], [2, 3, 6])):
        held = records(tmp_path / f"out/rank_00000{rank}/model.ckpt")
        for local, layer in enumerate(layers):
            expected = original[f"model.layers.{layer}.mlp.gate_proj.weight"].tobytes()
            assert held[f"module.transformer.h.{local}.mlp.c_fc2.weight"][2] == expected
    # After the embedding, a stage of four layers lists its third, starting with the MLP's output.
    moment = records(tmp_path / "out/rank_000000/optimizer.ckpt")["adam.v.1"][2]
    assert moment == original["optim/model.layers.4.mlp.down_proj.weight/exp_avg_sq"].tobytes()
    run("convert", tmp_path / "out", tmp_path / "back.safetensors", "--with-state", "--names", "hf")
    assert contents(ckpttool.open(tmp_path / "back.safetensors")) == contents(original)


def test_an_unrecorded_virtual_pipeline_is_assumed_only_within_the_framework(tmp_path):
    reshard(hf_llama(tmp_path / "hf", layers=4), tmp_path / "out", "--to", "infinitrain", "--pp", 2)
    run("convert", tmp_path / "out", tmp_path / "noted", "--to", "hf")
    for state in (tmp_path / "out").rglob("trainer_state.json"):
        state.write_text(state.read_text().replace("vpp=1", ""))
    assert "--assume vpp=N" in run("convert", tmp_path / "out", tmp_path / "out.safetensors").text
    assert "--assume vpp=N" in run("convert", tmp_path / "out", tmp_path / "model", "--to", "hf", status=2).err
    run("convert", tmp_path / "out", tmp_path / "model", "--to", "hf", "--assume", "vpp=1")


def test_zero_goes_between_rank_counts_with_tp_and_pp(tmp_path):
    source = with_adam(hf_llama(tmp_path / "hf", layers=4, width=64, mlp=32, vocabulary=8000))
    path, expected = source, contents(ckpttool.open(source))
    for number, (dp, tp, pp, vpp) in enumerate([(4, 1, 1, 1), (3, 2, 2, 2), (12, 1, 2, 1)]):
        out = tmp_path / str(number)
        ckpttool.reshard(path, out, to="infinitrain", dp=dp, tp=tp, pp=pp, vpp=vpp, zero=2, sync=False)
        assert {len(shape) for _, shape, _ in records(out / "rank_000001/optimizer.ckpt").values()} == {0, 1}
        ckpttool.convert(out, out.with_suffix(".safetensors"), with_state=True, names="hf", sync=False)
        assert contents(ckpttool.open(out.with_suffix(".safetensors"))) == expected
        path = out


@pytest.mark.corpus
def test_zero_pieces_are_those_of_the_real_run(tmp_path):
    real = corpus(f"infinitrain/master_llama_dp2_zero1_trained/checkpoint/{STEP}")
    reshard(real, tmp_path / "whole", "--dp", 1, "--zero", 0)
    reshard(tmp_path / "whole", tmp_path / "back", "--dp", 2, "--zero", 1)
    assert saved(tmp_path / "back") == saved(real)


def test_zero_is_refused_where_infinitrain_would_misalign_it(tmp_path):
    assert "no multiple of 64" in reshard(LLAMA_RUN, tmp_path / "out", "--zero", 1, status=2).err


def test_misaligned_zero_pieces_are_never_given_names(tmp_path):
    step = writable_copy(LLAMA_RUN, tmp_path / "step")
    for path in step.glob("*/optimizer.ckpt"):
        flat = {name: (code, shape and (len(body) // 4,), body) for name, (code, shape, body) in records(path).items()}
        write_records(path, flat)
    assert "do not line up" in reshard(step, tmp_path / "out", "--zero", 0, status=2).err
    assert "--assume rope_theta=" in run("convert", step, tmp_path / "hf", "--to", "hf", status=2).err
    run("convert", step, tmp_path / "hf", "--to", "hf", *UNRECORDED)


def test_the_scheduler_goes_to_every_rank(tmp_path, single):
    scheduler = FIXTURES / "infinitrain/lr_scheduler.ckpt"
    edit(single / "trainer_state.json", '  "last_lr": 0.01,\n', "")
    shutil.copyfile(scheduler, single / scheduler.name)
    checkpoint = ckpttool.open(single)
    assert checkpoint.trainer.scheduler["last_epoch"] == 3
    assert checkpoint.optimizers[0].groups[0].settings["lr"] == pytest.approx(0.00868198)
    reshard(single, tmp_path / "out", "--tp", 2)
    assert (tmp_path / "out/rank_000001" / scheduler.name).read_bytes() == scheduler.read_bytes()
    assert "last_lr" not in counters(tmp_path / "out/rank_000001")
    checkpoint.trainer.scheduler |= {"last_epoch": 5, "_last_lr": [0.25]}
    ckpttool.convert(checkpoint, tmp_path / "later", to="infinitrain")
    later = (tmp_path / "later" / scheduler.name).read_bytes()
    assert b"scheduler_1.last_step\x01" + struct.pack("<q", 3) in later
    assert ckpttool.open(tmp_path / "later").trainer.learning_rate == 0.25


def test_short_lived_spellings_are_kept_unless_a_generation_is_asked_for(tmp_path, single):
    expected, master = ckpttool.open(single), saved(single)
    edit(single / "trainer_state.json", '"consumed_batches"', '"consumed_batches "')
    named = {"adam.t": records(single / "optimizer.ckpt")["adam.t"]}
    for name, slots in expected.optimizers[0].state.items():
        named |= {f"adam.{k}.{name}": (11, t.shape, t.tobytes()) for k, t in zip("mv", slots.values(), strict=True)}
    moments = {key: value for key, value in contents(expected).items() if key.startswith("optim/")}
    write_records(single / "optimizer.ckpt", named)
    assert moments.items() <= contents(ckpttool.open(single)).items()
    reshard(single, tmp_path / "out")
    assert saved(tmp_path / "out") == saved(single)
    reshard(single, tmp_path / "master", "--infinitrain-generation", "master")
    assert saved(tmp_path / "master") == master
    reshard(single, tmp_path / "seed", "--infinitrain-generation", "seed")
    assert records(tmp_path / "seed/optimizer.pth") == master["optimizer.ckpt"]


def test_context_parallel_ranks_are_replicas_between_tp_and_dp(tmp_path):
    step = tmp_path / "step"
    for rank in range(16):
        leaf = writable_copy(LLAMA_RUN / f"rank_{rank // 4 * 2 + rank % 2:06d}", step / f"rank_{rank:06d}")
        edit(leaf / "trainer_state.json", '"sp_size"', '"cp_size": 2,\n  "sp_size"')
    assert contents(ckpttool.open(step)) == contents(ckpttool.open(LLAMA_RUN))


def test_lora_moments_keep_their_numbers(tmp_path, single):
    adapter = (11, (2, 16), np.arange(32, dtype="<f4").tobytes())
    write_records(single / "model.ckpt", records(single / "model.ckpt") | {"transformer.h.0.mlp.c_fc.lora_A": adapter})
    count = records(single / "optimizer.ckpt")["adam.t"]
    write_records(single / "optimizer.ckpt", {"adam.m.0": adapter, "adam.v.0": adapter, "adam.t": count})
    assert ckpttool.open(single).optimizers[0].unnamed == ["#0"]
    assert "lora_A" in run("convert", single, tmp_path / "hf", "--to", "hf", *UNRECORDED, status=2).err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("--tp", 4), "would work: 1, 2"),
        (("--pp", 3), "2 layers cannot fill 3"),
        (("--zero", 3), "no ZeRO stage 3"),
        (("--infinitrain-device", "cpu"), "only with one rank"),
        (("--infinitrain-generation", "mastr"), "Did you mean master"),
        (("--exclude", "*.ln_f.*"), "ln_f.weight is absent"),
    ],
)
def test_impossible_targets_are_refused(tmp_path, arguments, reason):
    assert reason in reshard(LLAMA_RUN, tmp_path / "out", *arguments, status=2).err
    assert not (tmp_path / "out").exists()


def test_a_run_folder_means_its_newest_finished_step(tmp_path):
    for name in ("checkpoint_step_000003", "checkpoint_step_1000000"):
        writable_copy(GPT2_RUN, tmp_path / "run" / name)
    (tmp_path / "run/checkpoint_step_1000000/rank_000001/trainer_state.json").unlink()
    result = run("convert", tmp_path / "run", tmp_path / "out.safetensors")
    assert "trainer_state.json is missing from rank_000001" in result.text
    assert f"using {tmp_path / 'run' / STEP}" in result.text


def test_force_replaces_a_step_folder_but_not_what_else_lies_in_it(tmp_path):
    out = writable_copy(GPT2_RUN, tmp_path / "out")
    (out / "rank_000001/notes.txt").write_text("mine")
    assert "rank_000001/notes.txt" in reshard(SEED_RUN, out, "--force", status=2).err
    (out / "rank_000001/notes.txt").unlink()
    reshard(SEED_RUN, out, "--force")
    assert saved(out) == saved(SEED_RUN)


def test_a_model_file_alone_is_read_only_if_it_is_whole(single):
    assert ckpttool.open(single / "model.ckpt").weights.keys() == ckpttool.open(single).weights.keys()
    assert "only part of the model" in run("inspect", GPT2_RUN / "rank_000000/model.ckpt", status=2).err
    assert "one rank of 2" in run("inspect", GPT2_RUN / "rank_000000", status=2).err


def test_512_ranks_keep_their_order_within_the_usual_limit_of_open_files(tmp_path):
    source = with_adam(hf_llama(tmp_path / "hf", layers=16, width=16, heads=4, key_heads=4, mlp=8, vocabulary=12))
    ckpttool.reshard(source, tmp_path / "many", to="infinitrain", dp=8, tp=4, pp=16, sync=False)
    command = [sys.executable, "-m", "ckpttool", "convert", tmp_path / "many", tmp_path / "back.safetensors"]
    subprocess.run(
        ["bash", "-c", 'ulimit -n 1024; exec "$@"', "-", *command, "--with-state", "--names", "hf"], check=True
    )
    assert contents(ckpttool.open(tmp_path / "back.safetensors")) == contents(ckpttool.open(source))


def test_an_optimizer_that_is_ahead_by_design_stays_sound(tmp_path):
    checkpoint = ckpttool.open(with_adam(hf_llama(tmp_path / "hf"), step=5))
    checkpoint.trainer.step, checkpoint.optimizers[0].rule["extra_steps"] = 4, 1
    ckpttool.convert(checkpoint, tmp_path / "out", to="infinitrain")
    assert records(tmp_path / "out/optimizer.ckpt")["adam.t"][2] == struct.pack("<q", 5)
    assert counters(tmp_path / "out")["global_step"] == 4
    run("validate", tmp_path / "out", "--strict")


def test_adams_count_is_the_step_of_a_source_that_has_no_other(tmp_path):
    checkpoint = ckpttool.open(with_adam(hf_llama(tmp_path / "hf"), step=5))
    checkpoint.trainer.step = None
    ckpttool.convert(checkpoint, tmp_path / "out", to="infinitrain")
    assert [counters(tmp_path / "out")[key] for key in ("global_step", "consumed_batches")] == [5, 5]
