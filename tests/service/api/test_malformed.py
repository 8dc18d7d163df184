"""Whatever a request holds, the answer is a clear status, and the server goes on."""

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from offramp.v1 import export_pb2 as pb
from tests.support import eventually
from tests.support.protocol import snapshot

METHODS = pb.DESCRIPTOR.services_by_name["ExportService"].methods
CLEAR = {"INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION"}
CLEAR |= {"OUT_OF_RANGE", "ABORTED", "DATA_LOSS"}


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def integers(bits):
    edge = 2 ** (bits - 1)
    return st.sampled_from([0, 1, 2, -1, edge - 1, -edge]) | st.integers(-edge, edge - 1)


AWKWARD = ["", "\0", "a\0b", "../x", "@", "a@b@c", "'; --", "%s", "\U0001f600" * 300, "x" * 5000]
VALUES = {
    Field.TYPE_STRING: st.sampled_from(AWKWARD) | st.text(max_size=12),
    Field.TYPE_BYTES: st.binary(max_size=20),
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_DOUBLE: st.floats(),
    Field.TYPE_INT32: integers(32),
    Field.TYPE_ENUM: integers(32),
    Field.TYPE_INT64: integers(64),
}


def spoil(draw, message):
    """Change one field, at any depth."""
    field = draw(st.sampled_from(list(message.DESCRIPTOR.fields)))
    value = getattr(message, field.name)
    if field.message_type is None:
        new = draw(VALUES[field.type])
        value.append(new) if hasattr(value, "append") else setattr(message, field.name, new)
    elif field.message_type.GetOptions().map_entry:
        value[draw(VALUES[Field.TYPE_STRING])] = draw(st.floats())
    elif hasattr(value, "add"):
        spoil(draw, value[-1] if value and draw(st.booleans()) else value.add())
    else:
        spoil(draw, value)


def sound_request(method, job, files):
    """One that passes the first checks, so that a change reaches the deeper ones."""
    fields = {
        "job": job.id,
        "run": job.spec.run,
        "alias": "alias",
        "name": "weights.safetensors",
        "spec": job.spec,
        "files": files,
        "digest": files[0].chunks[0],
        "digests": files[0].chunks,
    }
    known = method.input_type.fields_by_name
    return GetMessageClass(method.input_type)(**{k: v for k, v in fields.items() if k in known})


def assert_clear(api, method, request):
    try:
        api.raw(method.name, request)
    except grpc.RpcError as error:
        status = error.code().name, error.details()
    else:
        return
    assert status[0] in CLEAR, status
    assert status[1]


@pytest.mark.parametrize(
    "method", [each for each in METHODS if each.input_type.fields], ids=lambda each: each.name
)
def test_a_spoiled_request_gets_a_clear_answer(api, run_name, method):
    job, files = api.export(run_name), api.upload(snapshot())
    ids = (f"{job.id}-{number}" for number in range(10**6))

    @seeded(200 if method.name == "CreateJob" else 20)
    @given(st.data())
    def check(data):
        request = sound_request(method, job, files)
        if method.name == "CreateJob":
            request.job_id = next(ids)
        for _ in range(data.draw(st.integers(1, 2))):
            spoil(data.draw, request)
        assert_clear(api, method, request.SerializeToString())

    check()
    api.export(run_name)
    states = [pb.JOB_STATE_QUEUED, pb.JOB_STATE_RUNNING]
    eventually(lambda: not api.ListJobs(states=states).jobs)
    assert api.ListRuns(page_size=1000).runs
    assert "internal_error" not in {each.error.code for each in api.ListJobs(run=run_name).jobs}


def test_bytes_that_are_no_request_get_a_clear_answer(api):
    @seeded(200)
    @given(st.sampled_from(list(METHODS)), st.binary(max_size=40))
    def check(method, request):
        assert_clear(api, method, request)

    check()
