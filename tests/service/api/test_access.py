"""Tokens, roles and TLS."""

import hashlib
import stat

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from offramp.v1 import export_pb2 as pb
from offramp_service.api.tokens import Caller, Role, parse
from tests.support import Server, eventually
from tests.support.protocol import refused, shard, snapshot

METHODS = [method.name for method in pb.DESCRIPTOR.services_by_name["ExportService"].methods]
READING = {name for name in METHODS if name.startswith(("Get", "List", "Wait", "Read", "Watch"))}
TOKENS = "read reader-secret\nnamed namer-secret\ncode coder-secret\n"
CODE = {"model.pkl": b"never loaded"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "tokens").write_text(TOKENS)
    with Server(folder, "--tokens-file", folder / "tokens", "--log-level", "debug") as server:
        yield server
    assert "-secret" not in server.log
    assert server.token not in server.log


def status_of(api, method, **options):
    try:
        api.raw(method, b"", **options)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


@pytest.mark.parametrize("header", [None, "", "Bearer", "Bearer wrong-secret", "coder-secret"])
def test_every_call_needs_a_known_token(server, connect, header):
    api, metadata = connect(server), [] if header is None else [("authorization", header)]
    assert {status_of(api, name, metadata=metadata) for name in METHODS} == {"UNAUTHENTICATED"}


def test_health_and_reflection_need_no_token(server, connect):
    channel = connect(server).channel
    request = health_pb2.HealthCheckRequest(service="offramp.v1.ExportService")
    answer = health_pb2_grpc.HealthStub(channel).Check(request)
    assert answer.status == answer.SERVING
    file = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(request.service)
    assert [method.name for method in file.service[0].method] == METHODS


def test_a_reader_can_only_read(server, connect):
    api = connect(server, "reader-secret")
    assert {name for name in METHODS if status_of(api, name) != "PERMISSION_DENIED"} == READING


def test_only_the_code_role_gets_a_pickle_into_the_queue(server, connect, run_name):
    namer, coder = connect(server, "namer-secret"), connect(server, "coder-secret")
    namer.export(run_name)
    with refused("PERMISSION_DENIED", "lacks the role `code`"):
        namer.submit(run_name, snapshot() | CODE)

    failed = coder.wait(coder.submit(run_name, {"snapshot.json": b"{"} | CODE).id)
    with refused("PERMISSION_DENIED"):
        namer.RetryJob(job=failed.id)
    coder.RetryJob(job=failed.id)

    half = coder.submit(run_name, shard(b"ab", 0, 2) | CODE, shard={"world_size": 2})
    with refused("PERMISSION_DENIED"):
        namer.submit(
            run_name, shard(b"ab", 1, 2), job_id=half.id, shard={"rank": 1, "world_size": 2}
        )


@pytest.mark.parametrize("contents", ["misplaced-secret code\nread new-secret\n", "", None])
def test_a_withdrawn_token_ends_whatever_else_is_wrong_with_the_file(server, connect, contents):
    path = server.folder / "tokens"
    new, old = connect(server, "new-secret"), connect(server, "reader-secret")
    try:
        path.unlink() if contents is None else path.write_text(contents)
        eventually(lambda: status_of(old, "GetServerInfo") == "UNAUTHENTICATED")
        assert (status_of(new, "GetServerInfo") == "OK") == bool(contents)
        assert not contents or eventually(lambda: "line 1: it does not begin" in server.log)
    finally:
        path.write_text(TOKENS)
        eventually(lambda: status_of(old, "GetServerInfo") == "OK")


def test_what_the_server_keeps_is_private(server, connect, run_name):
    connect(server).export(run_name)
    paths = [server.data_dir, server.data_dir / "offramp.db"]
    paths += [
        *server.data_dir.glob("storage/chunks/*"),
        *server.data_dir.glob(f"*/runs/{run_name}/*/*"),
    ]
    assert not [path for path in paths if path.stat().st_mode & 0o077]


@pytest.mark.parametrize(
    "contents",
    [
        b"read a#b",
        b"# Who it is for\r\n\r\n  READ\ta#b  # and why\r\n",
        b"\xef\xbb\xbfread a#b\n",
        "read a#b\r\n".encode("utf-16"),
        "read\u00a0a#b\rread a#b\r".encode(),
        "read a#b # Ren\u00e9e\n".encode("cp1252"),
    ],
)
def test_the_tokens_file_is_read_as_people_write_it(contents):
    assert parse(contents) == ([Caller(Role.READ, hashlib.sha256(b"a#b").digest())], [])


@pytest.mark.parametrize(
    "line",
    [
        *("secret", "admin secret", "read secret extra", "read 'secret'", "read s\u00e9cret"),
        "code secret name=team #1 runs=vision-*",
        "code secret #runs=vision-*",
        "code secret name=team, runs=vision-*",
        "code secret name=team;RUNS = vision-*",
        "code secret # Vision\n    runs=vision-*",
        "code secret\n    run=vision-*",
        "code secret\nrnus=vision-*",
        "code secret\ncode secret runs=vision-*",
    ],
)
def test_a_faulty_line_grants_nothing_costs_no_other_and_is_not_repeated(line):
    callers, (fault,) = parse(f"read ok\n{line}\nread also-ok\n".encode())
    assert [caller.role for caller in callers] == [Role.READ, Role.READ]
    assert fault.startswith(("line 2", "line 3"))
    assert "cret" not in fault


def test_a_wrapped_line_keeps_its_runs():
    (caller,), faults = parse(b"code secret name=team\r\n# Only:\r\n    runs=vision-*\r\n")
    assert (caller.scope.patterns, faults) == (("vision-*",), [])


def test_without_a_token_the_server_makes_a_private_one_and_keeps_it(
    start_server, connect, tmp_path
):
    server = start_server("--workers", 0, env={"OFFRAMP_TOKEN": None, "XDG_CONFIG_HOME": tmp_path})
    path = tmp_path / "offramp" / "token"
    token = path.read_text().strip()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    server.restart()
    assert status_of(connect(server, token), "GetServerInfo") == "OK"
    assert status_of(connect(server), "GetServerInfo") == "UNAUTHENTICATED"
    assert token not in server.log


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_admits_only_the_clients_that_it_should(start_server, connect, tmp_path, mutual):
    authority = trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    flags = []
    files = {"cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    for name, pem in (files | ({"client-ca": authority.cert_pem} if mutual else {})).items():
        pem.write_to_path(tmp_path / name)
        flags += [f"--tls-{name}", tmp_path / name]
    server = start_server("--workers", 0, *flags)
    assert server.events("listening")[0]["address"] == f"grpcs://{server.address}"

    def status(issuer=None):
        pair = issuer and issuer.issue_cert("trainer")
        identity = (pair.private_key_pem.bytes(), pair.cert_chain_pems[0].bytes()) if pair else ()
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *identity)
        return status_of(connect(server, credentials=credentials), "GetServerInfo")

    assert status(authority) == "OK"
    assert status() == status(trustme.CA()) == ("UNAVAILABLE" if mutual else "OK")
    assert status_of(connect(server), "GetServerInfo", wait_for_ready=False) == "UNAVAILABLE"
