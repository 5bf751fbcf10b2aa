import pickle
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckpttool
from ckpttool.adapter import MemorySource, Wrapping, concat, dtypes, splice, stored
from ckpttool.formats.deepspeed.partitions import Zero3SubGroup

SOURCES = [MemorySource(np.random.default_rng(n).bytes(100_000)) for n in range(2)]
WRAPPINGS = st.builds(
    Wrapping, st.integers(0, 40), st.binary(min_size=1, max_size=5), st.lists(st.binary(max_size=5), max_size=3)
)
EXCERPTS = st.lists(st.tuples(st.sampled_from(SOURCES), st.integers(0, 99_000), WRAPPINGS), min_size=1, max_size=8)


@given(EXCERPTS, st.data())
def test_any_slice_has_its_bytes_and_names_its_ranges(excerpts, data):
    excerpts = [*excerpts, (SOURCES[0], 0, Wrapping(1, after=(b"", b"")))]
    expected, origins, earlier = b"", [], b""
    for source, start, wrapping in excerpts:
        content = source.data[start : start + wrapping.length]
        after = zlib.crc32(earlier + content).to_bytes(4, "little").join(wrapping.after)
        earlier = b"" if wrapping.after else earlier + content
        expected += wrapping.before + content + after
        origins += [None] * len(wrapping.before) + [(source, start + n) for n in range(len(content))]
        origins += [None] * len(after)
    tensor = concat(list(splice(excerpts)))
    for _ in range(2):
        start = data.draw(st.integers(0, len(expected) - 1))
        part = slice(start, data.draw(st.integers(start + 1, len(expected))))
        tensor, expected, origins = tensor[part], expected[part], origins[part]
        assert pickle.loads(pickle.dumps(tensor)).tobytes() == expected
        exact, read = (
            {(view.source, view.offset + n) for view in tensor.views(detail) for n in range(view.nbytes)}
            for detail in ("exact", "read")
        )
        assert read >= exact == set(filter(None, origins))


@pytest.mark.parametrize("target", [{"to": "dcp", "dp": 3}, {"to": "deepspeed", "dp": 3, "zero": 3}], ids=str)
def test_damage_between_small_tensors_matters_only_if_it_is_copied(tmp_path, target):
    weights = {f"w{n}": torch.nn.Parameter(torch.full((7, 5), n + 0.5)) for n in range(300)}
    optimizer = torch.optim.AdamW(weights.items())
    sum(weight.sum() for weight in weights.values()).backward()
    optimizer.step()
    source = tmp_path / "in.pt"
    torch.save({"model": {name: w.data for name, w in weights.items()}, "optimizer": optimizer.state_dict()}, source)
    ckpttool.reshard(source, tmp_path / "whole", memory="100KiB", check=True, **target)
    written = ckpttool.open(tmp_path / "whole")
    assert all(torch.equal(written[name].torch(), weight) for name, weight in weights.items())

    ckpttool.reshard(tmp_path / "whole", tmp_path / "again", to="dcp", dp=2, check=True)
    assert all(torch.equal(ckpttool.open(tmp_path / "again")[n].torch(), weights[n]) for n in ("w0", "w299"))

    data = bytearray(source.read_bytes())
    data[next(ckpttool.open(source)["w299"].views()).offset + 70] ^= 1
    data[next(ckpttool.open(source)["w150"].views()).offset + 70] ^= 1
    source.write_bytes(data)
    with pytest.raises(ckpttool.DamagedError, match="w150"):
        ckpttool.reshard(source, tmp_path / "damaged", exclude=["w299"], **target)
    ckpttool.reshard(source, tmp_path / "rest", exclude=["w150", "w299"], **target)
    assert len(ckpttool.open(tmp_path / "rest").weights) == 298


@given(st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=1, max_size=4), st.integers(1, 7))
def test_zero_3_shares_of_tensors_in_many_parts(lengths, ranks):
    tensors = {
        str(n): concat([stored(SOURCES[k % 2], 100 * k + n, dtypes.INT32, [size]) for k, size in enumerate([0, *own])])
        for n, own in enumerate(lengths)
    }
    padded = [np.pad(tensor.numpy(), (0, -tensor.numel % ranks)).reshape(ranks, -1) for tensor in tensors.values()]
    partitions = Zero3SubGroup({name: tensor.shape for name, tensor in tensors.items()}, ranks).split(tensors)
    assert np.array_equal([partition.numpy() for partition in partitions], np.concatenate(padded, 1))
