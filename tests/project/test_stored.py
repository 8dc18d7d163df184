"""What any release stored must open whole: its database, its storage, its spool, its pickles."""

import json
import pickle
import re
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import psycopg
import pytest
import torch
from msgspec import msgpack

from offramp import Axis, Client, Factory, JobState, Transformers
from tests.client.integrations import lit
from tests.project.stored import make
from tests.support import Server

ARCHIVES = sorted(make.HERE.glob("*.tar.xz"))
PICKLES = sorted(make.HERE.glob("*.pickle"))


def load_cluster(folder, minio, postgres):
    """Fill a new bucket and a new database from an archive, and return their settings."""
    settings = minio.new_bucket() | postgres.new_database()
    bucket, store = settings["OFFRAMP_STORAGE_URL"].split("/")[2], minio.client()
    store.make_bucket(bucket_name=bucket)
    for path in filter(Path.is_file, (folder / "bucket").rglob("*")):
        key = str(path.relative_to(folder / "bucket"))
        store.fput_object(bucket_name=bucket, object_name=key, file_path=str(path))
    with psycopg.connect(settings["OFFRAMP_DATABASE_URL"]) as connection:
        connection.execute("SET check_function_bodies = false")
        connection.execute((folder / "database.sql").read_text())
    return settings


def computed(job):
    session = onnxruntime.InferenceSession(job.read("model.onnx"))
    return session.run(None, {"x": np.ones((1, 3), np.float32)})[0].item()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="The models were captured on 3.11.")
@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.name)
def test_jobs_and_snapshots_of_a_release_carry_on(path, tmp_path, request):
    with tarfile.open(path) as archive:
        archive.extractall(tmp_path, filter="data")
    settings = {}
    if (tmp_path / "database.sql").exists():
        settings = load_cluster(tmp_path, *map(request.getfixturevalue, ("minio", "postgres")))
    server = Server(tmp_path, env=settings)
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
        assert published.status().proof == "rebuild"


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.name)
def test_objects_that_a_release_pickled_load_and_work(path, server, tmp_path):
    text = path.read_bytes().decode("latin-1").replace(make.SPOOL, str(tmp_path))
    text = text.replace(make.ADDRESS, server.address).replace(make.TOKEN, server.token)
    run = f"pickled-{path.stem}"  # The server is shared.
    text = re.sub("(?m)Vpickled(?=-callback$|$)", f"V{run}", text)
    old = pickle.loads(text.encode("latin-1"))

    assert old["job"].status().error.code == old["error"].status.error.code == "not_rank_zero"
    assert (old["report"].status.proof, str(old["report"])[:14]) == (None, "Check skipped.")
    assert old["restored"].step == 7
    assert old["architectures"] == [Factory("a.b:c", {"n": 1}), Transformers("Bert", {})]
    assert old["axis"] == Axis("batch", max=8)

    with old["exporter"] as exporter:
        assert exporter.best_score == 0.5
        options = {"metrics": {"loss": 0.25}, "dynamic_axes": {"input": {0: old["axis"]}}}
        job = exporter.submit(torch.nn.Linear(3, 1), torch.ones(2, 3), formats=["onnx"], **options)
    assert old["client"].best(run, wait=120) == job

    options = {"plugins": [old["plugin"]], "default_root_dir": tmp_path, "max_epochs": 1}
    trainer = lit.trainer(old["callback"], **options)
    trainer.fit(lit.Lit(), lit.loader(), lit.loader())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert old["callback"].jobs[0].wait(120).state is JobState.SUCCEEDED
    assert old["plugin"].load_checkpoint(tmp_path / "last.ckpt")["global_step"] == 4
