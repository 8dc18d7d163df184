"""A trainer and a worker, each in a fresh process that has torch imported already."""

import multiprocessing
import os
import runpy
import sys
import traceback
from pathlib import Path

import torch

from offramp.snapshot.format.description import DESCRIPTION, Description
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.options import Options
from offramp.snapshot.rebuild import rebuild
from tests.snapshots import save

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "torch._dynamo", "pytest"])


class Crashed(Exception):
    pass


def in_fork(function, *args):
    ours, theirs = _context.Pipe()
    process = _context.Process(target=_run, args=(theirs, function, args))
    process.start()
    theirs.close()
    try:
        failure, result = ours.recv()
    finally:
        process.join()
    if failure:
        raise Crashed(failure)
    return result


def _run(pipe, function, args):
    torch.set_num_threads(1)
    try:
        pipe.send((None, function(*args)))
    except Exception:
        pipe.send((traceback.format_exc(), None))


def train(project, snapshot):
    """Run the project's main.py, which calls `submit(model, *args)`. Returns the model's output."""
    outputs = []

    def submit(model, *args, method="forward"):
        save(snapshot, model, Inputs(args), Options(method=method))
        outputs.append(_call(model, method, args))

    os.chdir(project)
    sys.path.insert(0, str(project))
    torch.manual_seed(0)
    given = {"submit": submit, "torch": torch, "nn": torch.nn, "x": torch.randn(2, 4)}
    runpy.run_path(str(project / "main.py"), given, "__main__")
    return outputs[-1]


def work(snapshot, lacking=(), script=False):
    """Rebuild the snapshot where the packages `lacking` cannot be imported, and run it."""
    sys.modules.update(dict.fromkeys(lacking))
    description = Description.decode(Path(snapshot, DESCRIPTION).read_bytes())
    rebuilt = rebuild(snapshot, description)
    model = torch.jit.script(rebuilt.model.eval()) if script else rebuilt.model
    return _call(model, description.options.method, rebuilt.inputs.args)


def _call(model, method, args):
    model.eval()
    with torch.no_grad():
        return (model if method == "forward" else getattr(model, method))(*args).tolist()
