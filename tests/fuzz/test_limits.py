"""Files built to exhaust their reader get a clear answer, within a cap on memory and processor time."""

import json
import pickle
import resource
import struct
import subprocess
import sys
import zipfile

import h5py
import pytest

from ckpttool.adapter import Global, Instance, Ordered, from_bytes
from ckpttool.formats.codecs.pickles.writer import dumps


def torch_file(path, data, storage=bytes(4), compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("a/data.pkl", data)
        archive.writestr("a/data/0", storage)


def view(shape, strides):
    storage = Instance(Global("torch", "FloatStorage"), (from_bytes(bytes(4)),), how="external")
    call = Instance(Global("torch._utils", "_rebuild_tensor_v2"), (storage, 0, shape, strides, False, Ordered()))
    return dumps({"w": call}, external=lambda node: ("storage", node.maker, "0", "cpu", 1))


def safetensors(path, header):
    path.write_bytes(struct.pack("<Q", len(header)) + header)


def doubling(levels):
    node = (1,)
    for _ in range(levels):
        node = (node, node)
    return node


def cyclic():
    tree = {"model": {}}
    tree["model"]["again"] = [tree, tree]
    return pickle.dumps(tree, 2)


def zip_bomb(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a/data.pkl", "w") as member,
    ):
        for _ in range(300):
            member.write(b"N" * (1 << 20))


def hdf5_giant(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", (1 << 20, 1 << 20), "f4", chunks=(16, 16))


CASES = {
    "stride-0 giant": (lambda p: torch_file(p, view((1 << 40,), (0,))), "limit"),
    "too many axes": (lambda p: torch_file(p, view((1,) * 999, (1,) * 999)), "limit"),
    "view past its storage": (lambda p: torch_file(p, view((9,), (1 << 60,))), "its storage has 4"),
    "huge memo index": (lambda p: torch_file(p, b"\x80\x02}r\xff\xff\xff\x7f."), None),
    "huge string": (lambda p: torch_file(p, b"\x80\x04\x8e" + struct.pack("<Q", 1 << 45) + b"."), "cut short"),
    "huge bytearray": (
        lambda p: torch_file(p, b"\x80\x02cbuiltins\nbytearray\n\x8a\x06\0\0\0\0\0\x10\x85R."),
        "malformed",
    ),
    "deep lists": (lambda p: torch_file(p, b"\x80\x02" + b"]" * 200_000 + b"a" * 199_999 + b"."), "limit"),
    "deep key": (lambda p: torch_file(p, b"\x80\x02})" + b"\x85" * 200_000 + b"Ns."), "limit"),
    "self-referring": (lambda p: torch_file(p, cyclic()), None),
    "billion laughs": (
        lambda p: torch_file(
            p, pickle.dumps({"scheduler": {"last_epoch": doubling(90), "base_lrs": [doubling(80)]}}, 2)
        ),
        None,
    ),
    "zip bomb": (zip_bomb, "limit"),
    "huge header": (lambda p: p.write_bytes(struct.pack("<Q", 1 << 38) + b"{}"), "limit"),
    "deep header": (lambda p: safetensors(p, b'{"a":' + b"[" * 200_000), "not valid"),
    "empty giant": (
        lambda p: safetensors(
            p, json.dumps({"w": {"dtype": "F32", "shape": [0, *[1 << 60] * 3], "data_offsets": [0, 0]}}).encode()
        ),
        "limit",
    ),
    "hdf5 giant": (hdf5_giant, "limit"),
}
SCRIPT = """
import sys, ckpttool
try:
    ckpttool.inspect(sys.argv[1]).to_json()
    ckpttool.validate(sys.argv[1])
    ckpttool.convert(sys.argv[1], sys.argv[1] + ".safetensors", with_state=True)
    ckpttool.convert(sys.argv[1] + ".safetensors", sys.argv[1] + ".pt")
    ckpttool.diff(sys.argv[1], sys.argv[1] + ".pt")
except ckpttool.CkptError as error:
    print(error)
"""


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.parametrize("name", CASES)
def test_a_hostile_file_cannot_exhaust_its_reader(tmp_path, name):
    make, message = CASES[name]
    make(tmp_path / "in")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "in"], preexec_fn=cap, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert message in done.stdout if message else not done.stdout
