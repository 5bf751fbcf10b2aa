"""What tests share: where the samples are, and running the command."""

import contextlib
import io
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

import ckpttool
from ckpttool.cli import cli

ROOT = Path(__file__).parent.parent.parent
FIXTURES = ROOT / "fixtures"


def corpus(case):
    """A case's folder in the whole corpus. The test is skipped without one."""
    if not os.environ.get("CKPTTOOL_CORPUS"):
        pytest.skip("set CKPTTOOL_CORPUS to the corpus folder")
    return Path(os.environ["CKPTTOOL_CORPUS"]) / case


def writable_copy(source, destination):
    """Samples may be read-only."""
    if Path(source).is_file():
        return Path(shutil.copyfile(source, destination))
    shutil.copytree(source, destination, copy_function=shutil.copyfile)
    for folder, _, _ in os.walk(destination):
        os.chmod(folder, 0o755)
    return Path(destination)


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)


def run(*arguments, status=0):
    """Run the command in this process, and check its exit status unless that is None."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as exit_:
        cli([str(argument) for argument in arguments], prog_name="ckpttool")
    result = Run(exit_.value.code or 0, out.getvalue(), err.getvalue())
    assert status in (None, result.status), result.text
    assert "a bug in ckpttool" not in result.err, result.err
    return result


def contents(checkpoint):
    """Every tensor by flat key, in a form that compares bit for bit."""
    return {key: (tensor.dtype.name, tensor.shape, tensor.tobytes()) for key, tensor in checkpoint.tensors().items()}


def codes(path, severity):
    return {finding.code for finding in ckpttool.validate(path).findings if finding.severity == severity}
