"""What GPUs train with and a CPU cannot load: kernels of attention, apex and Transformer Engine."""

import sys
import types

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from offramp import CaptureError
from tests.export.apart import Apart
from tests.export.harness import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "use_cache": False}
IDS = torch.arange(1, 13).view(2, 6)


@pytest.fixture(scope="module")
def apart():
    jobs = Apart()
    yield jobs
    jobs.close()


def language_model(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings, initializer_range=0.5)
    return transformers.AutoModel.from_config(config, attn_implementation="eager")


@pytest.mark.parametrize(
    ("kind", "settings", "kernel", "plain"),
    [
        ("llama", {}, "flash_attention_2", "sdpa"),
        ("llama", {}, "flex_attention", "sdpa"),
        ("gemma2", {"attn_logit_softcapping": 0.5}, "flash_attention_3", "eager"),
    ],
)
def test_a_gpus_attention_is_replaced(apart, tmp_path, kind, settings, kernel, plain):
    model = nn.Sequential(language_model(kind, **settings))
    model[0].config._attn_implementation = kernel
    outcome = apart.export(tmp_path, model, IDS)

    assert model[0].config._attn_implementation == kernel
    assert outcome.details["replaced"] == {kernel: plain}
    assert_matches(outcome.open(), language_model(kind, **settings), IDS.flip(1))


def test_a_gpus_kernel_for_experts_is_replaced(apart, tmp_path):
    model = language_model("mixtral", num_local_experts=2)
    model.config._experts_implementation = "sonicmoe"
    outcome = apart.export(tmp_path, model, IDS)

    assert outcome.details["replaced"] == {"sonicmoe": "grouped_mm"}
    assert_matches(outcome.open(), language_model("mixtral", num_local_experts=2), IDS.flip(1))


def test_padded_positions_where_flash_attention_computes_nothing_are_no_mismatch(apart, tmp_path):
    def flash(module, query, key, value, attention_mask, scaling, **_):
        key, value = (each.repeat_interleave(2, 1) for each in (key, value))
        rows = torch.zeros_like(query)
        for row, real in enumerate(attention_mask.bool()):
            parts = (each[row][:, real] for each in (query, key, value))
            rows[row][:, real] = fault * functional.scaled_dot_product_attention(
                *parts, is_causal=True, scale=scaling
            )
        return rows.transpose(1, 2), None

    model, mask = language_model("llama"), torch.tensor([[1] * 6, [1, 1, 1, 0, 0, 0]])
    model.config._attn_implementation = "flash_attention_2"
    outcomes = []
    with pytest.MonkeyPatch.context() as patch:
        registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
        patch.setitem(registry._local_mapping, "flash_attention_2", flash)
        for fault in (1, 1.1):  # noqa: B007
            outcomes.append(apart.export_watched(tmp_path, model, lambda: model(IDS, mask)))

    assert (outcomes[0].code, outcomes[0].report.proof) == (None, "trainer")
    assert outcomes[1].code == "trainer_mismatch"


@pytest.fixture
def library(monkeypatch):
    """`library(module, name, **attributes)` makes a layer of an installed package's class."""

    def refuse(self, x):
        raise AssertionError("It needs CUDA.")

    def make(home, name, weights=("weight",), **attributes):
        for path in {home.partition(".")[0], home}:
            monkeypatch.setitem(sys.modules, path, module := types.ModuleType(path))
            module.__file__ = f"/opt/site-packages/{path}.py"
        cls = type(name, (nn.Module,), {"__module__": home, "forward": refuse})
        setattr(sys.modules[home], name, cls)
        layer = cls()
        vars(layer).update(attributes)
        for key in weights:
            layer.register_parameter(key, nn.Parameter(torch.randn(6)))
        return layer

    return make


SHAPED = {"normalized_shape": torch.Size([6]), "eps": 0.1, "elementwise_affine": True}


@pytest.mark.parametrize(
    ("name", "attributes", "plain"),
    [
        ("FusedLayerNorm", SHAPED, nn.LayerNorm),
        ("MixedFusedRMSNorm", SHAPED, nn.RMSNorm),
        ("FastLayerNorm", {"epsilon": 0.1}, nn.LayerNorm),
    ],
)
@pytest.mark.parametrize("is_derived", [False, True])
def test_apexs_norms_become_torchs(apart, library, tmp_path, name, attributes, plain, is_derived):
    expected = plain(6, eps=0.1)
    norm = library("apex.normalization", name, dict(expected.named_parameters()), **attributes)
    expected.load_state_dict(norm.state_dict())
    if is_derived:

        class Derived(type(norm)):
            def forward(self, x):
                return super().forward(x)

        norm.__class__ = Derived
    outcome = apart.export(tmp_path, nn.Sequential(norm), torch.randn(2, 6))

    assert outcome.details["replaced"] == {f"apex.{name}": plain.__name__}
    assert_matches(outcome.open(), expected, torch.randn(2, 6))


@pytest.mark.parametrize(
    ("home", "name", "words"),
    [
        ("transformer_engine.pytorch", "Linear", "body.0 is a Linear of Transformer Engine"),
        ("liger_kernel.transformers", "LigerDyT", "body.0 is a LigerDyT of Liger"),
    ],
)
def test_a_layer_that_needs_a_gpu_is_refused_by_name_if_it_is_used(
    apart, library, tmp_path, home, name, words
):
    class Net(nn.Module):
        def forward(self, x):
            return self.body(x)

    model, layer = Net(), library(home, name)
    model.body, model.teacher = nn.Sequential(nn.ReLU()), layer
    assert apart.export(tmp_path, model, torch.randn(2, 6)).code is None

    model.body = nn.Sequential(layer)
    with pytest.raises(CaptureError, match=words):
        apart.export(tmp_path, model, torch.randn(2, 6))
