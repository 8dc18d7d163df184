"""What any release stored must open whole: its database, its storage and its spool."""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from msgspec import msgpack

from offramp import Client, JobState
from tests.support import Server

ARCHIVES = sorted(Path(__file__).with_name("stored").glob("*.tar.xz"))


def computed(job):
    session = onnxruntime.InferenceSession(job.read("model.onnx"))
    return session.run(None, {"x": np.ones((1, 3), np.float32)})[0].item()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="The models were captured on 3.11.")
@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.name)
def test_jobs_and_snapshots_of_a_release_carry_on(path, tmp_path):
    with tarfile.open(path) as archive:
        archive.extractall(tmp_path, filter="data")
    server = Server(tmp_path)
    (file,) = (tmp_path / "spool").glob("*/live/*/record")
    record = msgpack.decode(file.read_bytes())
    record["ticket"]["address"] = server.address
    file.write_bytes(msgpack.encode(record))

    with server:
        client = Client(server.address, token=server.token, spool_dir=tmp_path / "spool")
        latest = client.latest("stored", wait=120)
        published, cancelled, queued, spooled = client.jobs("stored")

        assert cancelled.status().state is JobState.CANCELLED
        assert [computed(job) for job in (published, queued, spooled)] == [6, 18, 24]
        assert latest.id == spooled.id
        assert client.best("stored").id == client.job("stored@production").id == published.id
        assert published.state_dict()["layer.weight"].tolist() == [[1, 1, 1]]
        assert json.loads(published.read("manifest.json"))["metrics"] == {"loss": 0}
