import pytest

from offramp import Client


@pytest.fixture
def client(server, monkeypatch):
    """A client of the shared server, at which the variables now point too."""
    for name, value in server.client_env.items():
        monkeypatch.setenv(name, value)
    return Client()
