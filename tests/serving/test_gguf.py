"""GGUF files from a real server, in llama.cpp."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from offramp_export.manifest import decode
from offramp_export.reference.language import Closeness
from offramp_service.web.loading import loading_lines
from tests.export.generate.models import tiny
from tests.export.harness import export, recorded_calls
from tests.export.test_graphless import tuned

pytestmark = [pytest.mark.serving, pytest.mark.timeout(1200)]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
FILES = {"gguf": "model.gguf", "gguf-q8": "model.q8.gguf", "gguf-q4": "model.q4.gguf"}


def test_each_file_answers_through_its_own_template(download):
    from llama_cpp import Llama

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    folder = download(model, list(FILES), files=tokenizer)

    manifest = json.loads((folder / "manifest.json").read_text())
    entries = [manifest["formats"][name] for name in FILES]
    print(entries)
    assert [each["kl_divergence"] for each in entries] == sorted(
        e["kl_divergence"] for e in entries
    )
    assert (manifest["proof"], (folder / "huggingface").exists()) == ("trainer", False)
    for file in FILES.values():
        served = Llama(str(folder / file), verbose=False)
        answer = served.create_chat_completion(CHAT, max_tokens=30, temperature=0)["choices"][0]
        assert "Paris" in answer["message"]["content"]


@pytest.fixture
def small(tmp_path):
    """`small(model, ...)` exports it with a real tokenizer, which the converter must know."""

    def small(model, formats=("gguf",), added=(), **options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        tokenizer.add_tokens(list(added))
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        return export(tmp_path, model, formats=formats, files=tmp_path / "tokenizer", **options)

    return small


def llama(**changes):
    return tiny("Llama", **{"vocab_size": 49_160, "initializer_range": 0.1} | changes)


def test_an_adapter_with_added_tokens_repeats_a_padded_batch(small):
    model, ids = tuned(llama()), torch.randint(49_150, 49_154, (2, 9))
    mask = torch.tensor([[1] * 9, [0] * 4 + [1] * 5])
    recorded = recorded_calls(model, [((), {"input_ids": ids, "attention_mask": mask})])
    outcome = small(model, added=["<tool>", "</tool>"], recorded=recorded)
    assert outcome.entry("gguf")["proof"] == "trainer"


@pytest.mark.parametrize(
    ("changes", "options", "code", "cause"),
    [
        ({"hidden_act": "relu"}, {}, "mismatch", "In llama.cpp, model.gguf does not repeat"),
        ({"eos_token_id": [2, 700]}, {}, "tokens_differ", "stops at the tokens [700]"),
        ({"initializer_range": 1.0}, {"formats": ("gguf-q4",)}, "precision_lost", "KL divergence"),
    ],
)
def test_a_file_that_llama_cpp_would_run_otherwise_is_refused(small, changes, options, code, cause):
    outcome = small(llama(**changes), **options)
    assert (outcome.code, cause in outcome.message) == (code, True), outcome.message


def test_four_bits_are_calibrated_on_the_recorded_calls(tmp_path):
    from offramp_export.runtimes.llama_cpp import logits

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.save_pretrained(files := tmp_path / "tokenizer")
    texts = [
        tokenizer((Path(__file__).parents[2] / "docs" / "reference" / page).read_text()).input_ids[
            :256
        ]
        for page in ("architecture.md", "storage.md")
    ]
    seen, unseen = ({"input_ids": torch.tensor([each])} for each in texts)
    divergences = []
    for calls in ([], [((), seen)]):
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        with torch.no_grad():
            expected = model(**unseen).logits[0]
        recorded = recorded_calls(model, calls) if calls else ()
        outcome = export(tmp_path, model, formats=("gguf-q4",), files=files, recorded=recorded)
        (found,) = logits(outcome.workspace.output / FILES["gguf-q4"], texts[1:])
        divergences.append(Closeness.of([(expected, found)]).kl_divergence)
    print(divergences)
    assert divergences[1] < 0.9 * divergences[0]


def test_the_pages_lines_load_it(exporter, server, tmp_path, monkeypatch, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    status = (
        job := exporter.submit(llama(vocab_size=len(tokenizer)), formats=["gguf"], files=tokenizer)
    ).wait()
    lines = loading_lines(status, decode(job.read("manifest.json"), job.id), server.address)
    monkeypatch.setenv("OFFRAMP_TOKEN", server.token)
    monkeypatch.chdir(tmp_path)
    exec(lines["gguf"], {})
    assert capsys.readouterr().out.strip()
