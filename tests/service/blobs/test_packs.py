"""Chunks lie in the file that is published. That must never change or lose a byte of either."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, closing

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from offramp.snapshot.format.tensorfile import lay_out, read_header
from offramp.v1 import export_pb2 as pb
from offramp_service.api import requests
from offramp_service.base.settings import Settings
from offramp_service.blobs import announcements, packs, reading
from offramp_service.db import schema
from offramp_service.db.model import Digest
from offramp_service.storage import layout, open_storage
from tests.service.inprocess import Service
from tests.support import Server
from tests.support.protocol import Api, digest, shard, snapshot, tensor_bytes

CHUNK = 1000


class Upload:
    """One rank's, step by step, in the order of the real client."""

    def __init__(self, service, files, job_id=None, spec=(), **shard):
        self.service, self.id = service, job_id or secrets.token_hex(8)
        cut = {n: [d[at : at + CHUNK] for at in range(0, len(d), CHUNK)] for n, d in files.items()}
        self.firsts = [chunks[0] for chunks in cut.values()]
        self.others = [chunk for chunks in cut.values() for chunk in chunks[1:]]
        self.request = {
            "job_id": self.id,
            "spec": {"run": "run", **dict(spec)},
            "files": [pb.File(name=name, chunks=map(digest, each)) for name, each in cut.items()],
            "shard": shard or None,
        }

    def send(self, chunks):
        for chunk in chunks:
            self.service.put(chunk)
        self.service.call("CreateJob", **self.request)
        return self

    def announce(self):
        return self.send(self.firsts)

    def end(self):
        return self.send(self.others)

    def publish(self):
        self.service.work()
        job = self.service.job(self.id)
        assert job.state == pb.JOB_STATE_SUCCEEDED, job.error
        return self.service.storage / job.location / "weights.safetensors"


def random_weights():
    return secrets.token_bytes(40 * CHUNK)


def export(service, data, **spec):
    return Upload(service, snapshot(data), spec=spec).announce().end().publish()


def in_packs(service):
    return list(service.storage.glob("packs/*"))


def plain_chunks(service):
    keys = (str(path.relative_to(service.storage)) for path in service.storage.glob("chunks/*/*"))
    return [key for key in keys if not layout.pack_of(key)]


def tidy(service):
    for _ in range(4):
        service.sweep()


def test_the_published_weights_are_the_file_that_the_chunks_went_into(service):
    published = export(service, data := random_weights())
    assert tensor_bytes(published.read_bytes()) == data
    assert published.samefile(*in_packs(service))
    assert len(plain_chunks(service)) == 2


tensors = st.lists(
    st.tuples(st.sampled_from(["U8", "I16", "I32"]), st.integers(1, 20), st.integers(0, 3)),
    min_size=1,
    max_size=4,
)


@settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(tensors, st.integers(1, 3), st.randoms(use_true_random=True))
def test_shards_of_any_layout_arrive_whole_in_any_order(service, specs, world_size, random):
    """A spec ends in the axis that is cut. Past 1, rank 0 has it all, and with 3 it is zeros."""
    whole, uploads, job_id = {}, [], secrets.token_hex(8)
    for index, (dtype, rows, axis) in enumerate(specs):
        unit = {"U8": 1, "I16": 2, "I32": 4}[dtype]
        data = secrets.token_bytes(rows * 180 * unit) if axis < 3 else bytes(rows * 180 * unit)
        whole[f"t{index}"] = dtype, np.frombuffer(data, f"u{unit}").reshape(rows * 6, 30), axis
    for rank in range(world_size):
        own, shards = {}, {}
        for key, (_, array, axis) in whole.items():
            if axis < 2:
                own[key] = np.split(array, world_size, axis)[rank]
                offset = [rank * own[key].shape[axis] * (axis == each) for each in range(2)]
                shards[key] = {"shape": array.shape, "offset": offset}
            elif rank == 0:
                own[key] = array
        header = lay_out((key, whole[key][0], array.shape) for key, array in own.items())
        files = {
            "snapshot.json": json.dumps({"format": 1, "shards": shards}).encode(),
            "weights.safetensors": header.encoded
            + b"".join(own[k].tobytes() for k in header.entries),
        }
        uploads.append(Upload(service, files, job_id, rank=rank, world_size=world_size))
    for step in (Upload.announce, Upload.end):
        for upload in random.sample(uploads, len(uploads)):
            random.shuffle(upload.others)
            step(upload)

    data = uploads[0].publish().read_bytes()
    header = read_header("", len(data), lambda at, size: data[at : at + size])
    for key, (_, array, _) in whole.items():
        assert data[header.position(key) :][: array.nbytes] == array.tobytes()


def test_a_rank_that_ends_before_another_begins_is_added_by_the_worker(service):
    data, job_id = random_weights(), secrets.token_hex(8)
    early, *others = (
        Upload(service, shard(data, rank, 4), job_id, rank=rank, world_size=4) for rank in range(4)
    )
    early.announce().end()
    for step in (Upload.announce, Upload.end):
        for upload in others:
            step(upload)
    assert tensor_bytes((published := early.publish()).read_bytes()) == data
    assert published.samefile(*in_packs(service))


def test_a_job_with_other_bytes_than_were_announced_leaves_that_pack_as_it_is(service):
    data = random_weights()
    announced = Upload(service, snapshot(data)).announce()
    for chunk in announced.others:
        service.put(chunk)
    other = data[:-1] + bytes([data[-1] ^ 1])
    published = Upload(service, snapshot(other), announced.id).end().publish()
    assert tensor_bytes(published.read_bytes()) == other
    assert tensor_bytes(export(service, data).read_bytes()) == data


def test_an_upload_that_begins_again_goes_on_in_its_pack(service):
    upload = Upload(service, snapshot(random_weights())).announce()
    published = upload.send(upload.others[:5]).announce().end().publish()
    assert published.samefile(*in_packs(service))
    assert len(plain_chunks(service)) == 2


def test_an_announcement_tells_nothing_of_a_chunk_that_the_caller_did_not_upload(service):
    service.put(secret := b"another team's bytes")
    files = [
        pb.File(name=n, chunks=[pb.Digest(sha256=digest(secret).sha256, size=1)])
        for n in snapshot()
    ]
    part = requests.part(pb.CreateJobRequest(files=files))
    announcements.announce(service.backend.database, service.backend.storage, "job", part, 60)
    assert not in_packs(service)


def test_a_snapshot_with_more_headers_than_the_api_reads_goes_without_a_pack(service, monkeypatch):
    monkeypatch.setattr(announcements._Budget, "reads_left", 2)
    assert tensor_bytes(export(service, data := random_weights()).read_bytes()) == data
    assert not in_packs(service)


def test_a_long_run_holds_its_exports_and_little_else_whichever_weights_stop_changing(service):
    data = b""
    for step in range(8):
        data = data[: 2 * step * CHUNK] + random_weights()[2 * step * CHUNK :]
        published = export(service, data, policy={"keep_last": 1})
        tidy(service)
        assert tensor_bytes(published.read_bytes()) == data
        assert published.samefile(*in_packs(service))
    service.call("DeleteJob", job="run@latest")
    tidy(service)
    assert not in_packs(service) + list(service.storage.glob("chunks/*/*"))


def test_frozen_weights_stay_in_their_pack_after_its_export_is_removed(service):
    frozen = random_weights()
    for _ in range(3):
        data = frozen + secrets.token_bytes(CHUNK)
        assert tensor_bytes(export(service, data, policy={"keep_last": 1}).read_bytes()) == data
        tidy(service)
        assert len(in_packs(service)) == 1
        assert len(plain_chunks(service)) <= 4


def test_a_chunk_that_is_moved_while_it_is_read_is_found(service, monkeypatch):
    upload = Upload(service, snapshot(random_weights())).announce().end()
    chunk, get, backend = upload.others[0], packs.get, service.backend
    wanted = Digest(digest(chunk).sha256, len(chunk))

    def moved_first(storage, key):
        monkeypatch.setattr(packs, "get", get)
        backend.janitor._move_out(wanted)
        service.sweep()
        return get(storage, key)

    monkeypatch.setattr(packs, "get", moved_first)
    assert reading.fetch(backend.database, backend.storage, wanted) == chunk


def test_an_upload_that_is_given_up_is_collected(service):
    upload = Upload(service, snapshot(random_weights())).announce()
    upload.send(upload.others[:5])
    with service.backend.database.write() as tx:
        tx.execute(schema.announcements.update().values(due=0))
        tx.execute(schema.chunks.update().values(lease_end=0))
    tidy(service)
    assert not in_packs(service) + list(service.storage.glob("chunks/*/*"))


@pytest.mark.parametrize("mishap", ["lose_database", "restore"])
def test_an_accepted_job_outlives_its_database(service, mishap):
    earlier = Upload(service, snapshot(random_weights())).announce().end()
    earlier.publish()
    service.call("DeleteJob", job=earlier.id)  # So that the backup's janitor will look at packs.
    service.back_up()
    upload = Upload(service, snapshot(data := random_weights())).announce().end()
    getattr(service, mishap)()
    tidy(service)
    assert tensor_bytes(upload.publish().read_bytes()) == data


@pytest.mark.parametrize("damage", ["a byte", "its end", "all", "a chunk's ranges"])
def test_damage_fails_the_job_by_name_and_sending_the_weights_again_mends_it(service, damage):
    upload = Upload(service, snapshot(data := random_weights())).announce().end()
    (pack,), held = in_packs(service), in_packs(service)[0].read_bytes()
    if damage == "all":
        pack.unlink()
    elif damage == "a chunk's ranges":
        next(service.storage.glob(f"chunks/*/*.{pack.name}")).write_bytes(b"[[")
    else:
        pack.write_bytes(held[:-1] + (bytes([held[-1] ^ 1]) if damage == "a byte" else b""))
    for _ in upload.others:
        service.work()
        if not (error := service.job(upload.id).error.code):
            break
        assert error == "damaged_storage"
        upload.end()
        service.call("RetryJob", job=upload.id)
    assert service.job(upload.id).attempts > 1
    assert tensor_bytes(upload.publish().read_bytes()) == data


def test_a_folder_that_is_moved_to_a_bucket_keeps_its_waiting_jobs(
    service, minio, tmp_path, monkeypatch
):
    upload = Upload(service, snapshot(data := random_weights())).announce().end()
    service.stop()
    for name, value in (env := minio.new_bucket()).items():
        monkeypatch.setenv(name, value)
    (bucket := open_storage(Settings(data_dir=tmp_path))).create()
    for path in filter(lambda path: path.is_file(), service.storage.rglob("*")):
        bucket.put_file(str(path.relative_to(service.storage)), path)
    shutil.rmtree(service.storage)
    with ExitStack() as stack:
        api = stack.enter_context(closing(Api(stack.enter_context(Server(tmp_path, env=env)))))
        assert tensor_bytes(api.read(api.wait(upload.id).id)) == data


@pytest.fixture
def xfs(tmp_path):
    """A file system that can clone, in a file."""
    image, folder = tmp_path / "image", tmp_path / "mounted"
    folder.mkdir()
    with image.open("wb") as file:
        file.truncate(2**29)
    try:
        for command in (["mkfs.xfs", "-q", image], ["mount", "-o", "loop", image, folder]):
            subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs mkfs.xfs, and the right to mount")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_where_files_can_be_cloned_a_runs_exports_share_their_frozen_weights(xfs):
    frozen, used = secrets.token_bytes(2**24), []
    (service := Service(xfs)).start()
    for step in range(3):
        data = frozen + secrets.token_bytes(2**16)
        job = service.export(step, files=snapshot(data))
        published = service.storage / job.location / "weights.safetensors"
        assert tensor_bytes(published.read_bytes()) == data
        tidy(service)
        os.sync()
        used.append(shutil.disk_usage(xfs).used)
    service.stop()
    assert used[-1] - used[0] < len(frozen) / 2
