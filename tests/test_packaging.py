"""What a user installs works outside the checkout, and without torch."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import FIXTURES, ROOT


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_project(folder):
    for name in ("ckpttool", "formats"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    project, folder = copy_of_the_project(tmp_path_factory.mktemp("project")), tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, project)
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url(tmp_path):
    git = ("git", "-C", copy_of_the_project(tmp_path / "repository"))
    call(*git, "init")
    call(*git, "add", ".")
    call(*git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--no-gpg-sign", "-m", "Start")
    return f"git+{(tmp_path / 'repository').as_uri()}"


def test_the_wheel_has_every_file_under_one_package(wheel):
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = [path for name in ("ckpttool", "formats") for path in (ROOT / name).rglob("*") if path.is_file()]
    names = [path.relative_to(ROOT).as_posix() for path in sources if "__pycache__" not in path.parts]
    assert shipped == {f"ckpttool/{name}" if name.startswith("formats/") else name for name in names}


@pytest.mark.network
@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_install_runs_the_main_job_without_torch(origin, request, tmp_path):
    package = request.getfixturevalue(origin)
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    call(sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python", "install", "--no-compile", package)
    assert not list((tmp_path / "env").glob("lib/*/site-packages/torch*"))
    command, model = tmp_path / "env/bin/ckpttool", FIXTURES / "hf" / "llama"
    outside = {"cwd": tmp_path, "env": {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}}
    call(command, "reshard", model, "shards", "--tp", "2", "--pp", "2", **outside)
    call(command, "convert", "shards", "out.h5", **outside)
    call(command, "convert", "out.h5", "out.pt", "--dtype", "bf16", **outside)
    call(command, "validate", "out.pt", **outside)
    call(command, "inspect", "shards", "--html", "page.html", **outside)
    assert "identical" in call(command, "diff", model, "out.h5", **outside)
    refused = subprocess.run([command, "verify", model], capture_output=True, text=True, check=False, **outside)
    assert refused.returncode == 2
    assert "[verify]" in refused.stderr
