"""Tiny models that generate, and a decoding loop written against the documented names alone."""

import copy

import numpy
import onnxruntime
import torch
import transformers

from tests.export.harness import export

TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, **TOKENS}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
SIDES = {"layers": 2, "ffn_dim": 32, "attention_heads": 2}
BOTH = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in SIDES.items()}
BOTH |= {"d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1, **TOKENS}
WINDOW = {"sliding_window": 6}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
LINEAR |= {f"linear_{side}_head_dim": 4 for side in ("key", "value")}
LINEAR |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "patch_size": 4}
VISION |= {"num_attention_heads": 2, "image_size": 16, "initializer_range": 0.3}

MODELS = {
    "Llama": ("LlamaForCausalLM", DECODER),
    "Qwen": ("Qwen3ForCausalLM", DECODER | {"head_dim": 16}),
    "Mistral": ("MistralForCausalLM", DECODER | WINDOW),
    "Gemma": (
        "Gemma3ForCausalLM",
        DECODER | WINDOW | {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "Phi": ("Phi3ForCausalLM", DECODER),
    "GPT-2": (
        "GPT2LMHeadModel",
        {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3, **TOKENS},
    ),
    "Mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}),
    "Mamba": ("MambaForCausalLM", DECODER | {"state_size": 4}),
    "LFM2": ("Lfm2ForCausalLM", DECODER | {"layer_types": ["conv", "full_attention"]}),
    "Qwen3.5": ("Qwen3_5ForCausalLM", DECODER | LINEAR),
    "T5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, **TOKENS}
        | {"decoder_start_token_id": 1},
    ),
    "BART": ("BartForConditionalGeneration", BOTH | {"forced_eos_token_id": None}),
    "TrOCR": (
        "VisionEncoderDecoderModel",
        {"encoder": VISION | {"model_type": "vit"}, "decoder": BOTH | {"model_type": "trocr"}}
        | {"decoder_start_token_id": 1},
    ),
    "Whisper": ("WhisperForConditionalGeneration", BOTH | {"max_source_positions": 10}),
}


def tiny(name, seed=0, **changes):
    torch.manual_seed(seed)
    class_name, settings = MODELS[name]
    cls = getattr(transformers, class_name)
    return cls(cls.config_class(**copy.deepcopy(settings | changes))).eval()


def exported(folder, model, *variants, **options):
    return export(folder, model, formats=("onnx-generate", *variants), **options)


def prompt(model, length=5):
    if model.main_input_name == "input_features":
        return torch.randn(2, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    if model.main_input_name == "pixel_values":
        return torch.randn(2, 3, 16, 16)
    return torch.randint(3, 99, (2, length))


def greedy(model, given, count):
    """PyTorch's tokens, each from a whole pass without a cache."""
    has_encoder = model.config.is_encoder_decoder
    ids = torch.ones(len(given), 1, dtype=torch.long) if has_encoder else given
    with torch.no_grad():
        for _ in range(count):
            source = {model.main_input_name: given, "decoder_input_ids": ids}
            output = model(**source) if has_encoder else model(ids)
            ids = torch.cat([ids, output.logits[:, -1:].argmax(-1)], 1)
    return ids[:, -count:].tolist()


class Served:
    """A folder's decoder, with what it takes besides the next tokens."""

    def __init__(self, folder, rows, suffix=""):
        self._folder, self._suffix, self._past, self.feed = folder / "onnx", suffix, 0, {}
        self._decoder = self.open("decoder_model_merged") or self.open("model")
        self._embedder = self.open("embed_tokens")
        for each in self._decoder.get_inputs():
            if each.name.startswith("past_"):
                sizes = {"batch_size": rows}
                shape = [sizes.get(n, 0) if isinstance(n, str) else n for n in each.shape]
                kind = each.type[7:-1].replace("float", "float32")
                self.feed[each.name] = numpy.zeros(shape, kind)

    def open(self, stem):
        path = self._folder / f"{stem}{self._suffix}.onnx"
        return path.exists() and onnxruntime.InferenceSession(path)

    def step(self, ids):
        mask = numpy.ones((len(ids), self._past + ids.shape[1]), numpy.int64)
        places = mask.cumsum(1)[:, self._past :] - 1
        if any(
            each.name == "position_ids" and each.shape[0] == 3
            for each in self._decoder.get_inputs()
        ):
            places = numpy.stack([places] * 3)
        self.feed |= {"input_ids": ids, "attention_mask": mask, "position_ids": places}
        self.feed |= run(self._embedder, self.feed) if self._embedder else {}
        outputs, self._past = run(self._decoder, self.feed), mask.shape[1]
        for name, tensor in outputs.items():
            self.feed[name.replace("present.", "past_key_values.").replace("present", "past")] = (
                tensor
            )
        return outputs["logits"]


def run(session, feed):
    outputs = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), outputs, strict=True))


def served(folder, given, count, suffix=""):
    ids, decoder, chosen = given.numpy(), Served(folder, len(given), suffix), []
    if encoder := decoder.open("encoder_model"):
        mask = numpy.ones(ids.shape[:2], numpy.int64)
        source = dict.fromkeys(("input_ids", "input_features", "pixel_values"), ids)
        hidden = run(encoder, source | {"attention_mask": mask})["last_hidden_state"]
        decoder.feed |= {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}
        ids = mask[:, :1]
    for _ in range(count):
        chosen.append(ids := decoder.step(ids)[:, -1:].argmax(-1))
    return numpy.concatenate(chosen, 1).tolist()


def logits_served(folder, ids, length):
    """For a prompt of that length, and then the other tokens one by one."""
    decoder, pieces = (
        Served(folder, len(ids)),
        ids.split([length, *[1] * (ids.shape[1] - length)], 1),
    )
    return torch.cat([torch.tensor(decoder.step(each.numpy())) for each in pieces], 1)


def served_by_genai(folder, ids, count):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(ids)
    while not generator.is_done() and len(generator.get_sequence(0)) < len(ids) + count:
        generator.generate_next_token()
    return generator.get_sequence(0)[len(ids) :].tolist()


GRID = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.3}
SECTIONS = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
DEEP = GRID | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
DEEP |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
SEEING = {
    "Llava": ("Llava", DECODER, VISION | {"model_type": "clip_vision_model"}, {}),
    "SmolVLM": ("SmolVLM", DECODER, VISION, {"scale_factor": 2, "pad_token_id": 0}),
    "Gemma3": ("Gemma3", MODELS["Gemma"][1], VISION, {"mm_tokens_per_image": 4}),
    "Qwen2-VL": ("Qwen2VL", DECODER | SECTIONS, GRID | {"embed_dim": 16, "hidden_size": 32}, {}),
    "Qwen2.5-VL": (
        "Qwen2_5_VL",
        DECODER | SECTIONS,
        GRID
        | {
            "hidden_size": 16,
            "intermediate_size": 16,
            "out_hidden_size": 32,
            "window_size": 16,
            "fullatt_block_indexes": [1],
        },
        {},
    ),
    "Qwen3-VL": ("Qwen3VL", DECODER | SECTIONS | {"head_dim": 8}, DEEP, {}),
    "Qwen3.5-VL": ("Qwen3_5", DECODER | LINEAR, DEEP | {"deepstack_visual_indexes": []}, {}),
}
IMAGE = 98


def seeing(name, words=99, side=16, **changes):
    torch.manual_seed(0)
    prefix, text, vision, others = copy.deepcopy(SEEING[name])
    vision |= {"image_size": side} if "image_size" in vision else {}
    cls = getattr(transformers, f"{prefix}ForConditionalGeneration")
    config = cls.config_class(text_config=text | {"vocab_size": words}, vision_config=vision)
    for key, value in (
        {"image_token_id": IMAGE, "vision_start_token_id": 97} | others | changes
    ).items():
        setattr(config, key, value)
    model = cls(config).eval()
    for parameter in (each for each in model.parameters() if not each.any()):
        parameter.data.normal_(0, 0.3)
    return model
