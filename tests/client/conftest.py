import pytest

from offramp import Client
from tests.client.models import uploaders


@pytest.fixture(scope="module", autouse=True)
def _no_uploader_left():
    """One that lingers for a server that is down would be counted by later tests."""
    yield
    for uploader in uploaders():
        uploader.kill()


@pytest.fixture
def client(server, monkeypatch):
    """A client of the shared server, at which the variables now point too."""
    for name, value in server.client_env.items():
        monkeypatch.setenv(name, value)
    return Client()
