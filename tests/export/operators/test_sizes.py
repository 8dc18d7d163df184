"""Resizing and pooling, exported once with dynamic axes and then run at every size in a range."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from offramp import Axis
from tests.export.harness import assert_matches, eager, export

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

slow = pytest.mark.operators
QUICK = [("nearest", 1, "trace"), ("linear", 1, "dynamo")]


class Each(nn.Module):
    """Several layers in one graph, since an export costs more than a sweep."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


class Antialiased(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return functional.interpolate(x, antialias=True, **self.options)


def sweep(folder, model, axes, sizes=range(8, 130)):
    # With antialiasing, PyTorch itself repeats the first row in an output that is one pixel wide.
    least = 4 if any(isinstance(layer, Antialiased) for layer in model.modules()) else None
    names = {2 + axis: Axis(f"size{axis}", min=least) for axis in range(axes)}
    example = torch.randn(1, 2, *[12, 14, 10][:axes])
    run = export(folder, model, example, dynamic_axes={"x": names}).open()
    for size in sizes:
        shape = [9, 8 + size % 5, size][-axes:]
        for order in (shape, shape[::-1]):
            assert_matches(run, model, torch.randn(1, 2, *order))


def resizers(mode, **options):
    targets = [{"size": 64}, {"size": 7}, {"size": 1}]
    targets += [{"scale_factor": scale} for scale in (0.7, 0.5, 1.05, 2, 2.3, 3)]
    if mode.endswith("-aa"):
        return [Antialiased(mode=mode[:-3], **target, **options) for target in targets]
    return [nn.Upsample(mode=mode, **target, **options) for target in targets]


@pytest.mark.parametrize(
    ("mode", "axes", "route"),
    [
        *QUICK,
        *(
            pytest.param(mode, axes, route, marks=slow)
            for mode, axes in [
                *((mode, axes) for mode in ("nearest", "nearest-exact") for axes in (1, 2, 3)),
                *[("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)],
            ]
            for route in ("dynamo", "trace")
            if (mode, axes, route) not in QUICK
        ),
        *(
            pytest.param(mode, 2, "dynamo", marks=slow)
            for mode in ("area", "bilinear-aa", "bicubic-aa")
        ),
    ],
)
def test_a_resize_is_right_at_every_size(tmp_path, only_route, mode, axes, route):
    only_route(route)
    sweep(tmp_path, Each(resizers(mode)), axes, range(8, 50 if axes == 3 else 130))


@slow
@pytest.mark.parametrize(("mode", "axes"), [("linear", 1), ("bilinear", 2), ("bicubic", 2)])
def test_a_resize_that_aligns_corners_is_right_at_every_size(tmp_path, mode, axes):
    sweep(tmp_path, Each(resizers(mode, align_corners=True)), axes)


def test_a_compiled_resize_is_right_at_every_size(tmp_path, only_route):
    class Scripted(nn.Module):
        def forward(self, x):
            return (
                functional.interpolate(x, size=[64, 64]),
                functional.interpolate(x, size=[x.size(3), 64]),
                functional.interpolate(x[:, :, ::3, ::2], size=x.shape[-2:]),
                functional.interpolate(x, scale_factor=2.0),
                functional.interpolate(x, scale_factor=0.7, mode="bilinear"),
                functional.interpolate(x, scale_factor=0.7, recompute_scale_factor=True),
            )

    only_route("script")
    sweep(tmp_path, Scripted(), 2)


def test_python_computes_a_size_in_float64(tmp_path):
    class Crops(nn.Module):
        def forward(self, x):
            length = x.shape[2]
            ends = torch.sym_int(length * 0.7), math.ceil(length * 0.55), math.floor(length / 1.1)
            return [x[:, :, :end] for end in ends]

    assert eager(Crops(), torch.ones(1, 1, 90))[0].shape[2] == 62
    sweep(tmp_path, Crops(), 1)


@pytest.mark.parametrize("axes", [pytest.param(1, marks=slow), 2, pytest.param(3, marks=slow)])
def test_adaptive_pooling_is_right_at_every_size(tmp_path, axes):
    average, largest = (getattr(nn, f"Adaptive{kind}Pool{axes}d") for kind in ("Avg", "Max"))
    layers = [average(1), average(5), largest(1), largest(13), largest(3, return_indices=True)]
    sweep(tmp_path, Each(layers), axes, range(8, 70))


@slow
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("kind", ["Avg", "Max"])
def test_pooling_is_right_at_every_size(tmp_path, kind, ceil_mode, axes):
    pool = getattr(nn, f"{kind}Pool{axes}d")
    other = {"count_include_pad": False} if kind == "Avg" else {"dilation": 2}
    layers = [
        pool(kernel, stride, padding, ceil_mode=ceil_mode, **options)
        for kernel, stride, padding in ((2, 2, 0), (3, 2, 1), (2, 3, 1), (3, 5, 0))
        for options in ({}, other)
    ]
    sweep(tmp_path, Each(layers), axes, range(8, 40))
