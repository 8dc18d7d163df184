"""One job of several methods or submodules, each with its own calls, axes and proof."""

import onnxruntime
import peft
import pytest
import torch
import transformers
from torch import nn

from offramp import Axis, Part, UsageError
from offramp.submit import parts
from offramp.submit.watching import Watch, Watched
from tests.export.harness import new_workspace

pytestmark = pytest.mark.filterwarnings("ignore")

BOTH = {"image": "encode_image", "text": "text"}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(6, 8), nn.Embedding(20, 8)
        self.shared = nn.Linear(8, 4)

    def encode_image(self, pixels):
        return self.shared(self.image(pixels).tanh())

    def unused(self, pixels):
        return self.image(pixels)

    def forward(self, pixels, ids):
        return self.encode_image(pixels) @ self.shared(self.text(ids).mean(1)).T


def batch(rows=3, length=5):
    return torch.randn(rows, 6), torch.randint(20, (rows + 1, length))


def run(outcome, file, **inputs):
    assert file in outcome.report.artifacts, outcome.report.failure
    session = onnxruntime.InferenceSession(outcome.workspace.output / file)
    outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {o.name: torch.tensor(a) for o, a in zip(session.get_outputs(), outputs, strict=True)}


def assert_both(outcome, model):
    pixels, ids = batch(7, 11)
    (image,), (text,) = (
        run(outcome, "image/model.onnx", pixels=pixels).values(),
        run(outcome, "text/model.onnx", input=ids).values(),
    )
    torch.testing.assert_close(image, model.encode_image(pixels))
    torch.testing.assert_close(text, model.text(ids))
    assert [part["proof"] for part in outcome.details["parts"].values()] == ["trainer"] * 2
    assert not any(name.startswith("model.") for name in outcome.report.artifacts)


def test_parts_take_their_calls_from_the_whole_and_are_replayed_in_it(apart, tmp_path):
    model = Towers()
    outcome = apart.export_watched(tmp_path, model, lambda: model(*batch()), parts=BOTH)

    assert_both(outcome, model)
    together = outcome.details["calls"][-1]
    assert (together["against"], together["note"]) == (
        "trainer",
        "Through the parts 'image', 'text'.",
    )

    again = apart.export_watched(
        tmp_path, model, lambda: model(*batch()), after=outcome, parts=BOTH
    )
    assert again.report.graph_reused


def test_watched_parts_need_no_call_of_the_whole(apart, tmp_path):
    model, watched = Towers().eval(), Watched()
    with Watch(model, (watched.of(model, each) for each in BOTH.values())):
        model.encode_image(batch()[0])
        model.text(batch()[1])
    given = {"parts": BOTH, "formats": None}
    outcome = apart.submit(new_workspace(tmp_path), model, (), None, given, watched, runs=False)

    assert_both(outcome, model)
    assert {"image/model.pt", "text/model.pt"} <= set(outcome.report.artifacts)
    assert set(outcome.details["trainer_outputs"]) == {f"{n}/recorded call 0" for n in BOTH}


def test_each_has_its_own_example_axes_names_and_formats(apart, tmp_path):
    model, (pixels, ids) = Towers().bfloat16(), batch()
    given = {
        "one": Part("encode_image", pixels[:1].bfloat16(), input_names={"pixels": "x"}),
        "few": Part(
            "encode_image",
            pixels.bfloat16(),
            dynamic_axes={"pixels": {0: Axis("rows", max=4)}},
            formats=["onnx-fp16"],
            output_names=["features"],
        ),
        "text": Part("text", ids, dynamic_axes="batch"),
    }
    outcome = apart.export_once_run(tmp_path, model, parts=given)

    assert outcome.report.artifacts == ("one/model.onnx", "few/model.fp16.onnx", "text/model.onnx")
    assert outcome.report.proof == "trainer"
    one, few, text = outcome.details["parts"].values()
    assert one["inputs"] == [{"name": "x", "dtype": "float32", "shape": [1, 6]}]
    assert (few["axes"]["rows"]["max"], few["outputs"][0]["name"]) == (4, "features")
    assert text["inputs"][0]["shape"] == ["batch", 5]


def test_prepare_runs_once_for_all(apart, tmp_path):
    def prepare(model):
        model.shared.weight.data *= 2

    model = Towers()
    given = {
        "parts": {"a": Part("encode_image", batch()[0]), "b": Part("shared", torch.ones(1, 8))}
    }
    outcome = apart.export_once_run(tmp_path, model, prepare=prepare, **given)

    prepare(model)
    (ours,) = run(outcome, "b/model.onnx", input=torch.ones(1, 8)).values()
    torch.testing.assert_close(ours, model.shared(torch.ones(1, 8)))


class Configured(Towers):
    def unused(self, pixels):
        import os

        return self.image(pixels) * float(os.environ.get("GAIN", 1))


def test_one_part_that_differs_from_the_trainers_fails_the_job(apart, tmp_path, monkeypatch):
    monkeypatch.setenv("GAIN", "3")
    given = {"good": Part("encode_image", batch()[0]), "bad": Part("unused", batch()[0])}
    outcome = apart.export_once_run(tmp_path, Configured(), parts=given)

    assert (outcome.code, outcome.report.artifacts) == ("trainer_mismatch", ())
    assert outcome.message.startswith("In the part 'bad': ")


def test_a_part_that_no_call_reaches_is_refused(apart, tmp_path):
    outcome = apart.export_once_run(tmp_path, Towers(), *batch(), parts={"spare": "unused"})

    assert outcome.code == "bad_inputs"
    assert "do not reach unused" in outcome.message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"parts": ["text"]}, "must map"),
        ({"parts": {"../up": "text"}}, "cannot be named"),
        ({"parts": {"scratch": "text"}}, "cannot be named"),
        ({"parts": {"a": "text", "A": "image"}}, "their case"),
        ({"parts": {"a": nn.ReLU()}}, "not a ReLU"),
        ({"parts": {"a": "txet"}}, "Towers.txet is not a method"),
        ({"parts": {"a": "text.weight"}}, "is not a method"),
        ({"parts": {"a": Part("text", (1, 2))}}, "do not fit"),
        ({"parts": BOTH}, "'image' has no example"),
        ({"parts": BOTH, "outputs": ["y"]}, "give `outputs` to each"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(UsageError, match=cause):
        parts.parse(Towers(), (), None, options, Watched())


@pytest.mark.parametrize(("kind", "output"), [("CLIP", "{}_embeds"), ("Siglip", "pooler_output")])
def test_a_model_with_two_towers_gets_a_file_for_each(apart, tmp_path, kind, output):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        text_config=sizes | {"vocab_size": 50, "eos_token_id": 2},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
    )
    model = getattr(transformers, f"{kind}Model")(config)
    given = {"input_ids": torch.randint(3, 50, (3, 6)), "pixel_values": torch.randn(2, 3, 8, 8)}
    outcome = apart.export_watched(tmp_path, model, lambda: model(**given))

    assert outcome.report.proof == "trainer", outcome.report.failure
    assert "model.onnx" in outcome.report.artifacts
    ids, pixels = torch.randint(3, 50, (1, 9)), torch.randn(5, 3, 8, 8)
    for side, file, inputs in (
        ("text", "text_model", {"input_ids": ids}),
        ("image", "vision_model", {"pixel_values": pixels}),
    ):
        expected = getattr(model, f"get_{side}_features")(**inputs).pooler_output
        ours = run(outcome, f"onnx/{file}.onnx", **inputs)
        torch.testing.assert_close(ours, {output.format(side): expected}, atol=1e-4, rtol=1e-4)


class Wasteful(Towers):
    def forward(self, pixels, ids):
        self.text(ids)
        return self.encode_image(pixels)


def test_a_part_whose_result_the_whole_discards_is_not_called_proved(apart, tmp_path):
    outcome = apart.export_once_run(tmp_path, Wasteful(), *batch(), parts=BOTH)

    assert [part["proof"] for part in outcome.details["parts"].values()] == ["trainer", "rebuild"]


def test_the_wholes_expected_outputs_count_though_each_part_has_an_example(apart, tmp_path):
    given = {"parts": {"a": Part("image", batch()[0])}, "expected_outputs": torch.ones(3, 4)}

    assert apart.export_once_run(tmp_path, Towers(), *batch(), **given).code == "unexpected_outputs"


def test_a_path_means_the_same_module_after_merging(apart, tmp_path):
    config = peft.LoraConfig(target_modules=["image"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.ModuleDict({"in": Towers()})), config).eval()
    given = {"a": Part("base_model.model.0.in.encode_image", pixels := batch()[0])}
    outcome = apart.export_once_run(tmp_path, model, parts=given, merge_lora=True)

    (ours,) = run(outcome, "a/model.onnx", pixels=pixels).values()
    torch.testing.assert_close(ours, model.base_model.model[0]["in"].encode_image(pixels))
