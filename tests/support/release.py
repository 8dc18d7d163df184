"""The latest release's own code, from the repository's history."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMIT = "fd873ee"


def archive():
    done = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip(f"This copy of the project lacks the commit {COMMIT}.")
    return done.stdout


def installed(folder):
    """Install it there, and return the variables with which `python -m offramp` is that release."""
    with tempfile.TemporaryDirectory() as source:
        subprocess.run(["tar", "-x"], input=archive(), cwd=source, check=True)
        flags = ["--quiet", "--no-deps", "--no-build-isolation", "--no-compile", "--no-index"]
        install = [sys.executable, "-m", "pip", "install", *flags, "--target", folder, source]
        subprocess.run(install, check=True, capture_output=True)
    return {"PYTHONPATH": str(folder)}
