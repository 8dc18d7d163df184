"""Trainers in other environments against one server, whose workers differ."""

import json
import subprocess
import sys
from pathlib import Path

import numpy
import onnxruntime
import pytest

from offramp import Client, JobState
from tests.client.integrations import launch
from tests.support import Server, Worker
from tests.support.page import Page

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(1200)]

ON_3_12 = launch.ROOT / ".venv-other/bin/python"


@pytest.fixture(scope="module")
def cluster(minio, postgres, tmp_path_factory):
    """An API with a worker on this Python that may install Transformers, and a worker on 3.12."""
    env, folder = minio.new_bucket() | postgres.new_database(), tmp_path_factory.mktemp("cluster")
    with Server(folder / "api", "--allowed-packages", "transformers", env=env) as api:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "executable", str(ON_3_12))
            other = Worker(folder / "other", env=env).start()
        with other:
            yield api


def export(server, folder, python, run, kind="net", env=None):
    script = Path(__file__).with_name("train.py")
    print(launch.run([python, script, run, kind], server, folder, env=env))
    job_id, tokens, expected = json.loads((folder / f"{run}.json").read_text())
    return Client(server.address, token=server.token).job(job_id), tokens, expected


def checked_manifest(job, tokens, expected):
    status = job.status()
    assert (status.state, status.proof, status.attempts) == (JobState.SUCCEEDED, "trainer", 1), (
        status
    )
    session = onnxruntime.InferenceSession(job.read("model.onnx"))
    actual = session.run(None, {"input_ids": numpy.array(tokens)})[0]
    numpy.testing.assert_allclose(actual, expected, atol=1e-4)
    return json.loads(job.read("manifest.json"))


@pytest.mark.parametrize("name", ["oldest", "newest", "other"])
def test_a_trainer_exports_through_the_worker_with_its_python(cluster, tmp_path, name):
    manifest = checked_manifest(
        *export(cluster, tmp_path, launch.ROOT / f".venv-{name}/bin/python", name)
    )
    minor = "3.12." if name == "other" else "3.11."
    assert manifest["versions"]["python"].startswith(minor)
    assert manifest["trainer_versions"]["python"].startswith(minor)


def test_a_server_works_on_the_lowest_versions_that_it_declares(
    cluster_env, start_server, tmp_path
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", str(launch.ROOT / ".venv-lowest/bin/python"))
        server = start_server("--web-listen", "127.0.0.1:0", env=cluster_env)
    job, tokens, expected = export(server, tmp_path, sys.executable, "lowest")
    checked_manifest(job, tokens, expected)
    with Page(server.events("serving the web page")[0]["url"]) as page:
        assert "model.onnx" in page.sign_in(server.token).get(f"/jobs/{job.id}").text
    assert "Traceback" not in server.log


def test_without_such_a_worker_the_job_says_what_is_missing(server, tmp_path):
    status = export(server, tmp_path, ON_3_12, "alone")[0].status()
    assert (status.error.code, status.artifacts[-1]) == ("python_version", "weights.safetensors")
    assert "captured under Python 3.12" in status.error.message


@pytest.mark.parametrize("version", ["4.57.1", "5.0.0", "5.5.4"])
def test_one_worker_serves_several_versions_of_transformers(cluster, tmp_path, version):
    """Between these, Gemma's scaling moved from one class to another."""
    site = launch.ROOT / f".tools/transformers-{version}/site-packages"
    if not site.exists():
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", site]
        subprocess.run([*install, f"transformers=={version}"], check=True)
    # The trainer's own environment would not have this optional package of ours.
    (site / "sitecustomize.py").write_text("import sys; sys.modules['kernels'] = None")
    exported = export(
        cluster, tmp_path, sys.executable, version, "gemma", {"PYTHONPATH": str(site)}
    )

    manifest = checked_manifest(*exported)
    assert manifest["installed_packages"]["transformers"] == version
    assert manifest["versions"]["transformers"] == version


@pytest.mark.parametrize("version", ["3.13", "3.14"])
def test_a_newer_python_takes_annotations_that_cannot_be_computed(tmp_path, version):
    text = Path(__file__).with_name("annotated.py").read_text()
    future = "from __future__ import annotations\n" * (version == "3.13")
    (script := tmp_path / "annotated.py").write_text(future + text)
    command = [launch.ROOT / f".venv-{version}/bin/python", script, tmp_path]

    assert subprocess.check_output(command, text=True).split() == ["trainer"]
