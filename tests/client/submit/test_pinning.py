"""Which device is current at CUDA's calls. The tests that need a GPU are with the exporter's."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from offramp import Exporter
from offramp.submit import buffer_writer, pinning


def test_a_buffer_is_pinned_and_unpinned_on_the_tensors_device_on_any_thread(monkeypatch):
    current, calls = threading.local(), []

    @contextmanager
    def device(chosen):
        current.index = chosen.index
        yield
        del current.index

    def call(*_):
        calls.append(getattr(current, "index", 0))
        return 0

    runtime = SimpleNamespace(cudaHostRegister=call, cudaHostUnregister=call)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    buffer = SimpleNamespace(memory=bytearray(8), capacity=8, unpin=None)
    for action in (lambda: pinning.pin(buffer, torch.device("cuda", 3)), lambda: buffer.unpin()):
        (thread := threading.Thread(target=action)).start()
        thread.join()

    assert calls == [3, 3]


def test_the_buffer_that_watching_pins_is_the_one_that_the_first_snapshot_uses(monkeypatch):
    pinned, model = [], torch.nn.Linear(4, 4)
    monkeypatch.setattr(buffer_writer, "_gpu_of", lambda files: torch.device("cuda"))
    monkeypatch.setattr(pinning, "pin", lambda buffer, device: pinned.append(buffer))
    with Exporter(run="pinned", keep_local=1) as exporter:
        exporter._prepare_buffer(model)
        exporter.submit(model, torch.ones(1, 4), local_only=True)
    ahead, used = pinned
    assert ahead is used
