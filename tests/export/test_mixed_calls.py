"""Whatever calls a small model gets, no published file contradicts one of them."""

import re

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.export.harness import eager, export, recorded_calls

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

USES = ("state", "scale", "squash", "labels", "length", "batch")


class Mixed(nn.Module):
    """It ignores the arguments that are not among its `uses`."""

    def __init__(self, uses):
        super().__init__()
        self.uses, self.head, self.classes = uses, nn.Linear(3, 2), nn.Embedding(4, 2)

    def forward(self, x, state=None, scale=1.0, squash=False, labels=None):
        y = self.head(x).mean(1)
        if "state" in self.uses and state is not None:
            y = y + state
        if "scale" in self.uses:
            y = y * scale
        if "squash" in self.uses and squash:
            y = y.tanh()
        if "length" in self.uses and x.shape[1] > 3:
            y = (lambda: -y)()
        if "batch" in self.uses:
            y = y - y.mean(0) / 2
        if labels is None:
            return {"y": y}
        y = y + self.classes(labels) if "labels" in self.uses else y
        return {"y": y, "loss": y.square().mean() + labels.sum()}


@st.composite
def calls(draw):
    batch, length = draw(st.integers(1, 5)), draw(st.integers(2, 5))
    chance = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    optional = {
        "state": st.sampled_from([None, torch.randn(batch, 2, generator=chance)]),
        "scale": st.sampled_from([1.0, 0.5, 3]),
        "squash": st.sampled_from([False, False, False, True]),
        "labels": st.just(torch.randint(4, (batch,), generator=chance)),
    }
    x = torch.randn(batch, length, 3, generator=chance)
    return (x,), draw(st.fixed_dictionaries({}, optional=optional))


def as_inputs(outcome, args, kwargs):
    """The call as a reader of the manifest would pass it, or None if the file needs more."""
    ports = outcome.details["inputs"]
    sizes = dict(zip(ports[0]["shape"], args[0].shape, strict=True))
    state = next((port["shape"] for port in ports if port["name"] == "state"), ())
    state = [sizes.get(size, 2) if isinstance(size, str) else size for size in state]
    given = {"x": args[0], "state": torch.zeros(state), "scale": 1.0}
    given |= {name: value for name, value in kwargs.items() if value is not None}
    if any(port["name"] not in given for port in ports):
        return None
    return [torch.as_tensor(given[p["name"]]).to(vars(torch)[p["dtype"]]) for p in ports]


@pytest.mark.parametrize(("format", "count"), [("onnx", 12), ("torchscript", 40)])
def test_no_published_file_contradicts_a_call(tmp_path, format, count):
    compared = []

    @settings(max_examples=count, derandomize=True, deadline=None, phases=[Phase.generate])
    @given(st.sets(st.sampled_from(USES)).map(sorted), st.lists(calls(), min_size=2, max_size=9))
    def check(uses, made):
        torch.manual_seed(0)
        model = Mixed(uses)
        recorded = recorded_calls(model, made)
        outcome = export(tmp_path, model, recorded=recorded, dynamic_axes="auto", formats=(format,))
        if outcome.code:
            squashes = {kwargs.get("squash", False) for _, kwargs in made}
            assert "squash" in uses and len(squashes) == 2, outcome.message  # noqa: PT018
            return
        assert len(outcome.report.manifest.calls) == len(recorded)
        run, is_narrow = outcome.open(format), "With every axis" in "".join(outcome.report.warnings)
        for args, kwargs in made:
            if (inputs := as_inputs(outcome, args, kwargs)) is None:
                assert re.search("always take [^.]*'labels'", "".join(outcome.report.warnings))
                continue
            try:
                ours = run(*inputs)[0]
            except Exception:
                assert is_narrow
                continue
            torch.testing.assert_close(ours, eager(model, *args, **kwargs)[0], atol=1e-4, rtol=1e-4)
            compared.append(1)

    check()
    assert len(compared) > count
