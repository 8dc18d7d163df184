"""Decisions that lie beyond the routine probes, and look-alikes that decide nothing.

Every `forward` takes `**options`, which TorchScript does not compile. So only traces are left.
"""

import contextlib
import math
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional

from tests.export.cases.case import BATCH, IMAGE, SEQUENCE, Head

LENGTH = {"x": {1: "length"}}


@dataclass(frozen=True)
class Decision:
    make: type
    culprit: str | None
    """Text on the line that a refusal must name. Without it, the model must export."""
    example: tuple[int, ...] = (2, 16, 6)
    axes: dict = field(default_factory=lambda: SEQUENCE)
    others: tuple[tuple[int, ...], ...] = ((1, 3, 6), (1, 6000, 6))
    """Shapes that judge a file."""
    scale: float = 1
    """Their values are multiplied by it."""


ON_SIZES: dict[str, Decision] = {}
ON_VALUES: dict[str, Decision] = {}
HARMLESS: dict[str, Decision] = {}


def among(group, culprit=None, **options):
    def register(make):
        group[make.__name__] = Decision(make, culprit, **options)
        return make

    return register


class Checked(Head):
    """torch.export stops at the check, and so tells nothing of the decisions after it."""

    def forward(self, x, **options):
        assert x.abs().max() != 1e30
        return self.decide(self.head(x))


@among(ON_SIZES, "range(0")
class Chunks(Head):
    def forward(self, x, **options):
        starts = range(0, x.shape[1], 4096)
        return torch.cat([self.head(x[:, start : start + 4096]) for start in starts], 1).cumsum(1)


@among(ON_SIZES, "math.ceil")
class CountOfWindows(Head):
    def forward(self, x, **options):
        return self.head(x) / math.ceil(x.shape[1] / 5000)


@among(ON_SIZES, "rows > 3000", example=(3, 6), axes=BATCH)
class LengthAsPlainNumber(Head):
    def forward(self, x, **options):
        rows = len(x)
        return self.head(x) * (2 if rows > 3000 else 1)


@among(ON_SIZES, "int(x.shape", axes=LENGTH)
class PlainNumberAtOneSize(Head):
    def __init__(self):
        super().__init__()
        self.trained = 777

    def forward(self, x, **options):
        return self.head(-x if int(x.shape[1]) == self.trained else x)


@among(ON_SIZES, "== 5000")
class OneDistantLength(Head):
    def forward(self, x, **options):
        return self.head(-x if x.shape[1] == 5000 else x)


@among(ON_SIZES, "> self.trained", axes=LENGTH)
class LengthAboveBuffer(Head):
    def __init__(self):
        super().__init__()
        self.register_buffer("trained", torch.tensor(4096))

    def forward(self, x, **options):
        return self.head(x / 2 if x.shape[1] > self.trained else x)


@among(ON_SIZES, "positions.max()")
class LargestPosition(Head):
    def forward(self, x, **options):
        positions = torch.arange(x.shape[1])
        return self.head(x / 2 if positions.max() + 1 > 3000 else x)


@among(ON_SIZES, "> 2048")
class PathsThatMeetAtTheBoundary(Head):
    def forward(self, x, **options):
        if x.shape[1] > 2048:
            x = x * (1 + (x.shape[1] / 2048 - 1) ** 2)
        return self.head(x @ x.mT @ x / 2048)


@among(ON_SIZES, "self.table.size(0)")
class TableExtended(Head):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(2000.0).sin()

    def forward(self, x, **options):
        if self.table.size(0) < x.size(1):
            self.table = torch.arange(x.size(1)).sin()
        return self.head(x + self.table[: x.size(1), None])


@among(ON_SIZES, "!= 64", example=(2, 1, 24, 24), axes=IMAGE)
class GridWithTheTrainedCount(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch = nn.Conv2d(1, 3, 2, 2)
        self.positions = nn.Parameter(torch.randn(1, 3, 8, 8))

    def forward(self, x, **options):
        x, positions = self.patch(x), self.positions
        rows, columns = x.shape[2:]
        if rows * columns != 64:
            positions = functional.interpolate(positions, (rows, columns), mode="bilinear")
        return x.flatten(2) + positions.flatten(2)


@among(ON_SIZES, "x.shape[3] > 300", example=(1, 1, 8, 6), axes={"x": {2: "h", 3: "w"}})
class BothAxesLarge(nn.Module):
    def forward(self, x, **options):
        return x / 2 if x.shape[2] > 200 and x.shape[3] > 300 else x + 1 - 1


@among(ON_SIZES, "> 4000")
class BranchBehindHarmlessBranch(Head):
    def forward(self, x, **options):
        if x.shape[1] > 1500:
            x = x.contiguous()
            if x.shape[1] > 4000:
                x = x / 2
        return self.head(x)


@among(ON_SIZES, "pooled.shape")
class SizeOfAnActivation(Checked):
    def decide(self, y):
        pooled = functional.avg_pool1d(y.mT, 3, 2).flatten(1)
        return y / 2 if pooled.shape[1] > 9000 else y


@among(ON_SIZES, "y.split")
class CountOfPieces(Checked):
    def decide(self, y):
        return torch.cat([piece.cumsum(1) for piece in y.split(4096, dim=1)], 1)


@among(ON_SIZES, "> 3000")
class SizeCheckThatIsCaught(Checked):
    def decide(self, y):
        try:
            assert not y.shape[1] > 3000
        except AssertionError:
            y = y / 2
        return y


def every_other(x):
    return x[:, ::2]


@among(ON_SIZES, "> 1500")
class SizeFromCompiledCode(Head):
    def forward(self, x, **options):
        return self.head(x / 2 if torch.jit.script(every_other)(x).shape[1] > 1500 else x)


def no_missing_values(x):
    if x.max() > 1e5:
        raise ValueError("a missing value")
    return x


@among(ON_VALUES, "x.max() > 1e5")
class CheckCaughtByTheCaller(Head):
    def forward(self, x, **options):
        try:
            x = no_missing_values(x)
        except ValueError:
            x = x.clamp(max=1)
        return self.head(x)


@among(ON_VALUES, "torch._assert")
class CheckSuppressed(Head):
    def forward(self, x, **options):
        with contextlib.suppress(AssertionError):
            torch._assert(x.max() < 1e5, "too large")
            x = x * 2
        return self.head(x)


@among(ON_VALUES, "x.min() < -1e5")
class TwoConditions(Head):
    def forward(self, x, **options):
        if x.max() > 1e5 and x.min() < -1e5:
            x = x / 1e6
        return self.head(x)


@among(ON_VALUES, "x.max() > 1e6")
class TwoFlags(Head):
    def forward(self, x, **options):
        high = low = False
        if x.max() > 1e6:
            high = True
        if x.min() < -1e6:
            low = True
        return self.head(x / 1e6 if high and low else x)


@among(ON_VALUES, "is_tracing")
class OtherResultUnlessTraced(Head):
    def forward(self, x, **options):
        if x.max() > 1e5 and not torch.jit.is_tracing():
            x = x / 1e6
        return self.head(x)


@among(ON_VALUES, "x.max() > 1e7")
class ValueBranchAtOtherSizes(Head):
    def forward(self, x, **options):
        if x.shape[1] > 3000 and x.max() > 1e7:
            x = x / 1e6
        return self.head(x)


@among(ON_VALUES, "every_other)(x).max()")
class ValueFromCompiledCode(Head):
    def forward(self, x, **options):
        return self.head(x / 1e6 if torch.jit.script(every_other)(x).max() > 1e5 else x)


@among(ON_VALUES, "torch.ones(count)")
class SizeThatValuesDecide(Head):
    def forward(self, x, **options):
        count = (x > 1e5).sum()
        return self.head(x / 1e6 if len(torch.ones(count)) else x)


@among(ON_VALUES, "as_subclass")
class ValueOfSubclass(Head):
    def forward(self, x, **options):
        return self.head(x / 1e6 if x.as_subclass(torch.Tensor).max() > 1e5 else x)


@among(ON_VALUES, "kept.numel() == 0")
class DefaultForEmptySelection(Head):
    def forward(self, x, **options):
        kept = x[x < 1e5]
        if kept.numel() == 0:
            return self.head(x)
        return self.head(x - kept.mean())


@among(ON_VALUES, "len(large)")
class CountThatSizesATensor(Head):
    def forward(self, x, **options):
        large = x[x > 1e5]
        count = len(large)
        return self.head(x) + torch.ones((count,)).sum()


@among(HARMLESS, example=(8, 6), axes=BATCH, others=((1, 6), (50, 6)), scale=1e6)
class ShortCutThatTheGraphNeedsNot(Head):
    def forward(self, x, **options):
        kept = x[x.abs().sum(1) < 1e3]
        rows = len(kept)
        if kept.shape[0] > 0:
            return self.head(kept)
        return torch.zeros((rows, 4))


@among(HARMLESS, example=(40, 6), axes=BATCH, others=((9, 6), (3000, 6)))
class EquivalentRoutineUnlessTraced(Head):
    def forward(self, x, **options):
        raw = self.head(x)
        kept = raw[torch.where(raw[:, 3] > 0)[0]]
        if kept.numel() > 4000 and not torch.jit.is_tracing():
            return kept[torch.argsort(-kept[:, 3])]
        return kept[kept[:, 3].sort(descending=True)[1]]


@among(HARMLESS, scale=1e6)
class BranchThatOnlyReports(Head):
    def forward(self, x, **options):
        if x.max() > 1e5:
            print("The input is large.")
        return self.head(x)


def fail(message):
    raise ValueError(message)


@among(HARMLESS)
class ChecksOfOtherForms(Head):
    def forward(self, x, **options):
        if x.max() > 1e9:
            fail("too large")
        with contextlib.suppress(KeyError):
            if x.min().item() < -1e9:
                raise ValueError("too small")
        return self.head(x)


@among(HARMLESS, example=(3, 6), axes=BATCH, others=((1, 6), (5000, 6)))
class PlainNumberThatChangesNothing(Head):
    def forward(self, x, **options):
        rows = len(x)
        return self.head(x) if rows else x


@among(HARMLESS)
class SizesThatAreConstant(Checked):
    def decide(self, y):
        if y.shape[1] > 10**8:
            raise ValueError("too long")
        return sum(y[..., column] for column in range(y.shape[2])) / math.sqrt(y.shape[-1])


@among(HARMLESS, example=(8, 6), axes=BATCH, others=((1, 6), (50, 6)))
class FixedSizeOfSelection(Head):
    def forward(self, x, **options):
        left, right = x[x[:, 0] > -1][:, :2].unbind(1)
        return left * right


@among(HARMLESS, example=(8, 6), axes=BATCH, others=((8, 6), (50, 6)), scale=10)
class NothingDetectedYet(Head):
    def forward(self, x, **options):
        raw = self.head(x)
        return raw[raw[:, 3] > 2.5, :3]


@among(HARMLESS, others=((1, 3, 6), (3, 70, 6)))
class ConstantMaskAndVmap(Checked):
    def decide(self, y):
        kept = y[..., torch.tensor([True, False, True, True])]
        scale = torch.vmap(torch.neg)(torch.arange(3))
        return kept * scale if kept.shape[-1] == 3 else kept


class Anchors(nn.Module):
    """Keeps its grid until the input's shape changes, as the head of YOLOv8 does."""

    shape, anchors = None, torch.empty(0)

    def forward(self, x, **options):
        if self.shape != x.shape:
            self.anchors, self.shape = self.grid(*x.shape[2:]), x.shape
        return x.flatten(2) + self.anchors

    def grid(self, height, width):
        return (torch.arange(height)[:, None] + torch.arange(width) / 100).flatten()


among(HARMLESS, example=(2, 1, 8, 8), axes=IMAGE, others=((1, 1, 4, 16), (3, 1, 30, 9)))(Anchors)
