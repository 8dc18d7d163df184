"""A run as its trainer and its owner see it: second launches, wrong clocks and a long queue."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

import offramp
from offramp import Client, Exporter, Job, JobState
from offramp.cli import main
from offramp.upload import submission
from offramp.upload.submission import Launch, Policy
from tests.support import Server


def submit(exporter, step, loss=None, **options):
    metrics = {} if loss is None else {"loss": loss}
    weights = {"w": torch.tensor([float(step)])}
    return exporter.submit(
        None, state_dict=weights, formats=(), step=step, metrics=metrics, **options
    )


def train(run, steps, **settings):
    with Exporter(run=run, **settings) as exporter:
        jobs = [submit(exporter, step, 1 / (1 + step)) for step in steps]
    assert all(job.wait(200).state is JobState.SUCCEEDED for job in jobs)
    return jobs


def steps(client, run, **options):
    return [status.step for status in client.statuses(run, **options)]


def command(*words, answer=None):
    result = CliRunner().invoke(main, list(map(str, words)), input=answer, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@contextmanager
def clock_off_by(seconds):
    clock = SimpleNamespace(**vars(time) | {"time_ns": lambda: time.time_ns() + seconds * 10**9})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(submission, "time", clock)
        yield


def test_a_changed_policy_is_logged_and_pruning_asks_first(client, run_name, caplog, tmp_path):
    old = train(run_name, range(3), monitor="loss", keep_best=3)
    train(run_name, [0], keep_last=1)
    assert "policy of the run" in caplog.text
    old[0].pin()

    for answer in (None, "n\n"):
        shown = command("prune", run_name, answer=answer)
        assert [job.id in shown for job in old] == [False, True, True]
        assert steps(client, run_name) == [0, 1, 2, 0]
    assert "Removed 1 " in command("prune", run_name, "--keep-best", 1, answer="y\n")
    assert "Removed 1 " in command("prune", run_name, "--yes")
    assert "Nothing to remove" in command("prune", run_name)
    assert steps(client, run_name) == [0, 0]
    with pytest.raises(offramp.UsageError, match="`mode`"):
        client.prune(run_name, bool, monitor="accuracy", keep_best=1)

    assert steps(client, run_name, include_removed=True) == [0, 1, 2, 0]
    command("report", run_name, "-o", tmp_path / "report.html")
    assert "step 1: 0.5" in (tmp_path / "report.html").read_text()


def test_no_clock_of_a_trainer_decides_what_is_latest_or_restored(client, run_name):
    with clock_off_by(3600):
        train(run_name, [0, 1], keep_last=2, keep_local=1)
    with clock_off_by(-600):
        train(run_name, [2, 3], keep_last=2)
    assert (steps(client, run_name), offramp.restore(run_name).step) == ([2, 3], 3)

    with clock_off_by(-7200), Exporter(run=run_name, keep_local=1) as exporter:
        submit(exporter, 4).wait(200)
        submit(exporter, 5, local_only=True)
    assert (client.latest(run_name).status().step, offramp.restore(run_name).step) == (4, 5)


def test_an_exporter_whose_step_falls_back_is_a_new_launch():
    launch = Launch()
    made = [launch.submission("", "", Policy(), step=step) for step in (5, 5, 9, 7, 5, 6)]
    assert [each.launch == made[0].launch for each in made] == [True] * 3 + [False] * 3
    assert [each.first_step for each in made] == [5, 5, 5, 7, 7, 7]
    with clock_off_by(-600):
        assert launch.submission("", "", Policy()).submitted_ns > made[-1].submitted_ns


def test_restore_does_not_resume_from_an_old_checkpoint_that_was_pushed(
    client, run_name, tmp_path, caplog
):
    torch.save({"w": torch.ones(1)}, tmp_path / "old.pt")
    push = "push", tmp_path / "old.pt", "--run", run_name, "--format", "none"
    train(run_name, [10])
    assert "passes it over" in command(*push, "--step", 3, "--name", "old")
    assert offramp.restore(run_name).step == 10
    assert "not the checkpoint that was pushed" in caplog.text
    assert offramp.restore(run_name, name="old").step == 3
    command(*push, "--step", 11)
    assert offramp.restore(run_name).step == 11


def test_restore_warns_when_the_last_job_went_back(client, run_name, caplog):
    """As after a push by the first release's client, which does not mark it."""
    train(run_name, [1, 10])
    assert (offramp.restore(run_name).step, caplog.text) == (10, "")
    train(run_name, [3])
    assert offramp.restore(run_name).step == 3
    assert "had already reached" in caplog.text


def test_latest_warns_of_a_newer_job_that_failed(client, run_name, caplog):
    (good,) = train(run_name, [0])
    assert (client.latest(run_name, wait=200), caplog.text) == (good, "")
    with Exporter(run=run_name) as exporter:
        weights = torch.nn.Linear(1, 1).state_dict()
        bad = exporter.submit(None, torch.ones(1), state_dict=weights, architecture="not:allowed")
    assert client.latest(run_name, wait=200) == good
    assert f"since job {bad.id} is FAILED" in caplog.text


def test_a_backlog_is_logged_once_and_its_newest_job_goes_first(tmp_path, monkeypatch, caplog):
    with Server(tmp_path) as server:
        for name, value in server.client_env.items():
            monkeypatch.setenv(name, value)
        client, policy = Client(), {"keep_last": 2, "skip_superseded": True}
        (done,) = train("run", [0], **policy)
        server.flags = ["--workers", "0"]
        server.restart()
        with Exporter(run="run", **policy) as exporter:
            queued = [submit(exporter, step) for step in range(1, 31)]
        assert caplog.text.count("backlog") == 1
        assert client.latest("run", wait=0.1) == done
        assert "(step 30) is QUEUED" in caplog.text

        waits, wait = [], Job.wait
        monkeypatch.setattr(Job, "wait", lambda job, time: waits.append(time) or wait(job, time))
        assert offramp.restore("run", wait=1).step == 0
        assert sum(waits) <= 1
        assert caplog.text.count("has not ended in time") == 1

        server.flags = []
        server.restart()
        assert offramp.restore("run").step == 30
        assert [job.wait(200).state for job in queued].count(JobState.SKIPPED) == 28
        assert [each["job_id"] for each in server.events("job started")][1:] == [
            queued[-1].id,
            queued[-2].id,
        ]
