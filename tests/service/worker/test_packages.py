"""A worker installs the trainer's versions of a model's packages, and only where it may."""

import importlib
import json
import sys
import tarfile
import zipfile

import onnxruntime
import pytest
import torch

from offramp import Exporter, JobState
from offramp.snapshot import packages
from tests.service.sandbox.scripts import needs_confinement
from tests.support import Server, eventually, free_port
from tests.support.wheels import wheel

LAYERS = """
import importlib.util, os, socket, torch
from lab_maths import GAIN

__version__ = "{version}"
if "OFFRAMP_SPOOL_DIR" not in os.environ:  # Then this is not the trainer.
    for attempt in (socket.socket, lambda: open({marker!r}, "a")):
        try:
            attempt()
            print("not confined")
        except PermissionError:
            print("confined")
    assert importlib.util.find_spec("pytest") is None, "The worker's other packages show."

class Scale(torch.nn.Module):
    def forward(self, x):
        return x * GAIN * {version}
"""
X = torch.ones(2, 3)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    wheel(folder, "lab-maths", "1.0", {"lab_maths.py": "GAIN = 10"})
    for version in ("1.0", "2.0", "3.0"):
        layers(folder, version)
    return folder


def layers(folder, version, name="lab-layers", requires=("lab-maths", "torch>=2", "numpy<1")):
    """The module and its distribution have different names, as with scikit-learn."""
    marker = str(folder / "marker")
    files = {"lablayers.py": LAYERS.format(version=version, marker=marker)}
    files |= {"lab.pth": f"import os; open({marker!r}, 'a')\n"}
    return wheel(folder, name, version, files, requires)


@pytest.fixture(scope="module")
def installing(index, tmp_path_factory):
    flags = "--allowed-packages", "Lab_*", "--package-index", index
    with Server(tmp_path_factory.mktemp("installing"), *flags) as server:
        yield server


@pytest.fixture
def export(tmp_path, monkeypatch, run_name):
    """Exports a layer of the package, which the trainer has in this version."""

    def export(server, version, name="lab-layers", wait=True):
        site = tmp_path / f"{name}-{version}" / "site-packages"
        with zipfile.ZipFile(layers(site.parent, version, name)) as archive:
            archive.extractall(site)
        (site / "lab_maths.py").write_text("GAIN = 10")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(site)
            forget()
            model = importlib.import_module("lablayers").Scale()
            with Exporter(server.address, token=server.token, run=run_name) as exporter:
                job = exporter.submit(model, X, formats=["onnx"])
            forget()
        if wait:
            job.wait(200)
        return job

    return export


def forget():
    packages._providers.cache_clear()
    packages._index.cache_clear()
    for name in ("lablayers", "lab_maths"):
        sys.modules.pop(name, None)


def gain(job):
    assert job.status().state is JobState.SUCCEEDED, job.status().error
    session = onnxruntime.InferenceSession(job.read("model.onnx"))
    return session.run(None, {"x": X.numpy()})[0][0, 0]


def test_each_job_gets_its_trainers_version_and_each_is_installed_once(installing, export):
    jobs = [export(installing, version) for version in ("1.0", "2.0", "1.0", "2.0")]

    assert list(map(gain, jobs)) == [10, 20, 10, 20]
    assert [job.status().graph_reused for job in jobs] == [False, False, True, True]
    assert not any(job.status().warnings for job in jobs)
    manifest = json.loads(jobs[1].read("manifest.json"))
    assert manifest["installed_packages"] == {"lab-layers": "2.0"}
    assert len(installing.events("installing packages")) == 2
    held = {path.name for path in installing.data_dir.glob("environments/*/*/*.dist-info")}
    assert {name.partition("-")[0] for name in held} == {"lab_layers", "lab_maths"}


@needs_confinement
def test_nothing_of_a_package_runs_outside_the_sandbox(installing, export, index):
    assert export(installing, "1.0").logs().splitlines()[:2] == ["confined", "confined"]
    assert not (index / "marker").exists()


def test_a_package_that_is_not_allowed_is_named_with_the_cure(installing, export, server):
    for where, name in ((installing, "other-layers"), (server, "lab-layers")):
        error = export(where, "1.0", name).status().error
        assert error.code == "missing_package"
        assert f"may not install {name} 1.0" in error.message
        assert "--allowed-packages" in error.message
    assert not list(server.data_dir.glob("environments/*"))


def test_only_a_wheel_from_the_index_will_do(installing, export, index, tmp_path):
    (tmp_path / "setup.py").write_text(f"open({str(index / 'marker')!r}, 'a')")
    with tarfile.open(index / "lab_layers-4.0.tar.gz", "w:gz") as source:
        source.add(tmp_path / "setup.py", "lab_layers-4.0/setup.py")
    elsewhere = wheel(tmp_path, "lab-extra", "1.0", {"lab_extra.py": ""})
    layers(index, "5.0", requires=["lab-maths", f"lab-extra @ {elsewhere.as_uri()}"])
    jobs = [export(installing, version) for version in ("4.0", "5.0", "6.0")]

    for job, version in zip(jobs, ("4.0", "5.0", "6.0"), strict=True):
        assert f"lab-layers {version} could not be installed" in job.status().error.message
        assert "--package-index" in job.status().error.message
    assert not (index / "marker").exists()

    layers(index, "6.0")
    jobs[2].retry()
    jobs[2].wait(200)
    assert gain(jobs[2]) == 60


def test_the_environments_stay_within_their_budget(start_server, export, index, installing):
    export(installing, "1.0")
    size = int(next(installing.data_dir.glob("environments/*/bytes")).read_text())
    flags = "--allowed-packages", "*", "--package-index", index
    server = start_server(*flags, "--environments-bytes", int(1.5 * size))

    assert [gain(export(server, version)) for version in ("1.0", "3.0")] == [10, 30]
    (kept,) = server.data_dir.glob("environments/*/*/lab_layers-*")
    assert kept.name == "lab_layers-3.0.dist-info"


def test_a_job_outwaits_an_index_that_is_down(start_server, export):
    down = f"http://ada:made-up@127.0.0.1:{free_port()}/simple"
    server = start_server("--allowed-packages", "*", env={"OFFRAMP_PACKAGE_INDEX": down})
    job = export(server, "1.0", wait=False)

    (warning,) = eventually(lambda: job.status().warnings)
    assert "could not be fetched" in warning
    assert "made-up" not in warning + server.log


def test_a_job_goes_to_the_worker_that_can_run_it_even_across_its_restart(
    cluster_env, start_server, start_worker, export, index
):
    api = start_server(env=cluster_env)
    able = start_worker("--allowed-packages", "lab-*", "--package-index", index, env=cluster_env)
    jobs = [export(api, "2.0") for _ in range(4)]
    assert [(gain(job), job.status().attempts) for job in jobs] == [(20, 1)] * 4

    able.stop()
    job = export(api, "2.0", wait=False)
    assert "It waits up to" in eventually(lambda: job.status().warnings)[0]
    able.start()
    job.wait(200)
    assert (gain(job), job.status().warnings) == (20, ())
