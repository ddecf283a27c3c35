import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cli():
    """Runs the installed command in a child process."""

    def run(*words, stdin=b"", **options):
        command = [Path(sys.executable).with_name("snugfit"), *map(str, words)]
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=600, **options)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        return done

    return run
