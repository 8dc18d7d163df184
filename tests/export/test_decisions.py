"""No file keeps one side of a decision that Python made while the model was recorded."""

import ast
import linecache
import re
import runpy
import threading
import zipfile

import msgspec
import pytest
import torch
import transformers

from offramp.snapshot.options import Axis
from offramp_export.reference import sizes
from offramp_export.reference.sizes import Boundary
from tests.export.cases import decisions
from tests.export.cases.case import FORMATS, Head
from tests.export.cases.decisions import HARMLESS, LENGTH, ON_SIZES, ON_VALUES
from tests.export.harness import assert_matches, export

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

SCRIPT = ("torchscript",)
X = torch.linspace(-1, 1, 18).reshape(3, 6)


def built(make):
    torch.manual_seed(0)
    return make()


def exported(folder, case, **options):
    model = built(case.make)
    options = {"dynamic_axes": case.axes, **options}
    return export(folder, model, torch.randn(case.example), **options)


def named_lines(message):
    numbers = re.findall(r"\bdecisions\.py:(\d+)", message)
    return "".join(linecache.getline(decisions.__file__, int(number)) for number in numbers)


def assert_refused(outcome, case, code):
    assert outcome.code == code, outcome.report.failure or outcome.details
    assert case.culprit in named_lines(outcome.message), outcome.message


@pytest.mark.parametrize("name", ON_SIZES)
def test_a_trace_that_froze_a_decision_on_a_size_is_refused(tmp_path, name):
    outcome = exported(tmp_path, ON_SIZES[name], formats=SCRIPT)

    assert_refused(outcome, ON_SIZES[name], "size_dependent_branch")


@pytest.mark.parametrize("name", ON_VALUES)
def test_a_trace_that_froze_a_decision_on_a_value_is_refused(tmp_path, name):
    outcome = exported(tmp_path, ON_VALUES[name], formats=SCRIPT)

    assert_refused(outcome, ON_VALUES[name], "value_dependent_branch")


@pytest.mark.parametrize("format", ["onnx", "pt2"])
@pytest.mark.parametrize(
    "name",
    [
        "PlainNumberAtOneSize",
        "OneDistantLength",
        "LargestPosition",
        "TableExtended",
        "BothAxesLarge",
        "CheckCaughtByTheCaller",
        "ValueBranchAtOtherSizes",
    ],
)
def test_no_other_format_keeps_such_a_decision(tmp_path, name, format):
    outcome = exported(tmp_path, (ON_SIZES | ON_VALUES)[name], formats=(format,))

    kind = "size" if name in ON_SIZES else "value"
    assert outcome.code == f"{kind}_dependent_branch", outcome.report.failure


@pytest.mark.parametrize("name", HARMLESS)
def test_a_read_that_decides_nothing_costs_no_format_and_no_warning(tmp_path, name):
    case = HARMLESS[name]
    outcome = exported(tmp_path, case, formats=None)

    assert (outcome.report.failure, outcome.report.warnings) == (None, ())
    for format in ("onnx", "torchscript"):
        for shape in case.others:
            assert_matches(outcome.open(format), built(case.make), torch.randn(shape) * case.scale)


class CompilesWithSizeBranch(Head):
    def forward(self, x):
        if torch.arange(x.shape[1]).max() >= 3000:
            x = x / 2
        return self.head(x)


class CompilesWithDistantValueBranch(Head):
    def forward(self, x):
        if x.shape[1] > 3000:
            x = x / 1e6 if x.max() > 1e5 else x
        return self.head(x)


@pytest.mark.parametrize(
    ("make", "reused"), [(CompilesWithSizeBranch, True), (CompilesWithDistantValueBranch, False)]
)
def test_a_later_job_of_the_run_keeps_both_sides_too(tmp_path, make, reused):
    model, options = built(make), {"dynamic_axes": LENGTH, "formats": None}
    torch.jit.script(model)  # It leaves marks that change the key, where jobs share a process.
    first = export(tmp_path, model, torch.randn(1, 16, 6), **options)
    second = export(tmp_path, model, torch.randn(1, 16, 6), after=first, **options)

    assert second.report.graph_reused == reused
    for format in ("onnx", "torchscript"):
        assert_matches(second.open(format), model, torch.randn(1, 5000, 6) * 1e6)


def test_a_graph_is_not_reused_when_a_buffer_sets_the_boundary(tmp_path):
    model, options = built(decisions.LengthAboveBuffer), {"x": {1: Axis("length", max=4000)}}
    first = export(tmp_path, model, torch.randn(1, 16, 6), dynamic_axes=options)
    model.trained.fill_(3000)
    second = export(tmp_path, model, torch.randn(1, 16, 6), dynamic_axes=options, after=first)

    assert (first.code, first.report.graph_keys) == (None, ())
    assert second.code == "size_dependent_branch"


def test_a_boundary_that_the_first_release_stored_is_read():
    stored = b"""{"axis": "n", "inside": 8, "outside": 9, "others": {}, "where": "",
        "incidental": false, "corner": {}}"""

    assert msgspec.json.decode(stored, type=Boundary) == Boundary("n", 8, 9, {}, "", False)


def test_a_decision_too_far_to_check_bounds_every_format_of_every_job(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "BOUNDARY", 10_000)
    model, x = built(decisions.LargestPosition), torch.randn(1, 16, 6)
    first = export(tmp_path, model, x, dynamic_axes=LENGTH, formats=FORMATS)
    second = export(tmp_path, model, x, dynamic_axes=LENGTH, formats=FORMATS, after=first)

    assert second.report.graph_reused
    for outcome in (first, second):
        assert "'length' exceeds 3000 (decisions.py" in outcome.report.warnings[0]
        for format in FORMATS:
            assert_matches(outcome.open(format), model, torch.randn(1, 3000, 6))
            with pytest.raises(Exception, match="3000"):
                outcome.open(format)(torch.randn(1, 3001, 6))


def test_llama_with_dynamic_rope_exports_only_up_to_its_trained_length(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=1100,
        initializer_range=0.2,
        rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(32, (1, 1100))

    def outcome(length, formats):
        axes = {"input_ids": {1: length}}
        return export(tmp_path, model, tokens[:, :16], dynamic_axes=axes, formats=formats)

    refused = outcome("length", SCRIPT)
    assert re.search(r"'length' \(modeling_rope_utils.py:\d+\).* size 1100", refused.message)
    bounded = outcome(Axis("length", max=1100), None)
    for format in ("onnx", "torchscript"):
        assert_matches(bounded.open(format), model, tokens, tolerance=1e-3)


LIBRARY = """
def halved_if_long(x):
    return x / 2 if x.shape[1] > 3000 else x

def halved_if_large(x):
    return x / 2 if x.max() > 1e5 else x
"""


@pytest.mark.parametrize("formats", [("onnx",), SCRIPT, ("pt2",)])
@pytest.mark.parametrize(("function", "line"), [("halved_if_long", 3), ("halved_if_large", 6)])
def test_a_branch_in_a_library_is_named_and_not_its_caller(tmp_path, function, line, formats):
    path = tmp_path / "site-packages" / "scaling.py"
    path.parent.mkdir()
    path.write_text(LIBRARY)
    halve = runpy.run_path(path)[function]

    class Net(Head):
        def forward(self, x, **options):
            return self.head(halve(x))

    outcome = export(tmp_path, Net(), torch.randn(1, 4, 6), dynamic_axes=LENGTH, formats=formats)

    assert f"(scaling.py:{line})" in outcome.message


def test_a_librarys_branch_on_a_mask_is_guarded(tmp_path):
    path = tmp_path / "site-packages" / "masking.py"
    path.parent.mkdir()
    path.write_text("def masked(x, mask):\n    return -x if (mask > 1).any() else x * mask\n")
    masked = runpy.run_path(path)["masked"]

    class Net(Head):
        def forward(self, x, mask, **options):
            return self.head(masked(x, mask))

    model, x, mask = Net(), torch.randn(4, 6), torch.ones(4, 6, dtype=torch.int64)
    outcome = export(tmp_path, model, x, mask)

    assert "at masking.py:2" in outcome.report.warnings[0]
    assert_matches(outcome.open(), model, x, mask.tril())
    with pytest.raises(Exception, match=r"the branch at masking\.py:2 must go"):
        outcome.open()(x, mask * 2)


@pytest.mark.parametrize("name", ["TwoConditions", "TwoFlags", "CheckCaughtByTheCaller"])
def test_the_lines_that_a_refusal_offers_to_accept_give_files(tmp_path, name):
    case = ON_VALUES[name]
    refusal = exported(tmp_path, case).message
    lines = tuple(ast.literal_eval(re.search(r"accept_branches=(\[.*?\])", refusal)[1]))
    first = exported(tmp_path, case, accept_branches=lines, formats=FORMATS)
    second = exported(tmp_path, case, accept_branches=lines, formats=FORMATS, after=first)

    for outcome in (first, second):
        assert outcome.details["accepted_branches"] == list(lines)
        for format in FORMATS:
            assert_matches(outcome.open(format), built(case.make), torch.randn(1, 40, 6))


def test_accepting_one_line_accepts_no_other(tmp_path):
    case = ON_VALUES["TwoConditions"]
    line = re.search(r"decisions.py:\d+", exported(tmp_path, case, formats=SCRIPT).message)[0]

    for other, code in [
        (f"cases/{line}", None),
        (line[2:], "value_dependent_branch"),
        (f"{line}0", "value_dependent_branch"),
    ]:
        assert exported(tmp_path, case, formats=SCRIPT, accept_branches=(other,)).code == code


def test_a_branch_whose_other_side_a_probe_takes_is_not_offered_and_not_accepted(tmp_path):
    class Net(Head):
        def forward(self, x, **options):
            return self.head(x / 255 if x.max() > 20 else x)

    refusal = export(tmp_path, Net(), X, formats=SCRIPT).message
    line = re.search(r"test_decisions.py:\d+", refusal)[0]

    assert "accept_branches" not in refusal
    assert export(tmp_path, Net(), X, formats=SCRIPT, accept_branches=(line,)).code == "mismatch"


def test_torch_where_cures_a_branch_on_values(tmp_path):
    class Net(Head):
        def forward(self, x, **options):
            return self.head(torch.where((x.max() > 1e5) & (x.min() < -1e5), x / 1e6, x))

    model = built(Net)
    outcome = export(tmp_path, model, X, formats=FORMATS)

    for format in FORMATS:
        assert_matches(outcome.open(format), built(decisions.TwoConditions), X * 1e6)


def test_a_compiled_model_checks_its_shapes_though_it_was_compiled_for_onnx_first(tmp_path):
    outcome = export(
        tmp_path, CompilesWithSizeBranch(), torch.randn(1, 4, 6), dynamic_axes=LENGTH, formats=None
    )

    with pytest.raises(torch.jit.Error, match="must have the shape"):
        outcome.open("torchscript")(torch.randn(2, 4, 6))


class LossesOrDetections(Head):
    def forward(self, x):
        detections = [{"scores": self.head(x / 1e6 if x.max() > 1e5 else x)}]
        if torch.jit.is_scripting():
            return {"loss": x.sum()}, detections
        else:  # noqa: RET505 (The compiler skips only a branch.)
            return detections


def test_a_model_that_also_returns_its_losses_when_compiled_gives_its_detections(tmp_path):
    model = LossesOrDetections()
    outcome = export(tmp_path, model, X, formats=SCRIPT)

    assert_matches(outcome.open("torchscript"), model, X * 1e6)


def test_a_pt2_file_holds_none_of_the_examples_data(tmp_path):
    outcome = export(tmp_path, Head(), X, formats=("pt2",))

    with zipfile.ZipFile(outcome.path("pt2")) as archive:
        assert not [
            name for name in archive.namelist() if X.numpy().tobytes() in archive.read(name)
        ]
    assert not torch.export.load(outcome.path("pt2")).example_inputs[0][0].any()


class Picture(torch.Tensor):
    pass


@pytest.mark.parametrize("matters", [False, True])
def test_an_example_of_a_tensor_subclass_gives_a_file_for_plain_tensors(tmp_path, matters):
    class Net(Head):
        def forward(self, x):
            return self.head(x / 255 if matters and isinstance(x, Picture) else x)

    model = Net()
    outcome = export(tmp_path, model, X.as_subclass(Picture), dynamic_axes="batch", formats=SCRIPT)

    expected = model(X[:2].as_subclass(Picture)).as_subclass(torch.Tensor)
    torch.testing.assert_close(outcome.open("torchscript")(X[:2])[0], expected)


def test_a_short_cut_without_which_the_graph_raises_is_stated(tmp_path):
    class Net(Head):
        def forward(self, x, **options):
            kept = self.head(x[x[:, 0] < 1e5])
            if kept.shape[0] > 0:
                kept = kept.reshape(kept.shape[0], -1)
            return kept

    outcome = export(tmp_path, Net(), X, formats=("onnx", *SCRIPT))
    later = export(tmp_path, Net(), X, formats=("onnx", *SCRIPT), after=outcome)

    assert "selects nothing at all (test_decisions.py" in outcome.report.warnings[0]
    assert later.report.warnings == outcome.report.warnings
    with pytest.raises(RuntimeError, match="reshape"):
        outcome.open("torchscript")(X + 1e6)


def test_a_path_for_tracers_runs_only_for_a_format_that_traces(tmp_path):
    entered = threading.Event()

    class Net(Head):
        def forward(self, x, **options):
            if torch.jit.is_tracing():
                entered.set()
                x = -x if x.shape[0] > 3000 else x
            return self.head(x)

    assert export(tmp_path, Net(), X, dynamic_axes="batch").code is None
    assert not entered.is_set()
    traced = export(tmp_path, Net(), X, dynamic_axes="batch", formats=SCRIPT)
    assert "batch=3001" in traced.details["probes"]
