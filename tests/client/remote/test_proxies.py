"""A real nginx in front of the server, and an HTTP proxy in front of the client."""

import os
from unittest import mock

import pytest
import torch

from offramp import Client, Exporter, JobState, ServerUnavailable
from offramp.remote.connection import Address
from tests.support import eventually, free_port
from tests.support.http import tunnel
from tests.support.nginx import Nginx


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ("grpc_pass {server};", "client_max_body_size"),
        ("return 404;", "HTTP 404"),
        ("grpc_pass 127.0.0.1:{closed};", "HTTP 502"),
    ],
)
def test_a_snapshot_outwaits_a_proxys_refusal(server, run_name, tmp_path, caplog, rules, words):
    nginx = Nginx(tmp_path / "nginx")
    nginx.rules = rules.format(server=server.address, closed=free_port())
    with nginx, Exporter(nginx.address, token=server.token, run=run_name) as exporter:
        job = exporter.submit(torch.nn.Linear(1000, 1000), formats=())
        eventually(lambda: words in caplog.text)
        nginx.rules = f"client_max_body_size 0; grpc_pass {server.address};"
        nginx.restart()
        assert job.wait(60).state is JobState.SUCCEEDED
        assert job.state_dict()["weight"].shape == (1000, 1000)


@pytest.fixture
def proxied(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return lambda url, name="HTTPS_PROXY": monkeypatch.setenv(name, url)


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "http_proxy", "grpc_proxy"])
def test_a_trainer_reaches_another_host_through_its_proxy(server, run_name, proxied, variable):
    with tunnel(server.port) as (url, seen):
        proxied(url, variable)
        assert Client(server.address, token=server.token).jobs(run_name) == []
        assert not seen

        with Exporter("offramp.invalid:50051", token=server.token, run=run_name) as exporter:
            job = exporter.submit(torch.nn.Linear(2, 2), formats=())
        assert job.wait(60).state is JobState.SUCCEEDED
    assert {target for target, _ in seen} == {"offramp.invalid:50051"}


def test_a_proxy_that_does_not_reach_the_server_is_passed_by(server, run_name, proxied):
    with tunnel(None) as (url, seen), mock.patch.object(Address, "is_loopback", False):
        proxied(url)
        client = Client(server.address, token=server.token)
        assert client.jobs(run_name) == []
        assert seen

        proxied("127.0.0.1", "no_proxy")
        assert Address.parse(server.address).proxy is None
        with pytest.raises(ServerUnavailable):
            Client(f"127.0.0.1:{free_port()}").jobs()
