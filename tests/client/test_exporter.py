"""The exporter against a server that works."""

import gc
import json
import logging
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import offramp
from offramp import Axis, Exporter, JobState
from tests.client.models import Broken, fill, run_onnx, run_torchscript, succeeded, tiny, uploaders
from tests.support import eventually

X = torch.linspace(-1, 1, 8).view(2, 4)


@pytest.fixture
def exporter(client, run_name):
    with Exporter(run=run_name) as exporter:
        yield exporter


def test_a_large_snapshot_is_published_in_the_file_that_it_was_uploaded_to(start_server, run_name):
    server, weights = start_server(), {"w": torch.randn(12 * 2**20)}
    with Exporter(server.address, token=server.token, run=run_name) as exporter:
        job = succeeded(exporter.submit(None, state_dict=weights, formats=()))
    assert torch.equal(job.state_dict()["w"], weights["w"])
    assert job.status().uploaded_bytes > weights["w"].nbytes
    (pack,) = server.data_dir.glob("storage/packs/*")
    assert pack.samefile(f"{job.status().location}weights.safetensors")


def test_a_submitted_model_comes_back_in_every_form(exporter, client, tmp_path):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout())
    metrics = {"loss": torch.tensor(0.5, requires_grad=True), "accuracy": np.float32(1)}
    job = exporter.submit(model, X, step=7, metrics=metrics, name="first", dynamic_axes="batch")
    status = succeeded(job).status()

    assert model.training
    assert (status.step, status.name) == (7, "first")
    assert status.metrics == {"loss": 0.5, "accuracy": 1}
    assert list(status.timings) == list(offramp.status.STAGES)
    other = torch.randn(5, 4)
    torch.testing.assert_close(run_onnx(job, input=other), model.eval()(other))
    torch.testing.assert_close(run_torchscript(job, other), model(other))
    torch.testing.assert_close(job.state_dict(), model.state_dict(), rtol=0, atol=0)

    folder = client.latest(exporter.run).download(tmp_path / "out")
    assert {path.name for path in folder.iterdir()} == set(status.artifacts)
    stock = safetensors.torch.load_file(folder / "weights.safetensors")
    torch.testing.assert_close(stock, model.state_dict(), rtol=0, atol=0)


def test_conversion_options_reach_the_worker(exporter):
    model = tiny()
    job = exporter.submit(
        model,
        {"input": X},
        formats=["onnx", "pt2"],
        dynamic_axes={"input": {0: Axis("rows", max=9)}},
        opset=19,
        output_names=["score"],
        check_inputs=[X[:1], ((X * 2,), {})],
        expected_outputs=model(X),
    )
    manifest = json.loads(succeeded(job).read("manifest.json"))
    assert set(manifest["files"]) == {"model.onnx", "model.pt2", "weights.safetensors"}
    assert manifest["outputs"] == [{"name": "score", "dtype": "float32", "shape": ["rows", 3]}]
    assert (manifest["formats"]["onnx"]["opset"], manifest["axes"]["rows"]["max"]) == (19, 9)


def test_weights_changed_right_after_submit_never_reach_the_export(exporter, client):
    model = tiny(500, 500)
    jobs = [exporter.submit(fill(model, step), step=step, formats=()) for step in range(25)]
    fill(model, -1)
    for step, job in enumerate(jobs):
        assert succeeded(job).state_dict()["0.weight"].unique().tolist() == [step]
    assert client.jobs(exporter.run) == jobs


def test_submit_leaves_the_model_and_the_random_state_alone(exporter):
    model, calls = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), []
    model.register_forward_hook(lambda *_: calls.append(1))

    def state():
        versions = [tensor._version for tensor in model.state_dict().values()]
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]
        return repr((versions, generators, [vars(module) for module in model.modules()]))

    before = state()
    for job in [exporter.submit(model, X) for _ in range(2)]:
        job.cancel()
    assert (state() == before, calls) == (True, [1])


def test_only_what_trains_is_sent_again(exporter):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(1000, 1000).requires_grad_(False))
    first = succeeded(exporter.submit(model, formats=())).status()
    fill(model[0], 0.5)
    second = succeeded(exporter.submit(model, formats=())).status()
    assert second.uploaded_bytes < 2_000 < 4_000_000 < first.uploaded_bytes


def test_a_failed_export_is_logged_unasked_and_keeps_its_weights(exporter, caplog, tmp_path):
    model = Broken()
    job = exporter.submit(model, X, step=3)
    (record,) = eventually(lambda: [r for r in caplog.records if r.levelno == logging.ERROR])
    assert all(text in record.getMessage() for text in ("step 3", "models.py", "the user's own"))

    assert job.status().state is JobState.FAILED
    torch.testing.assert_close(job.state_dict(), model.state_dict())
    assert (job.download(tmp_path) / "weights.safetensors").exists()
    with pytest.raises(offramp.ArtifactNotFound, match=r"(?s)no model\.onnx.*the user's own"):
        job.read("model.onnx")


def test_check_lists_what_leaves_and_publishes_nothing(exporter, client):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    report = exporter.check(Scaled(4, 3), X)
    assert report.source_files == (__file__,)
    assert {key: tensor.shape for key, tensor in report.tensors.items()} == {
        "weight": (3, 4),
        "bias": (3,),
        "extra 0": (2, 4),
        "sample 0 outputs 0": (2, 3),
        "sample 0 outputs checksums": (2, 2),
    }
    assert __file__ in str(report)
    assert (client.jobs(exporter.run), report.status.artifacts) == ([], {})
    with pytest.raises(offramp.ExportFailed, match="the user's own"):
        exporter.check(Broken(), X)


def test_only_improved_skips_worse_equal_and_nan(client, run_name):
    with Exporter(run=run_name, monitor="score", mode="max", only_improved=True) as exporter:
        scores = [float("nan"), 1, 1, 0.5, 2]
        jobs = [exporter.submit(tiny(), metrics={"score": s}, formats=()) for s in scores]
    assert client.best(run_name, wait=100) == jobs[4]
    assert client.jobs(run_name) == [jobs[1], jobs[4]]
    assert "best so far is 1" in str(jobs[3].wait().error)


def test_retention_spares_pins_and_aliases(client, run_name):
    with Exporter(run=run_name, monitor="loss", keep_best=1, keep_last=1) as exporter:
        jobs = []
        for loss in (5, 4, 1, 3, 2):
            jobs.append(succeeded(exporter.submit(tiny(), metrics={"loss": loss}, formats=())))
            if loss == 5:
                jobs[-1].set_alias("production")
            elif loss == 4:
                jobs[-1].pin()
    eventually(lambda: client.jobs(run_name) == [*jobs[:3], jobs[4]])
    assert client.job(f"{run_name}@production") == jobs[0]
    assert jobs[3].wait().state is JobState.SUCCEEDED


def test_a_rank_that_a_variable_silences_says_so_once(client, run_name, monkeypatch, caplog):
    monkeypatch.setenv("SLURM_PROCID", "3")
    exporter = Exporter(run=run_name)
    assert {exporter.submit(tiny(), X).wait().state for _ in range(2)} == {JobState.SKIPPED}
    assert ["SLURM_PROCID=3" in message for message in caplog.messages] == [True]
    assert not uploaders()

    monkeypatch.setenv("RANK", "0")
    assert exporter.is_rank_zero
    assert not Exporter(run=run_name, rank=1).is_rank_zero


def test_it_starts_nothing_until_used_and_pickles_at_any_time(client, run_name):
    exporter = Exporter(run=run_name)
    assert not uploaders()
    job = exporter.submit(tiny(), formats=())
    with pickle.loads(pickle.dumps(exporter)) as copy:
        copy.submit(tiny(), formats=())
    exporter.close()
    assert not uploaders()
    with exporter:
        exporter.submit(tiny(), formats=())
    assert len(client.jobs(run_name)) == 3
    succeeded(pickle.loads(pickle.dumps(job)))


def test_an_exporter_that_is_dropped_unclosed_delivers_and_goes(client, run_name):
    succeeded(Exporter(run=run_name).submit(tiny(), formats=()))
    eventually(lambda: not uploaders())


def test_threads_may_share_an_exporter(exporter):
    def submit(value):
        return exporter.submit(fill(tiny(), value), formats=())

    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(submit, range(12)))
    assert [succeeded(job).state_dict()["0.bias"][0] for job in jobs] == list(range(12))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model."])
def test_a_state_dict_replaces_the_weights_of_a_model_that_has_none(exporter, prefix):
    source = tiny()
    state = {prefix + key: value for key, value in source.state_dict().items()}
    job = succeeded(exporter.submit(tiny().to("meta"), X, state_dict=state, formats=["onnx"]))
    torch.testing.assert_close(run_onnx(job, input=X), source(X))
    assert set(job.state_dict()) == {"0.weight", "0.bias"}


def test_a_named_architecture_sends_no_code(exporter):
    model = nn.Linear(4, 3)
    factory = offramp.Factory("torch.nn:Linear", {"in_features": 4, "out_features": 3})
    options = {"state_dict": model.state_dict(), "architecture": factory}
    assert exporter.check(None, X, **options).source_files == ()
    job = succeeded(exporter.submit(None, X, **options))
    torch.testing.assert_close(run_onnx(job, input=X), model(X))


def test_finding_nothing_raises(client, run_name):
    for find in (client.latest, client.best, client.job):
        with pytest.raises(offramp.JobNotFound):
            find(run_name)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda_no_stream_can_change_a_snapshot_and_no_device_memory_is_used(exporter):
    model, side, jobs = tiny(4096, 4096).cuda(), torch.cuda.Stream(), []
    torch.cuda.reset_peak_memory_stats()
    for step in range(4):
        torch.cuda.synchronize()
        torch.cuda._sleep(10**8)  # The fill is still queued when submit() is called.
        jobs.append(exporter.submit(fill(model, step), formats=()))
        with torch.cuda.stream(side):
            fill(model, -1)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    for step, job in enumerate(jobs):
        assert succeeded(job).state_dict()["0.weight"].unique().tolist() == [step]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda_a_models_own_device_becomes_the_workers(exporter):
    class Placed(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.ones(3, device=self.device)

    model = Placed(4, 3).cuda()
    model.device = torch.device("cuda")
    job = succeeded(exporter.submit(model, X.cuda()))
    torch.testing.assert_close(run_onnx(job, x=X), model(X.cuda()).cpu())


def test_the_garbage_collector_rests_during_submit_and_is_left_as_it_was(exporter):
    during = []

    class Loss:
        def __float__(self):
            during.append(gc.isenabled())
            return 1.0

    exporter.submit(tiny(), metrics={"loss": Loss()}, formats=())
    with pytest.raises(offramp.UsageError):
        exporter.submit(tiny(), formats=["unknown"])
    assert (during, gc.isenabled()) == ([False], True)

    gc.disable()
    try:
        exporter.submit(tiny(), formats=())
        assert not gc.isenabled()
    finally:
        gc.enable()
