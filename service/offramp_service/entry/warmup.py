"""Paying once, in the fork server, for what every job would otherwise import and initialise."""

from __future__ import annotations

import contextlib
import importlib
import io
import tempfile
from pathlib import Path

import torch
from torch import nn

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.options import Options
from offramp_export.job import reported
from offramp_export.request import Request
from offramp_export.workspace import Workspace

_OPTIONAL = ("transformers.modeling_utils", "transformers.generation.utils", "peft")


def warm_up() -> None:
    warm_up_own_libraries()
    preload()


def preload() -> None:
    """Import the libraries that many models are made of, where they are installed."""
    for name in _OPTIONAL:
        with contextlib.suppress(Exception):  # A job that needs it will say what is wrong.
            importlib.import_module(name)


def warm_up_own_libraries() -> None:
    """Export a small model. One thread only: after a parallel operation, a forked child hangs."""
    torch.set_num_threads(1)
    with contextlib.suppress(ImportError):  # Even a disabled progress bar starts a thread.
        importlib.import_module("tqdm").tqdm.monitor_interval = 0
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(3, 2))
    inputs, options = Inputs((torch.randn(2, 2, 3),)), Options(dynamic_axes="batch")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        workspace = Workspace(Path(folder))
        workspace.create()
        request = Request(
            model, inputs, options, workspace.scratch, workspace.graphs, workspace.new_graph
        )
        report = reported(workspace, lambda: request)
    if report.failure:
        raise RuntimeError(f"The libraries cannot export a trivial model: {report.failure.message}")
