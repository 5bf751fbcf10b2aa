"""How the command behaves in a shell."""

import os
import pty
import subprocess
import sys

import pytest
from support import FIXTURES, run
from support.synthetic import written

import ckpttool
from ckpttool.cli import cli

COMMAND = [sys.executable, "-m", "ckpttool"]


@pytest.mark.parametrize("command", [None, *cli.list_commands(None)])
def test_every_help_has_an_example(command):
    assert f"ckpttool {command or ''}" in run(*filter(None, [command, "--help"])).out.partition("Example")[2]


def test_version():
    assert ckpttool.__version__ in run("--version").out


def test_every_public_name_exists():
    assert all(callable(getattr(ckpttool, name)) for name in ckpttool.__all__)


@pytest.mark.parametrize(
    ("words", "expected"), [("ckpttool resh", "reshard"), ("ckpttool convert a b --to megatron-", "megatron-dist")]
)
def test_shell_completion(words, expected):
    environment = {"_CKPTTOOL_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    done = subprocess.run(COMMAND, env={**os.environ, **environment}, capture_output=True, text=True, check=True)
    assert done.stdout.split() == [f"plain,{expected}"]


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*COMMAND, "inspect", FIXTURES / "hf" / "llama", "--tensors"],
        stdout=writing,
        stderr=subprocess.PIPE,
        check=False,
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def on_terminal(*arguments, script=None, **environment):
    ours, theirs = pty.openpty()
    plain = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
    command = [sys.executable, "-c", script] if script else COMMAND
    with subprocess.Popen([*command, *arguments], stdout=theirs, stderr=theirs, env={**plain, **environment}):
        os.close(theirs)
        chunks = []
        try:
            while chunk := os.read(ours, 1 << 16):
                chunks.append(chunk)
        except OSError:
            pass
    os.close(ours)
    return b"".join(chunks).decode()


def test_no_color():
    assert "\x1b[" in on_terminal("inspect", "absent")
    assert "\x1b[" not in on_terminal("inspect", "absent", NO_COLOR="1")


@pytest.mark.parametrize("arguments", [["formats"], ["inspect", FIXTURES / "hf" / "llama"], ["convert", "--help"]])
def test_a_narrow_terminal(arguments):
    lines = on_terminal(*arguments, COLUMNS="64").splitlines()
    assert max(len(line) for line in lines if "ckpttool" not in line) <= 64


def test_a_progress_bar_shows_only_on_a_terminal(tmp_path):
    script = "from ckpttool.cli import console, main; console._PROGRESS_DELAY_SECONDS = 0; main()"
    source = written(tmp_path / "in.pt")
    assert "%|" in on_terminal("convert", source, tmp_path / "a.pt", script=script, COLUMNS="80", LINES="24")
    assert run("convert", source, tmp_path / "b.pt").err == ""


def test_a_traceback_needs_debug():
    for flags, expected in (([], False), (["--debug"], True)):
        done = subprocess.run([*COMMAND, "inspect", "absent", *flags], capture_output=True, text=True, check=False)
        assert ("Traceback" in done.stderr) == expected


def test_a_junit_report_never_replaces_a_checkpoint(tmp_path):
    first, second = (written(tmp_path / name) for name in ("a.pt", "b.pt"))
    assert "no XML report" in run("validate", "--junit", first, second, status=2).err
    for _ in range(2):
        run("validate", first, "--junit", tmp_path / "report.xml")
