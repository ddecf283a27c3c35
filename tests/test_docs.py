"""The manual's examples run, and print what it shows."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from snugfit.records.diagnosis import Cause

ROOT = Path(__file__).parents[1]


def read(page):
    return (ROOT / "docs" / page).read_text("utf-8")


def assert_shows(shown, printed):
    """In the manual, `...` stands for any text."""
    pattern = ".*".join(map(re.escape, shown.strip().split("...")))
    assert re.fullmatch(pattern, printed.strip(), re.S), f"shown:\n{shown}\nprinted:\n{printed}"


def check_commands(block, cli):
    _, *examples = re.split(r"(?m)^\$ ", block)
    assert examples
    for example in examples:
        line, _, shown = example.partition("\n")
        command, _, source = line.partition(" < ")
        program, *words = shlex.split(command)
        assert program == "snugfit"
        done = cli(*words, stdin=Path(source).read_bytes() if source else b"")
        assert (done.returncode, done.stderr) == (int("does not fit" in shown), ""), line
        assert_shows(shown, done.stdout)


@pytest.mark.parametrize("page", ["explain.md", "allocator.md"])
def test_examples_print_what_is_shown(page, cli, capsys, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", read(page))
    assert {"python", "console"} <= {language for language, _ in blocks}
    names = {}  # A page's Python blocks are one program.
    for language, block in blocks:
        if language == "python":
            exec(compile(block, page, "exec"), names)
            shown = re.findall(r"(?m)^ *print\(.*\)  # (.*)$", block)
            assert_shows("\n".join(shown), capsys.readouterr().out)
        elif language == "console":
            check_commands(block, cli)
        elif language == "text":  # A file, named by the comment on its first line.
            Path(block.split()[1]).write_text(block)
        else:
            assert "$ snugfit" not in block


def test_every_cause_has_one_row():
    assert sorted(re.findall(r"(?m)^\| `([a-z-]+)` \|", read("causes.md"))) == sorted(Cause)
