"""The way to the server, when something on it fails."""

import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from click.testing import CliRunner

import offramp
from offramp import Client, Exporter, JobState
from offramp.cli import main, transfers
from offramp.config import settings
from offramp.remote.connection import Connection
from offramp.upload.flush import flush
from offramp.upload.spool import Spool
from offramp.upload.spool.record import Phase, in_memory
from tests.client.memory import buffer_bytes
from tests.client.models import fill, is_gone, succeeded, tiny, uploaders
from tests.support import Server, eventually

SNAPSHOT_BYTES = 1_020_000


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("outages"))
    yield server
    server.stop()


@pytest.fixture
def up(own_server, monkeypatch):
    for name, value in own_server.client_env.items():
        monkeypatch.setenv(name, value)
    own_server.thaw()
    return own_server if own_server.running else own_server.start()


@pytest.fixture
def down(own_server, monkeypatch):
    for name, value in own_server.client_env.items():
        monkeypatch.setenv(name, value)
    own_server.kill()
    return own_server


def submit(exporter, step, loss=None):
    metrics = None if loss is None else {"loss": loss}
    return exporter.submit(fill(tiny(500, 500), step), step=step, metrics=metrics, formats=())


def spooled():
    return [r for r in Spool(settings.spool_dir()).records() if r.phase is not Phase.ARRIVING]


def arrived(run):
    """The steps that the server has, each checked against its weights."""
    jobs = [succeeded(job) for job in Client().jobs(run)]
    steps = [job.status().step for job in jobs]
    assert [job.state_dict()["0.weight"].unique().item() for job in jobs] == steps
    return steps


def trainer(body, run):
    head = f"""
        import os, signal, sys, torch, offramp
        exporter, model = offramp.Exporter(run={run!r}), torch.nn.Sequential(torch.nn.Linear(9, 9))
        def submit(step):
            torch.nn.init.constant_(model[0].weight, step)
            return exporter.submit(model, step=step, formats=())
    """
    script = textwrap.dedent(head) + textwrap.dedent(body)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", script], text=True, **pipes)


def test_a_snapshot_that_the_server_takes_at_once_is_never_written_on_the_node(up, run_name):
    with Exporter(run=run_name) as exporter:
        succeeded(submit(exporter, 0))
        (uploader,) = uploaders()
        before = uploader.io_counters().write_bytes
        succeeded(submit(exporter, 1))
        assert uploader.io_counters().write_bytes - before < SNAPSHOT_BYTES / 10
    assert arrived(run_name) == [0, 1]


@pytest.mark.parametrize("event", ["nothing", "another snapshot", "SIGTERM"])
def test_one_that_the_server_keeps_waiting_goes_to_the_spool(up, run_name, event):
    with Exporter(run=run_name) as exporter:
        succeeded(submit(exporter, 0))
        up.freeze()
        submit(exporter, 1)
        steps = [1, 2] if event == "another snapshot" else [1]
        if event == "SIGTERM":
            eventually(Spool(settings.spool_dir()).records)
            uploaders()[0].terminate()
        for step in steps[1:]:
            submit(exporter, step)
        eventually(lambda: [each.submission.step for each in spooled()] == steps)
        up.thaw()
    assert arrived(run_name) == [0, *steps]


def test_with_a_wrong_token_close_returns_and_flush_sends_later(up, run_name, caplog):
    with Exporter(run=run_name, token="a-wrong-token") as exporter:
        jobs = [submit(exporter, step) for step in range(2)]
        exporter.close(patience=1000)
    rejected, left = caplog.messages
    assert "rejected the token" in rejected
    assert "2 snapshot(s)" in left
    assert jobs[0].status().state is JobState.PENDING
    with pytest.raises(offramp.AuthenticationError):
        jobs[0].wait()
    folder = settings.spool_dir()
    assert not [p for p in folder.rglob("*") if p.is_file() and b"wrong-token" in p.read_bytes()]
    assert not [p for p in (folder, *folder.rglob("*")) if p.stat().st_mode & 0o077]

    result = CliRunner().invoke(main, [*left.partition(": offramp ")[2].split(), "--json"])
    assert json.loads(result.stdout) == {"sent": [job.id for job in jobs], "left": []}
    assert (arrived(run_name), spooled()) == ([0, 1], [])


def test_a_frozen_server_costs_one_warning(up, run_name, caplog):
    up.freeze()
    with Exporter(run=run_name) as exporter:
        jobs = [submit(exporter, step) for step in range(3)]
        eventually(lambda: caplog.messages)
        assert jobs[0].status().state is JobState.PENDING
        up.thaw()
    assert ["Training goes on" in message for message in caplog.messages] == [True]
    assert arrived(run_name) == [0, 1, 2]


def test_past_the_memory_budget_the_oldest_waiting_snapshots_go(up, run_name, caplog):
    with Exporter(run=run_name, monitor="loss", buffer_bytes=4 * SNAPSHOT_BYTES) as exporter:
        succeeded(submit(exporter, 0, 9))
        (uploader,) = uploaders()
        uploader.suspend()
        jobs = [submit(exporter, step, abs(step - 3)) for step in range(1, 301)]
        assert 0 < buffer_bytes() <= 4 * SNAPSHOT_BYTES
        uploader.resume()
    # The one whose turn it was, the best, and the newest two.
    assert arrived(run_name) == [0, 1, 3, 299, 300]
    assert "OFFRAMP_BUFFER_BYTES" in str(jobs[1].status().error)
    assert sum("SKIPPED" in message for message in caplog.messages) == 296


@pytest.mark.parametrize(("room", "kept"), [(5, [0, 1, 2, 3, 4, 9]), (4, [0, 1, 3, 4, 9])])
def test_in_memory_the_runners_up_go_last(up, run_name, room, kept):
    options = {"monitor": "loss", "keep_best": 3, "keep_last": 9}
    with Exporter(run=run_name, buffer_bytes=room * SNAPSHOT_BYTES, **options) as exporter:
        succeeded(submit(exporter, 0, 9))
        (uploader,) = uploaders()
        uploader.suspend()
        for step, loss in enumerate([9, 3, 1, 2, 9, 9, 9, 9, 9], start=1):
            submit(exporter, step, loss)
        uploader.resume()
    assert arrived(run_name) == kept


def test_a_killed_uploader_is_replaced_and_loses_nothing(up, run_name):
    with Exporter(run=run_name) as exporter:
        submit(exporter, 0)
        (uploader,) = uploaders()
        uploader.suspend()
        submit(exporter, 1)
        uploader.kill()
        submit(exporter, 2)
    assert arrived(run_name) == [0, 1, 2]
    assert not uploaders()


def test_a_spool_that_cannot_be_written_is_bypassed(up, run_name, caplog, tmp_path):
    (tmp_path / "file").touch()
    with Exporter(run=run_name, spool_dir=tmp_path / "file" / "spool") as exporter:
        for step in range(2):
            submit(exporter, step)
    assert arrived(run_name) == [0, 1]
    assert ["cannot be written" in message for message in caplog.messages] == [True]


def test_forked_data_loaders_work_beside_uploads_and_polls(up, run_name):
    body = """
        from torch.utils.data import DataLoader
        loader = DataLoader(range(8), num_workers=2, multiprocessing_context="fork")
        for step in range(3):
            submit(step).status()
            assert sum(loader) == 28
    """
    process = trainer(body, run_name)
    assert process.communicate() == ("", "")
    assert (process.returncode, arrived(run_name)) == (0, [0, 1, 2])


def test_a_full_disk_loses_nothing_that_was_accepted(down, run_name, caplog):
    with Exporter(run=run_name) as exporter:
        submit(exporter, 0)
        eventually(spooled)
        (uploader,) = uploaders()
        uploader.rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))  # Writes fail as on a full disk.
        submit(exporter, 1)
        eventually(lambda: os.strerror(errno.EFBIG) in caplog.text)
        down.start()
    assert arrived(run_name) == [0, 1]


def test_a_server_that_is_down_costs_one_warning_and_the_oldest_snapshots(down, run_name, caplog):
    with Exporter(run=run_name, monitor="loss", spool_bytes=3 * SNAPSHOT_BYTES) as exporter:
        jobs = [submit(exporter, step, abs(step - 1)) for step in range(6)]
        eventually(lambda: [record.submission.step for record in spooled()] == [1, 4, 5])
        assert jobs[5].status().state is JobState.PENDING
        assert Client().job(jobs[0].id).wait().state is JobState.SKIPPED
        with pytest.raises(TimeoutError, match="unavailable"):
            jobs[5].wait(0.1)
        with pytest.raises(offramp.ServerUnavailable):
            exporter.check(tiny(), formats=())
        assert jobs[4].cancel().state is JobState.CANCELLED
        down.start()
    assert arrived(run_name) == [1, 5]
    assert sum("Training goes on" in message for message in caplog.messages) == 1
    assert sum("OFFRAMP_SPOOL_BYTES" in message for message in caplog.messages) == 3


def test_snapshots_outlive_a_killed_trainer_and_then_its_uploader(down, run_name):
    body = "submit(0); print(flush=True); input(); submit(1); os.kill(os.getpid(), signal.SIGKILL)"
    orphans = []
    for run in (run_name, f"{run_name}-2"):
        process = trainer(body, run)
        process.stdout.readline()
        orphans += uploaders(process.pid)
        process.communicate("\n")
        assert process.returncode == -signal.SIGKILL
    eventually(lambda: len(spooled()) == 4)
    orphans[1].kill()

    down.start()
    eventually(lambda: is_gone(orphans[0]))
    assert (arrived(run_name), arrived(f"{run_name}-2"), spooled()) == ([0, 1], [0, 1], [])


@pytest.fixture
def cut_off(up, run_name):
    """A frozen trainer, and the job that its uploader was killed in the middle of spooling."""
    body = """
        submit(0).wait(); print(flush=True); input()
        print(submit(1).id, flush=True); input()
        exporter.close()
    """
    with trainer(body, run_name) as process:
        process.stdout.readline()
        (uploader,) = uploaders(process.pid)
        uploader.suspend()
        # Until one of its threads has taken the signal, the others go on.
        eventually(lambda: uploader.status() == psutil.STATUS_STOPPED)
        print(file=process.stdin, flush=True)
        job_id = process.stdout.readline().strip()
        data = settings.spool_dir() / "v1" / "live" / f"{job_id}.0" / "data"
        data.parent.mkdir()
        os.mkfifo(data)  # Opening it blocks, which holds the uploader at this point.
        up.freeze()  # Or it would not need the spool.
        uploader.resume()
        eventually(data.with_name("record").exists)
        process.send_signal(signal.SIGSTOP)
        uploader.kill()
        eventually(lambda: is_gone(uploader))
        up.thaw()
        data.unlink()
        data.write_bytes(b"half a snapshot")
        yield process, Client().job(job_id)
        process.kill()


def test_a_snapshot_is_not_lost_while_its_trainer_lives(cut_off, run_name):
    process, job = cut_off
    Spool(settings.spool_dir()).sweep()
    assert job.status().state is JobState.PENDING

    process.send_signal(signal.SIGCONT)
    _, errors = process.communicate("\n")
    assert arrived(run_name) == [0, 1]
    assert "FAILED" not in errors


@pytest.mark.parametrize("cleaner", ["flush", "neighbour"])
def test_what_a_killed_trainer_and_uploader_left_is_cleared_at_once(cut_off, run_name, cleaner):
    process, job = cut_off
    with Exporter(run=f"{run_name}-2") as neighbour:
        succeeded(submit(neighbour, 0))
        process.kill()
        process.wait()
        assert job.status().error.code == "lost"
        if cleaner == "flush":
            assert CliRunner().invoke(main, ["flush"]).exit_code == 0
        else:
            submit(neighbour, 1)
    left = settings.spool_dir().glob("*/*/*")
    assert [(path.parent.name, path.stem) for path in left] == [("ended", job.id)]
    assert job.status().error.code == "lost"


def test_what_is_left_in_the_spool_goes_only_to_its_own_server(down, server, run_name):
    with Exporter(run=run_name) as exporter:
        jobs = [submit(exporter, step) for step in (-1, 1, 2)]  # No other test sends the first.
        exporter.close(patience=0.5)
    eventually(lambda: len(spooled()) == 3 and not uploaders())
    with Exporter(server.address, token=server.token, run=run_name) as elsewhere:
        submit(elsewhere, 9)
    assert [status.id for status in Client().unsent(run_name)] == [job.id for job in jobs]

    spool = Spool(settings.spool_dir())
    with spool.data(spooled()[0].submission).open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    down.start()
    with Exporter(run=run_name) as later:
        submit(later, 3)
    assert arrived(run_name) == [1, 2, 3]
    assert jobs[0].status().error.code == "spool_damaged"


def test_latest_sends_what_no_uploader_is_left_to_send(down, run_name):
    with Exporter(run=run_name) as exporter:
        job = submit(exporter, 0)
        eventually(lambda: spooled() and job.id not in in_memory)  # Or the uploader would linger.
        exporter.close(patience=0)
    down.start()
    with (Spool(settings.spool_dir()).data(spooled()[0].submission).parent / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # As if another process were sending it.
        with pytest.raises(offramp.JobNotFound):
            Client().latest(run_name, wait=0.3)
    assert Client().latest(run_name, wait=100) == job


def test_restore_takes_the_newer_tier_and_needs_no_server(up, run_name, tmp_path, caplog):
    with Exporter(run=run_name, keep_local=2) as exporter:
        for step in range(4):
            submit(exporter, step)
    assert [record.submission.step for record in spooled()] == [2, 3]
    with Exporter(run=run_name, spool_dir=tmp_path / "other-node") as exporter:
        submit(exporter, 4)
    weights, step = offramp.restore(run_name)
    assert (step, weights["0.bias"][0]) == (4, 4)

    with Exporter(run=run_name, keep_local=2) as exporter:
        exporter.submit(fill(tiny(), 1), step=1, formats=(), local_only=True)  # Steps may repeat.
    assert offramp.restore(run_name).step == 1
    assert arrived(run_name) == [0, 1, 2, 3, 4]

    up.kill()
    weights, step = offramp.restore(run_name)
    assert (step, weights["0.bias"][0]) == (1, 1)
    assert "Restoring from the spool" in caplog.text
    with pytest.raises(offramp.ServerUnavailable):
        offramp.restore("another-run")


def test_a_read_error_in_mid_chunk_does_not_condemn_the_snapshot(up, run_name, monkeypatch):
    with Exporter(run=run_name, token="wrong") as exporter:
        job = exporter.submit(tiny(1000, 1000), formats=())
    real_pread = os.pread

    def pread(descriptor, size, offset):
        if 2**20 < size < 2 * 2**20:  # The second message of the weights.
            raise OSError(errno.EIO, "Input/output error")
        return real_pread(descriptor, size, offset)

    spool = Spool(settings.spool_dir())
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", pread)
        with pytest.raises(OSError, match="Input/output"):
            flush(Connection(None, None), spool, spooled(), lambda _: None)
    flush(Connection(None, None), spool, spooled(), lambda _: None)
    assert Client().job(job.id).wait(60).state is JobState.SUCCEEDED


def test_flush_says_when_another_process_holds_a_snapshot(up, run_name, monkeypatch):
    with Exporter(run=run_name, token="wrong") as exporter:
        submit(exporter, 0)
    monkeypatch.setattr(transfers, "_PATIENCE_SECONDS", 0.1)

    with Spool(settings.spool_dir()).claim(spooled()[0].submission):
        result = CliRunner().invoke(main, ["flush"])

    assert result.exit_code == 1
    assert "Another process is sending it" in result.output
