"""Whatever differs between trainer and worker is carried along, or else named in a refusal."""

import functools
import os
import secrets
import warnings
from pathlib import Path

import msgspec
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from offramp.snapshot.format.description import DESCRIPTION, Description
from offramp.snapshot.format.inputs import Inputs
from tests.export.harness import assert_matches, new_workspace, options_for
from tests.export.test_peft import adapted
from tests.export.well_known import text, tiny
from tests.snapshots import save

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

X = torch.linspace(-2, 2, 12).view(3, 4)
OTHER = 3 * torch.linspace(2, -1, 20).view(5, 4)


class Net(nn.Module):
    def __init__(self, finish=lambda y: y):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        self.finish = finish

    def forward(self, x):
        return self.finish(self.body(x))


def plain(apart, folder, model, example=X, **options):
    return apart.export_once_run(folder, model, example, dynamic_axes="batch", **options)


def watched(apart, folder, model, example=X, **options):
    return apart.export_watched(folder, model, lambda: model(example), **options)


both_ways = pytest.mark.parametrize("submit", [plain, watched])


@functools.cache
def _is_capped():
    return bool(os.getenv("SOFT_CAP"))


SWITCHES = {
    "cached": ("1", lambda y: y.tanh() if _is_capped() else y),
    "level": ("7", lambda y: y.tanh() if int(os.getenv("SOFT_CAP", "0")) == 7 else y),
    "threshold": ("64", lambda y: y.tanh() if int(os.getenv("SOFT_CAP", "0")) > 32 else y),
    "get": ("1", lambda y: y.tanh() if os.environ.get("SOFT_CAP", "0") == "1" else y),
    "in": ("any", lambda y: y.tanh() if "SOFT_CAP" in os.environ else y),
    "number": ("0.37", lambda y: y * float(os.getenv("SOFT_CAP", "1"))),
    "word": ("tanh", lambda y: y.tanh() if os.getenv("SOFT_CAP") == "tanh" else y),
    "off": ("0", lambda y: y.tanh() if os.getenv("SOFT_CAP", "1") != "0" else y),
}


@both_ways
@pytest.mark.parametrize("kind", SWITCHES)
def test_a_variable_that_changes_the_result_is_named_and_its_value_is_not(
    apart, tmp_path, monkeypatch, submit, kind
):
    value, finish = SWITCHES[kind]
    monkeypatch.setenv("SOFT_CAP", value)
    monkeypatch.setenv(name := f"KEY_{secrets.token_hex(8)}", secret := secrets.token_hex(8))
    outcome = submit(apart, tmp_path, Net(finish))

    assert outcome.code == "trainer_mismatch"
    assert "SOFT_CAP (test_proof.py:" in outcome.message
    sent = b"".join(path.read_bytes() for path in outcome.workspace.snapshot.iterdir())
    assert secret.encode() not in sent
    assert name.encode() not in sent


@both_ways
def test_a_variable_that_is_unset_or_harmless_is_no_obstacle(apart, tmp_path, monkeypatch, submit):
    def finish(y):
        if os.getenv("VERBOSE_NET"):
            warnings.warn("running", stacklevel=1)
        return y.tanh() if os.getenv("SOFT_CAP") else y

    monkeypatch.setenv("VERBOSE_NET", "1")
    model = Net(finish)
    assert_matches(submit(apart, tmp_path, model).open(), model, OTHER)


def _scale_by_open(y):
    try:
        with open("scale.txt") as file:  # noqa: PTH123
            return y * float(file.read())
    except FileNotFoundError:
        return y


FILES = {
    "exists": lambda y: (
        y * float(Path("scale.txt").read_text()) if Path("scale.txt").exists() else y
    ),
    "open": _scale_by_open,
    "marker": lambda y: y.tanh() if os.access("scale.txt", os.R_OK) else y,
}


@both_ways
@pytest.mark.parametrize("kind", FILES)
def test_a_file_matters_only_if_the_trainer_has_it(apart, tmp_path, monkeypatch, submit, kind):
    monkeypatch.chdir(tmp_path)
    model = Net(FILES[kind])
    without = submit(apart, tmp_path, model)
    assert_matches(without.open(), model, OTHER)
    assert without.report.warnings == ()

    Path("scale.txt").write_text("2.5")
    outcome = submit(apart, tmp_path, model)
    assert outcome.code == "trainer_mismatch"
    assert "scale.txt" in outcome.message


class Doubled:
    def __call__(self, x, inplace=False):
        return 2 * x


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (F, "relu", functools.partial(F.leaky_relu, negative_slope=0.2)),
        (F, "relu", F.silu),
        (F, "relu", Doubled()),
        (torch, "relu", torch.tanh),
        (nn.ReLU, "forward", nn.Tanh.forward),
    ],
)
def test_any_callable_patched_into_torch_travels(apart, tmp_path, monkeypatch, owner, name, patch):
    model = Net()
    unpatched = model(OTHER)
    monkeypatch.setattr(owner, name, patch)

    assert not torch.allclose(model(OTHER), unpatched)
    assert_matches(plain(apart, tmp_path, model).open(), model, OTHER)


def _bound(module, inputs, output):
    return output.clamp(-0.5, 0.5) if isinstance(module, nn.Linear) else None


def _shift(module, inputs):
    return (inputs[0] + 1,) if isinstance(module, nn.ReLU) else None


@both_ways
@pytest.mark.parametrize(
    ("register", "hook"),
    [
        (nn.modules.module.register_module_forward_hook, _bound),
        (nn.modules.module.register_module_forward_pre_hook, _shift),
    ],
)
def test_a_global_hook_travels(apart, tmp_path, submit, register, hook):
    model = Net()
    with register(hook):
        assert_matches(submit(apart, tmp_path, model).open(), model, OTHER)


NAMES = ["age", "income", "height", "weight", "score", "visits", "debt", "city", "rank", "size"]
ROW = {name: torch.linspace(0, 1, 3) + index for index, name in enumerate(NAMES)}


class Table(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.columns, self.join, self.head = set(NAMES), join, nn.Linear(len(NAMES), 1)

    def forward(self, row):
        return self.head(torch.stack([row[name] for name in self.join(self.columns)], -1))


@both_ways
def test_the_order_of_a_set_is_refused_unless_it_is_sorted(apart, tmp_path, submit):
    outcome = submit(apart, tmp_path, Table(list), ROW)
    assert outcome.code == "trainer_mismatch"
    assert "columns" in outcome.message

    model = Table(sorted)
    assert_matches(submit(apart, tmp_path, model, ROW).open(), model, ROW)


def test_merging_disabled_adapters_is_refused(apart, tmp_path):
    model = adapted("google-bert/bert-base-uncased", ["value"])
    example = text(model.config, 2, 8, padded=False)
    model.disable_adapter_layers()
    outcome = apart.export(tmp_path, model, kwargs=example, merge_lora=True)

    assert outcome.code == "preparation_changed"
    assert "disabled adapters" in outcome.message


def test_another_version_of_a_library_is_a_warning_and_in_the_report(apart, tmp_path):
    model, workspace = tiny("google-bert/bert-base-uncased"), new_workspace(tmp_path)
    inputs = Inputs(kwargs=text(model.config, 2, 8, padded=False))
    described = save(workspace.snapshot, model, inputs, options_for(formats=("torchscript",)))
    ours = described.versions["transformers"]
    older = msgspec.structs.replace(
        described, versions={**described.versions, "transformers": "5.0"}
    )
    (workspace.snapshot / DESCRIPTION).write_bytes(Description.encode(older))
    report = apart.run(workspace).report

    assert (report.failure, report.proof) == (None, "rebuild")
    assert report.warnings == (f"The trainer has transformers 5.0 and the worker has {ours}.",)
    assert report.manifest.versions["transformers"] == ours


@pytest.mark.parametrize("name", ["openai-community/gpt2", "microsoft/resnet-50"])
def test_bfloat16_autocast_in_the_trainer_is_allowed_for(apart, tmp_path, name):
    model = tiny(name)
    x = torch.randint(99, (4, 9)) if "gpt2" in name else torch.randn(4, 3, 32, 32)
    validate = torch.autocast("cpu", torch.bfloat16)(lambda: model(x))
    outcome = apart.export_watched(tmp_path, model, validate, formats=["torchscript"])

    assert (outcome.report.failure, outcome.report.proof) == (None, "trainer")
    assert 1e-4 < max(outcome.details["trainer_outputs"].values()) < 0.1


def test_a_librarys_own_aliases_are_not_blamed_as_patches(apart, tmp_path):
    model = tiny("google-bert/bert-base-uncased")
    ids, forget = torch.randint(99, (2, 5)), model.pooler.register_forward_hook(lambda *a: -a[2])
    outcome = apart.export_watched(tmp_path, model, lambda: model(ids), then=forget.remove)

    assert outcome.code == "trainer_mismatch"
    assert "has patched" not in outcome.message


def test_autocast_does_not_hide_a_small_fault(apart, tmp_path, monkeypatch):
    monkeypatch.setenv("GAIN", "1.1")
    model = Net(lambda y: y * float(os.getenv("GAIN", "1")))
    validate = torch.autocast("cpu", torch.bfloat16)(lambda: model(torch.randn(16, 4)))

    assert apart.export_watched(tmp_path, model, validate).code == "trainer_mismatch"


def _step(model):
    model(X).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def _swap(model):
    model.body[0].weight.data = model.body[0].weight.data.flip(0)


def _write(model):
    model.body[2].bias.data[0] += 0.5


@pytest.mark.parametrize(
    "change", [_step, _swap, _write, lambda model: model.load_state_dict(Net().state_dict())]
)
def test_outputs_of_other_weights_neither_prove_nor_contradict(apart, tmp_path, change):
    model = Net()
    outcome = watched(apart, tmp_path, model, then=lambda: change(model), formats=["torchscript"])

    assert outcome.code == "no_proof"
    assert "not those of these weights" in outcome.message


def test_a_temperature_that_changed_after_the_call_is_no_mismatch(apart, tmp_path):
    class Annealed(Net):
        def forward(self, x):
            return self.body(x) / self.temperature

    model = Annealed()
    model.temperature = 1.0
    outcome = watched(apart, tmp_path, model, then=lambda: setattr(model, "temperature", 0.5))

    assert outcome.code == "no_proof"
    assert "'temperature' changed" in outcome.message


class Noisy(Net):
    is_mended = False

    def forward(self, x):
        return self.body(x) + (0 if self.is_mended else torch.randn(3))


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.is_mended = False
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        if self.is_mended:
            return self.body(x)
        self.seen += 1
        return self.body(x) * self.seen


class Boxed(Net):
    is_mended = False

    def forward(self, x):
        return self.body(x) if self.is_mended else (self.body(x), object())


@both_ways
@pytest.mark.parametrize("kind", [Noisy, Counting, Boxed])
def test_prepare_may_mend_a_model_that_would_be_refused(apart, tmp_path, submit, kind):
    def mend(model):
        model.is_mended = True

    assert submit(apart, tmp_path, kind()).code in ("random_output", "stateful", "bad_outputs")
    outcome = submit(apart, tmp_path, model := kind(), prepare=mend)
    mend(model)
    assert_matches(outcome.open(), model, OTHER)


@both_ways
def test_prepare_does_not_hide_a_difference_from_the_trainer(apart, tmp_path, monkeypatch, submit):
    monkeypatch.setenv("GAIN", "3")
    model = Net(lambda y: y * float(os.getenv("GAIN", "1")))
    for prepare in (lambda model: model, lambda model: nn.Sequential(model, nn.Tanh())):
        assert submit(apart, tmp_path, model, prepare=prepare).code == "trainer_mismatch"


class Narrow(nn.Sequential):
    def __init__(self, layer):
        super().__init__(nn.Linear(4, 4), layer)
        self.register_buffer("scale", torch.rand(4) + 1)

    def forward(self, x):
        return super().forward((x * (1 + self.scale)).to(self[0].weight.dtype).bfloat16())


@pytest.mark.parametrize(
    "layer", [lambda: nn.Conv1d(3, 3, 1), lambda: nn.GRU(4, 4), nn.PReLU, lambda: nn.RMSNorm(4)]
)
def test_the_example_of_a_bfloat16_model_is_run_in_float32(apart, tmp_path, layer):
    model, x = Narrow(layer()).bfloat16(), torch.randn(2, 3, 4).bfloat16()
    outcome = apart.export_once_run(tmp_path, model, x)
    assert (outcome.report.proof, outcome.entry()["rejected_routes"]) == ("trainer", [])
    assert max(outcome.details["trainer_outputs"].values()) < 1e-5
