"""A folder that generates is compared with the trainer's own calls, as any other format is."""

import json

import peft
import pytest
import torch
import transformers

from tests.export.generate.models import DECODER, exported, greedy, prompt, served, tiny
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
    ("config", "words"),
    [
        (peft.PromptTuningConfig, "prompt tuning"),
        (peft.PrefixTuningConfig, "prefix tuning"),
        (peft.PromptEncoderConfig, "p tuning"),
    ],
)
def test_a_learned_prompt_is_refused_by_name(tmp_path, config, words):
    model = peft.get_peft_model(tiny("GPT-2"), config("CAUSAL_LM", num_virtual_tokens=3))
    outcome = exported(tmp_path, model)
    assert (outcome.code, words in outcome.message) == ("bad_options", True)


def test_a_model_that_takes_images_is_refused_though_its_calls_have_none(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **vision, num_attention_heads=2, image_size=8, patch_size=4
        ),
        text_config=transformers.LlamaConfig(**DECODER),
    )
    outcome = exported(tmp_path, transformers.LlavaForConditionalGeneration(config))
    assert (outcome.code, "pixel_values" in outcome.message) == ("bad_options", True)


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
