"""Ten well-known models, as people hold them: tiny by default, and pretrained under `models`."""

import pytest
import torch
import transformers

from offramp.snapshot.weights.inventory import Inventory
from offramp.submit.watching import Samples, Watch
from tests.export.harness import assert_matches, export
from tests.export.well_known import MODELS, TIMM_MODEL, example_for, importing_timm, tiny

pytestmark = pytest.mark.filterwarnings("ignore")


def check(apart, folder, name, model, *, watched=False):
    architecture, example = MODELS[name], example_for(name, model)
    formats = ("onnx", "torchscript")
    if watched:
        outcome = apart.export_watched(folder, model, lambda: model(**example), formats=None)
        assert (outcome.report.failure, outcome.report.proof) == (None, "trainer")
    else:
        options = {"dynamic_axes": architecture.axes, "formats": formats}
        outcome = apart.export(folder, model, kwargs=example, **options)

    assert outcome.names("inputs") == list(example)
    assert not outcome.report.warnings
    other = architecture.inputs(model.config, 3, 13, padded=True)
    for format in formats:
        assert_matches(outcome.open(format), model.float(), **other, tolerance=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_config_exports_with_dynamic_batch_and_length(apart, tmp_path, name):
    check(apart, tmp_path, name, tiny(name))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai/whisper-tiny"])
def test_a_tiny_config_exports_through_watch_alone(apart, tmp_path, name):
    check(apart, tmp_path, name, tiny(name), watched=True)


@pytest.mark.models
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", MODELS)
def test_a_pretrained_model_exports_as_it_is_loaded(apart, tmp_path, name):
    model = getattr(transformers, MODELS[name].class_name).from_pretrained(name)
    check(apart, tmp_path, name, model, watched=True)


@pytest.fixture
def timm():
    with importing_timm() as module:
        yield module


def test_a_tiny_resnet_of_timms_kind_takes_any_image_size(tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    model = transformers.ResNetForImageClassification(config)
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    outcome = export(tmp_path, model, torch.randn(2, 3, 32, 32), dynamic_axes=axes)

    assert_matches(outcome.open(), model, torch.randn(3, 3, 40, 57))
    assert outcome.report.warnings == ()


@pytest.mark.models
def test_a_timm_model_exports_as_it_is_loaded(tmp_path, timm):
    model = timm.create_model(TIMM_MODEL, pretrained=True)
    samples = Samples("forward")
    with Watch(model.eval(), samples), torch.no_grad():
        model(torch.randn(2, 3, 224, 224))
    calls, _ = samples.for_snapshot(Inventory.of(model), None)
    outcome = export(tmp_path, model, recorded=calls, dynamic_axes="auto")

    assert outcome.report.proof == "trainer"
    assert_matches(outcome.open(), model, torch.randn(3, 3, 160, 193))
