import shutil
from contextlib import ExitStack, closing

import pytest

from offramp_service.backend import open_backend
from offramp_service.base.settings import Settings
from tests.service.inprocess import Service
from tests.support import Server
from tests.support.protocol import Api


@pytest.fixture
def connect():
    """`connect(server, token=None)` gives an `Api` that is closed after the test."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(Api(*args, **options)))


@pytest.fixture(scope="module", params=["sqlite+folder", "postgresql+s3"])
def either_server(request, tmp_path_factory):
    """A server of each kind. It waits only two seconds for a shard."""
    env = {"OFFRAMP_SHARD_TIMEOUT_SECONDS": 2}
    if request.param == "postgresql+s3":
        env |= request.getfixturevalue("minio").new_bucket()
        env |= request.getfixturevalue("postgres").new_database()
    with Server(tmp_path_factory.mktemp("server"), env=env) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def api(either_server, connect):
    return connect(either_server)


@pytest.fixture
def backend(tmp_path):
    """A database and a storage with no server around them."""
    with open_backend(Settings(data_dir=tmp_path)) as backend:
        yield backend


@pytest.fixture(scope="session")
def _empty_data(tmp_path_factory):
    """Creating a database takes far longer than copying one."""
    folder = tmp_path_factory.mktemp("empty")
    with open_backend(Settings(data_dir=folder)):
        return folder


@pytest.fixture
def service(_empty_data, tmp_path):
    shutil.copytree(_empty_data, tmp_path / "data")
    service = Service(tmp_path)
    service.start()
    yield service
    service.stop()
