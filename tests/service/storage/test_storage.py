"""One contract, for every back end."""

import os
import secrets
import stat
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import urllib3

from offramp_service.base.errors import BadSetting, Outage
from offramp_service.base.settings import Settings
from offramp_service.storage import MissingObject, Stretch, layout, open_storage
from offramp_service.storage.folder import FolderStorage


@pytest.fixture(params=["folder", "s3"])
def storage(request, tmp_path, monkeypatch):
    if request.param == "s3":
        for name, value in request.getfixturevalue("minio").new_bucket().items():
            monkeypatch.setenv(name, value)
    storage = open_storage(Settings(data_dir=tmp_path))
    assert storage.identify() is None
    storage.create()
    return storage


@pytest.mark.parametrize("size", [0, 1, 3 * 2**20 + 1])
def test_an_object_reads_back_as_written(storage, size):
    data = secrets.token_bytes(size)
    storage.put("a/b=1+2/c", data)
    assert storage.get("a/b=1+2/c") == data


@pytest.mark.parametrize("size", [0, 33 * 2**20])
def test_a_stored_file_outlives_its_source(storage, tmp_path, size):
    data, source = secrets.token_bytes(size), tmp_path / "source"
    source.write_bytes(data)
    storage.put_file("big", source)
    storage.put_file("big", source)  # As after an answer that was lost.
    source.unlink()
    assert storage.get("big") == data


MIB = 2**20


@pytest.mark.parametrize(
    ("cuts", "joins"),
    [
        ([1, 9, 17, 25, 33], True),
        ([0, 8, 9, 17, 25, 33, 40], True),
        ([17, 25, 33, 41], True),
        ([0, 3, 6, 9, 17], False),
    ],
)
def test_a_file_is_joined_from_the_objects_that_hold_its_bytes(storage, tmp_path, cuts, joins):
    (path := tmp_path / "file").write_bytes(data := os.urandom(41 * MIB))
    held = [Stretch(a * MIB, (b - a) * MIB, f"chunks/{a}", 7) for a, b in pairwise(cuts)]
    for each in held:
        storage.put(each.key, bytes(7) + data[each.position :][: each.size] + bytes(3))
    if joins and not storage.folder:
        with path.open("r+b") as file:  # So that sending the file would show.
            file.seek(26 * MIB)
            file.write(bytes(100))

    storage.join("runs/weights", path, reversed(held))
    storage.delete("chunks/")

    assert storage.get("runs/weights") == data
    assert [entry.key for entry in storage.entries("runs/")] == ["runs/weights"]


def test_a_file_is_sent_if_the_server_does_not_join_it(storage, tmp_path):
    (path := tmp_path / "file").write_bytes(data := os.urandom(9 * MIB))
    storage.join("runs/weights", path, [Stretch(0, 8 * MIB, "chunks/absent", 0)])

    assert storage.get("runs/weights") == data
    assert len(storage.entries("runs/")) == 1


def test_reading_starts_at_the_offset_and_comes_in_blocks(storage):
    storage.put("key", b"0123456789")
    assert list(storage.read("key", 3, block_bytes=4)) == [b"3456", b"789"]


def test_a_reader_sees_only_whole_versions(storage):
    versions = [bytes([number]) * (50_000 + number) for number in range(20)]
    storage.put("pointer", versions[0])

    def write_and_read(version):
        storage.put("pointer", version)
        return storage.get("pointer")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, versions)) <= set(versions)


def test_deleting_a_prefix_spares_its_neighbours(storage):
    for key in ("runs/a/1", "runs/a/deep/2", "runs/ab/1", "runs/a.json"):
        storage.put(key, b"x")
    for _ in range(2):
        storage.delete("runs/a/")
        storage.delete("runs/a.json")
    for key in ("runs/a/1", "runs/a/deep/2", "runs/a.json"):
        with pytest.raises(MissingObject):
            storage.get(key)
    assert storage.get("runs/ab/1") == b"x"


def test_a_listing_has_every_object_under_its_prefix_and_no_other(storage):
    for key in ("runs/a/1", "runs/a/deep/b=2+3", "runs/ab/1"):
        storage.put(key, key.encode())
    found = storage.entries("runs/a/")
    assert {each.key: each.size for each in found} == {"runs/a/1": 8, "runs/a/deep/b=2+3": 17}
    assert storage.entries("runs/none/") == []


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
@pytest.mark.parametrize("body", [b"<Error><Code>InternalError</Code></Error>", b"  "])
def test_an_upload_that_fails_behind_a_200_is_an_outage(storage, tmp_path, monkeypatch, body):
    forward = urllib3.PoolManager.urlopen

    def fail_to_join(pool, method, url, **options):
        if method == "POST" and "uploadId=" in url:
            return urllib3.HTTPResponse(body, status=200)
        return forward(pool, method, url, **options)

    monkeypatch.setattr(urllib3.PoolManager, "urlopen", fail_to_join)
    data = bytes(9 * 2**20)
    (tmp_path / "source").write_bytes(data)
    with pytest.raises(Outage):
        storage.put_file("weights", tmp_path / "source")
    with pytest.raises(Outage):
        storage.put("chunk", data)


def test_a_storage_that_is_gone_is_an_outage_and_not_a_missing_object(storage):
    storage.delete("offramp.json")
    with pytest.raises(Outage, match="is gone"):
        storage.get("chunks/anything")


def test_creating_again_keeps_the_id(storage):
    assert storage.identify() == storage.create() == storage.identify()


def test_a_newer_format_is_refused(storage):
    storage.put("offramp.json", b'{"format": 2, "id": "x"}')
    with pytest.raises(BadSetting, match="upgrade"):
        storage.identify()
    with pytest.raises(Outage, match="upgrade"):
        storage.marker()


@pytest.mark.parametrize(("root", "export"), [(0o700, 0o600), (0o750, 0o640), (0o777, 0o644)])
def test_exports_are_as_readable_as_their_folder_and_chunks_are_private(tmp_path, root, export):
    storage = FolderStorage(tmp_path)
    tmp_path.chmod(root)
    for key, mode in (("runs/r/model.onnx", export), ("chunks/00/chunk", 0o600)):
        storage.put(key, b"")
        assert stat.S_IMODE((tmp_path / key).stat().st_mode) == mode


def test_a_folder_adopts_a_file_without_copying_it(tmp_path):
    (tmp_path / "source").write_bytes(b"weights")
    FolderStorage(tmp_path).put_file("runs/r/w", tmp_path / "source")
    assert (tmp_path / "runs/r/w").samefile(tmp_path / "source")


@pytest.mark.parametrize(
    ("step", "name", "folder"),
    [
        (None, "", "job-0001.2"),
        (12, "epoch=3 loss/val=0.25", "step-00000012_epoch=3-loss-val=0.25_job-0001.2"),
        (None, "../../etc", "etc_job-0001.2"),
        (None, "é" * 256, "job-0001.2"),
        (None, "x" * 256, "x" * 80 + "_job-0001.2"),
    ],
)
def test_an_export_has_one_readable_folder_whatever_its_name(step, name, folder):
    assert layout.export("run", step, name, "job-0001", 2) == f"runs/run/{folder}/"
