"""Taking small tensors together changes no result."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import ckpttool
from ckpttool.adapter import MemorySource, dtypes, stored
from ckpttool.engine.adjacent import runs

SOURCES = [MemorySource(bytes(range(256))), MemorySource(bytes(reversed(range(256))))]
PIECE = st.tuples(
    st.sampled_from([0, 0, 0, 1]), st.sampled_from([0, 0, 0, 2]), st.sampled_from(["u16", "u16", "u8"]), st.booleans()
)


@given(st.lists(PIECE, max_size=12))
def test_a_run_has_the_bytes_of_its_tensors(pieces):
    tensors, offset = [], 0
    for source, gap, dtype, transposed in pieces:
        tensor = stored(SOURCES[source], offset + gap, dtypes.parse(dtype), (2, 3))
        tensors.append(tensor.transposed() if transposed and gap else tensor)
        offset += gap + tensor.nbytes
    for start, stop, (joined,) in runs(zip(tensors)):
        assert joined.tobytes() == b"".join(tensor.tobytes() for tensor in tensors[start:stop])
        assert {tensor.dtype for tensor in tensors[start:stop]} == {joined.dtype}


@pytest.mark.parametrize(("value", "code"), [(np.nan, "non-finite"), (0, "zero-tensor")])
def test_one_bad_tensor_among_many_is_named(tmp_path, value, code):
    random = np.random.default_rng(0)
    tensors = {f"layers.{n:02}.weight": random.standard_normal((3 + n % 4, 5), np.float32) for n in range(50)}
    save_file(tensors, tmp_path / "good.safetensors")
    tensors["layers.28.weight"][:] = value
    save_file(tensors, tmp_path / "bad.safetensors")
    assert [(f.code, f.tensor) for f in ckpttool.validate(tmp_path / "bad.safetensors").findings] == [
        (code, "model/layers.28.weight")
    ]
    differences = ckpttool.diff(tmp_path / "good.safetensors", tmp_path / "bad.safetensors").differences
    assert [difference.name for difference in differences] == ["model/layers.28.weight"]


def _many(tmp_path, **changed):
    random = np.random.default_rng(0)
    tensors = {f"w{n:02}": random.standard_normal((30 + n % 4, 50), np.float32) for n in range(50)}
    for name, value in changed.items():
        tensors[name][-1, -1] = value
    save_file(tensors, tmp_path / "many.safetensors")
    return tmp_path / "many.safetensors", tensors


@pytest.mark.parametrize("memory", [None, "128KiB"])
def test_tensors_that_are_cast_together_get_their_own_values(tmp_path, memory):
    source, tensors = _many(tmp_path)
    ckpttool.convert(source, tmp_path / "half.safetensors", dtype="fp16", memory=memory)
    found = load_file(tmp_path / "half.safetensors")
    assert {name: t.tobytes() for name, t in found.items()} == {n: t.astype("f2").tobytes() for n, t in tensors.items()}


@pytest.mark.parametrize("memory", [None, "128KiB"])
@pytest.mark.parametrize("value", [1e6, np.nan])
def test_a_cast_of_many_names_only_the_tensor_that_loses(tmp_path, value, memory):
    source, _ = _many(tmp_path, w28=value)
    with pytest.raises(ckpttool.RefusedError, match="w28"):
        ckpttool.convert(source, tmp_path / "half.safetensors", dtype="fp16", memory=memory)
    result = ckpttool.convert(source, tmp_path / "half.safetensors", dtype="fp16", memory=memory, allow_loss=True)
    assert re.findall(r"\bw\d\d", " ".join(entry.message for entry in result.report)) == ["w28"]
