"""The fused graph, wherever onnxruntime's attention is not the model's by itself."""

import functools
import json

import numpy
import onnx
import onnxruntime_genai as genai
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from offramp_export.formats import attempts
from tests.export.generate.models import DECODER, WINDOW, Served, exported, greedy, run, tiny

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]


@pytest.fixture(autouse=True)
def _a_tie(monkeypatch):
    monkeypatch.setattr(attempts, "latencies_ms", lambda _: (1, 1))


def eager(prefix, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{prefix}Config")(**DECODER, **WINDOW, head_dim=8, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


BUILDS = {
    "plain": lambda: tiny("Llama"),
    "capped": lambda: eager("Gemma2", attn_logit_softcapping=0.5),
    "sinks": lambda: eager("GptOss", num_local_experts=2, num_experts_per_tok=1),
}


@pytest.mark.parametrize("build", BUILDS.values(), ids=list(BUILDS))
def test_any_mask_gives_pytorchs_logits_and_genai_fills_the_cache_in_place(tmp_path, build):
    outcome, model = exported(tmp_path, build()), build()
    folder = outcome.workspace.output
    assert outcome.entry("onnx-generate")["route"] == "fused", outcome.entry("onnx-generate")

    ids = torch.randint(3, 99, (3, 12))
    mask = torch.tensor([[1] * 12, [0] * 5 + [1] * 7, [1, 1, 0, 0] * 3])
    places, decoder, pieces = (mask.cumsum(1) - 1).clamp(min=0), Served(folder, 3), []
    for start, end in ((0, 7), (7, 8), (8, 12)):
        step = {"input_ids": ids[:, start:end], "position_ids": places[:, start:end]}
        decoder.feed |= {
            k: t.numpy() for k, t in (step | {"attention_mask": mask[:, :end]}).items()
        }
        outputs = run(decoder._decoder, decoder.feed)
        decoder.feed |= {k.replace("present", "past_key_values"): t for k, t in outputs.items()}
        pieces.append(torch.tensor(outputs["logits"]))
    expected = model(ids, attention_mask=mask, position_ids=places).logits
    is_text = mask.bool()
    torch.testing.assert_close(torch.cat(pieces, 1)[is_text], expected[is_text], atol=1e-4, rtol=0)

    config = json.loads((folder / "genai_config.json").read_text())
    assert config["search"]["past_present_share_buffer"]
    settings = genai.GeneratorParams(served := genai.Model(str(folder)))
    settings.set_search_options(batch_size=2, max_length=40, do_sample=False)
    generator = genai.Generator(served, settings)
    generator.append_tokens(numpy.array([[5, 6, 7, 8], [9, 10, 0, 0]]))  # It pads on the right.
    for _ in range(8):
        generator.generate_next_token()
    for row, prompt in enumerate(([5, 6, 7, 8], [9, 10])):
        # A window counts that padding among its positions.
        (wanted,) = greedy(model, torch.tensor([prompt]), 3 if row else 8)
        wanted = wanted[: [*wanted, 2].index(2)]
        assert generator.get_sequence(row)[4:].tolist()[: len(wanted)] == wanted


@pytest.mark.parametrize(("changes", "options"), [({}, {"opset": 20}), ({"head_dim": 4}, {})])
def test_a_named_opset_or_an_odd_head_gives_standard_operators(tmp_path, changes, options):
    outcome = exported(tmp_path, tiny("Llama", num_hidden_layers=1, **changes), **options)
    folder = outcome.workspace.output

    assert outcome.entry("onnx-generate")["rejected_routes"] == []
    onnx.checker.check_model(graph := onnx.load(folder / "onnx/model.onnx"))
    assert {node.domain for node in graph.graph.node} == {""}
    config = json.loads((folder / "genai_config.json").read_text())
    assert not config["search"]["past_present_share_buffer"]


def test_the_plain_graph_is_published_if_it_is_faster_and_the_run_keeps_it(tmp_path, monkeypatch):
    races = iter([(9, 9), (4, 9)])
    monkeypatch.setattr(attempts, "latencies_ms", lambda _: next(races))
    exported(tmp_path, tiny("Llama", num_hidden_layers=1), opset=18)  # Runs a process's imports.
    first = exported(tmp_path, tiny("Llama", num_hidden_layers=1))
    second = exported(tmp_path, tiny("Llama", seed=1, num_hidden_layers=1), after=first)

    assert second.report.graph_reused
    for each in (first, second):
        assert each.entry("onnx-generate")["route"] == "dynamo"
        assert (
            b"GroupQueryAttention" not in (each.workspace.output / "onnx/model.onnx").read_bytes()
        )


def test_attention_of_the_users_own_is_kept_as_it_is(tmp_path, monkeypatch):
    standard = modeling_llama.eager_attention_forward

    @functools.wraps(standard)
    def clamped(module, query, *others, **settings):
        return standard(module, query.clamp(-1000, 1000), *others, **settings)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", clamped)
    (model := tiny("Llama", num_hidden_layers=1)).set_attn_implementation("eager")
    assert exported(tmp_path, model).entry("onnx-generate")["route"] == "dynamo"
