"""The examples in the docs run as written, and their links lead somewhere."""

import re
import shlex

import pytest
from support import FIXTURES, ROOT, run

import ckpttool
from ckpttool.architectures.rules import load_rules

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readmes_first_command(clone):
    _, command, source, *_ = shlex.split(blocks("README.md", "sh")[0].split("&&")[-1])
    run(command, source, "model.safetensors")
    assert "lm_head.weight" in ckpttool.open("model.safetensors").weights


@pytest.mark.oracle
def test_the_recipes(clone):
    lines = "".join(blocks("docs/recipes.md", "sh")).splitlines()
    assert len(lines) > 20
    for line in lines:
        run(*shlex.split(line)[1:])


def test_the_api_page(clone):
    names = {}
    exec("".join(blocks("docs/api.md", "python")), names)
    assert names["rows"].shape[0] == 4


def test_the_typed_manifest_and_rules(clone):
    (clone / "dump.json").write_text(blocks("docs/own-formats.md", "json")[0])
    (clone / "dump.bin").write_bytes(bytes(60))
    assert ckpttool.open("dump.json")["matrix"].shape == (2, 3)
    (clone / "rules.toml").write_text(blocks("docs/own-formats.md", "toml")[0])
    assert load_rules("rules.toml").rule_for("blocks.3.qkv.bias").split == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for command, rest in re.findall(r"^ *ckpttool (\w+) +(.*)", text, re.MULTILINE):
        known = run(command, "--help").out + run("formats", "--json").out * (
            command in ("convert", "reshard", "average")
        )
        assert [flag for flag in re.findall(r"(?<= )--[a-z-]+", rest) if flag not in known] == []


def test_the_readme_shows_real_output(tmp_path, monkeypatch):
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    monkeypatch.chdir(tmp_path)
    for session in blocks("README.md", "console")[0].split("$ ckpttool ")[1:]:
        command, *shown = session.splitlines()
        assert set(shown) - {"..."} <= set(run(*shlex.split(command)).out.splitlines())
