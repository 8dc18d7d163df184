import onnx
import peft
import pytest
import torch

from tests.export.harness import assert_matches, eager
from tests.export.well_known import TEXT, text, tiny

pytestmark = pytest.mark.filterwarnings("ignore")


def adapted(name, targets, **settings):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **settings)
    return peft.get_peft_model(tiny(name), config)


def bert():
    return adapted("google-bert/bert-base-uncased", ["query"])


def gpt2_with_an_adapter_on_its_tied_head():
    return adapted("openai-community/gpt2", ["c_attn", "lm_head"], task_type="CAUSAL_LM")


@pytest.mark.parametrize(
    ("build", "merge"), [(bert, False), (bert, True), (gpt2_with_an_adapter_on_its_tied_head, True)]
)
def test_a_peft_model_exports_with_its_adapter_merged_or_not(apart, tmp_path, build, merge):
    model = build()
    ids, mask = text(model.config, 2, 8, padded=False).values()
    options = {"kwargs": {"attention_mask": mask}, "dynamic_axes": TEXT, "merge_lora": merge}
    outcome = apart.export(tmp_path, model, ids, **options)

    assert outcome.names("inputs") == ["input_ids", "attention_mask"]
    weights = [tensor.name for tensor in onnx.load(outcome.path()).graph.initializer]
    assert any("lora" in name for name in weights) != merge
    other = text(model.config, 3, 11, padded=True)
    assert_matches(outcome.open(), build(), **other)
    with (unadapted := build()).disable_adapter():
        assert not torch.allclose(eager(unadapted, **other)[0], eager(build(), **other)[0])
