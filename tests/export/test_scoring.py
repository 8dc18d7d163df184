"""An evaluation in the pipeline: what `score` gets, and what becomes of its mistakes."""

import pytest
import torch
from torch import nn

import offramp
from offramp.snapshot.format import held_out
from tests.export.generate.models import tiny
from tests.export.harness import export

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.randn(11, 4, generator=torch.Generator().manual_seed(0))


def test_files_of_fixed_shapes_get_every_row_once(tmp_path):
    model, seen = nn.Linear(4, 3), []

    def score(outputs, targets):
        seen.append((outputs["output"].clone(), targets["row"].tolist(), targets["name"]))
        return {"total": outputs["output"].zero_().sum() + targets["row"].zero_().numel()}

    batches = [
        (X[rows], {"row": rows, "name": [f"n{row}" for row in rows]})
        for rows in torch.arange(11).split(5)
    ]
    evaluation = offramp.Evaluation(batches, score)
    outcome = export(tmp_path, model, X[:2], formats=("onnx", "pt2"), evaluation=evaluation)

    scores = outcome.report.manifest.scores
    assert scores == {name: {"total": 11} for name in ("pytorch", "onnx", "pt2")}
    for outputs, rows, names in seen:
        torch.testing.assert_close(outputs, model(X))
        assert (rows, names) == (list(range(11)), [f"n{row}" for row in range(11)])


def _divides(outputs, targets):
    return {"ratio": 1 / 0}


@pytest.mark.parametrize(
    ("batches", "score", "cause"),
    [
        ([(X, 0)], _divides, "ZeroDivisionError: division by zero (test_scoring.py:"),
        ([(X, 0)], lambda outputs, targets: 0.5, "must return a dict"),
        ([(X, 0)], lambda outputs, targets: {"each": outputs["output"]}, "'each' must be one"),
        ([(X[:, :3], 0)], lambda outputs, targets: {"one": 1}, "On the evaluation, the model"),
    ],
)
def test_a_mistake_is_told_and_loses_no_file(tmp_path, batches, score, cause):
    options = {"formats": ("torchscript",), "evaluation": offramp.Evaluation(batches, score)}
    outcome = export(tmp_path, nn.Linear(4, 3), X, **options)

    assert (outcome.path("torchscript").exists(), outcome.report.manifest.scores) == (True, {})
    assert cause in outcome.report.warnings[0]


def test_a_language_model_is_scored_in_each_form_on_batches_of_several_lengths(tmp_path):
    texts = [torch.randint(3, 99, (2, length)) for length in (5, 9)]

    def score(outputs, targets):
        pairs = zip(outputs["logits"], targets, strict=True)
        return {"loss": sum(nn.functional.cross_entropy(a[:, :-1].mT, b[:, 1:]) for a, b in pairs)}

    evaluation = offramp.Evaluation([({"input_ids": ids}, ids) for ids in texts], score)
    formats = "huggingface", "onnx-generate", "onnx-int4"
    model = tiny("Llama", num_hidden_layers=1, initializer_range=0.05)
    outcome = export(tmp_path, model, formats=formats, evaluation=evaluation)

    losses = {name: own["loss"] for name, own in outcome.report.manifest.scores.items()}
    assert outcome.report.warnings == ("huggingface has no tokenizer. Pass files=tokenizer.",)
    assert losses.pop("onnx-generate-int4") != pytest.approx(losses["pytorch"], rel=1e-5)
    names = "pytorch", "huggingface", "onnx-generate"
    assert losses == pytest.approx(dict.fromkeys(names, losses["pytorch"]), rel=1e-5)


def test_a_set_past_the_limit_is_refused_unread_and_never_taken_in_part(monkeypatch):
    monkeypatch.setattr(held_out, "MOST_BYTES", 1000)
    endless = iter(lambda: (X, 0), None)
    evaluation = offramp.Evaluation(endless, _divides)
    for cause in ("may take", "could not be read earlier"):
        with pytest.raises(offramp.UsageError, match=cause):
            offramp.export(nn.Linear(4, 3), X, folder="unused", evaluation=evaluation)
