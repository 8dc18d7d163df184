"""Ten well-known models and their inputs, for the tests and for the benchmark."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import transformers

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


TIMM_MODEL = "resnet18.a1_in1k"


def tiny(name):
    torch.manual_seed(0)
    cls = getattr(transformers, MODELS[name].class_name)
    return cls(cls.config_class(**MODELS[name].tiny))


def example_for(name, model):
    torch.manual_seed(0)
    if model.dtype is torch.bfloat16:  # On random tokens, its rounding alone moves logits by 16%.
        tokenize = transformers.AutoTokenizer.from_pretrained(name)
        return dict(tokenize(SENTENCES, max_length=8, truncation=True, return_tensors="pt"))
    return MODELS[name].inputs(model.config, 2, 8, padded=False)


@contextmanager
def importing_timm():
    """timm imports torchvision, whose compiled operators do not load beside a CPU build of torch.

    ResNet uses none of them, so declaring the two that the import insists on is enough. The pair
    is installed apart, since a torchvision that fails to import would break Transformers too.
    """
    folder = str(Path(__file__).parents[2] / ".tools" / "timm")
    with mock.patch.object(sys, "path", [folder, *sys.path]):
        if importlib.util.find_spec("timm") is None:
            raise RuntimeError("timm is missing. `make test-models` installs it.")
        library = torch.library.Library("torchvision", "FRAGMENT")
        if importlib.util.find_spec("torchvision").origin.startswith(folder):
            for name in ("nms", "qnms"):
                library.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        yield importlib.import_module("timm")
