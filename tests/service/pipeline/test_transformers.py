"""Ten well-known models, as people hold them: tiny by default, and pretrained under `models`."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers

from offramp.snapshot.weights.inventory import Inventory
from offramp.submit.watching import Samples, Watch
from tests.service.pipeline.harness import assert_matches, export

pytestmark = pytest.mark.filterwarnings("ignore")

BATCH, SEQUENCE = {0: "batch"}, {0: "batch", 1: "length"}
DECODER = {0: "batch", 1: "target"}
TEXT = {"input_ids": SEQUENCE, "attention_mask": SEQUENCE}
SENTENCES = [
    "The train leaves the station at noon on every working day.",
    "She opened the window and looked out over the garden.",
]
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS |= {"intermediate_size": 16}


def text(config, batch, length, padded):
    mask = torch.ones(batch, length, dtype=torch.long)
    if padded:
        mask[0, -3:] = mask[1, :2] = 0
    return {"input_ids": tokens(config, batch, length) * mask, "attention_mask": mask}


def tokens(config, batch, length):
    return torch.randint(3, min(config.vocab_size, 20000), (batch, length))


def image(config, batch, length, padded):
    side = min(getattr(config, "image_size", 64), 224)
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def translation(config, batch, length, padded):
    return text(config, batch, length, padded) | {
        "decoder_input_ids": tokens(config, batch, length - 3)
    }


def spectrogram(config, batch, length, padded):
    features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features, "decoder_input_ids": tokens(config, batch, length)}


def waveform(config, batch, length, padded):
    samples = torch.randn(batch, 1000 * length)
    samples[0, -2000:] *= not padded
    return {"input_values": samples}


@dataclass(frozen=True)
class Architecture:
    class_name: str
    inputs: Callable
    axes: dict | str
    tiny: dict


MODELS = {
    "microsoft/resnet-50": Architecture(
        "ResNetForImageClassification",
        image,
        "batch",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
    "google/vit-base-patch16-224": Architecture(
        "ViTForImageClassification", image, "batch", {**LAYERS, "image_size": 32}
    ),
    "facebook/dinov2-small": Architecture(
        "Dinov2Model", image, "batch", {**LAYERS, "image_size": 42}
    ),
    "google-bert/bert-base-uncased": Architecture(
        "BertModel", text, TEXT, {**LAYERS, "vocab_size": 99}
    ),
    "openai-community/gpt2": Architecture(
        "GPT2LMHeadModel", text, TEXT, {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 99}
    ),
    "google-t5/t5-small": Architecture(
        "T5ForConditionalGeneration",
        translation,
        {**TEXT, "decoder_input_ids": DECODER},
        {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 99},
    ),
    "openai/whisper-tiny": Architecture(
        "WhisperForConditionalGeneration",
        spectrogram,
        {"input_features": BATCH, "decoder_input_ids": DECODER},
        {"d_model": 12, "max_source_positions": 10, "vocab_size": 99, "pad_token_id": 0}
        | {f"{side}_{key}": 1 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim")},
    ),
    "facebook/wav2vec2-base-960h": Architecture(
        "Wav2Vec2ForCTC", waveform, {"input_values": SEQUENCE}, {**LAYERS, "conv_dim": [4] * 7}
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Architecture(
        "LlamaForCausalLM", text, TEXT, {**LAYERS, "num_key_value_heads": 1, "vocab_size": 99}
    ),
}


def tiny(name):
    torch.manual_seed(0)
    cls = getattr(transformers, MODELS[name].class_name)
    return cls(cls.config_class(**MODELS[name].tiny))


def check(apart, folder, name, model, *, watched=False):
    torch.manual_seed(0)
    architecture = MODELS[name]
    example = architecture.inputs(model.config, 2, 8, padded=False)
    formats = ("onnx", "torchscript")
    if model.dtype is torch.bfloat16:  # On random tokens, its rounding alone moves logits by 16%.
        tokenize = transformers.AutoTokenizer.from_pretrained(name)
        example = dict(tokenize(SENTENCES, max_length=8, truncation=True, return_tensors="pt"))
    if watched:
        outcome = apart.export_watched(folder, model, lambda: model(**example), formats=None)
        assert (outcome.report.failure, outcome.report.proof) == (None, "trainer")
    else:
        options = {"dynamic_axes": architecture.axes, "formats": formats}
        outcome = apart.export(folder, model, kwargs=example, **options)

    assert outcome.names("inputs") == list(example)
    assert not outcome.report.warnings
    other = architecture.inputs(model.config, 3, 13, padded=True)
    for format in formats:
        assert_matches(outcome.open(format), model.float(), **other, tolerance=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_config_exports_with_dynamic_batch_and_length(apart, tmp_path, name):
    check(apart, tmp_path, name, tiny(name))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai/whisper-tiny"])
def test_a_tiny_config_exports_through_watch_alone(apart, tmp_path, name):
    check(apart, tmp_path, name, tiny(name), watched=True)


@pytest.mark.models
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", MODELS)
def test_a_pretrained_model_exports_as_it_is_loaded(apart, tmp_path, name):
    model = getattr(transformers, MODELS[name].class_name).from_pretrained(name)
    check(apart, tmp_path, name, model, watched=True)


@pytest.fixture
def timm(monkeypatch):
    """timm imports torchvision, whose compiled operators do not load beside a CPU build of torch.

    ResNet uses none of them, so declaring the two that the import insists on is enough. The pair
    is installed apart, since a torchvision that fails to import would break Transformers too.
    """
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / ".tools" / "timm")
    if importlib.util.find_spec("timm") is None:
        pytest.fail("timm is missing. `make test-models` installs it.")
    library = torch.library.Library("torchvision", "FRAGMENT")
    if importlib.util.find_spec("torchvision").origin.startswith(sys.path[0]):
        for name in ("nms", "qnms"):
            library.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    return importlib.import_module("timm")


def test_a_tiny_resnet_of_timms_kind_takes_any_image_size(tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    model = transformers.ResNetForImageClassification(config)
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    outcome = export(tmp_path, model, torch.randn(2, 3, 32, 32), dynamic_axes=axes)

    assert_matches(outcome.open(), model, torch.randn(3, 3, 40, 57))
    assert outcome.report.warnings == ()


@pytest.mark.models
def test_a_timm_model_exports_as_it_is_loaded(tmp_path, timm):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    samples = Samples("forward")
    with Watch(model.eval(), samples), torch.no_grad():
        model(torch.randn(2, 3, 224, 224))
    calls, _ = samples.for_snapshot(Inventory.of(model), has_example=False)
    outcome = export(tmp_path, model, recorded=calls, dynamic_axes="auto")

    assert outcome.report.proof == "trainer"
    assert_matches(outcome.open(), model, torch.randn(3, 3, 160, 193))
