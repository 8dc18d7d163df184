"""How long `close` and the exit wait, and what they say of the snapshots that are left."""

import ctypes
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from offramp import Client, Exporter
from offramp.config import settings
from offramp.submit import session
from offramp.upload.spool import Spool
from offramp.upload.spool.record import Phase
from tests.client.models import is_gone, succeeded, tiny, uploaders
from tests.support import eventually, free_port

PATIENCE = 3


@pytest.fixture
def nowhere(monkeypatch):
    """No server answers. An uploader that lingers is ended after the test."""
    monkeypatch.setenv("OFFRAMP_ADDRESS", f"127.0.0.1:{free_port()}")
    yield
    for uploader in uploaders():
        uploader.kill()
        eventually(lambda process=uploader: is_gone(process))


def waiting():
    records = Spool(settings.spool_dir()).records()
    return [record.submission.step for record in records if record.phase is Phase.WAITING]


def started(exporter):
    """The exporter's uploader, once it has spooled step 0."""
    exporter.submit(tiny(), step=0, formats=())
    eventually(waiting)
    (uploader,) = uploaders()
    return uploader


def test_what_is_only_in_memory_is_called_so_and_is_still_delivered(nowhere, caplog):
    exporter = Exporter(run="run")
    uploader = started(exporter)
    _, most = uploader.rlimit(psutil.RLIMIT_FSIZE)
    uploader.rlimit(psutil.RLIMIT_FSIZE, (2**21, most))  # Each attempt writes a part, and fails.
    job = exporter.submit(tiny(1000, 1000), step=1, formats=())
    eventually(lambda: "snapshots wait in memory" in caplog.text)
    caplog.clear()

    exporter.close(PATIENCE)

    in_spool, in_memory = caplog.records
    assert "1 snapshot(s) did not reach the server, and stay in the spool" in in_spool.message
    assert "1 snapshot(s) are only in memory" in in_memory.message
    assert (job.id in in_memory.message, in_memory.levelno) == (True, logging.ERROR)
    uploader.rlimit(psutil.RLIMIT_FSIZE, (most, most))
    eventually(lambda: waiting() == [0, 1])


def test_close_waits_for_a_slow_disk(nowhere, caplog):
    exporter = Exporter(run="run")
    uploader = started(exporter)
    uploader.suspend()
    job = exporter.submit(tiny(2000, 2000), step=1, formats=())
    data = settings.spool_dir() / "v1" / "live" / f"{job.id}.0" / "data"
    data.parent.mkdir()
    os.mkfifo(data)

    def be_a_slow_disk():
        with data.open("rb") as pipe:
            data.unlink()
            with data.open("wb") as file:
                while file.write(pipe.read(2**20)):
                    time.sleep(PATIENCE / 10)

    with ThreadPoolExecutor(1) as pool:
        disk = pool.submit(be_a_slow_disk)
        uploader.resume()
        exporter.close(PATIENCE)
        assert waiting() == [0, 1]
        disk.result()
    assert "only in memory" not in caplog.text


@contextmanager
def slow_link(port, bytes_a_second):
    """The address of a relay to this port on loopback, for one connection."""

    def relay(source, target, pause):
        with suppress(OSError):
            while data := source.recv(2**14):
                target.sendall(data)
                time.sleep(len(data) * pause)
            target.shutdown(socket.SHUT_WR)

    def serve():
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=relay, args=(far, near, 0), daemon=True).start()
            relay(near, far, 1 / bytes_a_second)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_close_waits_for_a_slow_link(client, server, run_name, caplog):
    with slow_link(server.port, 2**20 / (4 * PATIENCE)) as address:
        exporter = Exporter(address, run=run_name)
        job = exporter.submit(tiny(512, 512), formats=())  # gRPC takes all of it at once.
        exporter.close(2 * PATIENCE)
    assert (client.jobs(run_name), caplog.messages) == ([job], [])


def test_an_upload_that_goes_on_from_the_spool_leaves_no_chunk_behind(start_server):
    server = start_server()
    with (
        slow_link(server.port, 20e6) as address,
        Exporter(address, token=server.token, run="run") as exporter,
    ):
        job = exporter.submit(tiny(5000, 5000), formats=())
        eventually(waiting)
    job = Client(server.address, token=server.token).job(job.id)
    succeeded(job).delete()
    eventually(lambda: not any(p.is_file() for p in server.data_dir.glob("storage/[cp]*/**/*")))


def test_bytes_that_a_full_server_refuses_are_no_progress(start_server, caplog):
    full = start_server("--min-free-bytes", "1000PB", "--workers", 0)
    exporter = Exporter(full.address, token=full.token, run="run")
    exporter.submit(tiny(), step=0, formats=())
    eventually(lambda: "disk is full" in caplog.text)
    exporter.close(PATIENCE)
    assert waiting() == [0]
    assert "stay in the spool" in caplog.messages[-1]


@pytest.fixture
def endless_patience(monkeypatch):
    """A test that waits out any patience then hangs, so none has to look at the clock."""
    patience = session._AFTER_INTERRUPT._replace(in_spool=1e9, in_memory=1e9)
    monkeypatch.setattr(session, "_AFTER_INTERRUPT", patience)


def with_block(exporter):
    with exporter:
        exporter.submit(tiny(), step=0, formats=())
        raise KeyboardInterrupt


def as_lightning_does(exporter):
    try:
        exporter.submit(tiny(), step=0, formats=())
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            sys.exit(1)
    finally:
        exporter.close()


@pytest.mark.parametrize("train", [with_block, as_lightning_does])
def test_after_ctrl_c_close_does_not_wait_for_a_server_that_is_down(
    nowhere, endless_patience, caplog, train
):
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        train(Exporter(run="run"))
    assert (waiting(), len(uploaders())) == ([0], 1)
    assert "The uploader keeps trying" in caplog.messages[-1]


def test_after_ctrl_c_close_still_delivers_to_a_server_that_is_up(
    client, endless_patience, run_name
):
    with pytest.raises(KeyboardInterrupt):
        with_block(Exporter(run=run_name))
    assert len(client.jobs(run_name)) == 1
    assert not uploaders()


def test_ctrl_c_during_close_ends_the_waiting_for_good(nowhere, monkeypatch, caplog):
    exporter = Exporter(run="run")
    started(exporter)

    def interrupt(seconds):
        raise KeyboardInterrupt

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=interrupt)
    monkeypatch.setattr("offramp.upload.trainer.handoff.time", clock)
    with pytest.raises(KeyboardInterrupt):
        exporter.close()
    assert "stay in the spool" in caplog.messages[-1]
    exporter.close()


def test_an_exit_by_ctrl_c_does_not_wait_for_a_server_that_is_down(nowhere, monkeypatch):
    monkeypatch.setenv("OFFRAMP_LINGER_SECONDS", "0")
    script = """if True:
        import signal, torch, offramp
        from offramp.submit import session
        for name in ("_AT_EXIT", "_AFTER_INTERRUPT"):
            setattr(session, name, getattr(session, name)._replace(in_spool=1e9))
        exporter = offramp.Exporter(run="run")
        exporter.submit(torch.nn.Linear(2, 2), step=0, formats=())
        signal.default_int_handler(signal.SIGINT, None)
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=200)
    assert b"stay in the spool" in ended.stderr
    assert waiting() == [0]


@pytest.mark.parametrize("old_glibc", [False, True])
def test_a_python_without_memfd_create_exports(client, run_name, monkeypatch, old_glibc):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if old_glibc:
        libc = SimpleNamespace(syscall=ctypes.CDLL(None, use_errno=True).syscall)
        monkeypatch.setattr(ctypes, "CDLL", lambda *args, **options: libc)
    model = tiny()
    with Exporter(run=run_name) as exporter:
        job = exporter.submit(model, formats=())
    assert succeeded(job).state_dict()["0.weight"].equal(model[0].weight)
    assert not Client().unsent(run_name)
