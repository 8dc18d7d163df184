import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from offramp.v1 import export_pb2 as pb
from tests.support import eventually
from tests.support.protocol import digest, refused, snapshot


@pytest.fixture
def chunk():
    return secrets.token_bytes(3000)


def test_a_chunk_is_missing_until_it_is_put(api, chunk):
    assert api.missing(chunk, chunk) == [digest(chunk)]
    api.put(chunk, message_bytes=1000)
    assert api.missing(chunk) == []


def test_the_largest_chunk_fits_in_one_message(api):
    largest = api.GetServerInfo().limits.max_chunk_bytes
    chunk = secrets.token_bytes(largest)
    api.put(chunk, message_bytes=largest)
    assert api.missing(chunk) == []
    with refused("INVALID_ARGUMENT", "size of chunk"):
        api.put(b"", claimed=pb.Digest(sha256="0" * 64, size=largest + 1))


@pytest.mark.parametrize(
    ("damage", "saying"),
    [
        (lambda data: data[:-1], "ended after 2999 of its 3000 bytes"),
        (lambda data: data + b"!", "more than its 3000 bytes"),
        (lambda data: data[::-1], "have the hash"),
    ],
)
def test_bytes_that_do_not_match_their_digest_are_not_stored(api, chunk, damage, saying):
    with refused("DATA_LOSS", saying):
        api.put(damage(chunk), claimed=digest(chunk))
    assert api.missing(chunk) == [digest(chunk)]


def test_a_bad_upload_does_not_harm_the_stored_chunk(api, run_name):
    files = snapshot()
    weights = files["weights.safetensors"]
    api.put(weights)
    with refused("DATA_LOSS"):
        api.put(weights[::-1], claimed=digest(weights))
    assert api.read(api.export(run_name, files).id).endswith(weights[-64:])


def test_a_stream_without_a_digest_is_refused(api):
    with refused("INVALID_ARGUMENT", "no request"):
        api.send("PutChunk", iter([]))
    with refused("INVALID_ARGUMENT", "first message"):
        api.send("PutChunk", iter([pb.PutChunkRequest(data=b"x")]))


def test_a_stored_chunk_cannot_be_claimed_with_another_size(api, chunk):
    api.put(chunk)
    with refused("INVALID_ARGUMENT", "has 3000 bytes, not 5"):
        api.FindMissingChunks(digests=[pb.Digest(sha256=digest(chunk).sha256, size=5)])


def test_clients_can_put_one_chunk_at_the_same_time(api, chunk):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(api.put, [chunk] * 8))
    assert api.missing(chunk) == []


def test_stalled_uploads_hold_up_nothing_and_leave_nothing(api, either_server, run_name, chunk):
    done = threading.Event()

    def half():
        yield pb.PutChunkRequest(digest=digest(chunk), data=chunk[:1500])
        done.wait()

    def working_files():
        return list(either_server.data_dir.glob("work/*/*"))

    calls = [api.stub.PutChunk.future(half(), **api.options) for _ in range(20)]
    try:
        eventually(lambda: len(working_files()) == 20)
        api.export(run_name)
    finally:
        for call in calls:
            call.cancel()
        done.set()
    eventually(lambda: not working_files())
    assert api.missing(chunk) == [digest(chunk)]


def test_creating_a_job_names_the_chunks_that_it_lacks_and_creates_nothing(api, run_name, chunk):
    files = [*api.upload(snapshot()), pb.File(name="extras.safetensors", chunks=[digest(chunk)])]
    response = api.CreateJob(job_id=run_name[-40:], spec={"run": run_name}, files=files)
    assert (response.HasField("job"), list(response.missing)) == (False, [digest(chunk)])
    with refused("NOT_FOUND"):
        api.job(run_name[-40:])


def test_the_next_upload_of_a_run_leaves_out_what_did_not_change(api, run_name):
    frozen = snapshot(secrets.token_bytes(5000))
    api.export(run_name, frozen)
    api.export(f"{run_name}-other")
    assert api.missing(*frozen.values()) == []


def test_a_message_past_the_limit_is_refused(api):
    size = api.GetServerInfo().limits.max_message_bytes
    with pytest.raises(grpc.RpcError) as caught:
        api.GetJob(job="x" * size)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
