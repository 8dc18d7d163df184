"""Which device is current at CUDA's calls. The tests that need a GPU are with the exporter's."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from offramp.submit import pinning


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
