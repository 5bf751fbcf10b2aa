"""Exports of LBANN's column-major matrices and BigDL's big-endian arrays, beside `cp`."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import Case, Peer, ckpttool, measure

from ckpttool.adapter import MemorySource, Tensor, View, concat, dtypes, stream
from ckpttool.formats.bigdl import java
from ckpttool.formats.bigdl.java_writer import serialize
from ckpttool.formats.lbann import model_file

FIXTURES = Path(__file__).parent.parent / "fixtures"
_SIZE = 2e9
_NOISE = np.random.default_rng(0).standard_normal(1 << 20, np.float32).tobytes()


def _noise(count: int) -> Tensor:
    """Floats that cost nothing to make: one block, repeated."""
    block = len(_NOISE) // 4
    return concat(
        [
            View(MemorySource(_NOISE), 0, dtypes.FLOAT32, (min(block, count - at),), (4,))
            for at in range(0, count, block)
        ]
    )


def _lbann(folder: Path, size: float) -> Path:
    """A real shared checkpoint, with its model-parallel matrices and their momentum made large."""
    sample = FIXTURES / "lbann/shared_2r_sgd"
    for file in filter(Path.is_file, sample.rglob("*")):
        target = folder / file.relative_to(sample)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(file.read_bytes())
    path = next(folder.rglob("model.bin"))
    data, position = path.read_bytes(), 0
    records = model_file.parse(MemorySource(data)).weights
    large = [matrix for record in records for matrix in record.matrices if matrix.distribution == ("MC", "MR")]
    side = int((size / 4 / len(large)) ** 0.5)
    with path.open("wb") as file:
        for matrix in large:
            file.write(data[position : matrix.start - 16] + struct.pack("<4q", *[side] * 4))
            file.writelines(stream([_noise(side * side)]))
            position = matrix.stop
        file.write(data[position:])
    return folder


def _bigdl(folder: Path, size: float) -> Path:
    """A real snapshot, with large linear layers. Half of such a file is gradients."""
    root = java.parse(MemorySource((FIXTURES / "bigdl/local_mlp_sgd_v013/model.7").read_bytes()))
    linears = [layer for layer in root.fields["modules"].fields["array"] if layer and "weight" in layer.fields]
    side = int((size / 8 / len(linears)) ** 0.5)
    for roles in (("weight", "bias"), ("gradWeight", "gradBias")):
        offset = 0
        for layer in linears:
            for role, shape, strides in zip(roles, ((side, side), (side,)), ((side, 1), (1,)), strict=True):
                fields = layer.fields[role].fields
                for key, values in (("_size", shape), ("_stride", strides)):
                    packed = struct.pack(f">{len(values)}i", *values)
                    fields[key] = java.Numbers("I", View(MemorySource(packed), 0, dtypes.UINT8, (len(packed),), (1,)))
                fields["_storageOffset"], offset = offset, offset + side ** len(shape)
        for layer in linears:
            for role in roles:
                layer.fields[role].fields["_storage"] = linears[0].fields[roles[0]].fields["_storage"]
        linears[0].fields[roles[0]].fields["_storage"].fields["values"] = _noise(offset)
    folder.mkdir()
    with (folder / "model.7").open("wb") as file:
        file.writelines(stream(serialize(root)))
    with (folder / "model.7").open("rb") as file, (folder / ".model.7.crc").open("wb") as sidecar:
        sidecar.write(b"crc\0" + struct.pack(">i", 512))
        sidecar.writelines(struct.pack(">I", zlib.crc32(chunk)) for chunk in iter(lambda: file.read(512), b""))
    return folder


def cases(folder: Path, scale: float) -> Iterator[Case]:
    out = folder / "out"

    def beside_cp(title: str, source: Path, command: str, *arguments: object, at_most: float = 3) -> Case:
        ours = ckpttool(command, source, out, "--no-sync", *arguments)
        return Case(title, ours, {"cp -r": Peer(["cp", "-r", "--reflink=never", source, out], at_most=at_most)}, out)

    export = ("convert", "--to", "safetensors")
    shared, distributed = _lbann(folder / "shared", _SIZE * scale), folder / "distributed"
    spread = ("--to", "lbann-distributed", "--dp", 4)
    yield beside_cp("LBANN shared to safetensors", shared, *export, "--with-state")
    yield beside_cp("LBANN shared to 4 ranks", shared, "reshard", *spread)
    measure(ckpttool("reshard", shared, distributed, "--no-sync", *spread))
    yield beside_cp("LBANN 4 ranks to safetensors", distributed, *export, "--with-state", at_most=2)
    roomy = beside_cp("the same with `--memory 512MiB`", distributed, *export, "--with-state", "--memory", "512MiB")
    yield roomy._replace(memory_mib=None)
    yield beside_cp("LBANN 4 ranks to shared", distributed, "reshard", "--to", "lbann")
    yield beside_cp(
        "BigDL model.N to safetensors, with its .crc checked", _bigdl(folder / "bigdl", _SIZE * scale), *export
    )
