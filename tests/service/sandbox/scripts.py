"""Runs short scripts as jobs."""

import os
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

from offramp_export.workspace import Workspace
from offramp_service.sandbox import Limits, Sandbox

ENTRIES = Path(__file__).parent / "entries"

needs_confinement = pytest.mark.skipif(
    bool(Sandbox(Limits()).gaps()), reason="this kernel lacks Landlock or seccomp"
)


def open_sandbox(monkeypatch, *, limits=None, path=(), entry="script_entry", private=()):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ENTRIES, *path))))
    return Sandbox(limits or Limits(seconds=60), entry_module=entry, private=private)


def workspace_for(script, folder):
    (folder / "jobs").mkdir(exist_ok=True)
    workspace = Workspace(Path(tempfile.mkdtemp(dir=folder / "jobs")))
    workspace.create()
    (workspace.input / "script.py").write_text(textwrap.dedent(script))
    return workspace


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
