import json
import os
from textwrap import dedent

import pytest


@pytest.fixture
def job(tmp_path):
    """A folder of the user's, in which the script runs."""
    folder = tmp_path / "job"
    folder.mkdir()
    return folder


@pytest.fixture
def run_plan(cli, job):
    """Writes a script as train.py, and plans it."""

    def run(script, *options, arguments=(), **variables):
        (job / "train.py").write_text(dedent(script).lstrip("\n"))
        env = os.environ | {"KERAS_BACKEND": "tensorflow", "COLUMNS": "200"} | variables
        return cli("plan", *options, "train.py", *arguments, cwd=job, env=env)

    return run


@pytest.fixture
def plan(run_plan):
    """The answer as JSON, with the exit code checked against it."""

    def run(script, *options, **settings):
        done = run_plan(script, "--json", *options, **settings)
        assert done.returncode in (0, 1), done.stderr
        answer = json.loads(done.stdout)
        assert done.returncode == (answer["fits"] is False)
        return answer

    return run
