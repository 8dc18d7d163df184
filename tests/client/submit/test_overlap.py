"""`submit()` that returns before its copy has ended."""

import threading

import pytest
import torch
from torch import nn

from offramp import Exporter, JobState, UsageError
from offramp.snapshot.weights.copying import Copy
from tests.client.models import succeeded

pytestmark = pytest.mark.usefixtures("client")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif("not torch.cuda.is_available()"))]


@pytest.fixture
def gate(monkeypatch):
    """Holds the copy of the parameters back until it is set."""
    gate, copy_from = threading.Event(), Copy._copy_from

    def held(copy, device, sources):
        if "0.weight" in sources:
            assert gate.wait(20)
        copy_from(copy, device, sources)

    monkeypatch.setattr(Copy, "_copy_from", held)
    yield gate
    gate.set()


def trained(device="cpu"):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    before = {key: tensor.to("cpu", copy=True) for key, tensor in model.state_dict().items()}
    return model, torch.optim.SGD(model.parameters(), lr=1), before


def backward(model):
    model(torch.randn(8, 4, device=model[0].weight.device)).pow(3).sum().backward()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("with_closure", [False, True])
def test_only_the_update_waits_for_the_copy(run_name, gate, device, with_closure):
    model, optimizer, before = trained(device)

    def closure():
        backward(model)
        threading.Timer(0.2, gate.set).start()

    with Exporter(run=run_name) as exporter:
        exporter.overlap(optimizer)
        job = exporter.submit(model, formats=())
        assert job.status().state is JobState.PENDING
        optimizer.step(closure if with_closure else closure())
        assert gate.is_set()

    assert not torch.equal(model[0].weight.cpu(), before["0.weight"])
    torch.testing.assert_close(succeeded(job).state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.add_(1),
        lambda weight: weight.detach()[1:].zero_(),
        lambda weight: weight.detach().numpy().fill(3),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
)
def test_a_write_by_something_else_does_not_reach_the_snapshot(run_name, gate, write):
    model, optimizer, before = trained()
    with Exporter(run=run_name) as exporter:
        exporter.overlap(optimizer)
        job = exporter.submit(model, formats=())
        write(model[0].weight)
        gate.set()

    assert not torch.equal(model[0].weight, before["0.weight"])
    torch.testing.assert_close(succeeded(job).state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("expose", [nn.Module.share_memory, lambda m: m[0].weight.data.numpy()])
def test_a_write_that_cannot_be_kept_out_fails_the_job_by_name(client, run_name, gate, expose):
    model, optimizer, _ = trained()
    expose(model)
    with Exporter(run=run_name) as exporter:
        exporter.overlap(optimizer)
        torn = exporter.submit(model, formats=())
        model[0].weight.data[2, 1] += 1e-3
        gate.set()
        whole = exporter.submit(model, formats=())

    status = client.job(torn.id).status()
    assert (torn.wait().state, status.error.code) == (JobState.FAILED, "copy_failed")
    assert status.error.message.startswith("0.weight changed")
    assert torch.equal(succeeded(whole).state_dict()["0.weight"], model[0].weight)


def test_parameters_keep_their_memory(run_name):
    model, optimizer, _ = trained()
    address = model[0].weight.data_ptr()
    with Exporter(run=run_name) as exporter:
        exporter.overlap(optimizer)
        for _ in range(3):
            exporter.submit(model, formats=())
            backward(model)
            optimizer.step()
            assert model[0].weight.data_ptr() == address


def test_it_takes_only_an_optimizer(run_name):
    with pytest.raises(UsageError, match="this is a Sequential"):
        Exporter(run=run_name).overlap(trained()[0])
