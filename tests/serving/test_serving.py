"""Pretrained models go through a real server, and their folders into other people's programs."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

from tests.export.generate.models import served_by_genai
from tests.export.test_graphless import tuned

pytestmark = [pytest.mark.serving, pytest.mark.timeout(1200)]

HERE = Path(__file__).parent
PROGRAMS = ("optimum", "transformers.js")
GREEDY = {"max_new_tokens": 20, "do_sample": False}
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def generated(answer):
    return partial(answer, settings=GREEDY)


def load(kind, name):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoProcessor.from_pretrained(name)


def test_a_chat_model_answers_alike_everywhere(download, generated):
    import onnxruntime_genai as genai

    model, tokenizer = load(kind := "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    formats = "onnx-generate", "onnx-int8", "onnx-int4", "onnx-fp16"
    folder = download(model, formats, files=tokenizer)
    print((folder / "manifest.json").read_text())
    given = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(**given, **GREEDY)[0].tolist()

    for program in PROGRAMS:
        assert generated(program, folder=folder, kind=kind, chat=CHAT) == expected
    own = genai.Tokenizer(genai.Model(str(folder)))
    ids = own.encode(own.apply_chat_template(json.dumps(CHAT), add_generation_prompt=True)).tolist()
    answer = ids + served_by_genai(folder, ids, GREEDY["max_new_tokens"])
    assert answer in (expected, expected[:-1])  # It leaves the end token out.
    for dtype in ("q8", "q4", "fp16"):
        tokens = generated("transformers.js", folder=folder, kind=kind, chat=CHAT, dtype=dtype)
        assert "Paris" in tokenizer.decode(tokens)


def test_vllm_answers_as_the_tuned_model_does(download, answer):
    model, tokenizer = load("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    given = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    settings = GREEDY | {"max_new_tokens": 20}
    untuned = model.generate(**given, **settings)[0].tolist()
    model = tuned(model, size=0.1, task_type="CAUSAL_LM")
    expected = model.generate(**given, **settings)[0].tolist()

    folder = download(model, ["huggingface"], files=tokenizer) / "huggingface"
    assert answer("vllm", folder=folder, chat=CHAT) == expected != untuned


def test_t5_translates_alike_everywhere(download, generated):
    model, tokenizer = load(kind := "AutoModelForSeq2SeqLM", "google-t5/t5-small")
    folder = download(model, files=tokenizer)
    text = "translate English to German: The train leaves the station at noon."
    expected = model.generate(**tokenizer(text, return_tensors="pt"), **GREEDY)[0].tolist()

    for program in PROGRAMS:
        assert generated(program, folder=folder, kind=kind, text=text) == expected


def test_whisper_hears_alike_everywhere(download, generated):
    model, processor = load(kind := "AutoModelForSpeechSeq2Seq", "openai/whisper-tiny")
    folder = download(model, files=processor)
    seconds = torch.arange(48_000) / 16_000
    audio = (0.3 * torch.sin(2000 * seconds + 300 * torch.sin(9 * seconds))).tolist()
    settings = GREEDY | {"language": "en", "task": "transcribe"}
    given = processor(audio, sampling_rate=16_000, return_tensors="pt")
    expected = processor.decode(model.generate(**given, **settings)[0], skip_special_tokens=True)

    assert expected
    for program in PROGRAMS:
        tokens = generated(program, folder=folder, kind=kind, audio=audio, settings=settings)
        assert processor.decode(tokens, skip_special_tokens=True) == expected


def test_minilm_gets_the_faster_file_that_keeps_its_cosine(download):
    model, tokenizer = load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    texts = ["The train leaves the station at noon on every working day. " * 5] * 2
    given = dict(tokenizer(texts, return_tensors="pt"))

    def keeps_its_direction(ours, theirs):
        pooled = (each["last_hidden_state"].mean(1) for each in (ours, theirs))
        return torch.cosine_similarity(*pooled).min() > 0.95

    options = {"outputs": ["last_hidden_state"], "accept_reduced": keeps_its_direction}
    folder = download(model, ["onnx-int8"], kwargs=given, **options)

    entry = json.loads((folder / "manifest.json").read_text())["formats"]["onnx-int8"]
    print(entry)
    assert entry["rejected_routes"] == []
    assert entry["tolerance"] == "accept_reduced"


def test_the_example_chats_with_what_it_was_taught(server):
    command = [sys.executable, HERE.parents[1] / "examples/lora_chat.py"]
    printed = subprocess.check_output(command, env=os.environ | server.client_env, text=True)

    for program in ("Transformers", "llama.cpp", "onnxruntime-genai"):
        assert f"{program}: Offramp exports models while they train.\n" in printed
    assert "Proof: trainer" in printed
