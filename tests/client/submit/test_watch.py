"""`Exporter.watch`: what it records, what it leaves alone, and what the server makes of it."""

import copy
import io
import json
import pickle

import pytest
import torch
from torch import nn

from offramp import Exporter, JobState, UsageError
from offramp.submit.watching import Samples, Watch
from tests.client.models import run_onnx, run_torchscript, succeeded, tiny

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 12).view(3, 4)
QUICK = {"formats": ["torchscript"]}


@pytest.fixture
def exporter(client, run_name):
    with Exporter(run=run_name) as exporter:
        yield exporter


def validate(model, *batches):
    with torch.no_grad():
        return [model.eval()(batch) for batch in batches]


def recorded(samples):
    return [kept.recorded for kept in samples._kept.values()]


def test_a_watched_model_needs_no_example_and_no_axes(exporter):
    model = nn.Sequential(nn.Embedding(20000, 4), nn.Dropout(), nn.Linear(4, 2))
    exporter.watch(model)
    with pytest.raises(UsageError, match=r"No call of Sequential\.forward has been recorded yet"):
        exporter.submit(model)
    secret = torch.full((2, 5), 17171)
    validate(model, secret, torch.randint(50, (3, 7)))
    job = succeeded(exporter.submit(model.train()))

    status, manifest = job.status(), json.loads(job.read("manifest.json"))
    assert (status.proof, manifest["proof"], status.warnings) == ("trainer", "trainer", ())
    assert manifest["inputs"][0]["shape"] == ["batch", "length"]
    other = torch.randint(50, (6, 2))
    torch.testing.assert_close(run_onnx(job, input=other), model.eval()(other))
    published = [job.read(name) for name in status.artifacts] + [job.logs().encode()]
    assert not any(secret[0].numpy().tobytes() in data or b"17171" in data for data in published)


def test_a_written_example_keeps_fixed_shapes_and_gains_the_proof(exporter):
    model = tiny()
    exporter.watch(model)
    validate(model, X)
    job = succeeded(exporter.submit(model, torch.zeros(3, 4), **QUICK))

    assert job.status().proof == "trainer"
    assert json.loads(job.read("manifest.json"))["inputs"][0]["shape"] == [3, 4]


def test_require_proof_fails_a_job_without_the_trainers_outputs(client, run_name):
    model = tiny()
    with Exporter(run=run_name, require_proof=True) as exporter:
        exporter.submit(model, X, **QUICK)
        unwatched = exporter.submit(model, X, **QUICK)
        exporter.watch(model)
        validate(model, X)
        fresh = exporter.submit(model, **QUICK)
        model[0].bias.data += 1
        stale = exporter.submit(model, **QUICK)

    assert succeeded(fresh).status().proof == "trainer"
    for job, cause in [(unwatched, "sent no outputs"), (stale, "not those of these weights")]:
        status = job.wait(200)
        assert (status.state, status.error.code) == (JobState.FAILED, "no_proof")
        assert cause in status.error.message


def test_check_runs_the_example_and_lists_the_samples(exporter):
    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout())
    state = torch.get_rng_state()
    assert exporter.check(model, X, **QUICK).status.proof == "trainer"
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)

    exporter.watch(model)
    validate(model, X)
    assert "sample 0 inputs 0  float32 [3, 4]" in str(exporter.check(model, **QUICK))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def encode(self, x):
        return self.layer(x.mul_(2))


def test_another_method_that_changes_its_input_in_place(exporter):
    model = Encoder().eval()
    exporter.watch(model, method="encode")
    model.encode(X.clone())
    job = succeeded(exporter.submit(model, **QUICK))

    assert job.status().proof == "trainer"
    torch.testing.assert_close(run_torchscript(job, X[:2].clone()), model.encode(X[:2].clone()))


def test_a_watch_leaves_no_trace_in_copies_and_none_at_all_once_removed():
    model, samples = tiny(), Samples("forward")
    before, attributes = pickle.dumps(model), set(vars(model))
    with Watch(model, samples):
        validate(model, X)
        model.train()
        saved = io.BytesIO()
        torch.save(model, saved)
        assert b"offramp" not in saved.getvalue() + pickle.dumps(model)
        assert len(pickle.dumps(model)) == len(before)
        validate(copy.deepcopy(model), X[:1])
        validate(torch.jit.script(model), X[:2])
        validate(torch.jit.trace(model.eval(), X[:1], check_trace=False), X[:2])

    assert [call.tensors[0].shape for call in recorded(samples)] == [X.shape]
    assert set(vars(model)) == attributes


def test_training_calls_are_not_recorded():
    model, samples = tiny(), Samples("forward")
    with Watch(model, samples):
        model(X).sum().backward()

    assert not samples


def test_calls_of_different_shapes_are_kept_within_the_budget():
    model, samples = tiny(), Samples("forward")
    samples.max_bytes = 2**16
    with Watch(model, samples):
        validate(model, *[X] * 9, *(torch.randn(10_000 + rows, 4) for rows in range(9)))

    assert len(recorded(samples)) == samples.count
    assert sum(kept.nbytes for kept in samples._kept.values()) <= samples.max_bytes
    for call in recorded(samples):
        assert call.outputs


class Squashed(Encoder):
    def forward(self, x):
        return self.layer(x).tanh()


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_recorded_and_stays_compiled(fullgraph, in_place):
    graphs, model, samples = [], Squashed(), Samples("forward")
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": fullgraph}
    torch.compiler.reset()
    if in_place:
        model.compile(**options)
    else:
        model = torch.compile(model, **options)
    with Watch(model, samples):
        [expected] = validate(model, X)

    assert graphs
    [call] = recorded(samples)
    assert torch.equal(call.outputs[0], expected)


def test_text_inside_a_batch_stays_on_the_node(exporter):
    class Reader(Encoder):
        def forward(self, batch):
            return self.layer(batch["x"])

    model = Reader()
    exporter.watch(model)
    validate(model, {"x": X, "patients": ["Jane Roe"] * 3})
    assert b"Jane" not in pickle.dumps(recorded(exporter._local.watched.of(model, "forward")))
    assert succeeded(exporter.submit(model, **QUICK)).status().proof == "trainer"


def test_an_unchanged_sample_is_not_uploaded_again(exporter):
    model, batch = nn.Sequential(nn.AdaptiveAvgPool1d(4), nn.Linear(4, 1)), torch.randn(2, 500_000)
    exporter.watch(model)
    received = []
    for _ in range(2):
        model[1].weight.data += 1
        validate(model, batch)
        status = succeeded(exporter.submit(model, **QUICK)).status()
        assert status.proof == "trainer"
        received.append(status.uploaded_bytes)

    assert received[0] > batch.nbytes > 10 * received[1]


class Tasks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleDict({"sentiment": tiny()})

    def forward(self, batch):
        return self.heads[batch["task"]](batch["x"]) * (batch["modality"] == "text")


def test_settings_in_a_batch_travel_and_its_text_stays():
    model, samples = Tasks().eval(), Samples("forward")
    settings = {"task": "sentiment", "modality": "text"}
    with Watch(model, samples):
        model({"x": torch.ones(1, 4), "name": "Jane", "words": ["text"], **settings})

    ((batch,), _) = samples.example()
    assert {key: value for key, value in batch.items() if type(value) is str} == settings
    assert type(batch["words"]) is not list
