import errno
import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from offramp_export.workspace import Workspace
from offramp_service.db.model import Digest
from offramp_service.worker import digests

DATA = b"validated"


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A job's file, and the digests of a worker that has looked at it twice."""
    monkeypatch.setattr(digests, "LARGE_BYTES", 1)
    workspace = Workspace(tmp_path)
    workspace.create()

    def begin(name, data):
        path, hasher = workspace.output / name, digests.Digests(threads, flush=True)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        for _ in range(2):
            hasher.look_ahead(workspace)
            time.sleep(0.02)  # Past the grain of the file's times, as a worker's looks are.
        threads.submit(int).result()
        return path, hasher

    with ThreadPoolExecutor(1) as threads:
        yield begin


def digest_of(data):
    return Digest(hashlib.sha256(data).hexdigest(), len(data))


@pytest.mark.parametrize("name", ["model.onnx", "onnx/model.onnx_data"])
def test_a_file_that_stays_as_it_was_is_not_read_again(job, name):
    path, hasher = job(name, DATA)
    with mock.patch.object(hashlib, "file_digest", side_effect=AssertionError):
        assert hasher.of(path).result() == digest_of(DATA)


def replace(path):
    path.unlink()
    path.write_bytes(DATA)


def overwrite_in_secret(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(DATA)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path):
    path.with_name("other").write_bytes(DATA)
    path.with_name("other").rename(path)


@pytest.mark.parametrize("write", [replace, overwrite_in_secret, rename_over])
def test_a_later_route_s_file_of_the_same_size_gets_its_own_digest(job, write):
    path, hasher = job("model.onnx", DATA[::-1])
    write(path)
    assert hasher.of(path).result() == digest_of(DATA)


def test_a_write_that_the_disk_refused_early_is_still_reported(job):
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.EIO, "the disk failed")):
        path, hasher = job("model.onnx", DATA)
    with pytest.raises(OSError, match="the disk failed"):
        hasher.of(path).result()
