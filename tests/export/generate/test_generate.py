import json

import peft
import pytest
import torch
import transformers

from offramp.snapshot.prompts import made_up_call
from offramp_export.formats.generate import steps
from tests.export.cases.case import Head
from tests.export.generate.models import (
    MODELS,
    TOKENS,
    exported,
    greedy,
    prompt,
    served,
    served_by_genai,
    tiny,
)

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

LAYER = {"num_hidden_layers": 1}


def assert_generates(outcome, model):
    assert (outcome.report.failure, outcome.report.warnings) == (None, ())
    given, folder = prompt(model), outcome.workspace.output
    expected = greedy(model, given, 12)
    assert served(folder, given, 12) == expected
    if not (model.config.is_encoder_decoder or model.config.model_type == "mamba"):
        tokens = served_by_genai(folder, given[0].tolist(), 12)
        assert tokens == expected[0][: len(tokens)]
        assert len(tokens) == 12 or TOKENS["eos_token_id"] in expected[0][: len(tokens) + 1]


@pytest.fixture(scope="session")
def _after_an_export(tmp_path_factory):
    """The first one leaves traces in the libraries. On a worker, every job starts from the same."""
    exported(tmp_path_factory.mktemp("first"), tiny("Llama", **LAYER))


@pytest.mark.usefixtures("_after_an_export")
@pytest.mark.parametrize("name", MODELS)
def test_a_folder_gives_pytorchs_tokens_and_the_next_step_reuses_its_graphs(tmp_path, name):
    tiny(name)(**made_up_call(tiny(name)))  # A process's first call runs imports besides.
    first = exported(tmp_path, tiny(name))
    assert_generates(first, tiny(name))
    config = json.loads((first.workspace.output / "config.json").read_text())
    assert config["architectures"] == [MODELS[name][0]]
    assert config.get("decoder", config)["use_cache"]

    # No gradient reaches the pooler of TrOCR's encoder.
    later, unused = tiny(name, seed=1), tiny(name).state_dict().items()
    later.load_state_dict({key: each for key, each in unused if ".pooler." in key}, strict=False)
    second = exported(tmp_path, later, after=first)
    assert_generates(second, tiny(name, seed=1))
    assert (first.report.graph_reused, second.report.graph_reused) == (False, True)


def test_a_window_that_changes_between_steps_is_converted_anew(tmp_path):
    first = exported(tmp_path, tiny("Mistral", **LAYER, sliding_window=700))
    second = exported(tmp_path, tiny("Mistral", **LAYER, sliding_window=9), after=first)

    assert not second.report.graph_reused
    assert_generates(second, tiny("Mistral", **LAYER, sliding_window=9))


def test_lora_is_merged_and_bfloat16_is_widened(tmp_path):
    def adapted():
        config = peft.LoraConfig("CAUSAL_LM", r=2, init_lora_weights=False)
        return peft.get_peft_model(tiny("Llama", **LAYER), config).bfloat16().eval()

    outcome = exported(tmp_path, adapted())

    assert b"lora" not in (outcome.workspace.output / "onnx/model.onnx").read_bytes()
    assert_generates(outcome, adapted().float())


def positions_that_restart(given):
    return {"position_ids": given["position_ids"] - given["position_ids"][:, :1]}


def keys_for_values(given):
    return {"past_key_values.0.value": given["past_key_values.0.key"]}


def padding_that_counts(given):
    return {"attention_mask": torch.ones_like(given["attention_mask"])}


def positions_that_end_at_512(given):
    return {"position_ids": given["position_ids"].clamp(max=511)}


@pytest.mark.parametrize(
    ("fault", "trial"),
    [
        (positions_that_restart, "a prompt of one token"),
        (keys_for_values, "a prompt of one token"),
        (padding_that_counts, "a padded batch"),
        (positions_that_end_at_512, "a past of 608 positions"),
    ],
)
def test_a_wrong_cache_or_position_is_caught(tmp_path, monkeypatch, fault, trial):
    compute = steps.Decoder.compute
    monkeypatch.setattr(steps.Decoder, "compute", lambda s, given: compute(s, given | fault(given)))
    outcome = exported(tmp_path, tiny("Llama", **LAYER))

    assert (outcome.code, outcome.report.artifacts) == ("mismatch", ())
    assert f"With {trial}" in outcome.message


def rwkv():
    return transformers.RwkvForCausalLM(transformers.RwkvConfig(hidden_size=8, num_hidden_layers=2))


def dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    return tiny("Llama", **LAYER, rope_parameters=rope)


@pytest.mark.parametrize(
    ("build", "code", "cause"),
    [
        (rwkv, "unsupported_cache", "RwkvForCausalLM keeps"),
        (dynamic_rope, "value_dependent_branch", "dynamic RoPE"),
        (lambda: tiny("Llama").model, "bad_options", "this is a LlamaModel"),
        (Head, "bad_options", "this is a Head"),
    ],
)
def test_what_cannot_generate_this_way_is_refused_by_name(tmp_path, build, code, cause):
    outcome = exported(tmp_path, build())

    assert outcome.code == code, outcome.message
    assert cause in outcome.message


@pytest.mark.parametrize(
    ("name", "stems"), [("Llama", ["model"]), ("BART", ["encoder_model", "decoder_model_merged"])]
)
def test_the_variants_have_the_names_that_transformers_js_looks_for(tmp_path, name, stems):
    spread = {"initializer_range" if name == "Llama" else "init_std": 0.05}
    outcome = exported(tmp_path, tiny(name, **spread), "onnx-int8", "onnx-fp16", "onnx-int4")

    graphs = {each for each in outcome.report.artifacts if each.endswith(".onnx")}
    ends = ("", "_fp16", "_quantized", "_q4")
    assert graphs == {f"onnx/{s}{end}.onnx" for s in stems for end in ends}, outcome.report.failure
    assert 0 < outcome.entry("onnx-generate-int8")["relative_error"] < 0.1
    half, four = (outcome.entry(f"onnx-generate-{n}")["kl_divergence"] for n in ("fp16", "int4"))
    assert 100 * half < four < 0.01
    given = prompt(model := tiny(name, **spread))
    assert served(outcome.workspace.output, given, 3, "_fp16") == greedy(model, given, 3)
