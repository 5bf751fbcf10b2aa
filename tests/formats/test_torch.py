import argparse
import collections
import enum
import os
import pickle
import random
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import FIXTURES, contents, run
from support.models import raw_bytes, tiny, train, trained

import ckpttool
from ckpttool.adapter import Global, Group, Instance, MemorySource, Optimizer, dtypes, full, locate, zeros
from ckpttool.formats.codecs import zips
from ckpttool.formats.codecs.pickles.reader import loads
from ckpttool.formats.codecs.pickles.safety import is_safe
from ckpttool.formats.codecs.pickles.writer import dumps
from ckpttool.formats.torch.container import load_files

SAMPLES = FIXTURES / "torch"


def same_tree(a, b):
    if isinstance(a, torch.Tensor):
        return (type(a), a.dtype, a.shape, raw_bytes(a)) == (type(b), b.dtype, b.shape, raw_bytes(b))
    if isinstance(a, dict):
        return type(a) is type(b) and list(a) == list(b) and all(same_tree(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return type(a) is type(b) and len(a) == len(b) and all(map(same_tree, a, b))
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b


def test_views_strides_and_dtypes_equal_torchs_own_load():
    ours = ckpttool.open(SAMPLES / "zoo.pt")
    for name, tensor in torch.load(SAMPLES / "zoo.pt").items():
        assert (ours[name].shape, f"torch.{ours[name].dtype}") == (tensor.shape, str(tensor.dtype))
        assert ours[name].tobytes() == raw_bytes(tensor) == raw_bytes(ours[name].torch()), name


@pytest.mark.parametrize("mmap", [False, True])
def test_written_files_load_with_weights_only_and_aligned(tmp_path, mmap):
    run("convert", SAMPLES / "zoo.pt", tmp_path / "out.pt")
    written = torch.load(tmp_path / "out.pt", mmap=mmap, weights_only=True)
    assert same_tree(torch.load(SAMPLES / "zoo.pt"), written)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in written.values())
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None


@pytest.mark.parametrize("name", ["ddp.pth.tar", "legacy.pt"])
@pytest.mark.parametrize("through_flat", [False, True])
def test_torch_to_torch_keeps_the_nesting(tmp_path, name, through_flat):
    source = SAMPLES / name
    if through_flat:
        run("convert", source, source := tmp_path / "flat.safetensors", "--with-state")
    run("convert", source, tmp_path / "out.pt")
    original, written = (torch.load(path, weights_only=False) for path in (SAMPLES / name, tmp_path / "out.pt"))
    assert same_tree(original, written)


def test_a_whole_module_is_rewritten_as_a_module(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.LSTM(5, 2)).eval()
    torch.save(model, tmp_path / "in.pt")
    assert list(ckpttool.open(tmp_path / "in.pt").weights) == list(model.state_dict())
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt")
    inputs = torch.randn(4, 3)
    assert torch.equal(torch.load(tmp_path / "out.pt", weights_only=False)(inputs)[0], model(inputs)[0])


@pytest.mark.oracle
def test_training_goes_on_from_a_rewritten_file(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    optimizer = trained(model)
    torch.save({"net": model.state_dict(), "opt": optimizer.state_dict(), "iteration": 2}, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "flat.h5", "--with-state")
    run("convert", tmp_path / "flat.h5", tmp_path / "out.pt")
    saved, fresh = torch.load(tmp_path / "out.pt"), tiny("llama", tie_word_embeddings=True)
    assert saved["net"]["lm_head.weight"].data_ptr() == saved["net"]["model.embed_tokens.weight"].data_ptr()
    fresh.load_state_dict(saved["net"])
    resumed = torch.optim.AdamW(fresh.named_parameters())
    resumed.load_state_dict(saved["opt"])
    assert train(fresh, resumed, 3) == train(model, optimizer, 3)


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        (("ema", "model"), "model"),
        (("shadow", "anything"), "anything"),
        (("state_dict_ema", "state_dict"), "state_dict"),
    ],
)
def test_names_only_break_the_tie_between_a_model_and_its_copy(tmp_path, keys, chosen):
    tree = {key: torch.nn.Linear(3, 5).state_dict() for key in keys}
    torch.save({**tree, "stats": {"mean": torch.ones(3)}, "config": {"steps": 99}}, tmp_path / "in.pt")
    checkpoint = ckpttool.open(tmp_path / "in.pt")
    assert checkpoint["weight"].tobytes() == raw_bytes(tree[chosen]["weight"])
    assert list(checkpoint.extras) == [f"{keys[0]}.weight", f"{keys[0]}.bias", "stats.mean"]
    assert checkpoint.trainer.step is None
    other = ckpttool.open(tmp_path / "in.pt", model_key=keys[0])
    assert other["weight"].tobytes() == raw_bytes(tree[keys[0]]["weight"])


def test_unrelated_networks_are_all_weights(tmp_path):
    torch.save({"G": torch.nn.Linear(3, 5).state_dict(), "D": torch.nn.Linear(5, 1).state_dict()}, tmp_path / "in.pt")
    assert list(ckpttool.open(tmp_path / "in.pt").weights) == ["G.weight", "G.bias", "D.weight", "D.bias"]
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--exclude", "*.bias")
    assert {key: list(value) for key, value in torch.load(tmp_path / "out.pt").items()} == {
        "G": ["weight"],
        "D": ["weight"],
    }


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors_stay_so_or_need_allow_loss(tmp_path):
    original = torch.load(SAMPLES / "pruned.pt")
    dense = original["dense"] * (original["dense"] > 0)
    original |= {"csc": dense.to_sparse_csc(), "bsr": dense.to_sparse_bsr((2, 4)), "hybrid": dense.to_sparse(1)}
    torch.save(original, tmp_path / "in.pt")

    def values(tensor):
        return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()

    run("convert", tmp_path / "in.pt", tmp_path / "out.pt")
    for name, tensor in torch.load(tmp_path / "out.pt").items():
        assert (tensor.layout, tensor.dtype) == (original[name].layout, original[name].dtype)
        assert torch.equal(values(tensor), values(original[name]))
    assert "densified" in run("convert", tmp_path / "in.pt", tmp_path / "out.safetensors", status=2).err
    run("convert", tmp_path / "in.pt", tmp_path / "out.safetensors", "--allow-loss")
    for name, tensor in load_file(tmp_path / "out.safetensors").items():
        assert torch.equal(tensor, values(original[name])), name


def test_torchscript_tensors():
    expected = {name: raw_bytes(t) for name, t in torch.jit.load(SAMPLES / "scripted.pt").state_dict().items()}
    assert {name: t.tobytes() for name, t in ckpttool.open(SAMPLES / "scripted.pt").weights.items()} == expected


def repacked(source, destination, compression=zipfile.ZIP_STORED, change=lambda name, data: data):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w", compression) as new:
        for name in reversed(old.namelist()):
            with new.open(name, "w", force_zip64=True) as member:
                member.write(change(name, old.read(name)))
    return destination


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_foreign_zips_are_read(tmp_path, compression):
    path = repacked(SAMPLES / "ddp.pth.tar", tmp_path / "foreign.pt", compression)
    assert contents(ckpttool.open(path)) == contents(ckpttool.open(SAMPLES / "ddp.pth.tar"))
    run("validate", path)


def test_big_endian_files_are_swapped(tmp_path):
    def swap(name, data):
        return (
            np.frombuffer(data, "<f4").astype(">f4").tobytes() if "/data/" in name else data.replace(b"little", b"big")
        )

    path = repacked(SAMPLES / "llama.pth", tmp_path / "big.pt", change=swap)
    assert contents(ckpttool.open(path)) == contents(ckpttool.open(SAMPLES / "llama.pth"))


def test_a_record_shorter_than_declared_is_an_error(tmp_path):
    path = repacked(
        SAMPLES / "llama.pth", tmp_path / "short.pt", change=lambda n, d: d[:-4] if n.endswith("data/0") else d
    )
    assert "should have" in run("inspect", path, status=2).err


def test_members_beyond_4_gib_get_zip64_records(tmp_path):
    segments = zips.archive([("a/huge", zeros(dtypes.UINT8, [5 << 30])), ("a/after", b"the end")])
    with (tmp_path / "sparse.zip").open("wb") as file:
        for segment in segments:
            if isinstance(segment, bytes):
                file.write(segment)
            else:
                file.seek(getattr(segment, "nbytes", 4), os.SEEK_CUR)
    with zipfile.ZipFile(tmp_path / "sparse.zip") as archive:
        assert archive.getinfo("a/huge").file_size == 5 << 30
        assert archive.read("a/after") == b"the end"
    assert zips.Archive(ckpttool.adapter.locate(tmp_path / "sparse.zip").open()).read("a/after") == b"the end"


def test_a_flipped_bit_names_its_tensor_and_stops_a_conversion(tmp_path):
    data = bytearray((SAMPLES / "llama.pth").read_bytes())
    data[data.find(ckpttool.open(SAMPLES / "llama.pth")["output.weight"].tobytes()) + 100] ^= 1
    (tmp_path / "in.pt").write_bytes(data)
    assert "output.weight" in run("validate", tmp_path / "in.pt", status=1).out
    assert "output.weight" in run("convert", tmp_path / "in.pt", tmp_path / "out.safetensors", status=2).err
    assert os.listdir(tmp_path) == ["in.pt"]
    run("convert", tmp_path / "in.pt", tmp_path / "out.safetensors", "--exclude", "output.*")


def test_a_file_without_checksums_is_unchecked_not_corrupt(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.randn(5)}, tmp_path / "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert [f["code"] for f in run("validate", tmp_path / "in.pt", "--json").json["findings"]] == ["unchecked"]


class Calls:
    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("save", [torch.save, lambda tree, path: path.write_bytes(pickle.dumps(tree["x"]))])
def test_a_hostile_pickle_is_named_and_never_run(tmp_path, save):
    save({"w": torch.ones(2), "x": Calls(os.mkdir, str(tmp_path / "ran"))}, tmp_path / "in.pt")
    assert "mkdir" in run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--keep-calls", status=2).err
    assert run("validate", tmp_path / "in.pt", "--json", status=1).json["findings"][0]["code"] == "unsafe-pickle"
    assert os.listdir(tmp_path) == ["in.pt"]


def test_an_unknown_call_is_a_loss_unless_kept(tmp_path, monkeypatch):
    module = type(sys)("uninstalled")
    module.Mode = enum.Enum("Mode", "FAST", module="uninstalled")
    monkeypatch.setitem(sys.modules, "uninstalled", module)
    arguments = argparse.Namespace(mode=module.Mode.FAST, counts=collections.Counter("aab"))
    torch.save({"model": {"weight": torch.ones(2)}, "args": arguments}, tmp_path / "in.pt")
    with monkeypatch.context() as without_module:
        without_module.delitem(sys.modules, "uninstalled")
        assert "uninstalled.Mode" in run("convert", tmp_path / "in.pt", tmp_path / "dropped.pt", status=2).err
        run("convert", tmp_path / "in.pt", tmp_path / "weights.pt", "--weights-only")
        run("convert", tmp_path / "in.pt", tmp_path / "dropped.pt", "--allow-loss")
        run("convert", tmp_path / "in.pt", tmp_path / "kept.pt", "--keep-calls")
    assert torch.load(tmp_path / "kept.pt", weights_only=False)["args"] == arguments
    assert vars(torch.load(tmp_path / "dropped.pt", weights_only=False)["args"]) == {**vars(arguments), "mode": None}


Position = collections.namedtuple("Position", "shard offset")


def test_generators_and_a_data_position_survive_a_rewrite(tmp_path):
    def draws(tree):
        numbers = [tree[name].random() for name in ("python", "numpy", "philox", "legacy")]
        return [*numbers, torch.rand(1, generator=tree["torch"]).item(), tree["position"]]

    tree = {
        "model": {"weight": torch.ones(2)},
        "python": random.Random(1),
        "numpy": np.random.default_rng(2),
        "philox": np.random.Generator(np.random.Philox(3)),
        "legacy": np.random.RandomState(4),
        "torch": torch.Generator().manual_seed(5),
        "position": Position(3, 128),
    }
    torch.save(tree, tmp_path / "in.pt")
    run("validate", tmp_path / "in.pt", "--strict")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--dtype", "bf16")
    assert draws(torch.load(tmp_path / "out.pt", weights_only=False)) == draws(tree)


def test_a_safe_call_is_not_safe_with_any_arguments():
    assert not is_safe(Instance(Global("numpy.random._pickle", "__bit_generator_ctor"), (Global("some", "Class"),)))
    assert not is_safe(Instance(Global("numpy", "memmap"), ("some.bin",), how="new"))


def test_python_2_names_are_judged_as_the_loader_maps_them():
    with pytest.raises(ckpttool.DamagedError, match=r"urllib\.robotparser"):
        loads(b"crobotparser\nRobotFileParser\n.", "test")


def test_meta_tensors_are_refused_by_name(tmp_path):
    torch.save({"w": torch.ones(2, device="meta")}, tmp_path / "in.pt")
    assert "meta device" in run("inspect", tmp_path / "in.pt", status=2).err


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
trees = st.recursive(
    leaves | st.sets(st.integers()) | st.frozensets(st.text()),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(leaves | st.tuples(leaves), inner),
    max_leaves=12,
)


@given(trees, st.integers(0, 5))
def test_our_pickles_agree_with_the_standard_library(tree, protocol):
    assert loads(pickle.dumps(tree, protocol), MemorySource(b""))[0] == tree
    assert pickle.loads(dumps(tree)) == tree


def layer():
    return {"w": torch.randn(3, 2), "b": torch.randn(3)}


def network(width=5):
    return torch.nn.Linear(3, width).state_dict()


@pytest.mark.parametrize(
    ("tree", "weights", "extras"),
    [
        (
            {"model": {"enc": {"l0": layer()}, "head": {"w": torch.ones(2)}}, "loss": torch.ones(())},
            "enc.l0.w enc.l0.b head.w",
            "",
        ),
        ({"w": torch.ones(9), "sub": {"scale": torch.tensor(2.0)}}, "w sub.scale", ""),
        ({"model": {"fc.weight": np.ones((2, 2)), "fc.bias": np.ones(2)}}, "fc.weight fc.bias", ""),
        ({"model": network(), "lpips": network(50)}, "weight bias", "lpips.weight lpips.bias"),
        ({"source": network(), "target": network(7)}, "source.weight source.bias target.weight target.bias", ""),
        (
            {"model": network(), "log_alpha": torch.nn.Parameter(torch.ones(1)), "ids": torch.arange(4)},
            "weight bias",
            "log_alpha ids",
        ),
        ({"any": network(), "rng": torch.get_rng_state(), "best_score": torch.tensor(torch.inf)}, "weight bias", ""),
        ({"state": {"model": network(), "ema": network()}}, "weight bias", "state.ema.weight state.ema.bias"),
        ([torch.ones(2), torch.ones(3)], "0 1", ""),
    ],
)
def test_no_learned_tensor_goes_unseen(tmp_path, tree, weights, extras):
    torch.save(tree, tmp_path / "in.pt")
    checkpoint = ckpttool.open(tmp_path / "in.pt")
    assert (list(checkpoint.weights), list(checkpoint.extras)) == (weights.split(), extras.split())
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt")
    assert contents(ckpttool.open(tmp_path / "out.pt")) == contents(checkpoint)


def test_a_pickled_optimizer_keeps_each_moment(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 2)).square().sum().backward()
    optimizer.step()
    torch.save({"model": model, "optimizer": optimizer}, tmp_path / "in.pt")
    assert len(ckpttool.open(tmp_path / "in.pt").extras) == 8
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt")
    back = torch.load(tmp_path / "out.pt", weights_only=False)
    for old, new in zip(model.parameters(), back["model"].parameters(), strict=True):
        assert torch.equal(optimizer.state[old]["exp_avg"], back["optimizer"].state[new]["exp_avg"])


def test_renaming_and_excluding_respect_the_other_networks(tmp_path):
    torch.save({"G": network(), "D": network(1)}, tmp_path / "gan.pt")
    assert (
        "none of the file's networks"
        in run("convert", tmp_path / "gan.pt", tmp_path / "x.pt", "--rename", "^G=g", status=2).err
    )
    shared = network()
    torch.save({"model": shared, "best_model": dict(shared)}, tmp_path / "in.pt")
    assert "best_model.bias" in run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--exclude", "bias").out
    assert [list(part) for part in torch.load(tmp_path / "out.pt").values()] == [["weight"], ["weight"]]


@pytest.mark.filterwarnings("ignore")
def test_a_weights_only_rewrite_keeps_what_a_state_dict_needs_to_load(tmp_path):
    def quantized():
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 3)))

    model, fresh, inputs = quantized(), quantized(), torch.randn(2, 4)
    torch.save({"model": model.state_dict(), "step": 1}, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--weights-only")
    fresh.load_state_dict(torch.load(tmp_path / "out.pt"))
    assert torch.equal(fresh(inputs), model(inputs))


def two_networks(widths):
    """Both have a `0.weight`, and each optimizer stores its own network's names."""
    tree = {}
    for key, width in zip(("actor", "critic"), widths, strict=True):
        model = torch.nn.Sequential(torch.nn.Linear(3, width))
        optimizer = torch.optim.Adam(model.named_parameters())
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
        tree |= {key: model.state_dict(), f"{key}_optimizer": optimizer.state_dict()}
    return tree


@pytest.mark.parametrize(("widths", "prefixes"), [((5, 2), ["actor.", "critic."]), ((5, 5), ["", ""])])
def test_a_name_that_two_networks_have_goes_to_the_one_that_fits_or_to_neither(tmp_path, widths, prefixes):
    torch.save(tree := two_networks(widths), tmp_path / "in.pt")
    optimizers = ckpttool.open(tmp_path / "in.pt").optimizers
    assert [o.params for o in optimizers] == [[f"{prefix}0.weight", f"{prefix}0.bias"] for prefix in prefixes]
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt")
    back = torch.load(tmp_path / "out.pt")
    for key in ("actor_optimizer", "critic_optimizer"):
        assert back[key].pop("param_groups") == tree[key].pop("param_groups")
    assert same_tree(tree, back)
    run("convert", tmp_path / "in.pt", tmp_path / "dcp", "--to", "dcp")
    run("reshard", tmp_path / "dcp", tmp_path / "again", "--dp", "2")
    assert b"actor_optimizer.state.0.weight.exp_avg" in (tmp_path / "again" / ".metadata").read_bytes()


def test_momentum_that_cannot_be_converted_starts_again(tmp_path):
    state = {"w": {"momentum_buffer": full(dtypes.FLOAT32, (3,), -2)}}
    optimizer = Optimizer(
        "sgd", [Group(["w"], {"lr": 0.0, "momentum": 0.9, "weight_decay": 0})], state, rule={"momentum_scale": 0}
    )
    checkpoint = ckpttool.Checkpoint({"w": zeros(dtypes.FLOAT32, (3,))}, optimizers=[optimizer])
    ckpttool.convert(checkpoint, tmp_path / "out.pt", allow_loss=True)
    assert torch.load(tmp_path / "out.pt")["optimizer"]["state"][0]["momentum_buffer"].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "data",
    [
        b"(]q\x01K\x07ah\x01K\x08q\x00h\x00t.",
        b"(K\x01\x94K\x02q\x09K\x03\x94h\x02h\x09h\x00t.",
        b"(K\x01q\x00K\x02q\x00h\x00K\x03r\x00\x00\x01\x00j\x00\x00\x01\x00t.",
    ],
)
def test_objects_may_be_numbered_in_any_order(data):
    assert loads(data, "memory")[0] == pickle.loads(data)


def test_rank_files_share_a_tree_only_if_they_hold_no_data(tmp_path):
    for number, size in enumerate((0, 0, 2, 2)):
        torch.save({"w": torch.full((size,), float(number))}, tmp_path / f"{number}.pt")
    trees = [loaded.tree for loaded in load_files([locate(tmp_path / f"{number}.pt") for number in range(4)])]
    assert trees[0] is trees[1]
    assert [tree["w"].numpy().tolist() for tree in trees] == [[], [], [2, 2], [3, 3]]
