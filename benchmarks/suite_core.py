"""torch, safetensors and rank folders: inspecting, converting, casting, resharding and comparing."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import llama
import numpy as np
from harness import Case, Peer, ckpttool, measure, python, remove
from safetensors.numpy import save_file

LIST = "import sys, torch\nfor name, t in torch.load(sys.argv[1], mmap=True).items(): print(name, t.dtype, t.shape)"
TO_SAFETENSORS = """
import sys, torch, safetensors.torch as st
st.save_file(torch.load(sys.argv[1], mmap=sys.argv[3] == "mmap"), sys.argv[2])
"""
TO_TORCH = "import sys, torch, safetensors.torch as st\ntorch.save(st.load_file(sys.argv[1]), sys.argv[2])"
CAST = """
import sys, torch, safetensors.torch as st
st.save_file({name: t.to(getattr(torch, sys.argv[3])) for name, t in st.load_file(sys.argv[1]).items()}, sys.argv[2])
"""
BARE_CAST = """
import os, sys, concurrent.futures, numkong, numpy as np
source, out = os.open(sys.argv[1], os.O_RDONLY), os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT)
size = os.fstat(source).st_size
def work(first):
    values = np.empty(1 << 19, "f4")
    for start in range(first * values.nbytes, size, 2 * values.nbytes):
        os.preadv(source, [values], start), os.pwrite(out, numkong.astype(values, "f16"), start // 2)
os.posix_fallocate(out, 0, size // 2), list(concurrent.futures.ThreadPoolExecutor(2).map(work, range(2)))
"""
"""No header, no checks and no checksums: the least that a cast costs."""
BARE_START = "import click, importlib.metadata as m, json\nm.entry_points(group='ckpttool.formats')"


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cases(folder: Path, scale: float) -> Iterator[Case]:
    model, out = llama.write_folder(folder / "model", scale / 2), folder / "out"
    flat, pickled = model / "model.safetensors", folder / "model.pt"
    measure(python(TO_TORCH, flat, pickled))

    def convert(source: Path, to: str, *flags: str) -> list[object]:
        return list(ckpttool("convert", source, out, "--to", to, *flags))

    save_file({"weight": np.zeros(4, np.float32)}, tiny := folder / "tiny.safetensors")
    peers = {"Python, click and the entry points": Peer(python(BARE_START))}
    yield Case("start-up: convert one tiny tensor", convert(tiny, "torch", "--no-sync"), peers, out)
    listing = {"`torch.load(mmap=True)`": Peer(python(LIST, pickled), faster=10)}
    yield Case("`inspect`, torch", ckpttool("inspect", pickled), listing, memory_mib=64)
    peers = {
        "`cp`": Peer(["cp", pickled, out], at_most=1.1),
        "`torch.load(mmap=True)`, `save_file`": Peer(python(TO_SAFETENSORS, pickled, out, "mmap"), faster=4),
    }
    yield Case("torch to safetensors", convert(pickled, "safetensors", "--no-sync"), peers, out)
    peers = {
        "`cp`": Peer(["cp", flat, out], at_most=1.2),
        "`load_file`, `torch.save`": Peer(python(TO_TORCH, flat, out), faster=4),
    }
    yield Case("safetensors to torch", convert(flat, "torch", "--no-sync"), peers, out)

    shards = folder / "shards"
    first = ("--tp", 4, "--pp", 2, "--no-sync")
    peers = {"`cp -r`": Peer(["cp", "-r", model, out], at_most=1.15)}
    yield Case("`reshard --tp 4 --pp 2`", ckpttool("reshard", model, out, *first), peers, out)
    measure(ckpttool("reshard", model, shards, *first))
    peers = {"`cp -r`": Peer(["cp", "-r", shards, out], at_most=1.15)}
    second = ("--tp", 2, "--pp", min(4, llama.config(scale / 2)["num_hidden_layers"]), "--no-sync")
    yield Case("from that to `--tp 2 --pp 4`", ckpttool("reshard", shards, out, *second), peers, out)
    remove(shards)

    twin = folder / "twin.safetensors"
    measure(["cp", flat, twin])
    yield Case("`diff`", ckpttool("diff", flat, twin), {"`cmp`": Peer(["cmp", flat, twin], at_most=1)})
    remove(twin)

    peers = {"`cp`": Peer(["cp", pickled, out])}
    yield Case(
        "torch to safetensors, cold cache",
        convert(pickled, "safetensors", "--no-sync"),
        peers,
        out,
        before=lambda: evict(pickled),
    )
    peers = {"`cp`, `sync`": Peer(["sh", "-c", 'cp "$0" "$1" && sync "$1"', flat, out])}
    yield Case("safetensors to torch, synced", convert(flat, "torch"), peers, out)
    remove(pickled)
    remove(model)

    wide = llama.write_folder(folder / "wide", scale / 2, "F32") / "model.safetensors"
    for dtype, faster in (("bfloat16", 3), ("float16", 5)):
        peers = {"`load_file`, `to`, `save_file`": Peer(python(CAST, wide, out, dtype), faster=faster)}
        if dtype == "float16":
            peers["a bare loop on two threads"] = Peer(python(BARE_CAST, wide, out))
        yield Case(f"float32 to {dtype}", convert(wide, "safetensors", "--dtype", dtype, "--no-sync"), peers, out)
