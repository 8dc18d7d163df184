"""The whole way, from `submit()` to a model's `forward` on a real server."""

import socket

import pytest
import torch

from offramp import Exporter, JobState
from tests.service.sandbox.models import FailsInTorchScript, Faulty, Prober, ReadsMimeTypes
from tests.service.sandbox.scripts import needs_confinement
from tests.support import Server


@pytest.fixture(scope="module")
def strict_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    limits = {"seconds": 20, "memory-bytes": "1GiB", "output-bytes": "16MiB", "processes": 4}
    flags = [f"--job-{name}={value}" for name, value in limits.items()]
    # The search path holds the data folder, as it does for an operator who sets PYTHONPATH=.
    env = {"AWS_SECRET_ACCESS_KEY": "made-up", "PYTHONPATH": folder}
    with Server(folder, *flags, env=env) as server:
        yield server


@pytest.fixture
def export(strict_server, run_name):
    def export(model, formats=("torchscript",)):
        with Exporter(strict_server.address, token=strict_server.token, run=run_name) as exporter:
            # These models are to misbehave on the worker alone, so none is run here.
            job = exporter.submit(model, torch.ones(2, 4), formats=formats, require_proof=False)
        job.wait(240)
        return job

    return export


@needs_confinement
def test_forward_may_read_the_systems_mime_types(export):
    assert export(ReadsMimeTypes()).status().state is JobState.SUCCEEDED


@needs_confinement
def test_forward_gets_no_credentials_no_network_and_no_files(export, strict_server):
    secret = strict_server.data_dir / "secret"
    secret.write_text("made up")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        job = export(Prober(secret, port=listener.getsockname()[1]))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert job.status().state is JobState.SUCCEEDED
    assert Prober.findings(job.logs()) == Prober.CONFINED
    assert secret.read_text() == "made up"


@pytest.mark.parametrize(
    ("fault", "cause", "line"),
    [
        ("raise", "the model objects", "raise ValueError("),
        ("file name", "no such table: caf\\udce9.csv", "raise ValueError("),
        ("segfault", "SIGSEGV", "ctypes.string_at(0)"),
        ("hang", "more than 20 s", "time.sleep(120)"),
        ("memory", "memory limit of 1 GiB", "torch.ones("),
        ("output", "limit of 16 MiB", "write_bytes("),
        ("processes", "limit of 4 processes", "subprocess.Popen("),
        ("forged path", "not the name of an artifact", ""),
    ],
)
def test_a_faulty_forward_fails_with_its_cause_and_its_line(export, fault, cause, line):
    status = export(Faulty(fault)).status()
    assert status.state is JobState.FAILED
    assert cause in status.error.message
    assert line in status.error.traceback
    assert "site-packages" not in status.error.traceback
    assert "weights.safetensors" in status.artifacts


@pytest.mark.parametrize(("fault", "cause"), [("segfault", "SIGSEGV"), ("hang", "more than 20 s")])
def test_a_fault_in_an_optional_format_keeps_the_validated_onnx_file(export, fault, cause):
    status = export(FailsInTorchScript(fault), formats=None).status()
    assert status.state is JobState.SUCCEEDED
    assert {"model.onnx", "model.pt"} & set(status.artifacts) == {"model.onnx"}
    assert cause in status.warnings[-1]


def test_a_huge_log_is_cut_and_the_server_is_well_after_all_those_faults(export):
    job = export(Faulty("log"))
    assert job.status().state is JobState.SUCCEEDED
    assert "chatter" in job.logs()
    assert len(job.logs()) < 2**21
