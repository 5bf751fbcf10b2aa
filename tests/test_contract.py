"""What every adapter must do, checked on every adapter's samples."""

import os
import pickle
import subprocess
import sys
import textwrap

import pytest
from support import FIXTURES, contents, run, writable_copy
from support.samples import SAMPLES
from support.synthetic import files_of

import ckpttool
from ckpttool import registry

each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=str)


def opened(sample, path=None):
    return ckpttool.open(path or sample.path, assume=sample.assume)


def copy_of(sample, tmp_path):
    """With its neighbours, under a name with spaces and accents."""
    group = sample.path.relative_to(FIXTURES).parts[0]
    return writable_copy(FIXTURES / group, tmp_path / "mes modèles") / sample.path.relative_to(FIXTURES / group)


def test_every_adapter_has_a_sample_and_the_samples_stay_small():
    assert {sample.format for sample in SAMPLES} == set(registry.formats())
    assert sum(path.stat().st_size for path in FIXTURES.rglob("*") if path.is_file()) < 8_000_000


def is_whole(path, sample):
    """Trainer saved the sample with experts under names that it does not load."""
    errors = {f.code for f in ckpttool.validate(path, assume=sample.assume).findings if f.severity == "error"}
    return errors == ({"trainer-not-loaded"} if "fused-experts" in str(sample.path) else set())


@each_sample
def test_it_is_detected_described_and_healthy(sample):
    checkpoint = opened(sample)
    assert (checkpoint.format, checkpoint.trainer.step) == (sample.format, sample.step)
    assert contents(pickle.loads(pickle.dumps(checkpoint))) == contents(checkpoint)
    assumed = [f"--assume={key}={value}" for key, value in sample.assume.items()]
    assert run("inspect", sample.path, "--json", "--from", sample.format, *assumed).json["tensors"]
    assert sample.format in run("inspect", sample.path, *assumed).out
    assert is_whole(sample.path, sample)


@each_sample
@pytest.mark.parametrize("name", ["flat.safetensors", "flat.h5", "flat.json"])
def test_the_flat_form_loses_nothing(sample, tmp_path, name):
    ckpttool.convert(sample.path, tmp_path / name, with_state=True, assume=sample.assume, sync=False)
    original, flat = opened(sample), ckpttool.open(tmp_path / name)
    assert contents(flat) == contents(original)
    assert (flat.ties, flat.layout, flat.naming, flat.trainer.step) == (
        original.ties,
        original.layout,
        original.naming,
        sample.step,
    )
    assert ckpttool.diff(sample.path, tmp_path / name, assume=sample.assume).identical


@each_sample
def test_a_rewrite_is_faithful_deterministic_and_replaceable(sample, tmp_path):
    if not registry.get(sample.format).can_write:
        with pytest.raises(ckpttool.UnsupportedError, match="can only be read"):
            ckpttool.convert(sample.path, tmp_path / "out", to=sample.format)
        return
    arguments = {"to": sample.format, "assume": sample.assume, "sync": False}
    if registry.get(sample.format).state == "on request":
        arguments["with_state"] = True
    ckpttool.convert(sample.path, tmp_path / "out", check=True, **arguments)
    first = files_of(tmp_path)
    assert ckpttool.diff(sample.path, tmp_path / "out", assume=sample.assume).differences == []
    assert ckpttool.validate(tmp_path / "out", assume=sample.assume).ok
    ckpttool.convert(sample.path, tmp_path / "out", force=True, memory="48KiB", **arguments)
    assert files_of(tmp_path) == first


@each_sample
def test_odd_paths_and_stray_files_change_nothing(sample, tmp_path):
    path = copy_of(sample, tmp_path)
    for folder, _, names in list(os.walk(tmp_path)):
        for stray in (".DS_Store", "train.log", *(f"._{name}" for name in names)):
            with open(os.path.join(folder, stray), "wb") as file:
                file.write(b"\0\5\x16\7 stray")
    assert contents(opened(sample, path)) == contents(opened(sample))
    assert is_whole(path, sample)


@each_sample
def test_a_cut_file_is_named(sample, tmp_path):
    path = copy_of(sample, tmp_path)
    largest = max(opened(sample, path).weights.values(), key=lambda tensor: tensor.nbytes)
    holder = ckpttool.adapter.file_of(largest)
    os.truncate(holder, os.path.getsize(holder) // 2)
    result = ckpttool.validate(path, assume=sample.assume)
    assert not result.ok
    assert os.path.basename(holder) in str(result.findings)


def test_a_third_party_adapter_installs_through_the_entry_point(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    guide = (FIXTURES.parent / "docs" / "adapters.md").read_text()
    (project / "tiny_format.py").write_text(guide.split("```python\n")[1].split("```")[0])
    metadata = textwrap.dedent("""
        [project]
        name = "tiny-format"
        version = "1"
        """)
    registration = guide.split("```toml\n")[1].split("```")[0] + 'broken = "tiny_format:Absent"\n'
    (project / "pyproject.toml").write_text(metadata + registration)
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site", project]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)

    def command(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            [sys.executable, "-m", "ckpttool", *arguments], env=environment, capture_output=True, text=True, check=True
        )

    source = FIXTURES / "torch" / "llama.pth"
    assert "tiny_format:Absent is skipped" in command("convert", source, tmp_path / "out.tiny").stderr
    assert "identical" in command("diff", source, tmp_path / "out.tiny").stdout
