"""A format that is not read is named, with what to use."""

import io
import pickle
import tarfile

import numpy as np
import pytest
from support import run


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


TAR = tarfile.TarInfo("./model_config.yaml").tobuf() + bytes(1024)


@pytest.mark.parametrize(
    ("files", "opened", "said"),
    [
        ({"w.bin": npz(a=np.ones(3))}, "w.bin", "numpy.load"),
        ({"w.npz": npz(**{"layer/kernel": np.ones(3)})}, "w.npz", "numpy.load"),
        ({"m.nemo": TAR}, "m.nemo", "NeMo"),
        ({"m.tar": TAR}, "m.tar", "tar archive"),
        ({"m": b"\x08\x08\x12\x07pytorch\x1a"}, "m", "ONNX"),
        ({"m.pdparams": pickle.dumps({"w": np.ones(3)}, 4)}, "m.pdparams", "paddle.load"),
        ({"m.engine": b"ftrt\0\0\0\0"}, "m.engine", "TensorRT"),
        ({"saved_model.pb": b"\x08\x01", "variables/variables.index": b"\0"}, "", "SavedModel"),
        ({"checkpoint": b"x", "ckpt-1.index": b"\0", "ckpt-1.data-00000-of-00001": b"\0"}, "", "load_checkpoint"),
        ({"m.mlpackage/Manifest.json": b"{}"}, "m.mlpackage", "Core ML"),
        ({"config.json": b"{}", "model.onnx": b"\x08"}, "", "ONNX"),
    ],
)
def test_it_is_named(tmp_path, files, opened, said):
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert said in run("convert", tmp_path / opened, tmp_path.parent / "unread.pt", status=2).err
