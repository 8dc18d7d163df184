"""The worker around a real job's process. The pipeline's tests cover what that process does."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load

from offramp.v1 import export_pb2 as pb
from tests.support import Server, eventually
from tests.support.protocol import named, refused

ZOO = """
import ctypes, time, torch

def linear(sleep=0, crash=False):
    print("building the model", flush=True)
    time.sleep(sleep)
    if crash:
        ctypes.string_at(0)
    return torch.nn.Linear(4, 2)
"""
LINEAR = "zoo:linear"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    packages, folder = tmp_path_factory.mktemp("packages"), tmp_path_factory.mktemp("server")
    (packages / "zoo.py").write_text(ZOO)
    (folder / "tokens").write_text("named colleague\n")
    flags = ["--allowed-factories", "zoo:*", "--tokens-file", folder / "tokens"]
    with Server(folder, *flags, env={"PYTHONPATH": packages}) as server:
        yield server


@pytest.fixture
def api(server, connect):
    return connect(server)


def assert_computes(api, job, files):
    weights, x = load(files["weights.safetensors"]), np.ones((3, 4), np.float32)
    session = onnxruntime.InferenceSession(api.read(job.id, "model.onnx"))
    (output,) = session.run(None, {"input": x})
    np.testing.assert_allclose(output, x @ weights["weight"].T + weights["bias"], atol=1e-5)


def test_an_export_is_published_with_its_manifest_and_its_log(api, run_name):
    files = named(LINEAR)
    job = api.export(run_name, files)
    assert_computes(api, job, files)
    names = {"model.onnx", "weights.safetensors", "manifest.json"}
    assert {path.name for path in Path(job.location).iterdir()} == names
    assert {"rebuild", "convert", "validate", "publish"} <= set(job.timings)
    manifest = json.loads(api.read(job.id, "manifest.json"))
    assert {"inputs", "outputs", "formats", "versions"} <= set(manifest)
    assert set(manifest["files"]) == names - {"manifest.json"}
    assert "building the model" in api.GetJobLogs(job=job.id).text


def test_a_graph_serves_later_jobs_of_its_run_and_token_alone(api, server, connect, run_name):
    assert not api.export(run_name, named(LINEAR), dry_run=True).graph_reused
    files = named(LINEAR)
    later = api.export(run_name, files)
    assert later.graph_reused
    assert_computes(api, later, files)
    assert not api.export(f"{run_name}-2", files).graph_reused
    assert not connect(server, "colleague").export(run_name, files).graph_reused


def test_a_crash_keeps_the_weights_and_a_retry_replaces_them(api, run_name):
    files = named(LINEAR, crash=True)
    first = api.wait(api.submit(run_name, files).id)
    assert (first.state, first.error.code) == (pb.JOB_STATE_FAILED, "crashed")
    sent, stored = load(files["weights.safetensors"]), load(api.read(first.id))
    np.testing.assert_equal(stored, sent)
    manifest = next(each for each in first.artifacts if each.name == "manifest.json")
    assert json.loads(api.read(first.id, manifest.name))["error"]["code"] == "crashed"

    api.RetryJob(job=first.id)
    second = api.wait(first.id)
    with refused("ABORTED"):
        api.read(first.id, manifest.name, sha256=manifest.digest.sha256)
    eventually(lambda: not Path(first.location).exists())
    assert Path(second.location, "weights.safetensors").exists()


def test_cancelling_ends_the_process_and_removes_what_it_wrote(api, server, run_name):
    job = api.submit(run_name, named(LINEAR, sleep=3000))
    drafts = server.data_dir / "storage" / "runs" / run_name
    eventually(lambda: list(drafts.glob("*/weights.safetensors")))
    eventually(lambda: list(server.data_dir.glob("work/*/*/output/stage")))
    assert api.ListWorkers().workers[0].job_ids == [job.id]
    api.CancelJob(job=job.id)
    api.export(f"{run_name}-2")
    eventually(lambda: not list(drafts.iterdir()) and not list(server.data_dir.glob("work/*/*")))
    assert api.job(job.id).state == pb.JOB_STATE_CANCELLED


def test_only_the_operator_s_factories_are_called(api, run_name):
    job = api.wait(api.submit(run_name, named("torch.nn:Linear", in_features=4, out_features=2)).id)
    assert job.error.code == "factory_not_allowed"


def test_the_server_s_own_process_never_loads_torch(api, server, run_name):
    api.export(run_name, named(LINEAR))
    assert "libtorch" not in Path(f"/proc/{server.pid}/maps").read_text()
