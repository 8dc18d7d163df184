import json
from types import SimpleNamespace

import onnxruntime
import pytest
import torch

from offramp import Client, JobState
from offramp.submit.ranks import launch_id
from tests.client.integrations.launch import SCRIPTS, run, torchrun
from tests.support import Server

LAYOUTS = [
    "fsdp2",
    "fsdp2-bf16",
    "hybrid",
    "tensor-parallel",
    "fsdp2-over-tp",
    "fsdp1",
    "fsdp1-orig-params",
    "fsdp1-hybrid",
]


@pytest.fixture(scope="module")
def trained(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    run([*torchrun(4), SCRIPTS / "layouts.py", "layouts", folder], server, folder)
    return SimpleNamespace(
        ranks=[json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)],
        weights=lambda layout: torch.load(folder / f"{layout}.pt"),
    )


def finished(client, job_id):
    job = client.job(job_id)
    status = job.wait(200)
    assert status.state is JobState.SUCCEEDED, status.error
    return job


def assert_onnx_computes(job, w):
    tokens = torch.tensor([[10, 3, 3, 0, 7], [1, 2, 9, 8, 4]])
    hidden = (w["embed.weight"][tokens] @ w["block.0.weight"].T + w["block.0.bias"]).tanh()
    hidden = hidden @ w["block.2.weight"].T + w["block.2.bias"]
    gated = hidden * (hidden @ w["gate.weight"].T + w["gate.bias"])
    session = onnxruntime.InferenceSession(job.read("model.onnx"))
    (actual,) = session.run(None, {"tokens": tokens.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), gated @ w["head.weight"].T + w["shift"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_worker_makes_the_shards_whole(trained, client, layout):
    assert len({rank[layout]["job"] for rank in trained.ranks}) == 1
    job, expected = finished(client, trained.ranks[0][layout]["job"]), trained.weights(layout)
    weights = job.state_dict()
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert weights["head.weight"] is weights["embed.weight"]
    assert weights["shift"][0] == 1, "buffers come from rank 0"
    assert (job.status().metrics, job.status().proof) == ({"rank": 0}, "trainer")
    assert_onnx_computes(job, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_module_inside_a_sharded_root_comes_back_whole_too(trained, client, layout):
    inner, gate = (finished(client, job).state_dict() for job in trained.ranks[0][layout]["parts"])
    expected = trained.weights(layout)
    torch.testing.assert_close(inner, expected, rtol=0, atol=0)
    own = {"weight": expected["gate.weight"], "bias": expected["gate.bias"]}
    torch.testing.assert_close(gate, own, rtol=0, atol=0)


def test_a_module_whose_root_is_hidden_by_gc_freeze_is_refused(trained):
    assert all("gc.freeze()" in rank.get("frozen", "accepted") for rank in trained.ranks)


def test_a_module_submitted_before_gc_freeze_is_still_sent_in_shards(trained, client):
    (job,) = {rank["known"] for rank in trained.ranks}
    assert finished(client, job).state_dict()["weight"].shape == (11, 6)


def test_submit_makes_no_collective(trained):
    assert all(rank["barrier"] for rank in trained.ranks), "the profiler sees collectives"
    assert not [call for rank in trained.ranks for n in LAYOUTS for call in rank[n]["collectives"]]


def test_a_rank_buffers_only_its_own_shards_and_replicas_nothing(trained):
    shares = [rank["buffer"] / (2048 * 2048 * 4) for rank in trained.ranks]
    assert shares == pytest.approx([0.5, 0.5, 0, 0], abs=0.01)


def test_weights_consolidated_on_rank_zero_replace_the_shards(trained, client):
    assert_onnx_computes(
        finished(client, trained.ranks[0]["consolidated"]), trained.weights(LAYOUTS[-1])
    )


def test_rank_zeros_metric_decides(trained, client):
    states = [job.wait(200).state for job in client.jobs("layouts-best")]
    assert states == [JobState.SKIPPED, JobState.SUCCEEDED] * 2


def test_a_rank_that_never_calls_holds_up_nobody(trained, client):
    (status,) = client.statuses("layouts-missing")
    assert status.state is JobState.PENDING


def test_ranks_agree_on_a_new_launch_though_their_nodes_count_restarts_apart(monkeypatch):
    store, launches = torch.distributed.HashStore(), []
    monkeypatch.setenv("GROUP_WORLD_SIZE", "2")
    for launch, counts in enumerate([(0, 0), (1, 0), (1, 0)]):
        ids = set()
        for rank in (launch % 2, 1 - launch % 2):
            monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(counts[rank]))
            ids.add(launch_id(store, rank, f"process {rank} of launch {launch}"))
        launches += ids
    assert len(launches) == len(set(launches)) == 3


def test_a_restart_never_completes_an_earlier_launchs_job(tmp_path):
    with Server(tmp_path / "server", "--shard-timeout-seconds", 2) as server:
        run([*torchrun(2, "--max-restarts=1"), SCRIPTS / "restart.py"], server, tmp_path)
        client = Client(server.address, token=server.token)
        assert client.latest("restart", wait=120).state_dict()["weight"].tolist() == [1, 1, 1, 1]
        before = client.jobs("restart")[0].wait(120)
    assert before.state is JobState.FAILED
    assert "ank 1" in before.error.message


def test_no_rank_stays_in_a_collective_while_rank_zero_waits(server, tmp_path):
    output = run([*torchrun(2), SCRIPTS / "patient.py"], server, tmp_path)
    assert output.count("ended") == 2
