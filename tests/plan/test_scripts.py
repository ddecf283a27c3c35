"""Bad usage, and scripts that give nothing to plan."""

import pytest


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("print('hello')", ["ended without training"]),
        ("def load():\n    open('absent.csv')\nload()", ["line 2", "FileNotFoundError"]),
        ("import absent_package", ["No module named 'absent_package'"]),
        ("def broken(:", ["SyntaxError"]),
        ("import argparse\nargparse.ArgumentParser().error('give --data')", ["give --data"]),
        ("import os\nprint('goodbye', flush=True)\nos._exit(3)", ["status 3", "goodbye"]),
    ],
)
def test_a_script_that_does_not_train_gets_its_own_error(run_plan, script, expected):
    done = run_plan(script, "--json", "--gpu", "T4")
    assert (done.returncode, done.stdout) == (2, "")
    assert all(words in done.stderr for words in expected), done.stderr
    assert "guard.py" not in done.stderr


def test_a_script_runs_as_under_python(run_plan, cli, job):
    (job / "helper.py").write_text("NAME = 'beside'")
    script = "import sys, helper\nsys.exit(f'{__name__} {helper.NAME} {sys.argv[1:]}')"
    expected = "__main__ beside ['--json', '-m', '3']"
    assert expected in run_plan(script, arguments=["--json", "-m", "3"]).stderr
    assert "__main__ beside" in cli("plan", "-m", "train", cwd=job).stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--gpu", "GTX 1085"], "GeForce GTX 1080 (8 GiB)"),
        (["--gpu", "T4", "--device", "cpu"], "no CPU"),
        (["--gpu", "T4", "--memory", "1GiB"], "not allowed"),
        (["absent.py"], "There is no script"),
    ],
)
def test_bad_usage(run_plan, options, expected):
    done = run_plan("raise SystemExit('it ran')", *options)
    assert done.returncode == 2
    assert expected in done.stderr
