import json

import numpy as np
import pytest

import ckpttool


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "float8_e4m3fn"])
@pytest.mark.parametrize("offset", [1, 2, 3])
def test_a_tensor_at_any_offset_in_its_file_is_rounded(tmp_path, dtype, offset):
    values = np.arange(12, dtype=np.float32)
    entries = {
        "pad": {"dtype": "U8", "shape": [offset], "data_offsets": [0, offset]},
        "w": {"dtype": "F32", "shape": [3, 4], "data_offsets": [offset, offset + values.nbytes]},
    }
    header = json.dumps(entries).encode().ljust(248)
    source = tmp_path / "in.safetensors"
    source.write_bytes(len(header).to_bytes(8, "little") + header + bytes(offset) + values.tobytes())
    ckpttool.convert(source, tmp_path / "out.safetensors", dtype=dtype, sync=False)
    assert ckpttool.open(tmp_path / "out.safetensors")["w"].numpy().ravel().tolist() == values.tolist()
