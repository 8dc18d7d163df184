"""Tokens that are limited to some runs."""

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from offramp.v1 import export_pb2 as pb
from offramp_service.api.gate import Gate
from offramp_service.api.scope import Scope
from offramp_service.api.tokens import Caller, Role, parse
from tests.support import Server, eventually
from tests.support.protocol import Api, digest, refused, snapshot

METHODS = list(pb.DESCRIPTOR.services_by_name["ExportService"].methods)
TOKENS = "code red-secret runs=red-*,shared.v? name=Red\nnamed blue-secret runs=blue\n"
OTHERS = ("blue", "RED-1", "a-red-1", "shared.v10", "sharedXv1")


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "tokens").write_text(TOKENS)
    env = request.getfixturevalue("postgres").new_database() if request.param != "sqlite" else {}
    with Server(folder, "--tokens-file", folder / "tokens", env=env) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def theirs(server):
    api = Api(server)
    job, *_ = (api.export(run) for run in (*OTHERS, "red-1", "shared.v1"))
    yield api.SetAlias(job=job.id, alias="production").job
    api.close()


@pytest.fixture
def red(server, connect):
    return connect(server, "red-secret")


def answer(api, method, **fields):
    known = {k: v for k, v in fields.items() if k in method.input_type.fields_by_name}
    request = GetMessageClass(method.input_type)(**known).SerializeToString()
    try:
        return api.raw(method.name, request)
    except grpc.RpcError as error:
        return error.code().name


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_no_call_reaches_another_teams_run(server, connect, red, theirs, method):
    fields = {"alias": "production", "pinned": True, "name": "weights.safetensors"}
    fields |= {"cursor": "oldest", "job_id": "a-new-job", "files": red.upload(snapshot())}
    names = set(method.input_type.fields_by_name)
    if "job" in names:
        assert answer(red, method, job=theirs.id, **fields) == "NOT_FOUND"
        assert answer(red, method, job="blue@latest", **fields) == "PERMISSION_DENIED"
    elif names & {"run", "spec"}:
        denied = answer(red, method, run="blue", spec={"run": "blue"}, **fields)
        assert denied == "PERMISSION_DENIED"
    else:  # A call that names a run in another way has to be taught to the gate.
        assert names <= {"digest", "digests", "data", "page_size", "page_token"}
    unnamed = answer(red, method, **fields)

    assert unnamed != "INTERNAL"
    assert not [word for word in (theirs.id, *OTHERS) if word in str(unnamed)]
    assert connect(server).job("blue@production") == theirs


def test_lists_and_events_have_the_tokens_own_runs(red, theirs):
    own = {"red-1", "shared.v1"}
    assert {run.name for run in red.ListRuns().runs} == own
    assert {job.spec.run for job in red.ListJobs().jobs} == own
    assert {event.run for event in next(red.WatchEvents(cursor="oldest")).events} == own
    assert red.ListRuns(page_size=1).runs[0].name == "red-1"


def test_a_digest_does_not_give_another_teams_bytes(server, connect, red):
    blue, files = connect(server, "blue-secret"), snapshot()
    stolen, weights = blue.upload(files), files["weights.safetensors"]
    lying = pb.Digest(sha256=digest(weights).sha256, size=1)

    assert (blue.missing(weights), red.missing(weights)) == ([], [digest(weights)])
    assert list(red.FindMissingChunks(digests=[lying]).missing) == [lying]
    response = red.CreateJob(job_id="stolen-bytes", spec={"run": "red-1"}, files=stolen)
    assert digest(weights) in response.missing
    assert not response.HasField("job")
    red.export("red-1", files)  # Whoever has the bytes may use them, and sends them once.
    assert red.missing(weights) == connect(server).missing(weights) == []


def test_a_change_is_logged_with_its_tokens_name(server, red, theirs):
    red.SetAlias(job="red-1@latest", alias="logged")
    (entry,) = (each for each in server.events("changed") if each.get("alias") == "logged")
    assert (entry["call"], entry["by"], entry["through"]) == ("SetAlias", "Red", "api")
    assert "-secret" not in server.log


def test_a_stream_ends_with_its_token(start_server, connect, tmp_path):
    (tokens := tmp_path / "tokens").write_text(TOKENS)
    server = start_server("--tokens-file", tokens)
    stream = connect(server, "red-secret").WatchEvents()
    next(stream)
    tokens.write_text("# None.\n")
    eventually(lambda: server.events("tokens changed")[1:])
    connect(server).export("red-1")
    with refused("UNAUTHENTICATED"):
        next(stream)


def test_a_response_with_another_teams_run_is_never_sent(backend):
    gate, caller = Gate(backend.database), Caller(Role.READ, b"", Scope(("red",)))
    gate.release(caller, pb.ListJobsResponse(jobs=[{"spec": {"run": "red"}}]))
    for response in (
        pb.ListJobsResponse(jobs=[{"spec": {"run": "blue"}}]),
        pb.ListRunsResponse(runs=[{"name": "blue"}]),
        pb.WatchEventsResponse(events=[{"run": "blue"}]),
    ):
        with pytest.raises(RuntimeError):
            gate.release(caller, response)


@pytest.mark.parametrize(
    "rest", ["runs=a*,b name=Jo", "name=Jo\tRUNS=a*, b  # c", "runs=a* , b name=Jo\r"]
)
def test_runs_and_a_name_are_read_as_people_write_them(rest):
    (caller,), _ = parse(f"read token {rest}".encode())
    assert (caller.scope, caller.name) == (Scope(("a*", "b")), "Jo")


@pytest.mark.parametrize(
    "line",
    ["t runs=", "t runs=a,", "t run=a", "t runs=a b", "t runs='a'", "t runs=a runs=b", "runs=a t"],
)
def test_a_limit_that_is_unclear_is_an_error_and_never_every_run(line):
    callers, (fault,) = parse(f"read {line}".encode())
    assert (callers, fault[:6]) == ([], "line 1")
