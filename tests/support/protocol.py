"""Speaks the protocol with the generated stubs alone: no client library, and no torch."""

import hashlib
import json
import random
import secrets
from array import array
from contextlib import contextmanager
from functools import partial

import grpc
import pytest

from offramp.snapshot.format.tensorfile import lay_out
from offramp.v1 import export_pb2 as pb
from offramp.v1.export_pb2_grpc import ExportServiceStub

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.use_local_subchannel_pool", 1),
]
FINAL = {pb.JOB_STATE_SUCCEEDED, pb.JOB_STATE_FAILED, pb.JOB_STATE_CANCELLED, pb.JOB_STATE_SKIPPED}


def digest(data):
    return pb.Digest(sha256=hashlib.sha256(data).hexdigest(), size=len(data))


def snapshot(data=None, **description):
    """The files of a snapshot whose one tensor, `w`, holds these bytes or else random ones."""
    data = secrets.token_bytes(64) if data is None else data
    return {
        "snapshot.json": json.dumps({"format": 1, **description}).encode(),
        "weights.safetensors": lay_out([("w", "U8", (len(data),))]).encoded + data,
    }


def shard(whole, rank, world_size):
    """One rank's files for a tensor that is split evenly."""
    size = len(whole) // world_size
    placement = {"shape": [len(whole)], "offset": [rank * size]}
    return snapshot(whole[rank * size : (rank + 1) * size], shards={"w": placement})


def tensor_bytes(safetensors):
    return safetensors[8 + int.from_bytes(safetensors[:8], "little") :]


@contextmanager
def refused(code, saying=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code().name, saying in caught.value.details()) == (code, True), (
        caught.value
    )


class Api:
    """`api.GetJob(job=...)` makes that call. The other methods are common sequences of calls."""

    def __init__(self, server, token=None, credentials=None):
        if credentials:
            self.channel = grpc.secure_channel(server.address, credentials, CHANNEL_OPTIONS)
        else:
            self.channel = grpc.insecure_channel(server.address, CHANNEL_OPTIONS)
        self.stub = ExportServiceStub(self.channel)
        self.options = {
            "metadata": [("authorization", f"Bearer {token or server.token}")],
            "timeout": 120,
            "wait_for_ready": credentials is None,
        }

    def __getattr__(self, name):
        def call(**fields):
            return self.send(name, getattr(pb, f"{name}Request")(**fields))

        return call

    def send(self, name, request):
        return getattr(self.stub, name)(request, **self.options)

    def raw(self, name, request, **options):
        """Bytes for bytes. Of the stream that has no end, only the first response."""
        call = self.channel.unary_stream(f"/offramp.v1.ExportService/{name}")
        responses = call(request, **self.options | options)
        return [next(responses)] if name == "WatchEvents" else list(responses)

    def put(self, data, claimed=None, message_bytes=2**20):
        pieces = (data[at : at + message_bytes] for at in range(0, len(data), message_bytes))
        first = pb.PutChunkRequest(digest=claimed or digest(data), data=next(pieces, b""))
        self.send("PutChunk", iter([first, *(pb.PutChunkRequest(data=each) for each in pieces)]))

    def missing(self, *chunks):
        return list(self.FindMissingChunks(digests=map(digest, chunks)).missing)

    def upload(self, files, chunk_bytes=8 * 2**20):
        """Send what the server lacks, and return the files as CreateJob names them."""
        cut = {
            name: [data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes)]
            for name, data in files.items()
        }
        chunks = {digest(chunk).sha256: chunk for chunks in cut.values() for chunk in chunks}
        for each in self.missing(*chunks.values()):
            self.put(chunks[each.sha256])
        return [pb.File(name=name, chunks=map(digest, chunks)) for name, chunks in cut.items()]

    def submit(self, run, files=None, *, job_id=None, shard=None, at=None, **spec):
        """Upload a snapshot and create its job. `at` is the time of submission, in seconds."""
        create = partial(
            self.CreateJob,
            job_id=job_id or secrets.token_hex(8),
            spec=pb.JobSpec(run=run, submit_time=at and {"seconds": at}, **spec),
            shard=shard,
        )
        response = create(files=self.upload(snapshot() if files is None else files))
        assert not response.missing
        return response.job

    def export(self, run, files=None, **options):
        """Submit a job that must succeed."""
        job = self.wait(self.submit(run, files, **options).id)
        assert job.state == pb.JOB_STATE_SUCCEEDED, job
        return job

    def job(self, reference):
        return self.GetJob(job=reference).job

    def wait(self, reference):
        for _ in range(4):
            if (job := self.WaitJob(job=reference).job).state in FINAL:
                return job
        raise AssertionError(f"not final: {job}")

    def read(self, reference, name="weights.safetensors", **fields):
        return b"".join(part.data for part in self.ReadArtifact(job=reference, name=name, **fields))

    def steps(self, run):
        return [job.spec.step for job in self.ListJobs(run=run).jobs]

    def close(self):
        self.channel.close()


def named(factory, **arguments):
    """The files of a snapshot that names a factory for a linear layer from 4 to 2 features."""

    def tensors(**shapes):
        header = lay_out((key, "F32", shape) for key, shape in shapes.items())
        count = (header.file_size - len(header.encoded)) // 4
        return header.encoded + array("f", (random.uniform(-1, 1) for _ in range(count))).tobytes()

    files = snapshot(
        architecture={"kind": "factory", "factory": factory, "arguments": arguments},
        inputs={"args": [{"$tensor": "x"}]},
        options={"formats": ["onnx"]},
    )
    return files | {
        "weights.safetensors": tensors(weight=(2, 4), bias=(2,)),
        "extras.safetensors": tensors(x=(3, 4)),
    }
