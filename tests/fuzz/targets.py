"""What the fuzzer and the seeded mutation test both do with a damaged checkpoint."""

import contextlib
import json
import zipfile

import ckpttool
from ckpttool import registry
from ckpttool.operations.overview import overview

_LARGEST_COPY = 1 << 22


@contextlib.contextmanager
def intended_errors():
    try:
        yield
    except ckpttool.InternalError:
        raise
    except ckpttool.CkptError:
        pass


def exercise(path, assume, scratch):
    """Every outcome must be a result, or an error that was raised on purpose. Anything else propagates."""
    with intended_errors():
        inspection = ckpttool.inspect(path, assume=assume)
        overview(inspection)
        json.dumps(inspection.to_json(), default=str)
        checkpoint = inspection.checkpoint
        if sum(tensor.nbytes for tensor in checkpoint.tensors().values()) > _LARGEST_COPY:
            return
        ckpttool.validate(path, assume=assume, jobs=1)
        with intended_errors():
            ckpttool.convert(
                checkpoint,
                scratch / "flat.safetensors",
                with_state=True,
                allow_loss=True,
                force=True,
                sync=False,
                jobs=1,
            )
        if registry.get(checkpoint.format).can_write:
            ckpttool.convert(checkpoint, scratch / "same", to=checkpoint.format, allow_loss=True, dry_run=True)


def mend_and_mix(path, sound, assume, scratch):
    """The commands that take a damaged checkpoint beside a sound one."""
    writing = {"assume": assume, "allow_loss": True, "force": True, "sync": False, "jobs": 1}
    with intended_errors():
        ckpttool.repair(path, scratch / "mended" / path.name, previous=sound, **writing)
    with intended_errors():
        if sum(tensor.nbytes for tensor in ckpttool.open(path, assume=assume).tensors().values()) <= _LARGEST_COPY:
            ckpttool.diff(path, sound, assume=assume, jobs=1)
            ckpttool.average(path, sound, out=scratch / "mean.safetensors", **writing)


def pickle_of(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))


def with_pickle(original, data, path):
    """A torch file with another pickle and right CRCs, so that the damage gets past them."""
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, data if name.endswith("/data.pkl") else old.read(name))
