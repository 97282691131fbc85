"""Run Python, or one of the project's commands, in a new process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(*arguments, cwd=None, **environment):
    """A variable that is None is unset."""
    merged = {**os.environ, **environment}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, code=0):
    """What the process printed, and its errors."""
    printed, errors = process.communicate(timeout=900)
    assert process.returncode == code, errors
    return printed, errors


def run(*arguments, code=0, **options):
    return finish(start(*arguments, **options), code)
