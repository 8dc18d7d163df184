"""Fixtures for every test: isolation from the user's own settings, and real servers."""

import gc
import itertools
import os
import secrets
from contextlib import ExitStack

import pytest

from offramp import Client
from tests.support import Minio, Postgres, Server, Worker


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share servers, and so stay in one process, unless they are marked."""
    for item in items:
        if not item.get_closest_marker("spread"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all of torch, Transformers and Lightning.


def _isolate(monkeypatch, folder):
    for name in list(os.environ):
        if name.startswith(("OFFRAMP_", "AWS_")):
            monkeypatch.delenv(name)
    for kind in ("config", "data", "state"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(folder / kind))
    monkeypatch.setenv("OFFRAMP_SPOOL_DIR", str(folder / "spool"))


@pytest.fixture(scope="session", autouse=True)
def _isolated_session(tmp_path_factory):
    """For the fixtures that outlive a test."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        _isolate(monkeypatch, tmp_path_factory.mktemp("home"))
        yield


@pytest.fixture(autouse=True)
def _isolated_test(monkeypatch, tmp_path_factory):
    _isolate(monkeypatch, tmp_path_factory.getbasetemp() / "homes" / secrets.token_hex(6))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One `offramp serve` for all tests. Give each test a run of its own, and never stop it."""
    factories = "tests.*:*,torch.nn:*,torchvision.models:*"
    with Server(tmp_path_factory.mktemp("server"), "--allowed-factories", factories) as server:
        yield server


@pytest.fixture
def client(server, monkeypatch):
    """A client of the shared server, at which the variables now point too."""
    for name, value in server.client_env.items():
        monkeypatch.setenv(name, value)
    return Client()


@pytest.fixture
def run_name(request):
    """A run's name that no other test has."""
    return f"{request.node.originalname[5:60]}-{secrets.token_hex(4)}"


def _starter(kind, tmp_path):
    numbers = itertools.count()

    def start(*flags, wait=True, **options):
        process = kind(tmp_path / f"{kind.command}-{next(numbers)}", *flags, **options)
        stack.callback(lambda: print(f"--- {process.folder.name}\n{process.log}"))
        stack.callback(process.stop)
        return process.start(wait)

    with ExitStack() as stack:
        yield start


@pytest.fixture
def start_server(tmp_path):
    """`start_server(*flags, env=None, token=None, wait=True)` gives a server for this test."""
    yield from _starter(Server, tmp_path)


@pytest.fixture
def start_worker(tmp_path):
    """`start_worker(*flags, env=None, wait=True)` gives a worker for this test."""
    yield from _starter(Worker, tmp_path)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A test that stops it must start it again."""
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    """A test that stops it must start it again."""
    with Postgres() as server:
        yield server


@pytest.fixture
def cluster_env(minio, postgres):
    """The variables that give servers and workers a new database and a new bucket to share."""
    return minio.new_bucket() | postgres.new_database()
