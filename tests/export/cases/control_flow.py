"""Python that looks at sizes and values, of which a trace keeps one path."""

import torch

from tests.export.cases.case import ROWS, SEQUENCE, STEPS, Head, case, normal

SCRIPT_ONLY = {"formats": ("pt2",)}


def scaled_rows(factor):
    return lambda: [*ROWS(), (torch.randn(3, 6) * factor,)]


def long_steps(length):
    return lambda: [*STEPS(), (torch.randn(1, length, 6),)]


@case(scaled_rows(100), refused="value_dependent_branch", **SCRIPT_ONLY)
class ValueDependentBranch(Head):
    def forward(self, x):
        if x.abs().max() > 20:
            x = x / 255
        return self.head(x)


@case(scaled_rows(1e6), refused="value_dependent_branch", **SCRIPT_ONLY)
class BranchThatNoProbeTakes(Head):
    def forward(self, x):
        if x.abs().max().item() > 1e5:
            x = x / 1e6
        return self.head(x)


@case(refused="value_dependent_branch", mentions="control_flow.py")
class BranchThatDoesNotCompile(Head):
    def forward(self, x, **options):
        return self.head(x / 1e6 if x.max() > 1e5 else x)


@case(refused="value_dependent_branch", mentions="control_flow.py")
class BranchOnWhatWasWrittenThroughView(Head):
    def forward(self, x, **options):
        peaks = torch.zeros(2, 6)
        everything = peaks.flatten()
        peaks[0].copy_(x.amax(0))
        return self.head(x / 1e6 if everything.max() > 1e5 else x)


@case(refused="value_dependent_branch", mentions="control_flow.py")
class BranchThatReturnsOrRaises(Head):
    def forward(self, x, **options):
        if x.max() > 1e5:
            if x.isfinite().all():
                return self.head(x / 1e6)
            raise ValueError("not finite")
        return self.head(x)


@case(refused="value_dependent_branch")
class BranchOnSelection(Head):
    def forward(self, x, **options):
        outliers = x[x > 1e5]
        return self.head(x if len(outliers) == 0 else x.clamp(max=1))


@case(refused="value_dependent_branch", mentions="control_flow.py")
class DetourThroughNumpy(Head):
    def forward(self, x):
        return self.head(torch.from_numpy(x.numpy().cumsum(1)))


@case(refused="value_dependent_branch", mentions="control_flow.py")
class ExpertChosenByIndex(Head):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList([Head(), Head()])

    def forward(self, x):
        return self.experts[(x.max() > 1e5).long()](x)


@case()
class SizeFromValues(Head):
    def forward(self, x):
        count = (x[0] > 0).sum() + 1
        return self.head(x) + torch.ones(count, 4).sum(0)


@case(scaled_rows(100))
class NumberFromItem(Head):
    def forward(self, x):
        return self.head(x / x.abs().max().item())


@case(scaled_rows(100), refused="value_dependent_branch", **SCRIPT_ONLY)
class LoopUntilSmall(Head):
    def forward(self, x):
        while x.abs().max() > 10:
            x = x / 2
        return self.head(x)


@case(refused="value_dependent_branch", **SCRIPT_ONLY)
class CheckThatOnlyRaises(Head):
    def forward(self, x, **options):
        if x.isnan().any():
            raise ValueError("NaN in the input")
        return self.head(x)


@case(refused="value_dependent_branch", **SCRIPT_ONLY)
class BranchOnBuffer(Head):
    def __init__(self):
        super().__init__()
        self.register_buffer("calibrated", torch.tensor(True))

    def forward(self, x, **options):
        return self.head(x * 2 if self.calibrated else x)


@case(scaled_rows(100))
class TorchCond(Head):
    def forward(self, x):
        return self.head(torch.cond(x.abs().max() > 20, lambda x: x / 255, torch.clone, (x,)))


@case(STEPS, SEQUENCE, refused="size_dependent_branch", mentions="'length'", **SCRIPT_ONLY)
class LengthDependentBranch(Head):
    def forward(self, x):
        if x.shape[1] > 32:
            x = x[:, -32:]
        return self.head(x).tanh().mean(dim=1)


@case(long_steps(70_000), SEQUENCE, refused="size_dependent_branch", **SCRIPT_ONLY)
class BranchAtDistantLength(Head):
    def forward(self, x):
        return self.head(x[:, ::2] if x.shape[1] > 65_536 else x).mean(dim=1)


@case(long_steps(77), SEQUENCE, refused="size_dependent_branch", mentions="control_flow.py")
class BranchAtOneLength(Head):
    def forward(self, x, **options):
        return self.head(-x if x.shape[1] == 77 else x)


@case(refused="size_dependent_branch", **SCRIPT_ONLY)
class BranchOnBatchOfOne(Head):
    def forward(self, x):
        return self.head(x if x.shape[0] == 1 else x - x.mean(0))


@case(STEPS, SEQUENCE, refused="size_dependent_branch", **SCRIPT_ONLY)
class LoopOverSteps(Head):
    def forward(self, x):
        total = self.head(x[:, 0])
        for step in range(1, x.shape[1]):
            total = total.tanh() + self.head(x[:, step])
        return total


@case()
class SizeThroughLen(Head):
    def forward(self, x):
        return self.head(x) / len(x)


@case(normal((2, 8, 6), (1, 3, 6), (2, 10, 6), (3, 16, 6)), SEQUENCE)
class PaddingToMultiple(Head):
    def forward(self, x):
        x = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[1] % 4))
        return self.head(x).reshape(x.shape[0], -1, 4, 4).mean(2)
