"""Named architectures, through `run` and a real snapshot folder."""

from collections import OrderedDict
from subprocess import getoutput  # noqa: F401  (a factory that must be out of reach)

import msgspec
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from offramp.snapshot.format import tree
from offramp.snapshot.format.description import (
    DESCRIPTION,
    EXTRAS,
    FORMAT_VERSION,
    WEIGHTS,
    Description,
    Factory,
    Transformers,
)
from offramp_export.workspace import JobConfig, Report
from offramp_service import entry
from tests.export.harness import Outcome, assert_matches, new_workspace, options_for
from tests.export.well_known import tiny

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.arange(10).reshape(2, 5)
GPT2 = "openai-community/gpt2"


class Tied(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.model, self.head = nn.Embedding(10, width), nn.Linear(width, 10)
        self.head.weight = self.model.weight

    def forward(self, tokens):
        return self.head(self.model(tokens))


def wrapped():
    return nn.Sequential(OrderedDict(model=Tied()))


def run(folder, architecture, weights, allowed=(f"{__name__}:*",), versions=None):
    workspace = new_workspace(folder)
    save_file(
        {key: tensor.clone() for key, tensor in weights.items()}, workspace.snapshot / WEIGHTS
    )
    save_file({"tokens": TOKENS}, workspace.snapshot / EXTRAS)
    description = Description(
        format=FORMAT_VERSION,
        architecture=architecture,
        options=options_for(formats=("torchscript",)),
        inputs=tree.encode({"args": [TOKENS]}, "", lambda tensor, path: "tokens"),
        versions=versions or {},
    )
    (workspace.snapshot / DESCRIPTION).write_bytes(description.encode())
    workspace.config.write_bytes(msgspec.json.encode(JobConfig(allowed)))
    entry.run(workspace)
    return Outcome(workspace, msgspec.json.decode(workspace.report.read_bytes(), type=Report))


def named(model, class_name=None, **changes):
    return Transformers(class_name or type(model).__name__, model.config.to_diff_dict() | changes)


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "model.", "module._orig_mod.model."]
)
def test_a_factory_takes_prefixed_weights_that_leave_out_a_tied_key(tmp_path, prefix):
    model = Tied(width=3).double()
    weights = {prefix + key: tensor for key, tensor in model.named_parameters()}
    outcome = run(tmp_path, Factory(f"{__name__}:Tied", {"width": 3}), weights)

    assert_matches(outcome.open("torchscript"), model, TOKENS)


def test_a_models_own_prefix_is_put_back(tmp_path):
    model = Tied()
    outcome = run(tmp_path, Factory(f"{__name__}:wrapped"), model.state_dict())

    assert_matches(outcome.open("torchscript"), model, TOKENS)


@pytest.mark.parametrize(
    ("factory", "code", "mention"),
    [
        (Factory("torch.nn:Identity"), "factory_not_allowed", "OFFRAMP_ALLOWED_FACTORIES"),
        (
            Factory(f"{__name__}:getoutput", {"cmd": "true"}),
            "factory_not_allowed",
            "another package",
        ),
        (Factory(f"{__name__}:nn.Identity"), "bad_architecture", "package.module:function"),
        (Factory(f"{__name__}:Absent"), "bad_architecture", "Absent"),
        (Factory(f"{__name__}:Tied", {"depth": 1}), "bad_architecture", "depth"),
        (Factory(f"{__name__}:Tied", {"width": 5}), "weights_mismatch", "[10, 4]"),
    ],
)
def test_a_factory_that_is_not_allowed_or_does_not_fit_is_named(tmp_path, factory, code, mention):
    outcome = run(tmp_path, factory, Tied().state_dict())

    assert (outcome.code, outcome.report.stage) == (code, "rebuild")
    assert mention in outcome.message


def test_missing_and_surplus_keys_are_named_with_another_torch_version(tmp_path):
    weights = {"model.weight": torch.ones(10, 4), "head.offset": torch.ones(10)}
    outcome = run(tmp_path, Factory(f"{__name__}:Tied"), weights, versions={"torch": "2.6.0"})

    assert "lack 'head.bias'; the model has no 'head.offset'" in outcome.message
    assert "trainer has torch 2.6.0" in outcome.message


@pytest.mark.parametrize(
    ("class_name", "prefix", "dtype"),
    [(None, "module.model.", torch.float32), ("AutoModelForCausalLM", "", torch.float64)],
)
def test_a_transformers_config_builds_the_librarys_class(tmp_path, class_name, prefix, dtype):
    model = tiny(GPT2).to(dtype)
    weights = {prefix + key: tensor for key, tensor in model.named_parameters()}
    pointers = {"auto_map": {"AutoModelForCausalLM": "elsewhere.Model"}, "trust_remote_code": True}
    outcome = run(tmp_path, named(model, class_name, **pointers), weights)

    assert_matches(outcome.open("torchscript"), model, TOKENS)
    assert not outcome.report.warnings


@pytest.mark.parametrize(
    ("changes", "code", "mention"),
    [
        ({"class_name": "pipeline"}, "bad_architecture", "not a model class"),
        ({"class_name": "TimmWrapperModel"}, "bad_architecture", "not a model class"),
        ({"attn_implementation": "some/kernel"}, "bad_architecture", "outside"),
        ({"text_config": {"_attn_implementation_internal": "a/b"}}, "bad_architecture", "outside"),
        ({"quantization_config": {"quant_method": "awq"}}, "bad_architecture", "outside"),
        ({"n_layer": "two"}, "bad_architecture", "n_layer"),
        ({"n_layer": 2}, "weights_mismatch", "lack 'transformer.h.1."),
        ({"n_embd": 8}, "weights_mismatch", "shape"),
    ],
)
def test_a_config_that_selects_other_code_or_does_not_fit_is_refused(
    tmp_path, changes, code, mention
):
    model = tiny(GPT2)
    outcome = run(tmp_path, named(model, **changes), model.state_dict())

    assert outcome.code == code, outcome.report.failure
    assert mention in outcome.message


def test_another_tasks_head_is_tolerated_and_a_surplus_layer_is_not(tmp_path):
    model = tiny(GPT2)
    weights = model.state_dict()

    outcome = run(tmp_path, named(model), weights | {"score.weight": torch.ones(2, 16)})
    assert (outcome.code, len(outcome.report.warnings)) == (None, 1)

    outcome = run(tmp_path, named(model), weights | {"transformer.h.1.ln_1.bias": torch.ones(16)})
    assert outcome.code == "weights_mismatch"
