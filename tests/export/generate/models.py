"""Tiny models that generate, and a decoding loop written against the documented names alone."""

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
    "T5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, **TOKENS}
        | {"decoder_start_token_id": 1},
    ),
    "BART": ("BartForConditionalGeneration", BOTH | {"forced_eos_token_id": None}),
    "Whisper": ("WhisperForConditionalGeneration", BOTH | {"max_source_positions": 10}),
}


def tiny(name, seed=0, **changes):
    torch.manual_seed(seed)
    class_name, settings = MODELS[name]
    cls = getattr(transformers, class_name)
    return cls(cls.config_class(**settings | changes)).eval()


def exported(folder, model, *variants, **options):
    return export(folder, model, formats=("onnx-generate", *variants), **options)


def prompt(model, length=5):
    if model.main_input_name == "input_features":
        return torch.randn(2, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return torch.randint(3, 99, (2, length))


def greedy(model, given, count):
    """PyTorch's tokens, each from a whole pass without a cache."""
    has_encoder = model.config.is_encoder_decoder
    ids = torch.ones(len(given), 1, dtype=torch.long) if has_encoder else given
    with torch.no_grad():
        for _ in range(count):
            output = model(given, decoder_input_ids=ids) if has_encoder else model(ids)
            ids = torch.cat([ids, output.logits[:, -1:].argmax(-1)], 1)
    return ids[:, -count:].tolist()


def served(folder, given, count, suffix=""):
    def run(session, feed):
        outputs = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
        return dict(zip((each.name for each in session.get_outputs()), outputs, strict=True))

    def opened(stem):
        return onnxruntime.InferenceSession(folder / "onnx" / f"{stem}{suffix}.onnx")

    ids, feed, chosen, past = given.numpy(), {}, [], 0
    if (folder / "onnx/encoder_model.onnx").exists():
        mask = numpy.ones(ids.shape[:2], numpy.int64)
        source = {"input_ids": ids, "input_features": ids, "attention_mask": mask}
        hidden = run(opened("encoder_model"), source)["last_hidden_state"]
        feed = {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}
        ids = mask[:, :1]
    decoder = opened("decoder_model_merged" if feed else "model")
    for each in decoder.get_inputs():
        if each.name.startswith("past_key_values."):
            feed[each.name] = numpy.zeros((len(ids), each.shape[1], 0, each.shape[3]), "float32")
    for _ in range(count):
        mask = numpy.ones((len(ids), past + ids.shape[1]), numpy.int64)
        feed |= {"input_ids": ids, "attention_mask": mask}
        outputs = run(decoder, feed | {"position_ids": mask.cumsum(1)[:, past:] - 1})
        feed |= {name.replace("present", "past_key_values"): t for name, t in outputs.items()}
        ids, past = outputs["logits"][:, -1:].argmax(-1), mask.shape[1]
        chosen.append(ids)
    return numpy.concatenate(chosen, 1).tolist()


def served_by_genai(folder, ids, count):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(ids)
    while not generator.is_done() and len(generator.get_sequence(0)) < len(ids) + count:
        generator.generate_next_token()
    return generator.get_sequence(0)[len(ids) :].tolist()
