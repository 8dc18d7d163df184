"""Past what one ONNX file holds, graphs point at `weights.safetensors`. Here that is 1 MB."""

import shutil

import msgspec
import onnx
import onnxruntime
import peft
import pytest
import torch
from torch import nn

from offramp.snapshot.format.description import WEIGHTS
from offramp.snapshot.format.inputs import Inputs
from offramp_export import job
from offramp_export.formats.onnx import convert, graph
from offramp_export.formats.onnx.stored import StoredWeights
from offramp_export.internals.widened import Widened, as_held
from offramp_export.model import tensors
from offramp_export.workspace import Report
from tests.export.generate.models import greedy, prompt, served, served_by_genai, tiny
from tests.export.harness import Outcome, eager, new_workspace, options_for
from tests.snapshots import save

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

X = torch.randn(3, 600)


@pytest.fixture(autouse=True)
def _small_limit(monkeypatch):
    for module in (graph, tensors):
        monkeypatch.setattr(module, "PROTOBUF_LIMIT", 2**20)


def published(folder, model, *args, after=None, **options):
    """The outcome, and a folder with its files as a download has them."""
    workspace = new_workspace(folder, after)
    save(workspace.snapshot, model, Inputs(args, {}), options_for(**options))
    workspace.config.write_text("{}")
    job.run(workspace)
    report = msgspec.json.decode(workspace.report.read_bytes(), type=Report)
    assert report.failure is None, report.failure
    sources = {name: workspace.output / name for name in report.artifacts}
    sources |= dict.fromkeys((WEIGHTS, *report.weights_as), workspace.snapshot / WEIGHTS)
    for name, source in sources.items():
        (target := workspace.root / "published" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    return Outcome(workspace, report), workspace.root / "published"


def layers(dtype, seed=0):
    torch.manual_seed(seed)
    parts = nn.Linear(600, 700), nn.LayerNorm(700), nn.Linear(700, 600, bias=False)
    return nn.Sequential(*parts).to(dtype)


def assert_computes(path, model, atol=1e-5):
    (output,) = onnxruntime.InferenceSession(path).run(None, {"input": X.numpy()})
    (expected,) = eager(model.float(), X)
    torch.testing.assert_close(torch.from_numpy(output), expected, atol=atol, rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "route"),
    [(torch.float32, "dynamo"), *((torch.bfloat16, r) for r in ("dynamo", "trace", "script"))],
)
def test_the_weights_are_stored_once_as_they_were_trained(tmp_path, monkeypatch, dtype, route):
    monkeypatch.setattr(convert, "ROUTES", {route: convert.ROUTES[route]})
    earlier = None
    for seed in range(2):
        options = {"dynamic_axes": "batch", "formats": None, "after": earlier}
        earlier, folder = published(tmp_path, layers(dtype, seed), X.to(dtype), **options)

        assert {path.name for path in folder.iterdir()} == {"model.onnx", WEIGHTS}
        assert earlier.entry()["files"] == ["model.onnx", WEIGHTS]
        assert (folder / "model.onnx").stat().st_size < 20_000
        assert earlier.report.graph_reused == bool(seed)
        onnx.checker.check_model(folder / "model.onnx")
        assert_computes(folder / "model.onnx", layers(dtype, seed))


def test_other_formats_are_made_of_such_a_model_too(tmp_path):
    for formats in (("onnx-fp16",), ("onnx", "torchscript")):
        _, folder = published(tmp_path, layers(torch.bfloat16), X.bfloat16(), formats=formats)
        assert_computes(next(folder.glob("*.onnx")), layers(torch.bfloat16), atol=1e-2)

    (expected,) = eager(layers(torch.bfloat16).float(), X)
    torch.testing.assert_close(torch.jit.load(folder / "model.pt")(X), expected)


def test_a_recurrent_layer_and_another_packages_format_get_plain_weights(tmp_path):
    model = nn.GRU(600, 200).bfloat16()
    _, folder = published(tmp_path, model, X.bfloat16(), formats=("onnx", "openvino"))

    _, state = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"input": X.numpy()})
    torch.testing.assert_close(torch.from_numpy(state), eager(model.float(), X)[1])
    _, folder = published(tmp_path, model.bfloat16(), X.bfloat16())
    assert (folder / "model.onnx.data").exists()


def llama(**changes):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000}
    return tiny("Llama", num_hidden_layers=1, **sizes, **changes)


def test_a_language_model_generates_from_the_same_bytes(tmp_path):
    model = llama(tie_word_embeddings=True).bfloat16()
    given = prompt(model)
    outcome, folder = published(tmp_path, model, given, formats=("onnx", "onnx-generate"))
    expected = greedy(model.float(), given, 6)

    assert outcome.report.weights_as == ("onnx/model.onnx_data",)
    assert served(folder, given, 6) == expected
    assert served_by_genai(folder, given[0].tolist(), 1) == expected[0][:1]


@pytest.mark.parametrize(("targets", "weights_as"), [(["q_proj"], 1), ("all-linear", 0)])
def test_merged_weights_are_not_taken_for_the_stored_ones(tmp_path, targets, weights_as):
    config = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(llama(), config).bfloat16().eval()
    outcome, folder = published(tmp_path, model, formats=("onnx-generate",))
    given = prompt(model)

    assert len(outcome.report.weights_as) == weights_as
    assert served(folder, given, 6) == greedy(model.float(), given, 6)


def test_a_weight_that_differs_in_one_byte_is_not_found(tmp_path):
    save(tmp_path, layers(torch.float32), Inputs((X,), {}), options_for())
    stored = StoredWeights(tmp_path / WEIGHTS)
    data = bytearray(layers(torch.float32)[0].weight.detach().numpy())

    at = stored.position(memoryview(data))
    assert (tmp_path / WEIGHTS).read_bytes()[at : at + len(data)] == data
    data[-1] ^= 1
    assert stored.position(memoryview(data)) is None


def _assign(weight):
    weight.data = weight.data * 3


def _add(weight):
    weight.data += 1e-4


@pytest.mark.parametrize(
    ("use", "writes"),
    [
        (lambda w: nn.functional.linear(X[None], w, w[:, 0]), False),
        (lambda w: X @ w.T.flip(1), False),
        (lambda w: torch.addmm(w[:3, :1], X, w[5:].T, beta=2, alpha=3), False),
        (lambda w: X[:, None] @ w.T.expand(3, -1, -1), False),
        (lambda w: nn.functional.embedding(torch.tensor([1, 699]), w), False),
        (lambda w: torch.cat(w.chunk(3)[::-1]).view(torch.int32), False),
        (lambda w: w[3].view(torch.int32), False),
        (lambda w: w[3:9].T.mul_(1.001), True),
        (lambda w: torch.neg(X, out=w[:3]), True),
        (torch.inference_mode()(lambda w: X @ w.T.contiguous() + w.T.reshape(-1)[:700]), False),
        (_assign, True),
        (_add, True),
    ],
)
@torch.no_grad()
def test_a_weight_that_is_widened_on_demand_acts_as_a_plain_one(tmp_path, use, writes):
    weight = nn.Parameter(torch.randn(700, 600).bfloat16())
    plain = nn.Parameter(weight.float())
    Widened.replace(weight, tmp_path)
    earlier_view = weight[2:]

    torch.testing.assert_close(use(weight), use(plain), atol=1e-3, rtol=1e-5)
    assert torch.equal(earlier_view.clone(), plain[2:])
    assert as_held(weight).dtype == (torch.float32 if writes else torch.bfloat16)
