"""A wrong rebuild is invisible to validation, so each is compared with the trainer's own output."""

import shutil
from textwrap import dedent

import pytest
import torch

from offramp.snapshot.format.tensors import load_state_dict
from tests.client.snapshot.forks import Crashed, in_fork, train, work

NET = """
class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
"""


class Project:
    def __init__(self, folder):
        self.source, self.snapshot = folder / "project", folder / "snapshot"
        self.snapshot.mkdir()

    def train(self, main, **files):
        for name, text in {"main": NET + dedent(main), **files}.items():
            path = self.source / f"{name.replace('__', '/').replace('INIT', '__init__')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(dedent(text))
        self.expected = in_fork(train, self.source, self.snapshot)
        shutil.rmtree(self.source)
        return self

    def work(self, lacking=(), script=False):
        return in_fork(work, self.snapshot, lacking, script)

    def assert_rebuilds(self, lacking=()):
        assert self.work(lacking) == self.expected

    @property
    def sent(self):
        return b"".join(path.read_bytes() for path in self.snapshot.iterdir())


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


SCRIPTS = {
    "global set at run time": """
        SCALE = 1.0
        class Net(Base):
            def forward(self, x):
                return self.layer(x) * SCALE
        SCALE = 3.0
        submit(Net(), x)
    """,
    "global changed between two submits": """
        SCALE = 1.0
        class Net(Base):
            def forward(self, x):
                return self.layer(x) * SCALE
        model = Net()
        submit(model, x)
        SCALE = 5.0
        submit(model, x)
    """,
    "mark on a weight that only later code reads": """
        class Net(Base):
            def forward(self, x):
                return self.layer(x)
        model = Net()
        model.layer.weight.boost = 3.0
        submit(model, x)
        Net.forward = lambda self, x: self.layer(x) * self.layer.weight.boost
        submit(model, x)
        model.layer.weight.boost = 5.0
        submit(model, x)
    """,
    "library's layer patched between two submits": """
        model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
        submit(model, x)
        nn.ReLU.forward = lambda self, x: x - 7
        submit(model, x)
    """,
    "closures that share a cell, and a lambda": """
        def make():
            shift = 0
            def bump():
                nonlocal shift
                shift += 1
            def apply(y):
                bump()
                return y + shift
            return apply
        class Net(Base):
            def forward(self, x):
                return self.then(self.apply_shift(self.layer(x)))
        model = Net()
        model.apply_shift, model.then = make(), lambda y: y * 2
        submit(model, x)
    """,
    "dataclass, enum, named tuple and slots": """
        import dataclasses, enum, typing
        class Mode(str, enum.Enum):
            UP = "up"
            DOWN = "down"
            def sign(self):
                return 1 if self is Mode.UP else -1
        class Pair(typing.NamedTuple):
            a: torch.Tensor
            b: float = 2.0
        @dataclasses.dataclass(frozen=True, slots=True)
        class Config:
            mode: Mode
            sizes: list = dataclasses.field(default_factory=lambda: [3])
        class Net(Base):
            config = Config(Mode.DOWN)
            def forward(self, x):
                pair = Pair(self.layer(x))
                flipped = dataclasses.replace(self.config, mode=Mode("up"))
                total = self.config.mode.sign() + 4 * flipped.mode.sign() + Config(Mode.UP).sizes[0]
                return pair.a * pair.b * total
        submit(Net(), x)
    """,
    "a mapping and a sequence of the user's": """
        from collections.abc import Mapping, Sequence
        class Config(Mapping):
            def __init__(self, **values):
                self._values = values
            def __getitem__(self, key):
                return self._values[key]
            def __iter__(self):
                return iter(self._values)
            def __len__(self):
                return len(self._values)
        class Pair(Sequence):
            def __getitem__(self, index):
                return (2, 3)[index]
            def __len__(self):
                return 2
        class Net(Base):
            def forward(self, x):
                return self.layer(x) * self.config.get("scale") * sum(self.pair)
        model = Net()
        model.config, model.pair = Config(scale=2.0), Pair()
        submit(model, x)
    """,
    "abstract base, generic, metaclass and registry": """
        import abc, typing
        REGISTRY = {}
        class Meta(abc.ABCMeta):
            def __new__(meta, name, bases, body, *, gain=1):
                made = super().__new__(meta, name, bases, body)
                made.gain = gain
                return made
        class Block(Base, typing.Generic[typing.TypeVar("T")], metaclass=Meta):
            def __init_subclass__(cls):
                REGISTRY[cls.__name__] = len(REGISTRY) + 2
            @abc.abstractmethod
            def body(self, x): ...
            def forward(self, x):
                return self.body(x) * self.gain * REGISTRY[type(self).__name__]
        class Net(Block[int], gain=7):
            def body(self, x):
                return self.layer(x)
        submit(Net(), x)
    """,
    "decorators and descriptors": """
        import functools
        @functools.lru_cache(maxsize=4)
        def table(size):
            return torch.arange(size)
        def doubled(method):
            @functools.wraps(method)
            def wrapper(*args):
                return 2 * method(*args)
            return wrapper
        class Net(Base):
            @functools.cached_property
            def offset(self):
                return table(3)
            @property
            def gain(self):
                return self.half(6)
            @staticmethod
            def half(n):
                return n / 2
            @torch.no_grad()
            @doubled
            def forward(self, x):
                return self.layer(x) * self.gain + self.offset
        submit(Net(), x)
    """,
    "methods found by a computed name": """
        TABLE = {"wide": 4.0}
        class Net(Base):
            kind = "wide"
            def _run_wide(self, y):
                return y * TABLE["wide"]
            def finish(self, y):
                return y + 1
            def forward(self, x):
                y = getattr(self, f"_run_{self.kind}")(self.layer(x))
                return getattr(self, self.last)(y)
        model = Net()
        model.last = "finish"
        submit(model, x)
    """,
    "a library's class calls an override": """
        OFFSETS = {"conv": 2.0}
        class Conv(nn.Conv1d):
            def _conv_forward(self, x, weight, bias):
                return super()._conv_forward(x, weight, bias) + OFFSETS["conv"]
        submit(Conv(2, 2, 3), x)
    """,
    "a module built inside forward": """
        class Shift(nn.Module):
            def __init__(self, by):
                super().__init__()
                self.by = by
            def forward(self, y):
                return y + self.by
        class Net(Base):
            def forward(self, x):
                return Shift(3)(self.layer(x))
        submit(Net(), x)
    """,
    "helpers built inside forward": """
        import functools
        class Box:
            def __init__(self, value):
                self.value = value
        class Gain(Box):
            def __init__(self, value):
                self.value = 2 * value
        class Shift:
            def __init__(self, by):
                self.by = by
            def __neg__(self):
                return type(self)(-self.by)
        MAKERS = {"gains": [functools.partial(Gain, 3)]}
        class Net(Base):
            def forward(self, x):
                return self.layer(x) * MAKERS["gains"][0]().value + (-self.shift).by
        model = Net()
        model.shift = Shift(2)
        submit(model, x)
    """,
    "hooks, parametrizations and pruning": """
        from torch.nn.utils import parametrizations, prune
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.GRU(4, 2))
        parametrizations.weight_norm(model[0])
        prune.l1_unstructured(model[1], "weight", 0.5)
        nn.utils.spectral_norm(model[2])
        model.register_forward_hook(lambda module, args, output: output[0] * 3)
        model.register_forward_pre_hook(lambda m, a, k: ((a[0] + 1,), k), with_kwargs=True)
        submit(model, x)
    """,
    "custom autograd function and operator handle": """
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, y):
                return y * 2
        class Net(Base):
            def forward(self, x):
                return self.activation(Twice.apply(self.layer(x)))
        model = Net()
        model.activation = torch.ops.aten.relu.default
        submit(model, x)
    """,
    "TorchScript and compiled parts": """
        @torch.jit.script
        def bend(y):
            return y.tanh() + 1
        @torch.compile(backend="eager")
        def stretch(y):
            return y * 3
        class Net(Base):
            def forward(self, x):
                return stretch(bend(self.scripted(self.inner._orig_mod(self.layer(x)))))
        model = Net()
        model.scripted = torch.jit.script(nn.Linear(3, 3))
        model.inner = torch.compile(nn.Linear(3, 3), backend="eager")
        submit(torch.compile(model, backend="eager"), x)
    """,
    "a TorchScript part beside a layer that saves its own way": """
        spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
        submit(nn.Sequential(spectral, torch.jit.script(nn.Linear(4, 3))), x)
    """,
    "a parent reaches through a wrapper": """
        class Net(Base):
            def forward(self, x):
                return self.average.module(x)
        model = Net()
        model.average = torch.optim.swa_utils.AveragedModel(nn.Linear(4, 2))
        submit(nn.DataParallel(model), x)
    """,
    "tensors outside the state dict": """
        import numpy as np
        BIG = torch.randn(100, 100)
        class Net(Base):
            def forward(self, x):
                y = torch.sparse.mm(self.graph, self.layer(x)) + self.shift + BIG[0, :3]
                return y * torch.from_numpy(self.weights) * self.layer.weight.gain + self.kept
        model = Net()
        model.register_buffer("graph", torch.tensor([[0, 2.0], [1, 0]]).to_sparse())
        model.register_buffer("shift", torch.randn(3), persistent=False)
        model.weights, model.kept = np.arange(3.0), torch.randn(3, 5000)[:, 7]
        model.layer.weight.gain = 4
        submit(model, x)
    """,
    "a library's code patched by the user": """
        original = nn.Linear.forward
        def forward(self, x):
            return original(self, x) + 10
        nn.Linear.forward = forward
        submit(nn.Sequential(nn.Linear(4, 2)), x)
    """,
    "own pickling": """
        class Net(Base):
            def __getstate__(self):
                return {**vars(self), "packed": str(self.gain), "gain": None}
            def __setstate__(self, state):
                super().__setstate__({**state, "gain": float(state["packed"])})
            def forward(self, x):
                return self.layer(x) * self.gain
        model = Net()
        model.gain = 2.5
        submit(model, x)
    """,
    "a submodule of a library": """
        import xml.sax.saxutils
        class Net(Base):
            def forward(self, x):
                return self.layer(x) * len(xml.sax.saxutils.escape("<"))
        submit(Net(), x)
    """,
    "another method, and another default dtype": """
        torch.set_default_dtype(torch.float64)
        class Net(Base):
            def encode(self, x):
                return self.layer(x) + torch.tensor(0.1)
        submit(Net(), x.double(), method="encode")
    """,
    "a pydantic config": """
        import pydantic
        class Config(pydantic.BaseModel):
            gain: float = 2.0
        class Net(Base):
            def forward(self, x):
                return self.layer(x) * self.config.gain
        model = Net()
        model.config = Config(gain=6)
        submit(model, x)
    """,
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_the_rebuilt_model_answers_as_the_trainers_did(project, script):
    project.train(script).assert_rebuilds()


PACKAGE = {
    "shop__INIT": "from shop import settings",
    "shop__settings": "SCALE = 1.0\nNAME = 'plain'",
    "shop__nets__INIT": "",
    "shop__nets__late": """
        from ..settings import *
        from shop.nets.deep.later import bend
        def finish(y):
            return bend(y) * SCALE
    """,
    "shop__nets__deep__later": "def bend(y):\n    return y.tanh()",
    "shop__nets__model": """
        import importlib
        from torch import nn
        from shop import settings

        class Net(nn.Linear):
            def forward(self, x):
                from shop.settings import SCALE
                from . import late
                again = importlib.import_module("shop.settings")
                y = super().forward(x) * SCALE + settings.SCALE * again.SCALE
                return late.finish(y) * len(getattr(settings, "NAME", ""))
    """,
}


def test_a_global_has_its_run_time_value_by_every_way_of_reading_it(project):
    main = """
        import shop.nets.model
        shop.settings.SCALE, shop.settings.NAME = 2.0, "much longer"
        submit(shop.nets.model.Net(4, 3), x)
    """
    project.train(main, **PACKAGE).assert_rebuilds()


def test_a_module_that_forward_has_imported_travels_as_it_is_in_memory(project):
    main = """
        import shop.nets.model
        model = shop.nets.model.Net(4, 3)
        model(x)
        shop.nets.late.SCALE = 9.0
        submit(model, x)
    """
    project.train(main, **PACKAGE).assert_rebuilds()


EDITED = """
    import pathlib, net
    model = net.Net(4, 3)
    path = pathlib.Path(net.__file__)
    path.write_text(path.read_text().replace("+ 1", "- 1"))
    submit(model, x)
"""
SCRIPTABLE = """
    from typing import List
    import torch

    class Net(torch.nn.Linear):
        def forward(self, x):
            parts: List[torch.Tensor] = [x @ self.weight.t() + 1]
            return parts[0]
"""


def test_an_edit_on_disk_after_training_began_changes_nothing(project):
    project.train(EDITED, net=SCRIPTABLE).assert_rebuilds()
    with pytest.raises(Crashed, match="source"):
        project.work(script=True)


def test_the_source_text_lets_the_worker_script_the_model(project):
    project.train("import net\nsubmit(net.Net(4, 3), x)", net=SCRIPTABLE)
    assert project.work(script=True) == project.expected


COMPILED = {
    "constructors, and members that stay behind": """
        import threading
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.note, self.lock = nn.LayerNorm(3), "unread", threading.Lock()
            def forward(self, x):
                return self.norm(x) if x.sum() > 0 else x
        class Net(Base):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList([Block(), Block()])
                self.optimizer = torch.optim.SGD(self.parameters())
            def forward(self, x):
                x = self.layer(x)
                for block in self.blocks:
                    x = block(x)
                return x
            def loss(self, x):
                return self(x).sum()
            @property
            def width(self) -> int:
                return 3
            @torch.jit.export
            def twice(self, x):
                return self(x) * 2
        submit(Net(), x)
    """,
    "helpers, constants and annotations": """
        from typing import Final, NamedTuple, Optional
        from torch import Tensor
        import torch.nn.functional as F
        class Pair(NamedTuple):
            low: Tensor
            high: Tensor
        def split(x: Tensor, by: Optional[float] = None) -> Pair:
            return Pair(x - 1, x + (1.0 if by is None else by))
        class Net(Base):
            __constants__ = ["kind"]
            power: Final[int]
            def __init__(self):
                super().__init__()
                self.kind, self.power = "relu", 2
            def join(self, pair: Pair) -> torch.Tensor:
                return pair.low * pair.high**self.power
            def forward(self, x):
                y = self.join(split(self.layer(x)))
                return F.relu(y) if self.kind == "relu" else y
        submit(Net(), x)
    """,
    "a LightningModule with a metric": """
        import lightning, torchmetrics
        class Net(lightning.LightningModule):
            def __init__(self, rate=0.1):
                super().__init__()
                self.save_hyperparameters()
                self.layer, self.error = nn.Linear(4, 3), torchmetrics.MeanSquaredError()
            def forward(self, x):
                return self.layer(x / 255 if x.max() > 20 else x)
            def training_step(self, batch):
                return self.error(self(batch[0]), batch[1])
        submit(Net(), x)
    """,
    "postponed annotations": """
        import later
        submit(later.Net(), x)
    """,
}
LATER = """
    from __future__ import annotations
    from torch import Tensor, nn

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layer = nn.Linear(4, 3)
        def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
            parts: list[Tensor] = [self.layer(x)]
            return parts[0] if mask is None else parts[0] * mask
"""


@pytest.mark.parametrize("script", COMPILED.values(), ids=COMPILED)
def test_what_torchscript_compiles_in_the_trainer_it_compiles_on_the_worker(project, script):
    project.train(script, later=LATER)
    assert project.work(script=True) == project.expected


def test_a_notebook_cell_rebuilds_and_keeps_its_text(project):
    main = r"""
        from IPython.core.interactiveshell import InteractiveShell
        hand_over, given = submit, dict(torch=torch, x=x)
        shell = InteractiveShell.instance()
        shell.push(given)
        shell.run_cell('''
        class Net(torch.nn.Linear):
            def forward(self, x):
                return x @ self.weight.t() * 3
        ''', store_history=True).raise_error()
        shell.run_cell("model = Net(4, 3)", store_history=True).raise_error()
        hand_over(shell.user_ns["model"], given["x"])
    """
    project.train(main).assert_rebuilds()
    assert project.work(script=True) == project.expected


def test_the_users_module_wins_over_a_package_of_the_same_name_on_the_worker(project):
    main = "import minio\nsubmit(minio.Net(4, 3), x)"
    project.train(main, minio=SCRIPTABLE).assert_rebuilds()


def test_what_only_training_uses_stays_behind(project):
    main = """
        import argparse, os, threading
        DATA = torch.randn(1000, 1000)
        TOKEN = "".join(reversed("terces-labolg"))
        args = argparse.Namespace(gain=2.0, key="".join(reversed("terces-sgra")))
        class Rows(torch.utils.data.Dataset):
            def __getitem__(self, index):
                return DATA[index]
            def __len__(self):
                return len(DATA)
        class Centre:
            def __init__(self):
                self.mean = DATA.mean()
        class Net(Base):
            def __init__(self):
                super().__init__()
                self.centre = Centre()
                self.samples = DATA[:900].clone()
                self.password = "".join(reversed("terces-etubirtta"))
                self.loader = torch.utils.data.DataLoader(Rows())
                self.optimizer = torch.optim.Adam(self.parameters())
                self.notes, self.lock = open(__file__), threading.Lock()
            def forward(self, x):
                return self.layer(x - self.centre.mean) * args.gain
            @torch.no_grad()
            def evaluate(self, rows: Rows):
                return self(DATA), self.samples, TOKEN, self.password, args.key
        submit(Net(), x)
    """
    project.train(main).assert_rebuilds()
    assert len(project.sent) < 50_000
    assert b"-secret" not in project.sent


def test_using_what_stayed_behind_fails_by_name(project):
    main = """
        class Net(Base):
            def forward(self, x):
                return self.layer(x) * self.optimizer.defaults["lr"]
        model = Net()
        model.optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        submit(model, x)
    """
    with pytest.raises(Crashed, match=r"(?s)main.py.*self.optimizer.defaults.*uses a SGD"):
        project.train(main).work()


def test_a_missing_package_matters_only_if_forward_uses_it(project):
    main = """
        import psutil, trustme
        class Net(Base, trustme.Blob):
            def forward(self, x):
                if self.training:
                    psutil.cpu_count()
                return self.layer(x)
        submit(Net(), x)
    """
    project.train(main).assert_rebuilds(lacking=["psutil", "trustme"])


def test_a_default_does_not_hide_a_missing_package(project):
    main = """
        import psutil
        class Net(Base):
            def forward(self, x):
                return self.layer(x) * getattr(psutil, "LINUX", 0)
        submit(Net(), x)
    """
    with pytest.raises(Crashed, match="the package 'psutil', which the worker lacks"):
        project.train(main).work(lacking=["psutil"])


def test_a_lightning_module_needs_nothing_of_the_training_side(project):
    main = """
        import lightning, psutil, torchmetrics
        class Net(lightning.LightningModule):
            def __init__(self, gain, api_key):
                super().__init__()
                self.save_hyperparameters()
                self.layer = nn.Linear(4, 3)
                self.accuracy = torchmetrics.MeanMetric()
            def forward(self, x):
                shift = torch.ones(3, device=self.device, dtype=self.dtype) * self.current_epoch
                return self.layer(x) * self.hparams.gain + shift
            def training_step(self, batch):
                self.log("cpus", self.accuracy(psutil.cpu_count()))
                return self(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        model = Net(3.0, "".join(reversed("terces-marap")))
        trainer = lightning.Trainer(max_epochs=2, enable_checkpointing=False)
        trainer.fit(model, torch.utils.data.DataLoader(x))
        submit(model, x)
    """
    project.train(main).assert_rebuilds(lacking=["lightning", "torchmetrics", "psutil"])
    assert b"-secret" not in project.sent


def test_transformers_still_records_hidden_states(project):
    main = """
        from transformers import LlamaConfig, LlamaModel
        class Net(nn.Module):
            def forward(self, ids):
                return torch.stack(self.llama(ids, output_hidden_states=True).hidden_states)
        model, ids = Net(), torch.tensor([[1, 2, 3]])
        sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2, vocab_size=9)
        model.llama = LlamaModel(LlamaConfig(num_hidden_layers=2, **sizes))
        model(ids)
        submit(model, ids)
    """
    project.train(main).assert_rebuilds()


def test_the_weights_file_has_the_unwrapped_keys_with_ties_and_extra_state(project):
    main = """
        class Net(Base):
            def get_extra_state(self):
                return {"seen": (1, float("inf"))}
            def forward(self, x):
                return self.layer(x.bfloat16())
        model = Net().bfloat16()
        model.twin = torch.compile(model.layer, backend="eager")
        submit(torch.compile(nn.DataParallel(model), backend="eager"), x)
    """
    state = load_state_dict(project.train(main).snapshot / "weights.safetensors")
    assert set(state) == {"layer.weight", "layer.bias", "twin.weight", "twin.bias", "_extra_state"}
    assert state["twin.weight"] is state["layer.weight"]
    assert state["layer.weight"].dtype == torch.bfloat16
    assert state["_extra_state"] == {"seen": (1, float("inf"))}


def test_another_python_minor_version_is_refused_before_any_code_loads(project):
    main = """
        import platform
        platform.python_version = lambda: "3.9.1"
        submit(nn.Linear(4, 3), x)
    """
    with pytest.raises(Crashed, match=r"captured under Python 3\.9\.1"):
        project.train(main).work()
