"""What LBANN needs of a written checkpoint. Each expectation is what its own loader was seen to do."""

import struct

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import FIXTURES, run, writable_copy

import ckpttool
from ckpttool.adapter import MemorySource, RefusedError, UsageError
from ckpttool.formats.lbann import small_files

SAMPLES = FIXTURES / "lbann"
SHARED, MID_EPOCH = SAMPLES / "shared_2r_sgd", SAMPLES / "shared_3r_rmsprop_many_layers"


def texts(folder, pattern):
    return {path.name: path.read_bytes() for path in folder.rglob(pattern)}


def training_data(folder):
    (data,) = texts(folder, "training_dc.*").values()
    return {(name, number.value) for name, number in small_files.dataset_fields(MemorySource(data))[0]}


def place(folder):
    names = ("current_mini_batch_idx", "current_pos", "num_samples_processed")
    return [value for name, value in sorted(training_data(folder)) if name in names]


def test_every_thread_of_the_new_run_has_its_rng_files(tmp_path):
    out = tmp_path / "out"
    run("reshard", SHARED, out, "--dp", 3, "--omp-threads", 5, "--check", "--no-sync")
    for kind, distinct in (("rng_generator", 15), ("rng_fast_generator", 15), ("rng_ltfb_generator", 5)):
        written = texts(out, f"{kind}_*")
        assert written.keys() == {f"{kind}_{rank}_{thread}" for rank in range(3) for thread in range(5)}
        assert len(set(written.values())) == distinct
        assert texts(SHARED, f"{kind}_*").items() <= written.items()
    words = [int(word) for word in texts(out, "rng_generator_2_4")["rng_generator_2_4"].split()]
    assert (len(words), words[-1], max(words) >> 31) == (625, 624, 1)
    run("validate", out, "--strict")
    run("reshard", out, tmp_path / "ranks", "--to", "lbann-distributed", "--no-sync")
    assert texts(tmp_path / "ranks", "rng_generator_*") == texts(out, "rng_generator_*")


def test_other_ranks_get_spare_threads_that_are_no_state_of_the_run(tmp_path):
    assert "at most 64 OpenMP threads" in run("reshard", SHARED, tmp_path / "three", "--dp", 3, "--no-sync").text
    assert len(texts(tmp_path / "three", "rng_generator_2_*")) == 64
    run("reshard", tmp_path / "three", tmp_path / "two", "--dp", 2, "--no-sync")
    run("diff", SHARED, tmp_path / "two")
    run("reshard", SHARED, tmp_path / "same", "--omp-threads", 2, "--check", "--no-sync")
    assert "from 1 to" in run("reshard", SHARED, tmp_path / "none", "--omp-threads", 0, status=2).err


@pytest.mark.parametrize("template", [MID_EPOCH, SAMPLES / "v0104_xml_both_2r_adam"], ids=["binary", "xml"])
@pytest.mark.parametrize(("to", "step"), [("lbann", 1), ("lbann-distributed", 0)])
def test_bare_weights_start_at_the_beginning_whatever_the_template_has_trained(template, to, step, tmp_path):
    ckpttool.convert(template, tmp_path / "weights.safetensors", names="torch")
    out = tmp_path / "out"
    ckpttool.convert(
        tmp_path / "weights.safetensors", out, to=to, template=template, allow_loss=True, check=True, sync=False
    )
    result = ckpttool.open(out)
    assert (result.trainer.epoch, result.trainer.step) == (0, step)
    assert place(out) == [0, 0, 0]
    assert result.details["LBANN itself"].startswith("resumes from")


def test_a_step_from_elsewhere_sets_the_place_in_the_epoch(tmp_path):
    ckpttool.convert(SHARED, tmp_path / "weights.safetensors", names="torch")
    ckpttool.convert(
        tmp_path / "weights.safetensors", tmp_path / "out", to="lbann", template=SHARED, assume={"step": 7}
    )
    trainer = ckpttool.open(tmp_path / "out").trainer
    assert (trainer.epoch, trainer.step, place(tmp_path / "out")) == (3, 7, [1, 8, 56])


def test_idle_ranks_and_changing_batch_norm_statistics_are_reported(tmp_path):
    text = run("reshard", SHARED, tmp_path / "out", "--dp", 11, "--dry-run").text
    assert "3 of 11 data-parallel ranks get none" in text
    assert "batch norm takes its statistics" in text
    assert "get none" not in run("reshard", SHARED, tmp_path / "out", "--dp", 8, "--dry-run").text


def test_distconvs_stride_is_the_ranks_over_its_partitions(tmp_path):
    source = writable_copy(SHARED, tmp_path / "run")
    (file,) = source.rglob("training_dc.bin")
    data = bytearray(file.read_bytes())
    # The sample stride is the eighth number after the role's name.
    struct.pack_into("<Q", data, 25 + 56, 1)
    file.write_bytes(data)
    arguments = ("reshard", source, tmp_path / "out", "--force", "--no-sync", "--omp-threads", 1, "--dp")
    assert "--assume io_partitions" in run(*arguments, 6, status=2).err
    assert "a multiple of 2" in run(*arguments, 3, "--assume", "io_partitions=2", status=2).err
    for partitions, stride in ((1, 6), (2, 3)):
        run(*arguments, 6, "--assume", f"io_partitions={partitions}")
        assert ("sample_stride", stride) in training_data(tmp_path / "out")
    run("validate", tmp_path / "out", "--strict", "--assume", "io_partitions=2")


@pytest.fixture
def pytorch_weights(tmp_path):
    """With nothing that shows where they came from, and without the layer that LBANN was told to transpose."""
    ckpttool.convert(MID_EPOCH, tmp_path / "named.safetensors", names="torch")
    weights = {name: value for name, value in load_file(tmp_path / "named.safetensors").items() if "fc3" not in name}
    save_file(weights | {"bn1.num_batches_tracked": np.array(3)}, tmp_path / "torch.safetensors")
    return tmp_path / "torch.safetensors"


def test_pytorchs_weights_get_the_names_that_load_model_looks_for(pytorch_weights, tmp_path):
    ckpttool.convert(MID_EPOCH, tmp_path / "own", to="lbann", with_state=False)
    arguments = ("convert", pytorch_weights, tmp_path / "out", "--to", "lbann")
    assert "--lbann-names default" in run(*arguments, status=2).err
    assert "emb may be embeddings" in run(*arguments, "--lbann-names", "default", status=2).err
    run(*arguments, "--lbann-names", "default", "--lbann-embedding", "emb", "--check")
    own = {name: data for name, data in texts(tmp_path / "own", "*.bin").items() if "fc3" not in name}
    assert texts(tmp_path / "out", "*.bin") == own
    run(*arguments, "--lbann-names", "keep", "--force")
    assert "model_weights_fc2.weight_9x7.bin" in texts(tmp_path / "out", "*.bin")


def test_one_embedding_needs_no_list(pytorch_weights, tmp_path):
    ckpttool.convert(pytorch_weights, tmp_path / "out", to="lbann", lbann_names="default", lbann_embedding="emb")
    assert "emb_weights" in ckpttool.open(tmp_path / "out")


def test_a_default_name_is_never_guessed(pytorch_weights, tmp_path):
    options = {"to": "lbann", "lbann_names": "default"}
    with pytest.raises(UsageError, match="Choose from: emb, none"):
        ckpttool.convert(pytorch_weights, tmp_path / "out", lbann_embedding=["fc1"], **options)
    save_file({"rnn.weight_ih_l0": np.zeros((8, 2), "f4"), "rnn.bias_ih_l0": np.zeros(8, "f4")}, pytorch_weights)
    with pytest.raises(RefusedError, match="no default name"):
        ckpttool.convert(pytorch_weights, tmp_path / "out", **options)
