"""The fixed limits that the docs and the protocol state, each at its value and just past it.

The server has a cap on its memory, and each call one on its time. The other limits of a job's
process are tested in tests/service/sandbox, and a node's budgets in tests/client/upload.
"""

import math
import secrets
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import offramp
from offramp import Client, Exporter, JobState
from offramp.remote.connection import Connection
from offramp.v1 import export_pb2 as pb
from offramp_service.api import requests
from offramp_service.sandbox import output
from tests.client.models import succeeded, tiny
from tests.service.sandbox.scripts import workspace_for
from tests.support import Server
from tests.support.protocol import Api, digest, refused

pytestmark = pytest.mark.timeout(200)

MIB = 2**20
MORE_MEMORY = 1024 * MIB
CHUNK, MESSAGE, SNAPSHOT = 32 * MIB, 40 * MIB, 2**40
CHUNKS, FILES, RANKS, METRICS, NAME, LABEL, PAGE = 262_144, 4096, 65_536, 4096, 128, 256, 1000


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """It has no worker, so the jobs that it takes cost nothing more."""
    with Server(tmp_path_factory.mktemp("limits"), "--workers", 0) as server:
        process = psutil.Process(server.pid)
        most = process.memory_info().data + MORE_MEMORY
        process.rlimit(psutil.RLIMIT_DATA, (most, most))
        yield server
        assert server.running
    assert "Traceback" not in server.log


@pytest.fixture
def api(capped):
    with closing(Api(capped)) as api:
        yield api


def made_up(count, size=1):
    return [pb.Digest(sha256=f"{number:064x}", size=size) for number in range(count)]


def create(api, files):
    return api.CreateJob(job_id=secrets.token_hex(8), spec={"run": "run"}, files=files)


def metrics(count):
    return {f"{number:0{LABEL}}": number for number in range(count)}


def test_these_are_the_limits_that_the_docs_and_the_server_state(api):
    page = (Path(__file__).parents[2] / "docs/reference/configuration.md").read_text()
    for row in (
        f"A chunk | {CHUNK // MIB} MiB",
        f"A gRPC message | {MESSAGE // MIB} MiB",
        f"snapshot | {SNAPSHOT // 2**40} TiB, in {CHUNKS:,} chunks and {FILES:,} files",
        f"Ranks | {RANKS:,}",
        f"metrics | {METRICS:,}",
        f"alias | {NAME} characters",
        f"nonce | {LABEL} characters",
        f"list | {PAGE:,} entries",
    ):
        assert row in page
    stated = [value for _, value in api.GetServerInfo().limits.ListFields()]
    assert stated[:7] == [CHUNK, MESSAGE, CHUNKS, SNAPSHOT, METRICS, RANKS, PAGE]


def with_chunk(api, size):
    api.put(bytes(size))


def with_bytes(api, size):
    whole, rest = divmod(size, CHUNK)
    chunks = made_up(1, CHUNK) * whole + [digest(b"x")] * rest
    assert create(api, [pb.File(name="weights.safetensors", chunks=chunks)]).missing


def with_chunks(api, count):
    assert create(api, [pb.File(name="weights.safetensors", chunks=made_up(1) * count)]).missing


def with_digests(api, count):
    assert len(api.FindMissingChunks(digests=made_up(count)).missing) == count


def with_files(api, count):
    files = [pb.File(name=f"weights-{n}.safetensors", chunks=made_up(1)) for n in range(count)]
    assert create(api, files).missing


def with_ranks(api, count):
    api.submit("run", shard=pb.Shard(world_size=count, rank=count - 1))


def with_metrics(api, count):
    assert len(api.submit("run", metrics=metrics(count)).spec.metrics) == count


@pytest.mark.parametrize(
    ("attempt", "limit"),
    [
        (with_chunk, CHUNK),
        (with_bytes, SNAPSHOT),
        (with_chunks, CHUNKS),
        (with_digests, CHUNKS),
        (with_files, FILES),
        (with_ranks, RANKS),
        (with_metrics, METRICS),
        (lambda api, length: api.submit("r" * length), NAME),
        (lambda api, length: api.submit("run", name="é" * length), LABEL),
        (lambda api, length: api.submit("run", metrics={"é" * length: 1}), LABEL),
        (
            lambda api, length: api.submit("run", shard={"world_size": 2, "nonce": "n" * length}),
            LABEL,
        ),
    ],
)
def test_the_server_takes_the_limit_and_names_it_past_that(api, attempt, limit):
    attempt(api, limit)
    with refused("INVALID_ARGUMENT", str(limit)):
        attempt(api, limit + 1)


@pytest.mark.parametrize(("length", "past"), [(8, 7), (64, 65)])
def test_a_job_id_has_a_least_and_a_greatest_length(api, length, past):
    api.submit("run", job_id="i" * length)
    with refused("INVALID_ARGUMENT", "8 to 64"):
        api.submit("run", job_id="i" * past)


def test_a_wait_ends_at_the_limit():
    assert [requests.wait_seconds(seconds) for seconds in (60, 61, math.inf)] == [60] * 3


def test_a_worker_reads_a_report_up_to_the_limit(tmp_path):
    workspace = workspace_for("", tmp_path)
    workspace.report.write_text("{}".ljust(4 * MIB))
    assert output.read_report(workspace).failure is None
    workspace.report.write_text("{}".ljust(4 * MIB + 1))
    with pytest.raises(output.InvalidOutput, match=str(4 * MIB)):
        output.read_report(workspace)


def test_a_page_ends_at_the_limit(api):
    assert [requests.page_size(size) for size in (PAGE, PAGE + 1)] == [PAGE, PAGE]
    api.submit("paged")
    assert len(api.ListJobs(run="paged", page_size=PAGE + 1).jobs) == 1


def test_jobs_that_fill_more_than_a_message_can_be_listed(api, capped, run_name):
    widest = {chr(0x20000 + number) * LABEL: 0 for number in range(METRICS)}
    count = MESSAGE // (METRICS * LABEL * 4) + 1
    for _ in range(count):
        api.submit(run_name, metrics=widest)
    assert len(Client(capped.address, token=capped.token).jobs(run_name)) == count


def test_a_message_past_the_limit_is_not_worth_trying_again(capped):
    connection, request = (
        Connection(capped.address, capped.token),
        pb.GetJobRequest(job="x" * MESSAGE),
    )
    request.job = request.job[: 2 * MESSAGE - request.ByteSize()]
    assert request.ByteSize() == MESSAGE
    with pytest.raises(offramp.RequestRejected, match="neither a job's id"):
        connection.call("GetJob", request)
    request.job += "x"
    with pytest.raises(offramp.RequestRejected, match=f"too large.*{MESSAGE}"):
        connection.call("GetJob", request)


def test_nor_is_a_token_that_no_header_can_hold(capped):
    with pytest.raises(offramp.RequestRejected, match="too large"):
        Client(capped.address, token="x" * 100_000).runs()


def test_a_job_at_every_limit_of_the_client_is_exported(server):
    where = {"address": server.address, "token": server.token}
    run, alias = secrets.token_hex(NAME // 2), "a" * NAME
    with Exporter(run=run, monitor="0" * LABEL, **where) as exporter:
        job = exporter.submit(tiny(), name="😀" * LABEL, metrics=metrics(METRICS), formats=())
    succeeded(job).set_alias(alias)
    status = Client(**where).job(f"{run}@{alias}").status()
    assert (status.state, status.name) == (JobState.SUCCEEDED, "😀" * LABEL)
    assert status.metrics == metrics(METRICS)
    with pytest.raises(offramp.RequestRejected, match=str(NAME)):
        job.set_alias(f"{alias}a")


@pytest.mark.parametrize(
    ("attempt", "limit"),
    [
        (lambda: Exporter(run="r" * (NAME + 1)), NAME),
        (lambda: Exporter(run="run", monitor="m" * (LABEL + 1)), LABEL),
        (lambda: Exporter(run="run").submit(tiny(), name="n" * (LABEL + 1)), LABEL),
        (lambda: Exporter(run="run").submit(tiny(), metrics={"m" * (LABEL + 1): 1}), LABEL),
        (lambda: Exporter(run="run").submit(tiny(), metrics=metrics(METRICS + 1)), METRICS),
    ],
)
def test_past_a_limit_the_client_says_so_at_once(attempt, limit):
    with pytest.raises(offramp.UsageError, match=f"at most {limit} "):
        attempt()
