"""Ways to damage one file: its bytes, or the structure that they decode to."""

import json
import pickle
import random
import zipfile

from fuzz import targets

from ckpttool.adapter import DamagedError, Instance, walk
from ckpttool.formats.codecs.pickles.reader import EndedEarlyError, Unpickler
from ckpttool.formats.codecs.pickles.writer import dumps

EXTREMES = (b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(4), b"\0\0\0\x80", b"null", b"-1", b"[]", b"1e99")
VALUES = (None, "text", 0, 7, -1, 0.5, [], [3], {}, {"key": 1})


def mutate_bytes(data, rng):
    """Structure is mostly at the two ends of a file."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        near = rng.randrange(min(len(data), 2000) or 1)
        at = rng.choice((near, near, len(data) - near, rng.randrange(len(data) + 1)))
        new = rng.choice((rng.randbytes(1), rng.randbytes(1), rng.choice(EXTREMES), b""))
        data[at : at + (len(new) or rng.randrange(1, 9))] = new
    return bytes(data)


def mutate_tree(tree, rng):
    """Remove an entry, or give it another value. Each depth and each container is as likely as another."""
    by_depth = {}
    for path, node in walk(tree):
        if isinstance(node, dict | list) and node:
            by_depth.setdefault(len(path), []).append(node)
    if not by_depth or rng.random() < 0.02:
        return rng.choice(VALUES)
    node = rng.choice(rng.choice(list(by_depth.values())))
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.3:
        del node[key]
    else:
        node[key] = rng.choice(VALUES)
    return tree


def mutate_pickle(data, rng):
    try:
        tree = Unpickler(data, external=lambda identity: Instance(None, (identity,), how="external")).load()
    except (DamagedError, EndedEarlyError):
        return mutate_bytes(data, rng)
    return dumps(mutate_tree(tree, rng), external=lambda node: node.args[0])


def mutate_json(data, rng):
    try:
        return json.dumps(mutate_tree(json.loads(data), rng)).encode()
    except ValueError:
        return mutate_bytes(data, rng)


def with_damaged_member(pristine, file, rng):
    """The archive gets right CRCs, so that the damage gets past them."""
    with zipfile.ZipFile(pristine) as old, zipfile.ZipFile(file, "w") as new:
        chosen = rng.choice(old.namelist())
        for name in old.namelist():
            lines = old.read(name).split(b"\n") if name.endswith(".jsonl") else [old.read(name)]
            if name == chosen:
                at = rng.randrange(len(lines))
                lines[at] = (mutate_json if ".json" in name else mutate_bytes)(lines[at], rng)
            new.writestr(name, b"\n".join(lines))


def damage(file, pristine, rng):
    data, structure = pristine.read_bytes(), rng.random() < 0.5
    if file.suffix in (".pt", ".pth", ".tar", ".bin") and zipfile.is_zipfile(pristine) and rng.random() < 0.8:
        mutate = mutate_pickle if structure else mutate_bytes
        targets.with_pickle(pristine, mutate(targets.pickle_of(pristine), rng), file)
    elif structure and file.suffix in (".keras", ".zip"):
        with_damaged_member(pristine, file, rng)
    elif structure and file.suffix == ".safetensors":
        stop = 8 + int.from_bytes(data[:8], "little")
        header = mutate_json(data[8:stop], rng)
        file.write_bytes(len(header).to_bytes(8, "little") + header + data[stop:])
    elif structure and file.name == ".metadata" and data.startswith(pickle.PROTO):
        file.write_bytes(mutate_pickle(data, rng))
    else:
        file.write_bytes((mutate_json if structure and data.startswith((b"{", b"[")) else mutate_bytes)(data, rng))


def each_damage(folder, pristine, seed, rounds):
    """Damage one file of `folder` at a time, and check that whatever runs meanwhile leaves it as it is."""
    rng = random.Random(seed)
    files = sorted(file for file in [folder, *folder.rglob("*")] if file.is_file())
    for number in range(rounds):
        file = rng.choice(files)
        original = file.read_bytes()
        damage(file, pristine / file.relative_to(folder), rng)
        damaged = file.read_bytes()
        yield number
        assert file.read_bytes() == damaged
        file.write_bytes(original)
