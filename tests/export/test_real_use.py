"""Models that are watched on small, tame batches, and then served with real ones."""

import pytest
import torch
from torch import nn

from offramp_export.formats.onnx import convert
from tests.export.harness import assert_matches, export, recorded_calls

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]


def watched(folder, model, *calls):
    recorded = recorded_calls(model, [(args, {}) for args in calls])
    return export(folder, model, recorded=recorded, dynamic_axes="auto")


class Standardizes(nn.Module):
    def forward(self, x):
        return (x - x.mean((1, 2), keepdim=True)) / (x.std((1, 2), keepdim=True) + 0.01)


def test_a_large_flat_picture_is_standardized(tmp_path):
    crops = (torch.rand(2, 16, 16, 3),), (torch.rand(1, 24, 20, 3),)
    run = watched(tmp_path, Standardizes(), *crops).open()

    assert_matches(run, Standardizes(), 0.7 + torch.rand(1, 1080, 1920, 3) / 50)


class Oscillator(nn.Module):
    def forward(self, pitch):
        return torch.sin((pitch.repeat_interleave(8, 1) / 16000).cumsum(1) * 2 * torch.pi)


def test_a_phase_holds_over_ten_seconds(tmp_path):
    clips = (100 + 200 * torch.rand(2, 20),), (100 + 200 * torch.rand(1, 30),)
    run = watched(tmp_path, Oscillator(), *clips).open()

    assert_matches(run, Oscillator(), torch.full((1, 20000), 220.0))


class Averages(nn.Module):
    def forward(self, x, edges):
        degree = torch.bincount(edges[1], minlength=x.shape[0]).clamp(min=1)
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]) / degree[:, None]


def test_a_graph_may_have_lone_nodes_or_no_edge(tmp_path):
    def graph(nodes, joined, edges):
        return torch.randn(nodes, 4), torch.randint(joined, (2, edges))

    run = watched(tmp_path, Averages(), graph(6, 6, 14), graph(9, 9, 20)).open()

    for sizes in ((30, 10, 50), (1, 1, 1), (3, 3, 0)):
        assert_matches(run, Averages(), *graph(*sizes))


class Score(nn.Module):
    def forward(self, x, t):
        return -x / torch.sqrt(-torch.expm1(-0.1 * t - 9.95 * t * t))[:, None]


def test_a_noise_level_may_be_tiny(tmp_path):
    run = watched(tmp_path, Score(), (torch.randn(4, 3), torch.rand(4))).open()

    assert_matches(run, Score(), torch.randn(3, 3), torch.tensor([1e-7, 1e-5, 1e-3]))


class Robust(nn.Module):
    """No probe may be much longer than that, or the export would take minutes."""

    def forward(self, x):
        assert torch.compiler.is_exporting() or x.shape[1] < 2**23
        return x - x.quantile(0.25, 1, keepdim=True)


def test_the_limit_of_quantile_is_not_probed(tmp_path, capsys):
    outcome = watched(tmp_path, Robust(), (torch.randn(4, 16, 3),), (torch.randn(3, 21, 3),))

    assert "PyTorch rejects" not in capsys.readouterr().out
    assert_matches(outcome.open(), Robust(), torch.randn(2, 100, 3))


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Linear(3, 1)

    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.energy(x).tanh().sum(), x)[0]


def test_a_gradient_inside_forward_is_refused_in_plain_words(tmp_path):
    outcome = watched(tmp_path, Forces(), (torch.randn(4, 3),))

    assert "forward() takes a gradient with torch.autograd (test_real_use.py:" in outcome.message


@pytest.mark.parametrize("fault", ["exporter", "graph"])
def test_a_refusal_has_no_raw_error_and_no_path_of_the_server(tmp_path, monkeypatch, fault):
    def broken(conversion):
        model = dynamo(conversion)
        if fault == "exporter":
            torch.load(conversion.folder / "absent")
        model.graph[-1].op_type = "Unknown"
        return model

    dynamo = convert.ROUTES["dynamo"]
    monkeypatch.setattr(convert, "ROUTES", {"dynamo": broken})
    outcome = export(tmp_path, nn.Linear(3, 2), torch.randn(4, 3))

    assert outcome.code == "conversion_failed"
    assert "Error" not in outcome.message
    assert "/" not in outcome.message


@pytest.mark.parametrize("format", ["onnx", "torchscript", "pt2"])
def test_cuda_means_the_cpu(tmp_path, format):
    class Placed(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Linear(6, 6).requires_grad_(False)

        def forward(self, x):
            ramp = torch.arange(x.shape[0], device=torch.device("cuda", 1))[:, None]
            with torch.cuda.nvtx.range("scale"), torch.cuda.device(x.device):
                y = self.scale(x.to("cuda:0", torch.float32)).cuda(non_blocking=True)
            torch.cuda.synchronize()
            return y.to(0) + ramp + torch.ones(6, device="cuda").to(device="cuda")

    model, x = Placed(), torch.randn(5, 6)
    run = export(tmp_path, model, x[:3], dynamic_axes="batch", formats=(format,)).open(format)

    torch.testing.assert_close(run(x), [model.scale(x) + torch.arange(5)[:, None] + 1])


class Strided(nn.Module):
    """As a codec pads to whole frames, with its settings in tensors."""

    def __init__(self, stride=4):
        super().__init__()
        self.stride = nn.Buffer(torch.tensor(stride), persistent=False)
        self.overlap = self.stride // 2

    def forward(self, x, **options):
        frames = torch.ceil((x.shape[1] - self.overlap) / self.stride + 1).to(torch.int64)
        x = nn.functional.pad(x, (self.overlap, frames * self.stride - x.shape[1]))
        if x.shape[1] > 1:
            x = x[:, : x.shape[1] - self.overlap]
        return x.cumsum(1) * self.stride


def test_sizes_that_follow_from_settings_in_tensors_stay_dynamic(tmp_path):
    outcome = None
    for stride in (4, 6):
        model, axes = Strided(stride), {"x": {0: "batch", 1: "length"}}
        outcome = export(tmp_path, model, torch.randn(2, 9), dynamic_axes=axes, after=outcome)

        assert (outcome.entry()["route"], outcome.report.graph_reused) == ("dynamo", False)
        for length in (1, 2, 7, 10, 1001):
            assert_matches(outcome.open(), model, torch.randn(3, length))
