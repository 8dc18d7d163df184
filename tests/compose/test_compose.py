import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import onnxruntime
import pytest
import torch
import trustme

from offramp import Client, Exporter, JobState
from offramp.errors import AuthenticationError, ServerUnavailable
from offramp.snapshot.format.description import Factory
from tests.compose.stack import Stack, docker
from tests.service.sandbox.models import Prober
from tests.support import eventually
from tests.support.page import Page
from tests.support.protocol import Api

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    if not shutil.which("docker") or docker("info", check=False).returncode:
        pytest.fail("This test needs a Docker engine, and `docker info` finds none.")
    stack = Stack(tmp_path_factory.mktemp("project"))
    stack.generate_secrets()
    try:
        stack.up()
        yield stack
    finally:
        print(stack.compose("logs", "--tail", "200"))
        stack.compose("down", "--volumes", "--timeout", "5")
        docker("rmi", f"{stack.env['COMPOSE_PROJECT_NAME']}-service", check=False)


def export(stack, *arguments, **options):
    with Exporter(stack.address, token=stack.token, run="single") as exporter:
        job = exporter.submit(*arguments, **options)
    status = job.wait(300)
    assert status.state is JobState.SUCCEEDED, status.error
    return job


def test_no_secret_has_a_default_and_none_is_generated_twice(tmp_path):
    stack = Stack(tmp_path)
    assert "run deploy/generate-secrets" in stack.compose("config", check=False).stderr
    stack.generate_secrets()
    first = stack.secrets
    stack.generate_secrets()
    assert stack.secrets == first
    assert len(set(first.values())) == 3
    assert (stack.deploy / ".env").stat().st_mode & 0o777 == 0o600

    del stack.env["OFFRAMP_PUBLISH"], stack.env["OFFRAMP_WEB_PUBLISH"]
    services = json.loads(stack.compose("config", "--format", "json"))["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [(port["host_ip"], port["published"]) for port in ports] == [
        ("127.0.0.1", "50051"),
        ("127.0.0.1", "8051"),
    ]


def test_the_web_page_is_on(stack):
    with closing(Page(f"http://{stack.web_address}")) as page:
        assert page.get("/workers").status_code == 303
        assert page.sign_in(stack.token).get("/workers").text.count("alive") == 2
        assert page.get("/static/live.js").status_code == 200


def test_the_containers_are_healthy_unprivileged_and_have_no_cuda(stack):
    assert [each["State"]["Health"]["Status"] for each in stack.containers()] == ["healthy"] * 5
    program = "import os, torch; print(os.getuid(), torch.version.cuda)"
    assert stack.compose("exec", "worker", "python", "-c", program).split() == ["10001", "None"]
    logs = stack.compose("logs")
    assert "not fully confined" not in logs
    assert not any(secret in logs for secret in stack.secrets.values())


def test_an_export_survives_a_killed_worker_and_new_containers(stack, tmp_path):
    variables = {"OFFRAMP_ADDRESS": stack.address, "OFFRAMP_TOKEN": stack.token}
    script = Path(__file__).with_name("train.py")
    env = os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        subprocess.Popen([sys.executable, script, tmp_path], env=env) as training,
        closing(Api(stack)) as api,
    ):
        (busy,) = eventually(lambda: [w for w in api.ListWorkers().workers if w.job_ids], 180)
        (job_id,) = busy.job_ids
        eventually(lambda: api.job(job_id).stage != "rebuild")
        (victim,) = [c for c in stack.containers("worker") if c["Config"]["Hostname"] == busy.host]
        docker("kill", victim["Id"])
    assert training.returncode == 0

    def check(folder):
        client = Client(stack.address, token=stack.token)
        job = client.latest("two-ranks", wait=300)
        assert [each.id for each in client.jobs("two-ranks")] == [job.id] == [job_id]
        job.download(folder)
        x, expected = torch.load(tmp_path / "expected.pt")
        (output,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"x": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(output), expected)
        torch.testing.assert_close(torch.jit.load(folder / "model.pt")(x), expected)
        return job.status()

    before = check(tmp_path / "before")
    assert before.attempts == 2
    old = {each["Id"] for each in stack.containers()}
    stack.compose("down")
    stack.up()
    assert not old & {each["Id"] for each in stack.containers()}
    assert check(tmp_path / "after") == before


def test_a_model_is_confined_inside_the_container(stack):
    secret = "/var/lib/offramp/made-by-the-test"
    stack.compose("exec", "worker", "touch", secret)
    # The port is that of the worker's own health check.
    job = export(stack, Prober(secret, port=9464), torch.ones(2, 4), require_proof=False)
    assert Prober.findings(job.logs()) == Prober.CONFINED
    assert not any(value in job.logs() for value in stack.secrets.values())


def test_the_operators_own_package_is_there_for_jobs(stack):
    weights = torch.nn.Linear(4, 2).state_dict()
    factory = Factory("house_models:small")
    job = export(stack, None, (torch.ones(2, 4),), state_dict=weights, architecture=factory)
    assert "model.onnx" in job.status().artifacts


def test_one_variable_lets_the_workers_install_packages(stack, tmp_path, monkeypatch):
    def has_route_out():
        config = json.loads(stack.compose("config", "--format", "json"))
        joined = config["services"]["worker"]["networks"]
        return not all(config["networks"][name].get("internal") for name in joined)

    assert not has_route_out()
    stack.env |= {"OFFRAMP_ALLOWED_PACKAGES": "house-*", "OFFRAMP_PACKAGE_INDEX": "/packages"}
    assert has_route_out()
    stack.up()
    shutil.unpack_archive(next(stack.deploy.glob("packages/house_later*")), tmp_path, "zip")
    monkeypatch.syspath_prepend(tmp_path)
    weights, factory = torch.nn.Linear(4, 2).state_dict(), Factory("house_later:small")
    job = export(stack, None, (torch.ones(2, 4),), state_dict=weights, architecture=factory)
    assert json.loads(job.read("manifest.json"))["installed_packages"] == {"house-later": "1"}


def test_the_overlay_serves_tls_and_tokens_by_role(stack, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (access := tmp_path / "access").mkdir(mode=0o755)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(access / "server.crt")
    certificate.private_key_pem.write_to_path(access / "server.key")
    (access / "tokens").write_text("read a-token-for-reading\n")
    monkeypatch.setenv("OFFRAMP_TLS_CA", str(tmp_path / "ca.crt"))
    stack.env["OFFRAMP_ACCESS_DIR"] = str(access)
    stack.files.append("compose.tls.yaml")
    try:
        stack.up()
        assert Client(f"grpcs://{stack.address}", token="a-token-for-reading").jobs("none") == []
        with pytest.raises(AuthenticationError):
            Client(f"grpcs://{stack.address}", token="another").jobs("none")
        with pytest.raises(ServerUnavailable):
            Client(stack.address, token=stack.token).jobs("none")
    finally:
        stack.files.pop()
        stack.up()
