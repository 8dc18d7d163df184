"""A folder that generates is compared with the trainer's own calls, as any other format is."""

import json

import peft
import pytest
import torch

from offramp.snapshot import prompts
from offramp_export.formats.generate import pictures, steps
from tests.export.generate.models import exported, greedy, prompt, seeing, served, tiny
from tests.export.harness import recorded_calls

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

ONLY = {"formats": ["onnx-generate"]}


def batch(rows, length, *, left=False):
    mask = (torch.arange(length) < torch.arange(length, length - rows, -1)[:, None]).long()
    ids = torch.randint(3, 99, (rows, length))
    return {"input_ids": ids, "attention_mask": mask.flip(1) if left else mask, "labels": ids}


@pytest.mark.parametrize("name", ["GPT-2", "T5"])
def test_padded_batches_with_labels_are_replayed(apart, tmp_path, name):
    model, batches = tiny(name), [batch(3, 7), batch(2, 5, left=True)]
    outcome = apart.export_watched(tmp_path, model, lambda: [model(**b) for b in batches], **ONLY)
    assert (outcome.report.failure, outcome.report.warnings) == (None, ())
    assert [(c.outcome, c.against) for c in outcome.report.manifest.calls] == [
        ("matched", "trainer")
    ] * 2
    assert outcome.entry("onnx-generate")["proof"] == "trainer"


@pytest.mark.parametrize("name", ["Llama", "Whisper"])
def test_a_model_in_bfloat16_with_no_example_is_proved_on_a_made_up_one(apart, tmp_path, name):
    outcome = apart.export_once_run(tmp_path, tiny(name).bfloat16(), **ONLY)
    assert (outcome.report.failure, outcome.report.proof) == (None, "trainer")
    assert max(outcome.details["trainer_outputs"].values()) < 1e-4


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Mistral", peft.PromptTuningConfig),
        ("GPT-2", peft.PromptEncoderConfig),
        ("BART", peft.PrefixTuningConfig),
    ],
)
def test_a_learned_prompt_is_in_the_folder_and_follows_training(apart, tmp_path, name, config):
    task, first = "SEQ_2_SEQ_LM" if name == "BART" else "CAUSAL_LM", None
    model, given = peft.get_peft_model(tiny(name), config(task, num_virtual_tokens=3)), batch(2, 5)
    for _ in range(2):
        model.prompt_encoder["default"].embedding.weight.data.normal_()
        outcome = apart.export_watched(tmp_path, model, lambda: model(**given), after=first, **ONLY)
        assert (outcome.report.failure, outcome.report.proof) == (None, "trainer")
        assert outcome.report.graph_reused == (first is not None)
        ids, first = prompt(model), outcome
        assert served(outcome.workspace.output, ids, 6) == greedy(model, ids, 6)


@pytest.mark.parametrize("name", ["Gemma3", "Qwen2.5-VL"])
def test_a_model_that_reads_pictures_is_replayed_through_all_its_graphs(apart, tmp_path, name):
    model = seeing(name)
    with torch.no_grad():
        calls = [prompts.with_pictures(model, counts, first=2) for counts in ([1, 2], [1])]
    outcome = apart.export_watched(tmp_path, model, lambda: [model(**c) for c in calls], **ONLY)

    assert (outcome.report.failure, outcome.report.warnings) == (None, ())
    assert [call.against for call in outcome.report.manifest.calls] == ["trainer"] * 2
    stems = ("embed_tokens", "vision_encoder", "embedding", "decoder_model_merged")
    assert list(outcome.entry("onnx-generate")["graphs"]) == [f"onnx/{s}.onnx" for s in stems]


def test_pictures_that_attend_only_backwards_are_caught(tmp_path, monkeypatch):
    def decode(step, given, token_type_ids, **tokens):
        return steps.Decoder.decode(step, given, **tokens)

    monkeypatch.setattr(pictures.EmbeddedDecoder, "decode", decode, raising=False)
    outcome = exported(tmp_path, seeing("Gemma3"))

    assert (outcome.code, "With 1 of its pictures" in outcome.message) == ("mismatch", True)


def test_an_input_that_the_folder_lacks_is_refused_by_name(tmp_path):
    model, given = tiny("GPT-2"), {"token_type_ids": torch.randint(2, (2, 5))}
    recorded = recorded_calls(model, [((torch.randint(99, (2, 5)),), given)])
    outcome = exported(tmp_path, model, recorded=recorded, dynamic_axes="auto")
    assert (outcome.code, "takes no 'token_type_ids'" in outcome.message) == ("mismatch", True)


def test_what_a_wrapper_does_around_the_model_is_not_lost(tmp_path):
    model = peft.get_peft_model(tiny("GPT-2"), peft.IA3Config("CAUSAL_LM", init_ia3_weights=False))
    given = prompt(model.eval())
    assert served(exported(tmp_path, model).workspace.output, given, 4) == greedy(model, given, 4)

    def ban(module, inputs, output):
        output.logits = output.logits - 9 * (torch.arange(99) == 7)

    model.register_forward_hook(ban)
    assert exported(tmp_path, model).code == "mismatch"


def test_prepare_leaves_the_cache_on_in_the_config_and_its_own_changes_there(apart, tmp_path):
    def prepare(model):
        model.config.eos_token_id = 5

    model, given = tiny("Llama"), batch(2, 5)
    outcome = apart.export_watched(tmp_path, model, lambda: model(**given), prepare=prepare, **ONLY)
    assert (outcome.report.failure, outcome.report.proof) == (None, "trainer")
    config = json.loads((outcome.workspace.output / "config.json").read_text())
    assert (config["use_cache"], config["eos_token_id"]) == (True, 5)
