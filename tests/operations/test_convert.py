import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURES, run, writable_copy
from support.models import raw_bytes
from support.synthetic import llama

import ckpttool
from ckpttool.adapter import cast, dtypes, from_bytes

LLAMA, DDP = FIXTURES / "torch" / "llama.pth", FIXTURES / "torch" / "ddp.pth.tar"
FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("in_range", [False, True])
def test_casts_round_exactly_as_torch_does(source, target, in_range):
    rng = np.random.default_rng(0)
    every_half = np.arange(1 << 16, dtype=np.uint32) << 16
    ties = [every_half | low for low in (0, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001)]
    bits = np.concatenate([*ties, rng.integers(0, 1 << 32, 100_000, np.uint32)])
    values = torch.from_numpy(bits.view(np.float32)).double()
    values = torch.cat([values, values * (1 + 2**-40)]).to(getattr(torch, source))
    if in_range:
        values = values[values.double().abs() <= torch.finfo(getattr(torch, target)).max]
    expected = values.to(getattr(torch, target))
    found = cast(from_bytes(raw_bytes(values), dtypes.parse(source)), dtypes.parse(target), "w").torch()
    is_nan = expected.double().isnan()
    assert torch.equal(found.double().isnan(), is_nan)
    assert raw_bytes(found[~is_nan]) == raw_bytes(expected[~is_nan])


def test_only_floats_are_cast_and_optimizer_state_stays(tmp_path):
    save_file(
        {"n": torch.tensor([257]), "mask": torch.tensor([True]), "w": torch.tensor([257.0])},
        tmp_path / "in.safetensors",
    )
    run("convert", tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--dtype", "bf16")
    assert {name: t.item() for name, t in load_file(tmp_path / "out.safetensors").items()} == {
        "n": 257,
        "mask": True,
        "w": 256,
    }
    for flags, expected in (([], "float32"), (["--state-dtype", "bf16"], "bfloat16")):
        run("convert", DDP, tmp_path / "out.pt", "--dtype", "fp16", "--force", *flags)
        written = ckpttool.open(tmp_path / "out.pt")
        assert written["fc.weight"].dtype.name == "float16"
        assert written["optim/fc.weight/momentum_buffer"].dtype.name == expected


@pytest.mark.parametrize(("value", "dtype"), [(70000.0, "fp16"), (-65520.0, "fp16"), (3.4e38, "bf16"), (500.0, "fp8")])
def test_an_overflow_is_refused_by_name(tmp_path, value, dtype):
    save_file({"mask": torch.tensor([-torch.inf]), "big": torch.tensor([1.0, value])}, tmp_path / "in.safetensors")
    command = ("convert", tmp_path / "in.safetensors", tmp_path / "out.pt", "--dtype", dtype)
    assert "big has values that overflow" in run(*command, status=2).err
    assert os.listdir(tmp_path) == ["in.safetensors"]
    assert "lost: big" in run(*command, "--allow-loss").out


def test_selection_and_renaming_carry_slots_and_ties(tmp_path):
    run(
        "convert",
        DDP,
        tmp_path / "out.safetensors",
        "--with-state",
        "--include",
        "conv*",
        "--exclude",
        "*.bias",
        "--rename",
        r"conv(\d)=c\1",
    )
    keys = {key for key in load_file(tmp_path / "out.safetensors") if key.startswith(("model/", "optim/"))}
    assert keys == {
        "model/c1.weight",
        "model/c2.weight",
        "optim/c1.weight/momentum_buffer",
        "optim/c2.weight/momentum_buffer",
    }
    assert "both be named" in run("convert", DDP, tmp_path / "x.pt", "--rename", r"conv\d=c", status=2).err
    shared = torch.ones(3)
    torch.save({"owner": shared, "alias": shared}, tmp_path / "tied.pt")
    run("convert", tmp_path / "tied.pt", tmp_path / "alias.safetensors", "--exclude", "owner")
    assert list(load_file(tmp_path / "alias.safetensors")) == ["alias"]


def test_a_dry_run_writes_nothing_and_lists_what_is_pending(tmp_path):
    result = run("convert", DDP, tmp_path / "new" / "out.safetensors", "--dry-run", "--dtype", "fp16", "--json").json
    assert os.listdir(tmp_path) == []
    assert result["pending"] == ["casts do not overflow", "stored checksums match"]
    assert [entry["kind"] for entry in result["report"]] == ["cast", "dropped"]
    run("convert", DDP, tmp_path / "new" / "out.safetensors", "--dtype", "fp16")
    assert result["files"][0]["size"] == (tmp_path / "new" / "out.safetensors").stat().st_size


def test_output_is_the_same_for_any_threads_and_memory(tmp_path):
    torch.manual_seed(0)
    torch.save(
        {"wide": torch.randn(3, 40_000), "turned": torch.randn(300, 500).T, "step": torch.randn(9_000, 8)[:, ::3]},
        tmp_path / "in.pt",
    )
    outputs = set()
    for jobs, memory in ((1, "48KiB"), (3, "200KiB"), (4, "1GiB")):
        run(
            "convert", tmp_path / "in.pt", tmp_path / "out.pt", "--force", "--jobs", jobs, "--memory", memory, "--check"
        )
        outputs.add((tmp_path / "out.pt").read_bytes())
    assert len(outputs) == 1
    assert all(
        torch.equal(t, torch.load(tmp_path / "in.pt")[name]) for name, t in torch.load(tmp_path / "out.pt").items()
    )


def test_a_file_with_only_flat_keys_opens(tmp_path):
    save_file(
        {"model/a/b": torch.ones(2), "optim/a/b/exp_avg": torch.ones(2), "optim/@1/a/b/sum": torch.ones(2)},
        tmp_path / "in.safetensors",
    )
    checkpoint = ckpttool.open(tmp_path / "in.safetensors")
    assert list(checkpoint.weights) == ["a/b"]
    assert [list(optimizer.state["a/b"]) for optimizer in checkpoint.optimizers] == [["exp_avg"], ["sum"]]


def test_the_api_reads_any_slice_lazily_and_writes_a_checkpoint_in_hand(tmp_path):
    checkpoint, expected = ckpttool.open(LLAMA), torch.load(LLAMA)["output.weight"]
    assert torch.equal(checkpoint["output.weight"][3:20:2, -1].torch(), expected[3:20:2, -1])
    checkpoint.weights = {"part": checkpoint["output.weight"][:4].transposed()}
    ckpttool.convert(checkpoint, tmp_path / "out.safetensors")
    assert torch.equal(load_file(tmp_path / "out.safetensors")["part"], expected[:4].T)


BAD_FILES = {
    "empty": (b"", "empty"),
    "cut short": (LLAMA.read_bytes()[:30_000], "cut short"),
    "legacy cut short": ((FIXTURES / "torch" / "legacy.pt").read_bytes()[:500], "cut short"),
    "safetensors cut short": (
        b"\x40" + bytes(7) + b'{"w":{"dtype":"F32","shape":[9],"data_offsets":[0,36]}}'.ljust(70),
        "needs 108",
    ),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    "page": (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
    "unknown": (b"WHAT" + bytes(99), "unknown format"),
}


@pytest.mark.parametrize("name", ["bad.pt", "bad.safetensors"])
@pytest.mark.parametrize("kind", BAD_FILES)
def test_bad_input_gets_one_message_and_leaves_nothing(tmp_path, kind, name):
    data, message = BAD_FILES[kind]
    (tmp_path / name).write_bytes(data)
    (line,) = run("convert", tmp_path / name, tmp_path / "out.h5", status=2).err.splitlines()
    assert name in line
    assert message in line
    assert os.listdir(tmp_path) == [name]
    assert message in run("validate", tmp_path / name, status=1).out


def test_usage_errors_suggest_what_was_meant(tmp_path):
    assert "no such file" in run("validate", tmp_path / "absent", status=2).text
    assert "Did you mean safetensors" in run("convert", LLAMA, tmp_path / "x", "--to", "safetensor", status=2).err
    assert "Did you mean inspect" in run("inpsect", status=2).err
    assert "--to" in run("convert", LLAMA, tmp_path / "x.model", status=2).err
    assert "not for torch" in run("convert", LLAMA, tmp_path / "x.pt", "--max-shard-size", "1GB", status=2).err


@pytest.mark.parametrize(
    ("weight", "scale"),
    [
        ("experts.gate_up_proj", "experts.gate_up_proj_scale_inv"),
        ("fc.weight_packed", "fc.input_global_scale"),
        ("fc.weight._data", "fc.weight._scale"),
        ("fc.weight", "fc.weight.absmax"),
    ],
)
def test_no_kind_of_quantized_weight_or_scale_is_cast(tmp_path, weight, scale):
    tensors = {weight: torch.ones(4).to(torch.float8_e4m3fn), scale: torch.rand(1), "attn.k_scale": torch.rand(1)}
    save_file({**tensors, "norm.weight": torch.ones(4)}, tmp_path / "in.safetensors")
    run("convert", tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--dtype", "bf16")
    found = {name: tensor.dtype for name, tensor in load_file(tmp_path / "out.safetensors").items()}
    assert found == {**{name: tensor.dtype for name, tensor in tensors.items()}, "norm.weight": torch.bfloat16}


def test_a_second_moment_is_not_silently_rounded_to_zero(tmp_path):
    tensors = {
        "model/w": torch.ones(2),
        "optim/w/exp_avg": torch.full((2,), 1e-5),
        "optim/w/exp_avg_sq": torch.full((2,), 1e-11),
    }
    save_file(tensors, tmp_path / "in.safetensors")
    command = ("convert", tmp_path / "in.safetensors", tmp_path / "out.pt", "--state-dtype")
    assert "exp_avg_sq has values that float16 rounds to zero" in run(*command, "fp16", status=2).err
    run(*command, "bf16")


def test_a_folder_is_not_replaced_by_a_file(tmp_path):
    run("convert", LLAMA, tmp_path / "out", "--to", "raw")
    assert "Name a file" in run("convert", LLAMA, tmp_path / "out", "--to", "torch", "--force", status=2).err


def test_excluding_another_tensor_spares_the_weight_of_its_name(tmp_path):
    tensor = from_bytes(bytes(8), dtypes.parse("fp32"))
    source = ckpttool.Checkpoint({"w": tensor, "b": tensor}, extras={"w": tensor})
    ckpttool.convert(source, tmp_path / "out.safetensors", exclude=["extra/*"])
    assert set(load_file(tmp_path / "out.safetensors")) == {"w", "b"}


@pytest.mark.oracle
def test_verify_resumes_the_source_without_what_include_left_out(tmp_path):
    source = ckpttool.open(FIXTURES / "hf" / "llama")
    source.weights["value_head.weight"] = source["model.norm.weight"]
    result = ckpttool.convert(source, tmp_path / "out", to="hf", include=["model.*", "lm_*"], verify=True)
    assert result.report[-1].message.startswith("verified")


@pytest.mark.parametrize(("to", "zero"), [("megatron", 1), ("deepspeed", 3)])
def test_a_cast_for_mixed_precision_keeps_the_originals_as_masters(tmp_path, to, zero):
    source = llama(with_optimizer=True)
    written = ckpttool.reshard(source, tmp_path / "out", to=to, dp=2, zero=3, dtype="bf16")
    assert written.layout.zero == ckpttool.open(tmp_path / "out").layout.zero == zero
    ckpttool.convert(tmp_path / "out", tmp_path / "back.safetensors", dtype="fp32", names="hf")
    back = ckpttool.open(tmp_path / "back.safetensors")
    assert {name: back[name].tobytes() for name in source.weights} == {
        n: t.tobytes() for n, t in source.weights.items()
    }


@pytest.mark.parametrize(
    "sample",
    [
        "deepspeed/zero2_gpt2_fp32_dp4/checkpoint",
        "megatron/llama_legacy_distopt_tp2_dp2",
        "lightning/zero2",
        "lbann/distributed_2r_adam",
        "dcp/fsdp2-tied",
    ],
)
def test_a_scripts_own_file_is_never_left_behind_in_silence(sample, tmp_path):
    writable_copy(FIXTURES / sample, tmp_path / "in")
    save = Path(ckpttool.open(tmp_path / "in").path)
    (save / "sampler.state").write_text("position 12")
    assert "sampler.state" in run("reshard", save, tmp_path / "out", status=2).text
    assert "sampler.state" in run("convert", save, tmp_path / "model.safetensors").text


def test_what_accelerate_saved_beside_a_deepspeed_tag_is_accounted_for(tmp_path):
    writable_copy(FIXTURES / "deepspeed/zero2_gpt2_fp32_dp4/checkpoint", source := tmp_path / "in")
    Path(ckpttool.open(source).path).rename(source / "pytorch_model")
    (source / "latest").write_text("pytorch_model")
    (source / "scheduler.bin").write_bytes((FIXTURES / "accelerate/two-models/scheduler.bin").read_bytes())
    assert "scheduler.bin" in run("reshard", source, tmp_path / "out", "--dp", 2, status=2).text
    run("convert", source, tmp_path / "model.safetensors")
    run("repair", source, tmp_path / "copy")
    assert (tmp_path / "copy/scheduler.bin").is_file()
