"""Reading, resharding and refusing DeepSpeed checkpoints, judged by DeepSpeed's own files."""

import hashlib
import json
import shutil
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import contents, corpus, run, writable_copy
from support.deepspeed_samples import (
    OLD_REWARD,
    PIPELINE,
    REWARD,
    ZERO1,
    ZERO2,
    ZERO3,
    assert_as_deepspeed_wrote,
    there_and_back,
    truth,
)
from support.torch_files import edit_tree, load_tree

import ckpttool
from ckpttool.adapter import dtypes, from_numpy, full, zeros
from ckpttool.engine.local import LocalFile
from ckpttool.formats.deepspeed import partitions, stages

TAG = "global_step3"
MODEL, MODEL3 = f"{TAG}/mp_rank_00_model_states.pt", TAG + "/zero_pp_rank_{}_mp_rank_00_model_states.pt"
RANK = TAG + "/zero_pp_rank_{}_mp_rank_00_optim_states.pt"
TRAINED = (ZERO1, ZERO2, ZERO3, PIPELINE)
WHOLE_CORPUS = (
    *("zero0_gpt2_bf16_dp2", "zero0_llama_fp32_dp2", "zero1_llama_bf16_fp32accum_dp3", "pipe_gpt2_zero0_fp32_pp2_dp1"),
    *("zero2_gpt2_fp16_aligned_roundrobin_dp3", "zero2_llama_bf16_frozen_dp2", "zero3_gpt2_bf16_subgroups_dp3"),
    *("zero3_llama_bf16_frozen_dp3", "v0_14_zero2_llama_bf16_dp3", "v0_14_zero3_gpt2_bf16_dp2"),
)


def case_name(value):
    return value.parent.name if hasattr(value, "parent") else None


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def codes(path, status):
    return {finding["code"]: finding for finding in run("validate", path, "--json", status=status).json["findings"]}


def config_file(folder, **config):
    (folder / "ds.json").write_text(json.dumps(config))
    return folder / "ds.json"


@pytest.mark.parametrize("sample", [*TRAINED, REWARD, OLD_REWARD], ids=case_name)
def test_tensors_are_those_of_the_live_engine(sample):
    checkpoint = ckpttool.open(sample)
    tensors = {key: tensor for key, tensor in checkpoint.tensors().items() if not key.endswith("/step")}
    tensors |= {f"model/{alias}": checkpoint[alias] for alias in checkpoint.ties}
    data = b"".join(f"{key}{list(tensors[key].shape)}".encode() + tensors[key].tobytes() for key in sorted(tensors))
    assert hashlib.sha256(data).hexdigest() == truth(sample)["sha256"]
    assert checkpoint.ties == truth(sample).get("tied", {})
    assert run("validate", sample, "--strict", "--json").json["ok"]


def test_progress_and_settings():
    checkpoint = ckpttool.open(ZERO2)
    trainer, (optimizer,) = checkpoint.trainer, checkpoint.optimizers
    assert checkpoint.layout == ckpttool.Layout(dp=4, tp=1, pp=1, zero=2)
    assert (trainer.step, trainer.samples, trainer.batch_size, trainer.scheduler["last_epoch"]) == (3, 36, 12, 3)
    assert (optimizer.kind, optimizer.step, optimizer.rule) == ("adamw", 3, {"max_grad_norm": 1.0})
    assert [group.settings["weight_decay"] for group in optimizer.groups] == [0.1, 0.0]


@pytest.mark.parametrize("sample", TRAINED, ids=case_name)
def test_the_files_come_back_as_deepspeed_wrote_them(sample, tmp_path):
    assert_as_deepspeed_wrote(there_and_back(sample, tmp_path), sample)


@pytest.mark.corpus
@pytest.mark.parametrize("case", WHOLE_CORPUS)
def test_every_kind_of_file_comes_back(case, tmp_path):
    sample = corpus(f"deepspeed/{case}/checkpoint")
    # DeepSpeed's slice mappings are wrong with round robin, and stage 3 leaves junk in its padding.
    skipped = ["param_slice_mappings"] * ("roundrobin" in case) + ["fp32_flat_groups", "frozen_param_fragments"]
    back = there_and_back(sample, tmp_path)
    assert_as_deepspeed_wrote(back, sample, skipped)
    assert contents(ckpttool.open(back)) == contents(ckpttool.open(sample))


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_4_to_3_to_12_ranks_keeps_everything(zero, tmp_path):
    ckpttool.reshard(ZERO2, tmp_path / "three", dp=3, zero=zero, check=True)
    ckpttool.reshard(tmp_path / "three", tmp_path / "twelve", dp=12)
    source, result = ckpttool.open(ZERO2), ckpttool.open(tmp_path / "twelve")
    assert contents(result) == contents(source)
    assert (result.ties, result.optimizers[0].groups) == (source.ties, source.optimizers[0].groups)
    assert (result.layout.dp, result.layout.zero, result.trainer.known()) == (12, zero, source.trainer.known())


@pytest.mark.parametrize("zero", [2, 3])
def test_universal_keeps_small_sub_groups_and_frozen_weights(zero, tmp_path, out):
    source = ckpttool.open(ZERO3)
    optimizer, frozen = source.optimizers[0], "model.embed_tokens.weight"
    del optimizer.state[frozen]
    optimizer.groups[0].params.remove(frozen)
    config = config_file(tmp_path, zero_optimization={"sub_group_size": 300})
    ckpttool.reshard(source, out, dp=3, zero=zero, to="deepspeed-universal", ds_config=config)
    result = ckpttool.open(out)
    assert result.format == "deepspeed-universal"
    assert contents(result) == contents(source)
    assert result.optimizers[0].groups == optimizer.groups
    assert "deepspeed-universal-loader" in codes(out, 0)


def test_a_pipeline_goes_through_the_universal_form_and_other_stages(tmp_path, out):
    ckpttool.convert(PIPELINE, tmp_path / "universal", to="deepspeed-universal")
    said = run("reshard", tmp_path / "universal", tmp_path / "four", "--to", "deepspeed", "--pp", 4).text
    assert "stage boundaries 0,4,5,6,9" in said
    run("reshard", tmp_path / "four", out, "--pp", 2, "--partition", "0,5,9", "--tied-layers", "0,8")
    assert_as_deepspeed_wrote(out, PIPELINE)


@pytest.mark.parametrize(
    ("sample", "arguments", "message"),
    [
        (ZERO2, ["--pp", 2], "PipelineModule"),
        (PIPELINE, ["--zero", 3], "do not run at ZeRO stage 3"),
        (PIPELINE, ["--pp", 3, "--partition", "0,5,9"], "needs 4 rising numbers"),
        (PIPELINE, ["--pp", 3, "--partition", "0,2,3,9"], "nothing to train"),
        (PIPELINE, ["--pp", 3, "--tied-layers", "0,3"], "not the uses of one layer"),
        (ZERO3, ["--weights-only"], "there is no optimizer"),
    ],
    ids=case_name,
)
def test_layouts_that_deepspeed_cannot_resume_are_refused(sample, arguments, message, out):
    assert message in run("reshard", sample, out, *arguments, status=2).err
    assert not out.exists()


def test_fp32_export_takes_the_masters_and_reads_no_moments(tmp_path, out, monkeypatch):
    ckpttool.reshard(ZERO1, out, dp=4, zero=3)
    source, reads, read_into = ckpttool.open(out), [], LocalFile.read_into
    moments = [
        view for key, t in source.tensors().items() if "exp_avg" in key for view in t.views() if view.nbytes > 256
    ]

    def recording(self, offset, buffer):
        reads.append((self.name, offset, offset + len(buffer)))
        return read_into(self, offset, buffer)

    monkeypatch.setattr(LocalFile, "read_into", recording)
    report = ckpttool.convert(source, tmp_path / "fp32.safetensors", dtype="fp32").report
    assert reads
    assert not [v for v in moments for name, low, high in reads if name == v.source.name and low <= v.offset < high]
    assert any("master weights" in entry.message for entry in report)
    for name, tensor in ckpttool.open(tmp_path / "fp32.safetensors").weights.items():
        assert tensor.tobytes() == source.optimizers[0].state[name]["master"].tobytes()


def test_steps_keep_their_type_and_must_agree(tmp_path, out):
    source = ckpttool.open(ZERO3)
    for slots in source.optimizers[0].state.values():
        slots["step"] = 3
    ckpttool.reshard(source, out, zero=2)
    assert load_tree(out / RANK.format(1))["optimizer_state_dict"]["base_optimizer_state"]["state"][1]["step"] == 3
    source.optimizers[0].state["lm_head.weight"]["step"] = 2
    with pytest.raises(ckpttool.RefusedError, match="one step"):
        ckpttool.reshard(source, tmp_path / "mixed")


def with_config_by_path(folder):
    """What DeepSpeed saves when it was given its config as a file name."""
    for path in folder.glob("*/*_model_states.pt"):
        edit_tree(path, lambda tree: tree.update(ds_config="ds.json") if "ds_config" in tree else None)
    return folder


@pytest.mark.parametrize("sample", [ZERO2, PIPELINE], ids=case_name)
@pytest.mark.parametrize("round_robin", [False, True])
def test_round_robin_shows_without_a_stored_config(sample, round_robin, tmp_path, out):
    config = config_file(tmp_path, zero_optimization={"round_robin_gradients": round_robin})
    ckpttool.reshard(sample, tmp_path / "source", dp=2, ds_config=config)
    ckpttool.reshard(sample, tmp_path / "expected", dp=3, ds_config=config)
    said = run("reshard", with_config_by_path(tmp_path / "source"), out, "--dp", 3).text
    found, expected = ([*map(list, load_tree(path / MODEL)["param_shapes"])] for path in (out, tmp_path / "expected"))
    assert found == expected
    assert "round_robin_gradients is off" not in said


def test_round_robin_that_one_rank_cannot_show_is_asked_for(tmp_path, out):
    config = config_file(tmp_path, zero_optimization={"round_robin_gradients": True})
    ckpttool.reshard(ZERO2, tmp_path / "source", dp=1, ds_config=config)
    ckpttool.reshard(ZERO2, tmp_path / "expected", dp=3, ds_config=config)
    source = with_config_by_path(tmp_path / "source")
    run("reshard", source, tmp_path / "same", "--dp", 1)
    assert "--ds-config" in run("reshard", source, out, "--dp", 3, status=2).err
    run("reshard", source, out, "--dp", 3, "--ds-config", config)
    found, expected = ([*map(list, load_tree(path / MODEL)["param_shapes"])] for path in (out, tmp_path / "expected"))
    assert found == expected


def test_round_robin_that_the_resuming_run_would_ignore_is_refused(tmp_path, out):
    zero, types = {"stage": 1, "round_robin_gradients": True}, {"grad_accum_dtype": "fp32"}
    config = config_file(tmp_path, zero_optimization=zero, data_types=types, bf16={"enabled": True})
    assert "round_robin_gradients" in run("reshard", ZERO2, out, "--zero", 1, "--ds-config", config, status=2).err


@pytest.mark.parametrize(("given", "dynamic", "scale"), [({}, True, 65536), ({"loss_scale": 128}, False, 128)])
def test_a_run_that_resumes_in_fp16_gets_its_own_loss_scaler(given, dynamic, scale, tmp_path, out):
    ckpttool.reshard(ZERO2, out, ds_config=config_file(tmp_path, fp16={"enabled": True, **given}))
    saved = load_tree(out / RANK.format(0))["optimizer_state_dict"]
    assert (saved["dynamic_loss_scale"], saved["loss_scaler"].state["cur_scale"]) == (dynamic, scale)


def from_pytorch(tmp_path):
    ckpttool.convert(ZERO3, tmp_path / "dcp", to="dcp")
    return ckpttool.open(tmp_path / "dcp")


def test_a_frozen_group_takes_its_learning_rate_with_it(tmp_path, out):
    source = from_pytorch(tmp_path)
    (optimizer,) = source.optimizers
    source.trainer.scheduler["base_lrs"] = [1e-5, 1e-2]
    for name in optimizer.groups[0].params:
        del optimizer.state[name]
    ckpttool.convert(source, out, to="deepspeed")
    assert load_tree(out / MODEL)["lr_scheduler"]["base_lrs"] == [1e-2]


@pytest.mark.parametrize("is_usual", [True, False])
def test_an_unusual_order_of_a_pytorch_optimizer_is_kept_and_reported(is_usual, tmp_path, out):
    source = from_pytorch(tmp_path)
    if not is_usual:
        source.optimizers[0].groups[0].params.sort()
    report = ckpttool.convert(source, out, to="deepspeed", config={"model_type": "llama"}).report
    assert list(load_tree(out / MODEL)["param_shapes"][0]) == source.optimizers[0].groups[0].params
    assert any("not that of named_parameters()" in entry.message for entry in report) != is_usual


def stale_step(tree):
    tree["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"] = full(dtypes.FLOAT32, (), 2)


def leftover(tree):
    tree["param_shapes"][1]["transformer.ln_f.bias"] = (12,)


def swap_ranks(folder):
    for old, new in ((0, "aside"), (1, 0), ("aside", 1)):
        (folder / RANK.format(old)).rename(folder / RANK.format(new))


def placeholder(tree):
    tree["module"]["transformer.wpe.weight"] = zeros(dtypes.FLOAT32, [0])


def unsaved(tree):
    tree["module"]["model.frozen.weight"] = zeros(dtypes.FLOAT32, [0])


@pytest.mark.parametrize(
    ("sample", "damage", "code", "message"),
    [
        (ZERO2, lambda f: (f / RANK.format(2)).unlink(), "rank-missing", "rank 2 of 4 is missing"),
        (ZERO3, lambda f: (f / MODEL3.format(0)).unlink(), "rank-missing", "rank 0 of 2 is missing"),
        (ZERO2, lambda f: edit_tree(f / RANK.format(1), stale_step), "step-mismatch", "different steps"),
        (ZERO3, lambda f: edit_tree(f / MODEL3.format(1), lambda t: t.update(global_steps=2)), "step-mismatch", "is 2"),
        (ZERO2, lambda f: shutil.copy(f / RANK.format(0), f / RANK.format(1)), "rank-duplicate", "of rank 0"),
        (ZERO3, lambda f: shutil.copy(f / RANK.format(0), f / RANK.format(1)), "rank-duplicate", "same data"),
        (ZERO3, swap_ranks, "rank-duplicate", "saved as zero_pp_rank_1_"),
        (ZERO2, lambda f: shutil.copy(f / RANK.format(0), f / RANK.format(4)), "layout-mismatch", "only 4"),
        (ZERO2, lambda f: edit_tree(f / MODEL, leftover), "shard-tiling", "elements"),
        (ZERO2, lambda f: edit_tree(f / MODEL, placeholder), "zero-ungathered", "never gathered"),
        (ZERO3, lambda f: edit_tree(f / MODEL3.format(0), unsaved), "zero-ungathered", "shape [0]"),
        (PIPELINE, lambda f: (f / TAG / "layer_04-model_states.pt").unlink(), "file-missing", "layer's file"),
        (PIPELINE, lambda f: (f / TAG / "layer_00-model_states.pt").unlink(), "file-missing", "layer's file"),
        (ZERO2, lambda f: (f / "latest").write_text("global_step9"), "unfinished-save", "latest names it"),
    ],
    ids=case_name,
)
def test_damage_is_named(sample, damage, code, message, out):
    damage(writable_copy(sample, out))
    assert message in codes(out, 1)[code]["message"]


def test_one_ranks_file_is_not_taken_for_a_model(out):
    assert "placeholders of shape [0]" in run("convert", ZERO3 / MODEL3.format(0), out, "--to", "hf", status=2).err


def test_what_the_loader_passes_over_is_a_warning(out):
    edit_tree(writable_copy(ZERO2, out) / MODEL, lambda tree: tree.update(lr_scheduler=None, frozen_param_shapes=None))
    (out / "latest").unlink()
    assert {"deepspeed-latest", "deepspeed-scheduler-lost", "deepspeed-frozen-excluded"} <= codes(out, 0).keys()


def test_quantized_state_stops_a_reshard_but_not_an_export(tmp_path, out):
    def quantize(tree):
        tree["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["absmax"] = zeros(dtypes.FLOAT32, [2])

    for rank in range(2):
        edit_tree((out if rank else writable_copy(ZERO3, out)) / RANK.format(rank), quantize)
    run("reshard", out, tmp_path / "three", "--dp", 3, status=2)
    run("convert", out, tmp_path / "weights.safetensors")
    assert ckpttool.diff(ZERO3, tmp_path / "weights.safetensors", weights_only=True).to_json()["identical"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("mp_rank_01_model_states.pt", "tensor-parallel"),
        ("layer_01-model_01-model_states.pt", "tensor-parallel"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_unsupported_kinds_are_refused_by_name(name, kind, tmp_path, out):
    shutil.copy(ZERO2 / MODEL, writable_copy(ZERO2, out) / TAG / name)
    assert kind in run("convert", out, tmp_path / "model.safetensors", status=2).err


def test_a_run_means_its_newest_whole_save_and_force_spares_it(out):
    writable_copy(ZERO2, out)
    run("reshard", ZERO3, out, "--dp", 3, "--force")
    (writable_copy(out / TAG, out / "global_step10") / RANK.format(1).partition("/")[2]).unlink()
    assert ckpttool.open(out).path.endswith(TAG)
    assert "several checkpoints" in run("reshard", ZERO3, out, "--force", status=2).err


def test_reward_names_go_round(tmp_path):
    classifier, new, old = tmp_path / "classifier", tmp_path / "new", tmp_path / "old"
    assert run("inspect", OLD_REWARD).out.count("DeepSpeed-Chat")
    run("convert", OLD_REWARD, classifier, "--to", "hf", "--names", "sequence-classification")
    run("convert", classifier, new, "--to", "deepspeed", "--names", "deepspeed-chat")
    run("convert", new, old, "--to", "deepspeed", "--names", "deepspeed-chat-old")
    assert ckpttool.open(classifier).config["architectures"] == ["OPTForSequenceClassification"]
    assert "rwtransformer.decoder.embed_tokens.weight" in load_tree(new / "pytorch_model.bin")
    assert contents(ckpttool.open(old)) == contents(ckpttool.open(OLD_REWARD))
    refusal = run("convert", ZERO3, tmp_path / "no", "--to", "hf", "--names", "deepspeed-chat", status=2)
    assert "no reward model" in refusal.err


@given(st.lists(st.lists(st.integers(1, 11), max_size=2), min_size=1, max_size=4), st.integers(1, 20), st.data())
def test_partitions_match_their_definition(lengths, ranks, data):
    shapes = {f"w{index}": tuple(shape) for index, shape in enumerate(lengths)}
    arrays = {n: np.arange(prod(s), dtype="f4").reshape(s) + 1000 * i + 1 for i, (n, s) in enumerate(shapes.items())}
    whole = np.concatenate([array.ravel() for array in arrays.values()])
    each = [np.pad(array.ravel(), (0, -array.size % ranks)).reshape(ranks, -1) for array in arrays.values()]
    for layout, expected in (
        (partitions.FlatGroup(shapes, ranks), np.pad(whole, (0, -whole.size % (2 * ranks))).reshape(ranks, -1)),
        (partitions.Zero3SubGroup(shapes, ranks), np.concatenate(each, axis=1)),
    ):
        parts = layout.split({name: from_numpy(array) for name, array in arrays.items()})
        assert [part.numpy().tolist() for part in parts] == expected.tolist()
        for name, tensor in layout.join([from_numpy(row) for row in expected]).items():
            box = tuple(slice(data.draw(st.integers(0, n)), None, data.draw(st.integers(1, 2))) for n in tensor.shape)
            assert np.array_equal(tensor[box].transposed().numpy(), arrays[name][box].T)
    assert partitions.undo_round_robin(partitions.round_robin(list(shapes), ranks), ranks) == list(shapes)


@given(st.lists(st.integers(0, 50), min_size=2, max_size=9), st.integers(1, 9))
def test_stage_boundaries_cover_the_layers(sizes, count):
    for method in stages.partition_balanced, stages.partition_uniform:
        bounds = method(sizes, min(count, len(sizes)))
        assert bounds == sorted(set(bounds))
        assert (bounds[0], bounds[-1], len(bounds)) == (0, len(sizes), min(count, len(sizes)) + 1)


def test_swapped_stage_3_files_of_our_own_are_caught(tmp_path):
    run("reshard", ZERO3, tmp_path / "out", "--dp", "3")
    first, second, _ = sorted((tmp_path / "out").glob("*/*_optim_states.pt"))
    contents_of = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents_of[0])
    first.write_bytes(contents_of[1])
    assert "another rank's partition" in run("validate", tmp_path / "out", status=1).out
