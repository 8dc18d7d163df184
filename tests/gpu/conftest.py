"""Each test runs in a process of its own, since many change torch's global state."""

import inspect
import multiprocessing

import pytest
import torch

from tests.gpu.training import DEVICE, begin


@pytest.fixture(autouse=True)
def _on_the_device(request, monkeypatch, tmp_path):
    needs_cuda = DEVICE == "cuda" or request.node.get_closest_marker("cuda")
    if needs_cuda and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for name, value in request.getfixturevalue("server").client_env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(request.config.rootpath)
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    with multiprocessing.get_context("spawn").Pool(1, begin) as process:  # Its end is a kill.
        process.apply(test, kwds=arguments)
    return True
