import json

import h5py
import numpy as np
import pytest
import torch
from support import FIXTURES, contents, run

import ckpttool

ZOO = FIXTURES / "torch" / "zoo.pt"
ARRAY = np.arange(7 * 300 * 5, dtype=np.float32).reshape(7, 300, 5)


@pytest.mark.parametrize("name", ["out.h5", "out.json", "out.raw"])
def test_every_dtype_survives(tmp_path, name):
    run("convert", ZOO, tmp_path / name)
    assert contents(ckpttool.open(tmp_path / name)) == contents(ckpttool.open(ZOO))


@pytest.mark.oracle
def test_h5py_reads_what_we_write(tmp_path):
    run("convert", ZOO, tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        for name in ("transposed", "mask", "c64", "int16", "scalar", "empty_2d"):
            expected = torch.load(ZOO)[name].numpy()
            assert file[name].dtype == expected.dtype
            assert np.array_equal(file[name][()], expected)
        assert file["bf16"].attrs["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"dtype": ">f4"},
        {"chunks": (2, 64, 3)},
        {"compression": "gzip", "shuffle": True, "dtype": ">f4"},
        {"compression": "lzf", "fletcher32": True},
    ],
)
def test_any_dataset_is_read_within_a_small_budget(tmp_path, how):
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=512) as file:
        file.create_dataset("group/w", data=ARRAY, **how).attrs["unit"] = "m"
        file.create_dataset("unwritten", (3,), "i4", fillvalue=7)
        file["group/same"] = file["group/w"]
        file["group/loop"] = file["group"]
        file["note"] = "text"
    result = run("convert", tmp_path / "in.h5", tmp_path / "out.h5", "--memory", "64KiB")
    assert "note" in result.out
    written = ckpttool.open(tmp_path / "out.h5")
    assert written["group/w"].tobytes() == written["group/same"].tobytes() == ARRAY.tobytes()
    assert written["unwritten"].numpy().tolist() == [7, 7, 7]
    with h5py.File(tmp_path / "out.h5") as file:
        assert file[next(iter(written.ties.values()))].attrs["unit"] == "m"


def test_an_old_attribute_does_not_hide_the_type_of_a_cast_dataset(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("w", data=ARRAY).attrs["dtype"] = "float32"
    run("convert", tmp_path / "in.h5", tmp_path / "out.h5", "--dtype", "bf16")
    assert ckpttool.open(tmp_path / "out.h5")["w"].dtype.name == "bfloat16"


def test_a_link_in_a_group_called_model_is_a_tie(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["model/embedding"] = ARRAY
        file["model/head"] = file["model/embedding"]
    assert ckpttool.open(tmp_path / "in.h5").ties == {"head": "embedding"}


def test_a_link_to_optimizer_state_is_reported(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["model/w"], file["optim/w/exp_avg"] = ARRAY, ARRAY
        file["optim/w/same"] = file["optim/w/exp_avg"]
    assert [(it.code, it.tensor) for it in ckpttool.open(tmp_path / "in.h5").findings] == [("left-out", "optim/w/same")]


def test_two_datasets_may_not_claim_one_name(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["a"] = ARRAY
        file.create_dataset("b", data=-ARRAY).attrs["ckpttool_name"] = "a"
    assert "two datasets" in run("inspect", tmp_path / "in.h5", status=2).err


def test_names_that_are_no_hdf5_paths_survive(tmp_path):
    names = ["a", "a/b", "/c", "d//e", ".", "é\n"]
    torch.save({name: torch.full((2,), float(index)) for index, name in enumerate(names)}, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.h5")
    assert contents(ckpttool.open(tmp_path / "out.h5")) == contents(ckpttool.open(tmp_path / "in.pt"))


@pytest.mark.parametrize("how", ["link", "storage"])
def test_hdf5_never_reaches_other_files(tmp_path, how):
    (tmp_path / "secret").write_bytes(bytes(16))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        if how == "link":
            file["w"] = h5py.ExternalLink(tmp_path / "secret", "/w")
        else:
            file.create_dataset("w", (4,), "f4", external=[(str(tmp_path / "secret"), 0, 16)])
    assert "external" in run("inspect", tmp_path / "in.h5", status=2).err


def typed(tmp_path, **changes):
    matrix = np.arange(6).reshape(2, 3)
    (tmp_path / "dump.bin").write_bytes(b"head" + matrix.astype(">f8").tobytes("F") + np.int16([5, 6]).tobytes())
    first = {"name": "m", "dtype": "f64", "shape": [2, 3], "offset": 4, "byte_order": "big", "order": "column-major"}
    manifest = {"tensors": [{**first, **changes}, {"name": "v", "dtype": "int16", "shape": [2]}]}
    (tmp_path / "dump.json").write_text(json.dumps(manifest))
    return tmp_path / "dump.json"


def test_a_typed_manifest_reads_a_headerless_dump(tmp_path):
    for path in (typed(tmp_path), tmp_path / "dump.bin"):
        checkpoint = ckpttool.open(path)
        assert checkpoint["m"].numpy().tolist() == [[0, 1, 2], [3, 4, 5]]
        assert checkpoint["v"].numpy().tolist() == [5, 6]
        assert not checkpoint.findings


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"byte_ordre": "big"}, "Did you mean byte_order"),
        ({"dtype": "flaot64"}, "Did you mean float64"),
        ({"shape": [2, 30]}, "needs 484"),
        ({"offset": -8}, "offset -8"),
        ({"name": "v"}, "twice"),
    ],
)
def test_a_mistyped_manifest_is_explained(tmp_path, changes, message):
    assert message in run("inspect", typed(tmp_path, **changes), status=2).err


def test_unexplained_bytes_are_a_warning(tmp_path):
    assert "raw-coverage" in run("validate", typed(tmp_path, dtype="f32")).out


def test_numpy_reads_raw_output_by_its_manifest(tmp_path):
    run("convert", FIXTURES / "torch" / "llama.pth", tmp_path / "out.bin", "--to", "raw")
    expected = torch.load(FIXTURES / "torch" / "llama.pth")
    for entry in json.loads((tmp_path / "out.json").read_text())["tensors"]:
        found = np.fromfile(tmp_path / "out.bin", entry["dtype"], np.prod(entry["shape"]), offset=entry["offset"])
        assert np.array_equal(found.reshape(entry["shape"]), expected.pop(entry["name"]).numpy())
    assert not expected


def test_numbers_that_are_no_tensor_are_a_loss(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["model/w"], file["state/mean"], file["table"] = ARRAY, ARRAY, np.zeros(3, [("a", "f4"), ("b", "i2")])
    assert "table" in run("convert", tmp_path / "in.h5", tmp_path / "out.pt", status=2).err
    run("convert", tmp_path / "in.h5", tmp_path / "out.pt", "--allow-loss")
    assert list(ckpttool.open(tmp_path / "out.pt").weights) == ["model/w", "state/mean"]
