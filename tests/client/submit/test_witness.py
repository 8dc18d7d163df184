"""Proof by default: the example runs once, and its job answers for those that follow."""

import json
import os
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from transformers import activations

from offramp import Client, Exporter, JobState
from tests.client.integrations import launch
from tests.client.models import run_torchscript, succeeded

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 12).view(3, 4)
QUICK = {"formats": ["torchscript"]}
GAIN = 1.0


class Net(nn.Module):
    def __init__(self, finish=lambda y: y):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.LeakyReLU())
        self.finish, self.temperature, self.calls, self.epoch = finish, 1.0, 0, 0
        self.options = {"shift": 0.0}

    def forward(self, x):
        self.calls += 1
        return self.finish(self.body(x)) / self.temperature * GAIN + self.options["shift"]


@pytest.fixture
def exporter(client, run_name):
    with Exporter(run=run_name) as exporter:
        yield exporter


def train(model):
    model.train()(X).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.epoch += 1


def submitted(exporter, model, *args, **options):
    """The job, and how often `submit` ran the model."""
    before = model.calls
    job = exporter.submit(model, *args, **QUICK | options)
    return job, model.calls - before


def code_of(job):
    error = job.wait(200).error
    return error and error.code


def test_only_the_first_submit_runs_the_example_and_it_answers_for_the_others(exporter):
    model, jobs, runs = Net(), [], []
    for _ in range(4):
        train(model)
        job, count = submitted(exporter, model, X)
        jobs, runs = [*jobs, job], [*runs, count]
    assert runs == [1, 0, 0, 0]
    assert [succeeded(job).status().proof for job in jobs] == ["trainer"] + ["rebuild"] * 3
    assert {json.loads(job.read("manifest.json"))["proved_by"] for job in jobs} == {jobs[0].id}
    torch.testing.assert_close(run_torchscript(jobs[-1], X), model.eval()(X))


def test_that_run_leaves_the_modes_the_random_state_and_the_buffers_as_they_were(exporter):
    class Restless(Net):
        def forward(self, x):
            self.body[1].running_mean += random.random() + np.random.rand() + torch.rand(())
            self.length, self.cache = len(x), torch.ones(len(x))
            return super().forward(x)

    def state():
        generators = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
        buffers = {name: buffer.tolist() for name, buffer in model.named_buffers()}
        return generators, buffers, [each.training for each in model.modules()], model.length

    model = Restless()
    model.length = 1
    model.register_buffer("cache", torch.zeros(1))
    model.body[2].eval()
    before = state()
    job = exporter.submit(model, X, **QUICK)
    assert state() == before
    assert code_of(job) in ("stateful", "random_output")


CHANGES = {
    "attribute": lambda model, patch: setattr(model, "temperature", 0.5),
    "entry": lambda model, patch: model.options.update(shift=1.0),
    "layer's attribute": lambda model, patch: setattr(model.body[3], "negative_slope", 0.5),
    "layer": lambda model, patch: model.body.append(nn.Tanh()),
    "global": lambda model, patch: patch.setattr(sys.modules[__name__], "GAIN", 2.0),
    "function": lambda model, patch: setattr(model, "finish", lambda y: -y),
    "hook": lambda model, patch: model.body[0].register_forward_hook(lambda m, x, y: -y),
    "variable": lambda model, patch: patch.setenv("NET_VERBOSE", "1"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_code_or_settings_need_a_new_proof(start_server, run_name, monkeypatch, change):
    model = Net(lambda y: y if os.getenv("NET_VERBOSE") else y + 0)
    with Exporter("127.0.0.1:1", run=run_name, token="t" * 32) as exporter:
        runs = [submitted(exporter, model, X)[1]]
        train(model)
        monkeypatch.setenv("UNRELATED", "1")
        runs.append(submitted(exporter, model.eval(), X)[1])
        CHANGES[change](model, monkeypatch)
        runs += [submitted(exporter, model, X)[1] for _ in range(2)]
        exporter.close(patience=0)
    assert runs == [1, 0, 1, 0]


def by_library_table(y):
    return activations.ACT2FN["relu"](y)


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("waits", [False, True])
def test_a_mismatch_outlasts_optimizer_steps(exporter, monkeypatch, is_watched, waits):
    monkeypatch.setitem(activations.ACT2FN, "relu", nn.Tanh)
    model, jobs = Net(by_library_table), []
    if is_watched:
        exporter.watch(model)
        model.eval()(X)
    for _ in range(3):
        jobs.append(exporter.submit(model, *([] if is_watched else [X]), **QUICK))
        if waits:
            jobs[-1].wait(200)
        train(model)
    assert list(map(code_of, jobs)) == ["trainer_mismatch"] * 3
    assert all(
        set(job.status().artifacts) == {"weights.safetensors", "manifest.json"} for job in jobs
    )


def test_a_later_mismatch_overrules_an_earlier_proof(exporter, monkeypatch):
    exporter.watch(model := Net(by_library_table))
    model.eval()(X)
    succeeded(exporter.submit(model, **QUICK))
    train(model)
    with monkeypatch.context() as patch:
        patch.setitem(activations.ACT2FN, "relu", nn.Tanh)
        model.eval()(X)
        assert code_of(exporter.submit(model, **QUICK)) == "trainer_mismatch"
        train(model)
        assert code_of(exporter.submit(model, **QUICK)) == "trainer_mismatch"
    model.eval()(X)
    succeeded(exporter.submit(model, **QUICK))
    train(model)
    succeeded(exporter.submit(model, **QUICK))


def test_a_watched_model_runs_only_if_its_outputs_are_of_other_weights(exporter):
    for is_stale in (False, True):
        exporter.watch(model := Net())
        for _ in range(3):
            model.eval()(X)
        model.body[0].bias.data += is_stale
        job, runs = submitted(exporter, model)
        assert (runs, succeeded(job).status().proof) == (is_stale, "trainer")


def test_a_model_that_returns_only_its_loss_is_proved_without_its_labels(exporter):
    class Classifier(Net):
        def forward(self, x, labels=None):
            logits = super().forward(x)
            return logits if labels is None else nn.functional.cross_entropy(logits, labels)

    exporter.watch(model := Classifier().eval())
    model(X, torch.tensor([0, 1, 2]))
    job = succeeded(exporter.submit(model, **QUICK))
    assert (job.status().proof, job.status().warnings) == ("trainer", ())
    torch.testing.assert_close(run_torchscript(job, X), model(X))


def test_a_state_dict_is_proved_with_its_own_weights(exporter):
    model, average = Net(), Net().eval()
    before = model.body[0].weight
    job = succeeded(exporter.submit(model, X, state_dict=average.state_dict(), **QUICK))
    assert (job.status().proof, model.body[0].weight is before) == ("trainer", True)
    torch.testing.assert_close(run_torchscript(job, X), average(X))


def test_a_check_is_the_runs_proof_even_after_it_is_deleted(exporter, client):
    model = Net()
    client.job(exporter.check(model, X, **QUICK).status.id).delete()
    train(model)
    job, runs = submitted(exporter, model, X)
    assert (runs, succeeded(job).status().proof) == (0, "rebuild")


def test_without_a_demand_for_proof_nothing_runs(client, run_name):
    with Exporter(run=run_name, require_proof=False) as exporter:
        job, runs = submitted(exporter, Net(), X)
    assert (runs, succeeded(job).status().proof) == (0, "rebuild")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_backlog_and_a_full_spool_do_not_part_jobs_from_their_witness(
    start_server, run_name, workers
):
    server = start_server("--workers", workers)
    server.stop()
    where = {"address": server.address, "token": server.token}
    model, budget = Net(), 400_000 if workers == 1 else None
    with Exporter(
        run=run_name, keep_last=1, skip_superseded=True, spool_bytes=budget, **where
    ) as exporter:
        for step in range(20):
            train(model)
            last = exporter.submit(model, X, step=step, **QUICK)
        server.start()
    succeeded(last)
    states = {job.wait(200).state for job in Client(**where).jobs(run_name)}
    assert states <= {JobState.SUCCEEDED, JobState.SKIPPED}


def test_rank_zero_alone_starts_no_collective_and_a_sharded_model_needs_a_watch(
    server, client, run_name, tmp_path
):
    launch.run([*launch.torchrun(2), launch.SCRIPTS / "unproved.py", run_name], server, tmp_path)
    statuses = {job.status().name: job.wait(200) for job in client.jobs(run_name)}
    assert statuses.pop("plain").proof == "trainer"
    assert statuses.pop("sharded and watched").proof == "trainer"
    assert statuses.pop("sharded, a step later").proof == "rebuild"
    assert set(statuses) == {"gathers", "waits", "makes a group", "sharded"}
    for status in statuses.values():
        assert (status.error.code, "weights.safetensors" in status.artifacts) == ("no_proof", True)
        assert "require_proof=False" in status.error.message
    assert "exporter.watch(model)" in statuses["sharded"].error.message


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(400, 3), nn.Linear(400, 3)

    def forward(self, x):
        return self.left(x) @ self.right(x).T


def test_a_model_that_compares_the_rows_of_a_large_batch_is_proved(exporter):
    model = Contrastive().eval()
    exporter.watch(model, max_bytes=2**16)
    with torch.no_grad():
        model(torch.randn(64, 400))

    assert succeeded(exporter.submit(model, **QUICK)).status().proof == "trainer"
