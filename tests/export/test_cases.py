import pytest
import torch

from offramp.snapshot.nesting import map_tensors
from tests.export.cases import CASES
from tests.export.cases.case import FORMATS
from tests.export.harness import assert_matches, tensors_of

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

DELIVERED = {
    name: formats
    for name, case in CASES.items()
    if (formats := tuple(f for f in FORMATS if not (case.refused and f in case.formats)))
}
REFUSED = [(name, f) for name, case in CASES.items() if case.refused for f in case.formats]


@pytest.fixture
def exported(apart, tmp_path):
    def export(case, formats, model=None, after=None):
        args, model = case.inputs()[0], case.build() if model is None else model
        return apart.export(
            tmp_path, model, *args, dynamic_axes=case.axes, formats=formats, after=after
        )

    return export


@pytest.mark.parametrize("name", DELIVERED)
def test_artifacts_are_right_on_inputs_that_validation_never_saw(exported, name):
    case, formats = CASES[name], DELIVERED[name]
    first = exported(case, formats)
    assert_right(first, formats, case.build(), case.inputs())

    trained = case.build()
    for parameter in trained.parameters():
        parameter.data.mul_(1.125)
    second = exported(case, formats, trained, after=first)
    assert_right(second, formats, trained, case.inputs())
    for key in ("axes", "outputs", "unchecked_axes"):
        assert second.details[key] == first.details[key]


def assert_right(outcome, formats, model, calls):
    dtype = tensors_of(calls[0])[0].dtype
    if dtype == torch.bfloat16:
        model, calls = model.float(), map_tensors(calls, torch.Tensor.float)
    tolerance = 1e-2 if dtype == torch.float16 else 1e-4
    for format in formats:
        run = outcome.open(format)
        for args in calls:
            assert_matches(run, model, *args, tolerance=tolerance)
    assert all("an error for an infinity" in warning for warning in outcome.report.warnings)


@pytest.mark.parametrize(("name", "format"), REFUSED)
def test_a_refusal_names_its_cause_and_leaves_no_file(exported, name, format):
    case = CASES[name]
    outcome = exported(case, (format,))

    assert outcome.code == case.refused, outcome.report.failure
    assert case.mentions in outcome.message
    assert not list(outcome.workspace.output.glob("model.*"))
