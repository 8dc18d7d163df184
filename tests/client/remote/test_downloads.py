"""The client takes nothing on trust from a server."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from offramp import Client, IntegrityError, UsageError
from offramp.config import settings
from offramp.remote.connection import Connection
from offramp.v1 import export_pb2 as pb
from offramp.v1 import export_pb2_grpc

CONTENT = bytes(range(256)) * 40


class Unreliable(export_pb2_grpc.ExportServiceServicer):
    """Breaks every stream after 4,000 bytes."""

    def __init__(self):
        self.name, self.served, self.offsets = "model.onnx", CONTENT, []

    def GetJob(self, request, context):
        digest = pb.Digest(sha256=hashlib.sha256(CONTENT).hexdigest(), size=len(CONTENT))
        artifacts = [pb.Artifact(name=self.name, digest=digest)]
        job = pb.Job(id=request.job, state=pb.JOB_STATE_SUCCEEDED, artifacts=artifacts)
        return pb.GetJobResponse(job=job)

    def ReadArtifact(self, request, context):
        self.offsets.append(request.offset)
        yield pb.ReadArtifactResponse(data=self.served[request.offset :][:4000])
        if request.offset + 4000 < len(self.served):
            context.abort(grpc.StatusCode.UNAVAILABLE, "cut")


@pytest.fixture
def unreliable():
    servicer, server = Unreliable(), grpc.server(ThreadPoolExecutor(2))
    export_pb2_grpc.add_ExportServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    servicer.job = Client(f"127.0.0.1:{port}").job("some-job")
    yield servicer
    server.stop(None).wait()


def test_a_broken_stream_is_resumed(unreliable):
    assert unreliable.job.read("model.onnx") == CONTENT
    assert unreliable.offsets == [0, 4000, 8000]


@pytest.mark.parametrize("served", [CONTENT[:-1], CONTENT[:-1] + b"!", CONTENT + b"!"], ids=len)
def test_wrong_bytes_leave_the_folder_as_it_was(unreliable, served, tmp_path):
    unreliable.served = served
    (tmp_path / "model.onnx").write_text("yesterday's")
    with pytest.raises(IntegrityError, match="does not match its digest"):
        unreliable.job.download(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["yesterday's"]


@pytest.mark.parametrize("name", ["../escaped", "a/../../b", "/etc/x", "a/.ssh/b", ".profile", ""])
def test_only_plain_file_names_are_accepted(unreliable, name, tmp_path):
    unreliable.name = name
    with pytest.raises(IntegrityError, match="not a plain file name"):
        unreliable.job.download(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_link_in_the_target_does_not_lead_a_download_out_of_it(unreliable, tmp_path):
    unreliable.name = "onnx/model.onnx"
    (tmp_path / "out").mkdir()
    (tmp_path / "out/onnx").symlink_to(tmp_path)
    with pytest.raises(UsageError, match="leads out of"):
        unreliable.job.download(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_generated_token_is_only_for_loopback():
    settings.token_file().parent.mkdir(parents=True)
    settings.token_file().write_text("generated\n")
    for address in ("localhost:1", "127.0.0.2:1", "[::1]:1"):
        assert Connection(address, None)._metadata() == (("authorization", "Bearer generated"),)
    assert Connection("localhost.example:1", None)._metadata() == ()
