"""Reading and writing llm.c's files, judged by what it wrote itself and by independent readers."""

import json
import shutil
import struct

import numpy as np
import pytest
from support import FIXTURES, contents, corpus, run, writable_copy
from support.llmc import GPT2_RUN, LLAMA_RUN, LLMC_RUN, findings, hf_gpt2, hf_llama, set_word, with_adam, words

import ckpttool
from ckpttool.adapter import RefusedError
from ckpttool.architectures import tie

SAMPLES = FIXTURES / "llmc"
MODEL, STATE = "model_00000003.bin", "state_00000003_{:05d}.bin"
ELEMENTS = 128 * 16 + 16 * 16 + 2 * (12 * 16 * 16 + 13 * 16) + 2 * 16
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def files(path):
    return path.read_bytes() if path.is_file() else {file.name: file.read_bytes() for file in path.iterdir()}


def body(path, count, slots=3):
    return np.frombuffer(path.read_bytes(), "<f4", slots * count, 1024).reshape(slots, count)


@pytest.fixture
def save(tmp_path):
    return writable_copy(LLMC_RUN, tmp_path / "save")


@pytest.mark.parametrize("name", ["gpt2_v2.bin", "llama_int.bin", "llama_dual.bin", "gpt2_dp2_zero1"])
def test_nothing_is_lost_through_the_flat_form(tmp_path, name):
    run("convert", SAMPLES / name, tmp_path / "flat.safetensors", "--with-state")
    run("reshard", tmp_path / "flat.safetensors", tmp_path / name, "--to", "llmc", "--check")
    assert files(tmp_path / name) == files(SAMPLES / name)


@pytest.mark.corpus
def test_every_version_and_dialect_is_rewritten_as_it_was(tmp_path):
    cases = sorted(corpus("llmc").iterdir())
    assert len(cases) > 10
    for case in cases:
        source = case / "checkpoint" if "state" in case.name else next((case / "checkpoint").iterdir())
        ckpttool.convert(source, tmp_path / case.name, to="llmc", sync=False)
        assert files(tmp_path / case.name) == files(source), case.name


@pytest.mark.corpus
@pytest.mark.parametrize(("source", "target", "zero"), [("zero0", "zero1", 1), ("zero1", "zero0", 0)])
def test_the_other_zero_stage_is_what_llmc_wrote_for_it(tmp_path, source, target, zero):
    source, target = (corpus(f"llmc/gpt2_state_dp2_{name}_bf16/checkpoint") for name in (source, target))
    run("reshard", source, tmp_path / "out", "--zero", zero)
    for rank in range(2):
        ours, theirs = ((folder / STATE.format(rank)).read_bytes() for folder in (tmp_path / "out", target))
        # The generator's seed field is never initialised.
        assert ours[:-2520] + ours[-2512:] == theirs[:-2520] + theirs[-2512:]


@pytest.mark.parametrize(
    ("version", "rows", "size"), [(1, 0, 44160), (2, 0, 22912), (3, 256, 44544), (4, 256, 23104), (5, 256, 22784)]
)
def test_each_gpt2_version_has_its_rows_and_types(tmp_path, version, rows, size):
    source = hf_gpt2(tmp_path / "hf")
    run("convert", source, tmp_path / "out.bin", "--to", "llmc", "--llmc-version", version)
    assert words(tmp_path / "out.bin")[:9] == (20240326, version, 12, 250, 2, 4, 16, rows, 0)
    assert (tmp_path / "out.bin").stat().st_size == size
    name = "transformer.h.1.mlp.c_fc.weight"
    ours, theirs = ckpttool.open(tmp_path / "out.bin")[name].numpy(), ckpttool.open(source)[name].numpy().T
    assert np.allclose(ours.astype(np.float32), theirs, rtol=0 if version in (1, 3) else 2**-8, atol=0)


def test_version_2_in_the_standard_order_is_told_by_its_norms(tmp_path):
    run(
        "convert",
        SAMPLES / "gpt2_v2.bin",
        tmp_path / "v4.bin",
        "--to",
        "llmc",
        "--llmc-version",
        4,
        "--assume",
        "padded_vocab_size=61",
    )
    set_word(tmp_path / "v4.bin", 1, 2)
    set_word(tmp_path / "v4.bin", 7, 0)
    assert contents(ckpttool.open(tmp_path / "v4.bin")) == contents(ckpttool.open(SAMPLES / "gpt2_v2.bin"))


@pytest.mark.parametrize("mlp", [24, 85, 200])
@pytest.mark.parametrize("dialect", ["float", "dual", "int"])
def test_each_dialect_holds_any_mlp_width(tmp_path, dialect, mlp):
    source = hf_llama(tmp_path / "hf", mlp=mlp, rms_norm_eps=1e-5)
    run("convert", source, tmp_path / "out.bin", "--to", "llmc", "--llmc-dialect", dialect)
    run("convert", tmp_path / "out.bin", tmp_path / "back", "--to", "hf")
    assert contents(ckpttool.open(tmp_path / "back")) == contents(ckpttool.open(source))
    original, back = (json.loads((folder / "config.json").read_text()) for folder in (source, tmp_path / "back"))
    assert original.items() <= back.items()


def test_infinitrains_formula_gives_the_width_from_a_float_header(tmp_path):
    run("convert", hf_llama(tmp_path / "hf"), tmp_path / "out.bin", "--to", "llmc")
    multiplier, multiple, epsilon, theta = struct.unpack_from("<fiff", (tmp_path / "out.bin").read_bytes(), 32)
    assert -(-round(8 * 32 // 3 * multiplier) // multiple) * multiple == 24
    assert (epsilon, theta) == (np.float32(1e-6), 10000)


@pytest.mark.parametrize("key", ["rms_norm_eps", "norm_eps"])
def test_the_int_dialect_cannot_hold_another_epsilon(tmp_path, key):
    convert = ("convert", SAMPLES / "llama_int.bin", tmp_path / "out.bin", "--to", "llmc")
    assert "cannot store rms_norm_eps" in run(*convert, "--assume", f"{key}=0.001", status=2).err


def test_scaled_rope_goes_only_where_it_is_honoured(tmp_path):
    source = hf_llama(tmp_path / "hf", rope_scaling=LLAMA3_SCALING)
    convert = ("convert", source, tmp_path / "out.bin", "--to", "llmc")
    assert "dual" in run(*convert, "--llmc-dialect", "float", status=2).err
    run(*convert)
    assert words(tmp_path / "out.bin")[9] == 1
    assert ckpttool.open(tmp_path / "out.bin").config["rope_scaling"] == LLAMA3_SCALING


def test_a_zero_shard_is_a_part_of_each_tensor(tmp_path):
    run("reshard", LLMC_RUN, tmp_path / "whole", "--dp", 1)
    run("reshard", LLMC_RUN, tmp_path / "four", "--dp", 4)
    whole = body(tmp_path / "whole" / STATE.format(0), ELEMENTS)
    sizes = [128 * 16, 16 * 16, *(16 * n for n in (1, 1, 48, 3, 16, 1, 1, 1, 64, 4, 64, 1) for _ in range(2)), 16, 16]
    tensors = np.split(whole, np.cumsum(sizes)[:-1], 1)
    for folder, ranks in ((LLMC_RUN, 2), (tmp_path / "four", 4)):
        for rank in range(ranks):
            expected = np.concatenate([np.split(tensor, ranks, 1)[rank] for tensor in tensors], 1)
            assert np.array_equal(body(folder / STATE.format(rank), ELEMENTS // ranks), expected)
            assert words(folder / STATE.format(rank))[2:6] == (ranks, rank, 1, 1)


def test_zero_needs_a_count_that_divides_every_tensor(tmp_path):
    assert "3 does not divide" in run("reshard", LLMC_RUN, tmp_path / "out", "--dp", 3, status=2).err
    run("reshard", LLMC_RUN, tmp_path / "out", "--dp", 3, "--zero", 0)
    assert contents(ckpttool.open(tmp_path / "out")) == contents(ckpttool.open(LLMC_RUN))


def test_more_ranks_follow_the_shuffled_order_of_the_rank_they_split(tmp_path):
    result = run("reshard", LLMC_RUN, tmp_path / "four", "--dp", 4)
    assert "-b times 1/2" in result.text
    assert "RNG state" in result.text
    tails = [(tmp_path / "four" / STATE.format(rank)).read_bytes()[-2608:] for rank in range(4)]
    assert tails == [(LLMC_RUN / STATE.format(rank // 2)).read_bytes()[-2608:] for rank in range(4)]
    assert "exact data position" in run("reshard", LLMC_RUN, tmp_path / "one", "--dp", 1).text


@pytest.mark.parametrize(("ranks", "sample"), [(1, 6), (2, 3), (4, 3)])
def test_an_ordered_loader_goes_on_at_the_same_token(tmp_path, ranks, sample):
    run("reshard", LLMC_RUN, tmp_path / "ordered", "--llmc-unshuffled")
    result = run("reshard", tmp_path / "ordered", tmp_path / "out", "--dp", ranks)
    assert words(tmp_path / "out" / STATE.format(ranks - 1))[30:34] == (0, 0, sample, 0)
    assert ("divided by 2" in result.text) == (ranks == 4)


def test_a_given_accumulation_does_not_move_the_loader(tmp_path):
    run("reshard", LLMC_RUN, tmp_path / "ordered", "--llmc-unshuffled")
    run("reshard", tmp_path / "ordered", tmp_path / "out", "--dp", 1, "--assume", "grad_accum=3")
    assert words(tmp_path / "out" / STATE.format(0))[30:34] == (0, 0, 6, 0)


def test_ranks_that_stop_shuffling_share_one_position(save, tmp_path):
    set_word(save / STATE.format(1), 30, 1)
    set_word(save / STATE.format(1), 32, 0)
    run("reshard", save, tmp_path / "out", "--llmc-unshuffled")
    assert [words(tmp_path / "out" / STATE.format(rank))[30:34] for rank in range(2)] == [(0, 0, 3, 0)] * 2


def test_adams_count_is_the_step_of_a_source_that_has_no_other(tmp_path):
    checkpoint = ckpttool.open(with_adam(hf_gpt2(tmp_path / "hf"), step=5))
    checkpoint.trainer.step = None
    ckpttool.convert(checkpoint, tmp_path / "out", to="llmc", allow_loss=True)
    assert words(tmp_path / "out/state_00000005_00000.bin")[32] == 5


def test_an_older_position_in_bytes_is_kept_or_reported(tmp_path):
    run("reshard", LLMC_RUN, tmp_path / "old", "--llmc-unshuffled")
    for rank in range(2):
        set_word(tmp_path / "old" / STATE.format(rank), 31, 1216 + 32 * rank)
        set_word(tmp_path / "old" / STATE.format(rank), 32, 0)
    run("reshard", tmp_path / "old", tmp_path / "same")
    assert files(tmp_path / "same") == files(tmp_path / "old")
    assert "position in bytes" in run("reshard", tmp_path / "old", tmp_path / "out", "--dp", 4, status=2).err


def test_masters_are_kept_and_used_or_said_to_be_rebuilt(tmp_path):
    master = ckpttool.open(LLMC_RUN)["optim/transformer.wpe.weight/master"].tobytes()
    assert "master weights" in run("convert", LLMC_RUN, tmp_path / "step", "--to", "infinitrain", "--allow-loss").text
    assert ckpttool.open(tmp_path / "step")["transformer.wpe.weight"].tobytes() == master
    assert "rebuilt" in run("convert", tmp_path / "step", tmp_path / "back", "--to", "llmc", "--allow-loss").text
    state = body(tmp_path / "back" / STATE.format(0), ELEMENTS)
    assert "rebuilt" not in run("reshard", LLMC_RUN, tmp_path / "one", "--dp", 1).text
    assert np.array_equal(state, body(tmp_path / "one" / STATE.format(0), ELEMENTS))


def test_bf16_without_masters_stays_so_and_is_a_warning(tmp_path):
    run("reshard", LLMC_RUN, tmp_path / "save", "--dp", 1, "--llmc-unshuffled")
    state = tmp_path / "save" / STATE.format(0)
    state.write_bytes(state.read_bytes()[: 1024 + 8 * ELEMENTS])
    set_word(state, 4, 0)
    assert findings(tmp_path / "save", status=0)["no-master-weights"]["severity"] == "warning"
    run("reshard", tmp_path / "save", tmp_path / "out", "--dp", 2)
    assert words(tmp_path / "out" / STATE.format(1))[4] == 0


def test_another_frameworks_moments_are_transposed_with_their_weights(tmp_path):
    source = with_adam(hf_gpt2(tmp_path / "hf"))
    result = run("reshard", source, tmp_path / "out", "--to", "llmc", "--dp", 2, "--zero", 1, "--allow-loss")
    assert "betas (0.9, 0.999)" in result.text
    assert (tmp_path / "out/DONE_00000005").read_bytes() == b""
    key = "optim/transformer.h.1.attn.c_proj.weight/exp_avg"
    assert np.array_equal(ckpttool.open(tmp_path / "out")[key].numpy(), ckpttool.open(source)[key].numpy().T)
    run("validate", tmp_path / "out", "--strict")


def test_a_second_optimizer_of_the_same_parameters_is_a_loss(tmp_path):
    checkpoint = ckpttool.open(with_adam(hf_gpt2(tmp_path / "hf")))
    checkpoint.optimizers *= 2
    with pytest.raises(RefusedError, match="a second optimizer"):
        ckpttool.convert(checkpoint, tmp_path / "out", to="llmc")


@pytest.mark.parametrize("target", ["llmc", "infinitrain"])
def test_what_will_train_differently_is_reported(tmp_path, target):
    checkpoint, shared = ckpttool.open(with_adam(hf_gpt2(tmp_path / "hf"))), "transformer.h.1.ln_1.weight"
    checkpoint = tie(checkpoint, shared, "transformer.h.0.ln_1.weight")
    checkpoint.replicas.clear()
    checkpoint.optimizers[0].groups[0].settings["bias_correction"] = False
    ckpttool.convert(checkpoint, tmp_path / "flat.safetensors", with_state=True)
    command = ("convert", tmp_path / "flat.safetensors", tmp_path / "out", "--to", target)
    run(*command, status=2)
    text = " ".join(run(*command, "--allow-loss").text.split())
    assert f"copies for the tied {shared}" in text
    assert "bias_correction False" in text


def test_given_betas_replace_the_built_in_ones_if_they_are_numbers():
    (optimizer,) = ckpttool.open(LLMC_RUN, assume={"adam_beta2": 0.99}).optimizers
    assert optimizer.groups[0].settings["betas"] == (0.9, 0.99)
    assert "adam_beta2 must be" in run("inspect", LLMC_RUN, "--assume", "adam_beta2=high", status=2).err


def test_what_the_format_cannot_hold_is_a_loss(tmp_path):
    assert "only for GPT-2" in run("convert", LLAMA_RUN, tmp_path / "out", "--to", "llmc", status=2).err
    command = ("convert", LLAMA_RUN, tmp_path / "llama.bin", "--to", "llmc")
    assert "--assume rope_theta=" in run(*command, status=2).err
    assert "dropped" in run(*command, "--assume", "rope_theta=500000", "--assume", "rms_norm_eps=1e-5").text
    untied = run("convert", GPT2_RUN, tmp_path / "out.bin", "--to", "llmc", "--assume", "vocab_size=101", status=2)
    assert "lm_head.weight" in untied.err
    assert "vocab_size" in run("convert", GPT2_RUN, tmp_path / "out.bin", "--to", "llmc", status=2).err


@pytest.mark.parametrize("name", ["gpt2_v2.bin", "llama_int.bin", "llama_dual.bin"])
@pytest.mark.parametrize("change", [-2, -384, 2])
def test_only_the_exact_size_is_a_model(tmp_path, name, change):
    data = (SAMPLES / name).read_bytes()
    (tmp_path / name).write_bytes(data[:change] if change < 0 else data + bytes(change))
    assert findings(tmp_path / name, status=1).keys() <= {"truncated", "malformed"}


def test_a_header_that_asks_for_too_much(tmp_path):
    path = writable_copy(SAMPLES / "gpt2_v2.bin", tmp_path / "model.bin")
    set_word(path, 4, 2**31 - 1)
    assert "over-limit" in findings(path, status=1)


def test_a_token_file_is_refused_by_name():
    assert "token file" in run("inspect", LLAMA_RUN.parent / "tokens.bin", status=2).err


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda path: path.unlink(), "rank-missing"),
        (lambda path: shutil.copyfile(path.with_name(STATE.format(0)), path), "rank-duplicate"),
        (lambda path: set_word(path, 10, 2), "step-mismatch"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.with_name("DONE_00000003").unlink(), "unfinished-save"),
    ],
)
def test_faults_of_a_state_file(save, damage, code):
    damage(save / STATE.format(1))
    assert code in findings(save, status=1)


def test_whole_states_must_agree(tmp_path):
    run("reshard", LLMC_RUN, tmp_path / "save", "--zero", 0)
    set_word(tmp_path / "save" / STATE.format(1), 256, 0)
    assert findings(tmp_path / "save", status=1)["replicas-differ"]["tensor"] == "optim/transformer.wte.weight/exp_avg"


def test_a_folder_means_its_highest_finished_step(save, tmp_path):
    shutil.copyfile(save / MODEL, save / "model_00000010.bin")
    result = run("convert", save, tmp_path / "out.safetensors")
    assert "DONE_00000010 is missing" in result.text
    assert f"using {save / MODEL}" in result.text
    assert "several checkpoints" in run("reshard", LLMC_RUN, save, "--force", status=2).err
