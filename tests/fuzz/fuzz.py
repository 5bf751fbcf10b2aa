"""Fuzz one file of a fixture with atheris.

    python tests/fuzz/fuzz.py fixtures/torch/legacy.pt . -max_total_time=600
    python tests/fuzz/fuzz.py fixtures/torch/ddp.pth.tar . --pickle -max_total_time=600

The arguments are a checkpoint, and the file in it to change ("." if it is one file). With --pickle only the pickle
inside that torch file changes. The rest goes to libFuzzer.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckpttool"]):
    import targets

    targets.exercise(Path(sys.argv[1]), {}, Path(tempfile.mkdtemp()))


def main():
    sample, member, *flags = sys.argv[1:]
    original, scratch = Path(sample) / member, Path(tempfile.mkdtemp())
    copy = scratch / "in" / Path(sample).name
    (scratch / "seeds").mkdir()
    (scratch / "in").mkdir()
    (shutil.copytree if Path(sample).is_dir() else shutil.copy)(sample, copy)
    for sidecar in copy.rglob(".*.crc"):
        sidecar.unlink()
    only_pickle = "--pickle" in flags
    (scratch / "seeds" / "original").write_bytes(targets.pickle_of(original) if only_pickle else original.read_bytes())

    def one_input(data):
        if only_pickle:
            targets.with_pickle(original, data, copy / member)
        else:
            (copy / member).write_bytes(data)
        targets.exercise(copy, {}, scratch)

    limits = ["-timeout=60", "-rss_limit_mb=2048", *(flag for flag in flags if flag != "--pickle")]
    atheris.Setup([sys.argv[0], str(scratch / "seeds"), *limits], one_input)
    atheris.Fuzz()


main()
