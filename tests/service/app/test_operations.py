"""Settings, logs and metrics."""

import http.client
import json
import re
import socket
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from offramp_service.app import commands
from offramp_service.base.errors import BadSetting
from offramp_service.base.settings import HostPort, ServeSettings, flag, load, variable
from tests.service.stalling import await_running, prepare, stalled, unplugged
from tests.support import Server, Worker, eventually, free_port


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--listen 50051", "--listen (OFFRAMP_LISTEN): '50051' is not HOST:PORT"),
        ("--listen localhost:99999", "OFFRAMP_LISTEN"),
        ("--listen 0.0.0.0:50051", "--allow-plaintext"),
        ("--listen [::]:50051", "--allow-plaintext"),
        ("--workers -1", "OFFRAMP_WORKERS"),
        ("--workers many", "OFFRAMP_WORKERS"),
        ("--database-url mysql://user:hunter2@localhost/db", "OFFRAMP_DATABASE_URL"),
        ("--storage-url gs://bucket", "OFFRAMP_STORAGE_URL"),
        ("--s3-endpoint localhost:9000", "OFFRAMP_S3_ENDPOINT"),
        ("--s3-endpoint http://localhost:9000", "OFFRAMP_STORAGE_URL"),
        ("--job-memory-bytes plenty", "OFFRAMP_JOB_MEMORY_BYTES"),
        ("--job-seconds nan", "OFFRAMP_JOB_SECONDS"),
        ("--allowed-factories torchvision.models.resnet18", "OFFRAMP_ALLOWED_FACTORIES"),
        ("--tokens-file absent", "OFFRAMP_TOKENS_FILE"),
        (f"--tls-cert {__file__}", "OFFRAMP_TLS_KEY"),
    ],
)
def test_a_bad_setting_is_named(flags, named):
    parsed = commands.serve.make_context("serve", flags.split(maxsplit=1)).params
    with pytest.raises(BadSetting, match=re.escape(named)) as caught:
        load(ServeSettings, parsed)
    assert "hunter2" not in str(caught.value)


def test_a_flag_beats_its_variable_and_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("OFFRAMP_WORKERS", "3")
    monkeypatch.setenv("OFFRAMP_LISTEN", "[::1]:7")
    monkeypatch.setenv("OFFRAMP_ALLOWED_FACTORIES", "zoo:*, lab.models:unet")
    monkeypatch.setenv("OFFRAMP_DATABASE_URL", "")
    settings = load(ServeSettings, {"workers": "0", "listen": None, "job_memory_bytes": "2GiB"})
    assert (settings.workers, settings.listen) == (0, HostPort("::1", 7))
    assert settings.allowed_factories == ("zoo:*", "lab.models:unet")
    assert (settings.database_url, settings.job_memory_bytes) == (None, 2**31)


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[3] / "docs/reference/configuration.md").read_text()
    words = set(re.findall(r"`([\w-]+)", manual))
    assert not [n for n in ServeSettings.model_fields if not {flag(n), variable(n)} & words]


def refusal(process, code=2):
    process.start(wait=False)
    try:
        assert process.process.wait(120) == code, process.log
    finally:
        process.kill()
    assert "Traceback" not in process.log
    return process.log


def test_a_port_in_use_stops_the_start(tmp_path):
    server = Server(tmp_path)
    with socket.create_server(("127.0.0.1", server.port), reuse_port=True):
        assert re.search(f"OFFRAMP_LISTEN.*{server.address}.*already in use", refusal(server))


def test_a_data_folder_serves_one_server_and_stays_with_its_storage(start_server, tmp_path):
    first = start_server("--listen", "127.0.0.1:0")
    assert not first.events("listening")[0]["address"].endswith(":0")
    assert "another server is using" in refusal(Server(tmp_path, "--data-dir", first.data_dir))
    first.stop()
    first.flags = ["--storage-url", str(tmp_path / "elsewhere")]
    assert "jobs are not stored in" in refusal(first)


def test_a_worker_of_its_own_needs_postgresql(tmp_path):
    assert "OFFRAMP_DATABASE_URL" in refusal(Worker(tmp_path))


@pytest.mark.parametrize(
    ("name", "change", "code"),
    [
        ("OFFRAMP_DATABASE_URL", lambda url: url.replace("@", "hunter2@"), 2),
        ("OFFRAMP_DATABASE_URL", lambda url: re.sub(r":\d+/", f":{free_port()}/", url), 1),
        ("AWS_SECRET_ACCESS_KEY", lambda _: "hunter2", 2),
        ("AWS_ACCESS_KEY_ID", lambda _: None, 2),
    ],
    ids=["password", "port", "secret key", "no key"],
)
def test_a_service_that_refuses_us_is_named(tmp_path, cluster_env, name, change, code):
    env = cluster_env | {name: change(cluster_env[name])}
    log = refusal(Worker(tmp_path, "--startup-seconds", 0, env=env), code)
    assert name in log
    assert "hunter2" not in log


def test_metrics_health_and_logs_follow_the_jobs(start_server, connect):
    server = start_server("--metrics-listen", "127.0.0.1:0")
    api = connect(server)

    def get(path):
        address = server.events("serving metrics")[0]["address"]
        with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics():
        families = text_string_to_metric_families(get("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}

    assert get("/health")[0] == 200
    create = prepare(api, "run")
    with stalled(server.data_dir / "storage"):
        jobs = [await_running(api, create()), create(), create()]
        with unplugged(server.data_dir / "storage"):
            eventually(lambda: get("/health")[0] == 503)
        busy = metrics()
    assert (busy["offramp_jobs", "running"], busy["offramp_jobs", "queued"]) == (1, 2)
    assert busy["offramp_queue_age_seconds",] > 0

    done = [api.wait(job) for job in jobs]
    downloaded = api.read(jobs[0])
    eventually(lambda: metrics().get(("offramp_finished_jobs_total", "", "succeeded")) == 3)
    idle = metrics()
    assert idle["offramp_queue_age_seconds",] == 0
    assert idle["offramp_stage_seconds_count", "publish"] == 3
    assert idle["offramp_calls_total", "OK", "CreateJob"] == 3
    assert idle["offramp_sent_bytes_total",] == len(downloaded)
    published = sum(each.digest.size for job in done for each in job.artifacts)
    assert idle["offramp_published_bytes_total",] == published
    eventually(lambda: get("/health")[0] == 200)

    events = [json.loads(line) for line in server.log.splitlines()]
    story = [event["event"] for event in events if event.get("job_id") == jobs[1]]
    assert story == ["job queued", "changed", "job started", "job succeeded"]
