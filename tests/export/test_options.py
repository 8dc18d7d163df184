"""Names, declared shapes, and the options of `submit`."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from offramp.snapshot.options import Axis
from tests.export.cases import CASES
from tests.export.cases.case import BATCH, FORMATS, SEQUENCE, Head
from tests.export.harness import assert_matches, eager, export

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 18).reshape(3, 6)
SCRIPT = ("torchscript",)


class Tagger(Head):
    def forward(self, x, features, *more, scale=1.0, **extra):
        logits = self.head(x * features["user"][0] + more[0] + extra["shift"]) * scale
        return logits, None, {"hidden": (x.cos(), x.sin())}, SimpleNamespace(top=logits.amax(1))

    def encode(self, x):
        return self.head(x).tanh(), x.shape[0]


class Masked(Head):
    def forward(self, x, mask):
        return self.head(x) * mask[..., None]


def test_inputs_and_outputs_are_named_after_parameters_and_keys(tmp_path):
    args, kwargs = (X, {"user": [X + 1]}, X + 2), {"shift": torch.tensor(3.0), "scale": 2}
    outcome = export(tmp_path, Tagger(), *args, kwargs=kwargs, dynamic_axes="batch")

    assert outcome.names("inputs") == ["x", "features.user.0", "more.0", "shift"]
    assert outcome.names("outputs") == ["output_0", "hidden.0", "hidden.1", "top"]
    details = outcome.details
    assert details["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["batch", 6]}
    assert details["inputs"][3]["shape"] == []
    assert details["outputs"][0]["shape"] == ["batch", 4]
    assert details["constants"] == {"scale": "2"}
    onnx.checker.check_model(outcome.path(), full_check=True)
    assert b"test_options" not in outcome.path().read_bytes()


def test_another_method_is_exported_under_chosen_names(tmp_path):
    model = Tagger()
    axes = {"x": {-2: "batch"}, "code": {0: "batch"}}
    options = {"method": "encode", "output_names": ("code", "count"), "dynamic_axes": axes}
    outcome = export(tmp_path, model, X, formats=FORMATS, **options)

    for format in FORMATS:
        code, count = outcome.open(format)(X[:2])
        torch.testing.assert_close(code, model.encode(X[:2])[0])
        assert count == 2


@pytest.mark.parametrize("opset", [13, 18, 23])
def test_the_file_has_the_opset_that_was_asked_for(tmp_path, opset):
    axes = {"x": {0: Axis("batch", max=9)}}
    outcome = export(tmp_path, Head(), X, opset=opset, dynamic_axes=axes)

    assert {entry.domain: entry.version for entry in onnx.load(outcome.path()).opset_import}[
        ""
    ] == opset
    onnx.checker.check_model(outcome.path(), full_check=True)


def test_every_format_rejects_shapes_outside_the_declared_ones(tmp_path):
    model, axes = Masked(), {0: "batch", 1: Axis("length", min=2, max=8)}
    inputs = (torch.randn(2, 5, 6), torch.ones(2, 5))
    outcome = export(
        tmp_path, model, *inputs, dynamic_axes={"x": axes, "mask": axes}, formats=FORMATS
    )

    for format in FORMATS:
        run = outcome.open(format)
        for length in (2, 8):
            assert_matches(run, model, torch.randn(3, length, 6), torch.ones(3, length))
        for x, mask in [((2, 1), (2, 1)), ((2, 9), (2, 9)), ((2, 5), (1, 5)), ((5,), (5,))]:
            wrong = (torch.randn(*x, 6), torch.ones(mask))
            eager(model, *wrong)
            with pytest.raises(Exception, match=r"must|Guard|rank|dimension|range"):
                run(*wrong)


def test_shapes_are_fixed_by_default(tmp_path):
    outcome = export(tmp_path, Head(), X, formats=FORMATS)

    for format in FORMATS:
        with pytest.raises(Exception, match=r"must have the shape|Guard failed|invalid dimensions"):
            outcome.open(format)(X[:2])


def test_a_bound_keeps_a_branch_out_of_reach(tmp_path):
    case = CASES["branch_at_one_length"]
    axes = {"x": {1: Axis("length", max=64)}}
    outcome = export(tmp_path, case.build(), *case.inputs()[0], dynamic_axes=axes)

    assert outcome.entry()["route"] == "dynamo"


def test_an_axis_is_narrowed_where_its_other_path_is_too_large_to_check(tmp_path):
    class Far(Head):
        def forward(self, x):
            return self.head(-x if x.shape[1] > 500_000 else x @ x.mT @ x)

    outcome = export(tmp_path, Far(), torch.randn(1, 5, 6), dynamic_axes=SEQUENCE, formats=SCRIPT)

    assert "exceeds 500000 (test_options.py" in outcome.report.warnings[0]
    with pytest.raises(torch.jit.Error, match="at most 500000"):
        outcome.open("torchscript")(torch.zeros(1, 500_001, 6))


def test_an_axis_that_cannot_vary_is_reported_as_unchecked(tmp_path):
    outcome = export(
        tmp_path, Head(), X, dynamic_axes={"x": {0: "batch", 1: "width"}}, formats=None
    )

    assert outcome.report.artifacts == ("model.onnx", "model.pt")
    assert outcome.details["unchecked_axes"] == ["width"]
    assert "'width' is unchecked" in outcome.report.warnings[0]


def test_torchscript_is_left_out_with_a_warning_unless_it_was_listed(tmp_path):
    class Normalised(Head):
        def forward(self, x, **options):
            return self.head(x / x.abs().max().item())

    outcome = export(tmp_path, Normalised(), X, formats=None)
    assert outcome.report.artifacts == ("model.onnx",)
    assert "model.pt was left out" in outcome.report.warnings[-1]

    outcome = export(tmp_path, Normalised(), X, formats=("onnx", "torchscript"))
    assert (outcome.code, outcome.report.artifacts) == ("value_dependent_branch", ())
    assert "x.abs().max().item()" in outcome.report.failure.traceback


def test_bfloat16_is_upcast_even_where_the_code_names_it(tmp_path):
    class Named(Head):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return self.head(x.to(torch.bfloat16)).bfloat16()

    model = Named().bfloat16()
    outcome = export(tmp_path, model, X)

    assert outcome.details["upcast"] == {"bfloat16": "float32"}
    torch.testing.assert_close(outcome.open()(X)[0], model.head(X))


def test_check_inputs_join_the_probes(tmp_path):
    more = [((), {"x": torch.randn(50, 6)})]
    outcome = export(tmp_path, Head(), X, dynamic_axes=BATCH, check_inputs=more, formats=SCRIPT)

    assert "check_inputs[0]" in outcome.details["probes"]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda y: y, None),
        (lambda y: {"output": y * 1.001}, None),
        (lambda y: (y.bfloat16(),), None),
        (lambda y: y * 1.05, "unexpected_outputs"),
        (lambda y: y[:2], "unexpected_outputs"),
        (lambda y: (y, y), "bad_options"),
    ],
)
def test_expected_outputs_prove_the_rebuild(tmp_path, change, code):
    model = Head()
    outcome = export(tmp_path, model, X, expected=change(eager(model, X)[0]), formats=SCRIPT)

    assert outcome.code == code


@pytest.mark.parametrize(
    ("args", "options", "code", "mention"),
    [
        ((X, X), {}, "bad_inputs", "(x)"),
        ((3,), {}, "bad_inputs", "no tensor"),
        ((np.ones(6),), {}, "bad_inputs", "ndarray"),
        ((X[:, :5],), {}, "forward_failed", "case.py"),
        ((X[:0],), {}, "bad_outputs", "empty"),
        ((X,), {"method": "predict"}, "bad_options", "'predict'"),
        ((X,), {"output_names": ("a", "b")}, "bad_options", "returns 1"),
        ((X,), {"output_names": ("x",)}, "bad_options", "no other input"),
        ((X,), {"dynamic_axes": {"input": {0: "n"}}}, "bad_options", "inputs are: x"),
        ((X,), {"dynamic_axes": {"x": {2: "n"}}}, "bad_options", "axis 2"),
        ((X,), {"dynamic_axes": {"x": {0: "n", 1: "n"}}}, "bad_options", "one size"),
        ((X,), {"dynamic_axes": {"x": {0: Axis("n", max=2)}}}, "bad_options", "bounds"),
        ((X,), {"check_inputs": [((X[:1],), {})]}, "bad_inputs", "check_inputs[0]"),
        ((X,), {"merge_lora": True}, "bad_options", "no PEFT adapter"),
        ((X,), {"opset": 99}, "conversion_failed", "99"),
    ],
)
def test_a_mistake_in_the_request_is_named(tmp_path, args, options, code, mention):
    outcome = export(tmp_path, Head(), *args, **options)

    assert outcome.code == code, outcome.report.failure
    assert mention in outcome.message


def test_nan_in_a_weight_that_is_not_used_is_only_a_warning(tmp_path):
    model = Head()
    model.auxiliary = nn.Parameter(torch.tensor([torch.nan]))
    outcome = export(tmp_path, model, X, formats=SCRIPT)

    assert outcome.code is None
    assert "'auxiliary'" in outcome.report.warnings[0]
