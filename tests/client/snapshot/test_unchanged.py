"""A later capture reuses the work of the one before it, and must still miss no change."""

import gc
import struct
import sys
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

from offramp.snapshot.capture import Capturer, layer_cache
from offramp.snapshot.capture.modules import ModuleReducer
from offramp.snapshot.format.description import WEIGHTS
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.options import Options
from offramp.snapshot.rebuild import rebuild
from offramp.snapshot.weights.collecting import Weights, of_model
from offramp.snapshot.weights.inventory import Inventory
from offramp.snapshot.weights.topology import Topology
from tests.snapshots import save


def build():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(1.0), nn.Linear(4, 4))
    parts = {"inner": inner, "norm": nn.BatchNorm1d(4), "conv": nn.Conv1d(4, 4, 1)}
    return nn.ModuleDict(parts)


def rename(holder, old, new):
    holder[new] = holder.pop(old)


def tie_by_data(m, view=lambda data: data):
    m.inner[2].weight.data = view(m.inner[0].weight.data)


def swap_weights(m):
    m.inner[0].weight, m.inner[2].weight = m.inner[2].weight, m.inner[0].weight


def save_under_a_new_key(m):
    name = f"renamed{len(m.conv._state_dict_hooks)}"

    def hook(module, state, prefix, metadata):
        rename(state, [key for key in state if key.startswith(prefix)][-1], prefix + name)

    m.conv.register_state_dict_post_hook(hook)


def hold(m, value):
    m.held = [value]


CHANGES = {
    "a number": lambda m: setattr(m.norm, "eps", m.norm.eps * 2),
    "an equal number of another type": lambda m: setattr(m.inner[1], "negative_slope", 1),
    "zero": lambda m: setattr(m.norm, "momentum", 0.0),
    "minus zero": lambda m: setattr(m.norm, "momentum", -0.0),
    "a tuple": lambda m: setattr(m.conv, "stride", (m.conv.stride[0] + 1,)),
    "a list": lambda m: vars(m.conv).setdefault("sizes", []).append(1),
    "a new attribute": lambda m: setattr(m.inner[0], "scale", 2),
    "an attribute's name": lambda m: rename(vars(m.conv), [*vars(m.conv)][-1], "renamed"),
    "the mode": lambda m: m.norm.train(not m.norm.training),
    "the class": lambda m: setattr(m.inner[1], "__class__", nn.ReLU),
    "a child": lambda m: m.inner.__setitem__(1, nn.Tanh()),
    "a child twice": lambda m: m.inner.__setitem__(2, m.inner[0]),
    "one more child": lambda m: m.inner.append(nn.Linear(4, 4)),
    "the children's order": lambda m: rename(m.inner._modules, "0", "0"),
    "a child that is None": lambda m: m.conv.add_module("absent", None),
    "values": lambda m: m.conv.weight.data.add_(1),
    "a shape": lambda m: setattr(m.conv.weight, "data", torch.randn(2, 4, 1)),
    "the dtype": lambda m: m.double(),
    "a parameter": lambda m: setattr(m.conv, "bias", nn.Parameter(torch.randn(4))),
    "no bias": lambda m: setattr(m.conv, "bias", None),
    "freezing": lambda m: m.conv.weight.requires_grad_(not m.conv.weight.requires_grad),
    "a tie": lambda m: setattr(m.inner[2], "weight", m.inner[0].weight),
    "a tie through data": tie_by_data,
    "a transposed view": lambda m: tie_by_data(m, torch.t),
    "the end of a tie": lambda m: setattr(m.inner[2].weight, "data", torch.randn(4, 4)),
    "swapped weights": swap_weights,
    "a buffer": lambda m: setattr(m.norm, "running_mean", torch.randn(4)),
    "persistence": lambda m: m.norm._non_persistent_buffers_set.add("running_var"),
    "a buffer's values": lambda m: m.norm.running_var.add_(1),
    "a plain tensor": lambda m: setattr(m.inner[1], "gain", torch.randn(4)),
    "a mark": lambda m: setattr(m.conv.weight, "forward", getattr(m.conv.weight, "forward", 0) + 1),
    "a hook": lambda m: m.norm.register_forward_pre_hook(print),
    "a state dict hook": lambda m: m.norm.register_state_dict_post_hook(without_counter),
    "a key": save_under_a_new_key,
    "pruning": lambda m: m.add_module("pruned", prune.identity(nn.Linear(2, 2), "weight")),
    "a parametrization": lambda m: parametrizations.weight_norm(m.norm),
    "a reference to a layer": lambda m: hold(m, m.inner[0]),
    "a reference to a weight": lambda m: hold(m, m.conv.weight),
}


def without_counter(module, state, prefix, metadata):
    state.pop(f"{prefix}num_batches_tracked", None)


def described(value, seen):
    """All that a rebuilt value holds, and which of its modules and tensors are one object."""
    if isinstance(value, nn.Module | torch.Tensor):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.requires_grad, value.tolist(), vars(value)
    if isinstance(value, nn.Module | prune.Identity):
        return type(value).__name__, described(vars(value), seen)
    if isinstance(value, dict):
        return [(key, described(item, seen)) for key, item in value.items()]
    return [described(item, seen) for item in value] if isinstance(value, list) else repr(value)


@pytest.fixture
def sent(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])

    def send(model):
        folder = tmp_path_factory.mktemp("snapshot")
        description = save(folder, model, Inputs(), Options())
        rebuilt = described(rebuild(folder, description).model, {})
        return rebuilt, description.ties, (folder / WEIGHTS).read_bytes()

    return send


def assert_noticed(sent, names):
    model = build()
    sent(model)
    for name in names:
        CHANGES[name](model)
        with mock.patch.object(Topology, "of", return_value=None):
            afresh = sent(model)
        assert sent(model) == afresh


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_gives_the_snapshot_that_a_first_capture_would(sent, name):
    assert_noticed(sent, [name, name])


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.sampled_from(list(CHANGES)), min_size=2, max_size=4, unique=True))
def test_so_does_one_change_after_another(sent, names):
    assert_noticed(sent, names)


@pytest.mark.parametrize(
    "names",
    [
        ["zero", "minus zero"],
        ["a tie through data", "a transposed view", "a tie through data", "the end of a tie"],
        ["persistence", "a buffer's values"],
    ],
)
def test_so_do_changes_that_undo_or_resemble_each_other(sent, names):
    assert_noticed(sent, names)


def test_new_values_alone_cost_no_call_for_any_layer_or_tensor(sent):
    model = build()
    before = sent(model)
    CHANGES["values"](model)
    with (
        mock.patch.object(ModuleReducer, "reduce", side_effect=AssertionError),
        mock.patch.object(Weights, "add", side_effect=AssertionError),
    ):
        assert sent(model) != before


def test_a_model_that_is_never_the_same_twice_is_seldom_shelved():
    model, capturer = build(), Capturer()
    with mock.patch.object(
        layer_cache, "_plain_layers", wraps=layer_cache._plain_layers
    ) as sorting:
        for _ in range(20):
            CHANGES["a number"](model)
            inventory = Inventory.of(model)
            code = capturer.capture(inventory, of_model(inventory), Inputs(), "forward").code
            assert struct.pack(">d", model.norm.eps) in code
    assert sorting.call_count == 5


def test_what_is_remembered_keeps_no_part_of_the_model_alive(sent):
    model = build()
    sent(model)
    weight, whole = weakref.ref(model.conv.weight), weakref.ref(model)
    del model["conv"]
    gc.collect()
    assert weight() is None
    del model
    assert whole() is None
