import re
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support import FIXTURES, codes, contents, run, writable_copy

import ckpttool
from ckpttool.adapter import DamagedError, MemorySource, RefusedError, from_numpy
from ckpttool.formats.lbann import model_file, small_files
from ckpttool.formats.lbann.grid import Blocks, all_grids, default_grid, infer_grids

SAMPLES = FIXTURES / "lbann"
SHARED, DISTRIBUTED = SAMPLES / "shared_2r_sgd", SAMPLES / "distributed_2r_adam"
MANY_LAYERS, DUMPS = SAMPLES / "shared_3r_rmsprop_many_layers", SAMPLES / "weight_dumps_4r"
BOTH, SHARDED = SAMPLES / "both_4r_adam_per_rank_dir/checkpoint", SAMPLES / "distributed_4r_adagrad_sharded_emptyblocks"


def truth(sample):
    return load_file(f"{sample}.truth.safetensors")


def one(folder, pattern):
    (found,) = folder.rglob(pattern)
    return found


def files(folder, pattern="*"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


@pytest.mark.parametrize("sample", [SHARED, DISTRIBUTED, MANY_LAYERS, SHARDED], ids=lambda path: path.name)
def test_tensors_and_shapes_are_those_in_lbanns_memory(sample):
    tensors = ckpttool.open(sample).tensors()
    for key, expected in truth(sample).items():
        np.testing.assert_array_equal(tensors[key].numpy(), expected, strict=True)


def test_trainer_state_and_settings():
    checkpoint = ckpttool.open(DISTRIBUTED)
    trainer, (optimizer,) = checkpoint.trainer, checkpoint.optimizers
    assert (trainer.step, trainer.epoch, trainer.samples, trainer.batch_size) == (4, 2, 32, 8)
    assert (checkpoint.format, checkpoint.layout.dp, len(trainer.rng), optimizer.step) == ("lbann-distributed", 2, 2, 4)
    assert optimizer.groups[0].settings["betas"] == pytest.approx((0.9, 0.99), abs=0.01)


@pytest.mark.parametrize(
    "inside", ["trainer0", "trainer0/*rank.1*", "trainer0/*rank.1*/model0", "*/*rank.0*/*/model.bin"]
)
def test_any_folder_of_a_checkpoint_opens_all_of_it(inside):
    assert contents(ckpttool.open(next(DISTRIBUTED.glob(inside)))) == contents(ckpttool.open(DISTRIBUTED))


@pytest.mark.parametrize("form", ["save_model", "binary", "distributed_binary", "text"])
def test_weights_only_forms(form):
    weights = ckpttool.open(DUMPS / form).weights
    assert {f"model/{name}" for name in weights} == truth(DUMPS).keys()
    for name, tensor in weights.items():
        expected = truth(DUMPS)[f"model/{name}"].reshape(tensor.shape)
        np.testing.assert_allclose(tensor.numpy(), expected, rtol=2e-7 * (form == "text"), strict=True)


@pytest.mark.parametrize(
    ("form", "name", "keep"),
    [("binary", "fc2_linearity_weights.bin", 16 + 126), ("text", "fc1_linearity_weights.txt", 3000)]
    + [
        ("distributed_binary", f"fc2_{name}.bin", None)
        for name in ("linearity_weights_rank3", "linearity_weights_rank1")
    ],
)
def test_a_damaged_dump_is_refused(form, name, keep, tmp_path):
    file = one(writable_copy(DUMPS / form, tmp_path / "dump"), name)
    file.unlink() if keep is None else file.write_bytes(file.read_bytes()[:keep])
    run("convert", tmp_path / "dump", tmp_path / "out.safetensors", status=2)


@pytest.mark.parametrize(
    ("sample", "ranks"), [(BOTH, 4), (SAMPLES / "v0103_both_2r_adam", 2), (SAMPLES / "v0104_xml_both_2r_adam", 2)]
)
def test_each_kind_converts_to_the_bytes_that_lbann_wrote(sample, ranks, tmp_path):
    shared, first = one(sample, "*.shared.training_end*"), one(sample, "*.rank.0.*")
    seeds = small_files.trainer(MemorySource(one(shared, "trainer.*").read_bytes()))[1]
    ckpttool.reshard(first, tmp_path / "shared", to="lbann", assume=seeds)
    ours = one(tmp_path / "shared", shared.name)
    assert files(ours) == files(shared)
    ckpttool.reshard(shared, tmp_path / "ranks", to="lbann-distributed", dp=ranks)
    assert files(one(tmp_path / "ranks", first.name), "model.bin") == files(first, "model.bin")
    for rank in range(1, ranks):
        folders = (one(root, f"*.rank.{rank}.*") for root in (sample, tmp_path / "ranks"))
        theirs, written = (model_file.parse(MemorySource(one(it, "model.bin").read_bytes())) for it in folders)
        assert theirs == written


@pytest.mark.parametrize(("ranks", "height"), [(1, None), (3, None), (6, 3), (12, None)])
def test_any_rank_count_keeps_the_state_and_can_be_resumed(ranks, height, tmp_path):
    out = tmp_path / "out"
    ckpttool.reshard(
        DISTRIBUTED, out, dp=ranks, check=True, omp_threads=1, **({"grid_height": height} if height else {})
    )
    checkpoint = ckpttool.open(out)
    assert contents(checkpoint) == contents(ckpttool.open(DISTRIBUTED))
    assert checkpoint.layout.dp == ranks
    assert checkpoint.details["LBANN with per_rank_dir"].startswith("resumes from")
    assert not codes(out, "warning") | codes(out, "error")
    # The sample stride is the eighth number after the role's name.
    assert {struct.unpack_from("<Q", data, 25 + 56) for data in files(out, "training_dc.bin").values()} == {(ranks,)}
    states = set(files(out, "rng_generator_*").values())
    assert (len(states), {len(state.split()) for state in states}) == (ranks, {625})
    assert len(set(files(out, "rng_seq_generator").values())) == 1


def test_empty_blocks_are_written_without_filler(tmp_path):
    assert "lbann-cannot-train" in codes(SHARDED, "warning")
    ckpttool.reshard(SHARDED, tmp_path / "out", dp=4)
    assert contents(ckpttool.open(tmp_path / "out")) == contents(ckpttool.open(SHARDED))
    dialects = [model_file.parse(MemorySource(data)).dialect for data in files(tmp_path / "out", "model.bin").values()]
    assert {dialect.get("filler") for dialect in dialects} == {None, False}


def test_the_flat_form_loses_nothing(tmp_path):
    ckpttool.convert(SHARED, tmp_path / "flat.safetensors", with_state=True)
    ckpttool.convert(tmp_path / "flat.safetensors", tmp_path / "back", to="lbann")
    assert files(tmp_path / "back") == files(SHARED)
    ckpttool.convert(SHARED, tmp_path / "back", to="lbann", force=True)


def test_torch_names_and_the_way_back(tmp_path):
    ckpttool.convert(MANY_LAYERS, tmp_path / "torch.safetensors", with_state=True, names="torch")
    exported, own = load_file(tmp_path / "torch.safetensors"), truth(MANY_LAYERS)
    np.testing.assert_array_equal(exported["model/emb.weight"], own["model/emb_weights"].T)
    np.testing.assert_array_equal(exported["optim/emb.weight/square_avg"], own["optim/emb_weights/square_avg"].T)
    np.testing.assert_array_equal(exported["model/fc3.weight"], own["model/fc3_linearity_weights"].T)
    np.testing.assert_array_equal(exported["model/bn1.running_var"], own["model/bn1_running_variance"])
    assert exported["model/up.weight"].shape == (3, 2, 2, 3)
    save_file({k: v for k, v in exported.items() if k.startswith(("model/", "optim/"))}, tmp_path / "bare.safetensors")
    ckpttool.convert(
        tmp_path / "bare.safetensors", tmp_path / "back", to="lbann", template=MANY_LAYERS, allow_loss=True
    )
    assert one(tmp_path / "back", "model.bin").read_bytes() == one(MANY_LAYERS, "model.bin").read_bytes()


def test_a_pytorch_run_goes_into_a_template_with_its_step_and_settings(tmp_path):
    import torch

    ckpttool.convert(DISTRIBUTED, tmp_path / "weights.safetensors", names="torch")
    weights = {name: torch.tensor(value) for name, value in load_file(tmp_path / "weights.safetensors").items()}
    trained = {name: value.requires_grad_() for name, value in weights.items() if "running" not in name}
    optimizer = torch.optim.AdamW(trained.items(), lr=0.02, betas=(0.8, 0.95), weight_decay=0.25)
    for _ in range(7):
        sum((value**3).sum() for value in trained.values()).backward()
        optimizer.step()
    torch.save({"model": weights, "optimizer": optimizer.state_dict(), "step": 7}, tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "out", to="lbann", template=DISTRIBUTED)
    result = ckpttool.open(tmp_path / "out")
    assert (result.trainer.step, result.trainer.epoch, result.optimizers[0].step) == (7, 3, 7)
    assert one(tmp_path / "out", "*.last.*").read_text() == "hook=training_end epoch=3 step=7\n"
    assert result.optimizers[0].groups[0].settings["weight_decay"] == 0.25
    record = model_file.parse(MemorySource(one(tmp_path / "out", "model.bin").read_bytes())).weights[0]
    assert record.settings["beta1_power"].value == pytest.approx(0.8**7)
    moment = optimizer.state[trained["fc2.weight"]]["exp_avg"]
    np.testing.assert_array_equal(result["optim/fc2_linearity_weights/exp_avg"].numpy(), moment)
    with pytest.raises(RefusedError, match="by sgd in the template"):
        ckpttool.convert(tmp_path / "run.pt", tmp_path / "other", to="lbann", template=SHARED, allow_loss=True)


def test_new_weights_never_meet_the_templates_moments(tmp_path):
    ckpttool.convert(DUMPS / "save_model", tmp_path / "out", to="lbann", template=DISTRIBUTED)
    result = ckpttool.open(tmp_path / "out")
    np.testing.assert_array_equal(result["conv1_kernel"].numpy(), truth(DUMPS)["model/conv1_kernel"])
    assert not any(result[key].numpy().any() for key, *_ in result.slots())
    assert result.optimizers[0].step == 0
    assert not codes(tmp_path / "out", "error")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"fc2.weight": np.zeros((7, 9), "f4")}, r"shape \[7, 9\], but the template needs \[9, 7\]"),
        ({"fc2.weight": None}, "lacks fc2_linearity_weights or fc2.weight"),
        ({"fc9.weight": np.zeros(3, "f4")}, "no place for fc9.weight"),
    ],
)
def test_another_model_does_not_fit_a_template(change, complaint, tmp_path):
    ckpttool.convert(SHARED, tmp_path / "a.safetensors", names="torch")
    weights = load_file(tmp_path / "a.safetensors") | change
    save_file({name: value for name, value in weights.items() if value is not None}, tmp_path / "b.safetensors")
    with pytest.raises(RefusedError, match=complaint):
        ckpttool.convert(tmp_path / "b.safetensors", tmp_path / "out", to="lbann", template=SHARED)


def test_files_for_load_model_are_those_of_save_model(tmp_path):
    ckpttool.convert(DUMPS / "distributed_binary", tmp_path / "out", to="lbann")
    assert files(tmp_path / "out") == files(DUMPS / "save_model/trainer0/model0")
    ckpttool.convert(SHARED, tmp_path / "more", to="lbann", with_state=False)
    assert files(tmp_path / "more").keys() == files(tmp_path / "out").keys()


def test_matrix_sizes_that_an_export_has_lost_are_reported_as_assumed(tmp_path):
    ckpttool.convert(SHARED, tmp_path / "weights.safetensors")
    report = ckpttool.convert(tmp_path / "weights.safetensors", tmp_path / "out", to="lbann").report
    assert any(entry.kind == "assumed" and "height x width" in entry.message for entry in report)


def test_inspect_tells_the_newest_from_what_lbann_resumes(tmp_path):
    out = run("inspect", DISTRIBUTED).out
    assert re.search(r"newest checkpoint\W+sgd.rank.\*.distributed.training_end.epoch.2.step.4", out)
    assert re.search(r"LBANN itself\W+starts from scratch", out)
    assert "lbann-not-resumed" in codes(DISTRIBUTED, "warning")
    details = ckpttool.open(BOTH).details
    assert details["LBANN itself"] == "resumes from sgd.shared.training_end.epoch.2.step.6"
    assert details["LBANN with per_rank_dir"].startswith("aborts")
    assert ckpttool.open(BOTH / "local").format == "lbann-distributed"


def test_a_save_newer_than_its_pointer_is_passed_over(tmp_path):
    step = one(writable_copy(SHARED, tmp_path / "run"), "sgd.shared.*")
    shutil.copytree(step, step.with_name("sgd.shared.training_end.epoch.5.step.10"))
    assert ckpttool.open(tmp_path / "run").trainer.step == 4
    assert codes(tmp_path / "run", "error") == {"unfinished-save"}


def test_the_user_picks_among_trainers_and_models(tmp_path):
    root = writable_copy(SHARED, tmp_path / "run")
    shutil.copytree(root / "trainer0", root / "trainer1")
    assert "several trainers: trainer0, trainer1" in run("inspect", root, status=2).err
    model = one(root / "trainer1", "model0")
    shutil.copytree(model, model.with_name("critic"))
    assert "several models: critic, model0" in run("inspect", root / "trainer1", status=2).err
    assert ckpttool.open(model).trainer.step == 4


def test_without_rng_state_an_exact_resume_is_called_impossible(tmp_path):
    (finding,) = [found for found in ckpttool.validate(MANY_LAYERS).findings if found.code == "lbann-state-missing"]
    assert "exact resume" in finding.message
    assert "no RNG state" in run("reshard", MANY_LAYERS, tmp_path / "out", "--dp", 2, status=2).err


def test_missing_ranks_and_differing_copies_are_errors(tmp_path):
    root = writable_copy(BOTH / "local", tmp_path / "run")
    file = one(one(root, "*.rank.3.*"), "model.bin")
    data = bytearray(file.read_bytes())
    record = next(it for it in model_file.parse(MemorySource(bytes(data))).weights if it.optimizer)
    data[record.values.values_start + 2] ^= 0x10
    file.write_bytes(data)
    assert codes(root, "error") == {"replicas-differ"}
    for rank in (3, 2):
        shutil.rmtree(one(root, f"*.rank.{rank}.*"))
        assert codes(root, "error") == {"rank-missing"}


def test_every_cut_and_every_lost_byte_is_refused_with_an_offset():
    data = one(SHARED, "model.bin").read_bytes()
    start = model_file.parse(MemorySource(data)).layer_bytes.stop
    cuts = [data[:stop] for stop in range(1, len(data), 37)]
    for damaged in [*cuts, *(data[:at] + data[at + 1 :] for at in range(start, len(data), 41)), data + b"\0"]:
        with pytest.raises(DamagedError, match=r"model.bin: .*offset \d"):
            model_file.parse(MemorySource(damaged, "model.bin"))


def test_default_grids():
    assert [tuple(default_grid(n)) for n in (2, 3, 4, 5, 6, 8)] == [(1, 2), (1, 3), (2, 2), (5, 1), (2, 3), (2, 4)]


@given(
    st.sampled_from([grid for ranks in range(1, 13) for grid in all_grids(ranks)]),
    st.sampled_from([("MC", "MR"), ("MC", "STAR"), ("STAR", "MR"), ("VC", "STAR"), ("STAR", "VR"), ("STAR", "STAR")]),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
)
def test_blocks_join_to_their_matrix_on_the_inferred_grid(grid, distribution, shape):
    matrix = np.arange(shape[0] * shape[1], dtype="f4").reshape(shape)
    blocks = [grid.block(from_numpy(matrix), distribution, rank) for rank in range(grid.ranks)]
    if distribution == ("MC", "MR"):
        expected = matrix[(grid.ranks - 1) % grid.height :: grid.height, grid.width - 1 :: grid.width]
        np.testing.assert_array_equal(blocks[-1].numpy(), expected)
    sizes = {Blocks(distribution, shape, tuple(block.shape for block in blocks)): "matrix"}
    try:
        found = infer_grids(sizes, grid.ranks, {}, "folder")
    except RefusedError:
        found = infer_grids(sizes, grid.ranks, {"grid_height": grid.height}, "folder")
    np.testing.assert_array_equal(found[0].join(distribution, blocks).numpy(), matrix)


@pytest.mark.parametrize("template", [FIXTURES / "keras/sgd.keras", FIXTURES / "keras", DUMPS / "save_model", "absent"])
def test_a_template_of_another_kind_is_a_usage_error(template, tmp_path):
    with pytest.raises(ckpttool.UsageError, match="--template must be an LBANN checkpoint"):
        ckpttool.convert(SHARED, tmp_path / "out", to="lbann", template=tmp_path / template)


def test_a_damaged_template_is_still_called_damaged(tmp_path):
    one(writable_copy(SHARED, tmp_path / "template"), "model.bin").write_bytes(b"cut")
    with pytest.raises(DamagedError, match=r"model\.bin"):
        ckpttool.convert(SHARED, tmp_path / "out", to="lbann", template=tmp_path / "template")


def test_one_of_adams_two_moments_is_not_written_alone(tmp_path):
    source = ckpttool.open(DISTRIBUTED)
    del source.optimizers[0].state["conv1_kernel"]["exp_avg_sq"]
    with pytest.raises(RefusedError, match="without its exp_avg_sq"):
        ckpttool.convert(source, tmp_path / "out", to="lbann")
    ckpttool.convert(source, tmp_path / "out", to="lbann", allow_loss=True)
    assert not ckpttool.open(tmp_path / "out")["optim/conv1_kernel/exp_avg"].numpy().any()


def test_the_templates_batch_size_and_loss_scale_are_reported(tmp_path):
    source = ckpttool.open(SHARED)
    assert not ckpttool.convert(source, tmp_path / "out", to="lbann", template=SHARED, dry_run=True).report
    source.trainer.batch_size, source.trainer.loss_scale = 512, 1024.0
    report = ckpttool.convert(source, tmp_path / "out", to="lbann", template=SHARED, dry_run=True).report
    assert [(entry.kind, entry.message.partition(":")[0]) for entry in report] == [
        ("dropped", "the source's mini-batch size of 512"),
        ("dropped", "the source's loss scale of 1024"),
    ]
