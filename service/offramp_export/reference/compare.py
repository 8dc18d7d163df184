"""How far one output may lie from another."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PRECISION = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-4, torch.float64: 1e-6}
PRECISION[torch.quint8] = 5e-2  # The last digit can move an activation by one of its 128 steps.
"""The error allowed, as a share of an element's size plus the same share of the output's scale."""

_BLOCK = 2**17  # Temporaries of this many elements stay in the cache.
_SAMPLE = 2**16
_MASKED = -1e4  # The mildest value in common use for a masked logit.
_LEAST_GROUP = 16  # Fewer elements may all be small by chance.
_GAP = 4  # Scales this far apart, with none between them, belong to different quantities.


@dataclass(frozen=True)
class Difference:
    max_abs_error: float = 0.0
    tolerance_used: float = 0.0
    """The worst error over the error allowed."""
    detail: str = ""

    @property
    def passes(self) -> bool:
        return self.tolerance_used <= 1


@dataclass(frozen=True)
class Tolerance:
    """Element by element: `|error| <= atol + rtol * |expected|`. Integers must be equal."""

    precision: float
    """The coarsest that the model computes in."""
    atol: float | None = None
    rtol: float | None = None

    def compare(self, expected: Tensor, actual: Tensor, slack: Tensor | None = None) -> Difference:
        """`slack` is a further error allowed for each element."""
        if misfit := _misfit(expected, actual):
            return misfit
        shape, exact = expected.shape, not _is_continuous(expected)
        share = max(self.precision, PRECISION.get(expected.dtype.to_real(), 0))
        atol = (
            share * _scales(expected)
            if self.atol is None
            else torch.tensor(self.atol, dtype=torch.float64)
        )
        expected, actual = _real(expected), _real(actual)
        rtol = share if self.rtol is None else self.rtol
        largest, worst, detail = 0.0, 0.0, ""
        for start in range(0, len(expected), _BLOCK):
            block = slice(start, start + _BLOCK)
            error = _errors(expected[block], actual[block])
            size = expected[block].to(error.dtype).abs().nan_to_num_(0, 0)
            allowed = size.zero_().add_(0.5) if exact else size.mul_(rtol)
            if not exact:
                allowed += atol[block] if atol.dim() else atol
            if slack is not None:
                allowed += slack[block]
            used = (error / allowed).nan_to_num_(0, math.inf)
            largest = max(largest, float(error.max()))
            if float(used.max()) > worst:
                index = int(used.argmax())
                worst, at = float(used[index]), start + index
                position = _position(at * math.prod(shape) // len(expected), shape)
                limit = 0 if exact else allowed[index]
                detail = (
                    f"is {actual[at].item():.7g} at {position} where PyTorch gives "
                    f"{expected[at].item():.7g} (allowed error: {limit:.2g})"
                )
        return Difference(largest, worst, detail)

    def is_close(self, expected: Mapping[Any, Tensor], actual: Mapping[Any, Tensor]) -> bool:
        """Whether both have the same outputs, and each passes."""
        is_alike = expected.keys() == actual.keys()
        return is_alike and all(self.compare(t, actual[key]).passes for key, t in expected.items())


@dataclass(frozen=True)
class AverageTolerance:
    """For reduced precision: the RMS error as a share of the output's RMS.

    A quantity of a smaller scale in that output is also judged by itself. For integers, it is the
    share of elements that may differ.
    """

    share: float

    def compare(self, expected: Tensor, actual: Tensor, least_scale: float = 0) -> Difference:
        if misfit := _misfit(expected, actual):
            return misfit
        if not expected.numel():
            return Difference()
        continuous, scales = _is_continuous(expected), _scales(expected)
        expected, actual = _real(expected), _real(actual)
        error = _errors(expected, actual)
        if continuous:
            error[(expected <= _MASKED) & (actual <= _MASKED * 0.99)] = 0
            scale = max(scale_of(expected), least_scale, torch.finfo(torch.float32).tiny)
            found = _rms(error) / scale
            for smaller in scales.unique()[:-1]:
                if len(group := error[scales == smaller]) >= _LEAST_GROUP:
                    found = max(found, _rms(group) / float(smaller) * scale_of(expected) / scale)
        else:
            found = float((error > 0).float().mean())
        detail = f"is off by {found:.1%} on average, and {self.share:.1%} is allowed"
        return Difference(float(error.max()), found / self.share, detail)


def scale_of(output: Tensor) -> float:
    """The root mean square, without masked logits, which would make any error look small."""
    flat = _real(output)
    sample = flat[:: len(flat) // _SAMPLE | 1].double()
    sample = sample[sample.isfinite()]
    if len(sample) and sample.min() <= _MASKED:
        masked = (sample <= _MASKED) & (sample <= sample.min() * 0.99)
        sample = sample if masked.all() else sample[~masked]
    return _rms(sample) if len(sample) else 0.0


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _scales(output: Tensor) -> Tensor:
    """The output's scale, or one for each element, flat, if it holds quantities of several scales.

    Scores beside pixel coordinates would otherwise pass whatever their values. The slices along
    each axis are grouped by scale. A slice may also be small by chance, with an error as large as
    its neighbours': so a group gets some times its own scale, and none counts as below 1.
    """
    scale = scale_of(output)
    scales = torch.tensor(scale, dtype=torch.float64)
    if scale <= _GAP or not output.is_floating_point():
        return scales
    output = torch.atleast_2d(output)
    for axis, count in enumerate(output.shape):
        if count == 1:
            continue
        others = [other for other in range(output.dim()) if other != axis]
        dtype = torch.promote_types(output.dtype, torch.float32)
        norms = torch.linalg.vector_norm(output.detach(), dim=others, keepdim=True, dtype=dtype)
        own = (norms / math.sqrt(output.numel() / count)).nan_to_num(scale, scale).clamp(min=1)
        rising = own.flatten().sort().values
        tops = rising[:-1][(rising[1:] >= _GAP * rising[:-1]) & (_GAP * rising[:-1] < scale)]
        if len(tops):
            groups = torch.cat([_GAP * tops, tops.new_tensor([scale])])
            scales = torch.minimum(scales, groups[torch.bucketize(own, tops)])
    return scales.expand(output.shape).flatten() if scales.dim() else scales


def deviation(expected: Tensor, actual: Tensor) -> Tensor:
    """The error of each element, flat. It is infinite everywhere if the shapes differ."""
    if expected.shape != actual.shape:
        return torch.full((len(_real(expected)),), math.inf)
    return _errors(_real(expected), _real(actual))


def _errors(expected: Tensor, actual: Tensor) -> Tensor:
    if not expected.is_floating_point():
        apart = (actual.double() - expected.double()).abs_()
        return torch.maximum(apart, (actual != expected).double())
    dtype = torch.promote_types(expected.dtype, torch.float32)
    error = (actual.to(dtype) - expected.to(dtype)).abs_()
    if not error.sum().isfinite():
        error.nan_to_num_(math.inf, math.inf)
        # Where PyTorch itself gives NaN there is no right answer.
        error[(actual == expected) | expected.isnan()] = 0
    return error


def _misfit(expected: Tensor, actual: Tensor) -> Difference | None:
    for found, wanted in (
        (list(actual.shape), list(expected.shape)),
        (actual.dtype, expected.dtype),
    ):
        if found != wanted:
            return Difference(math.inf, math.inf, f"is {found} where PyTorch gives {wanted}")
    return None


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()


def lost_nan(expected: Tensor, actual: Tensor) -> str:
    """Where PyTorch gives NaN and the artifact a number, which `compare` lets pass."""
    lost = (expected.isnan() & ~actual.isnan()).nonzero()
    if not len(lost):
        return ""
    position = lost[0].tolist()
    return f"is {actual[tuple(position)].item():.7g} at {position} where PyTorch gives nan"


def _position(index: int, shape: torch.Size) -> list[int]:
    position = []
    for size in reversed(shape):
        index, rest = divmod(index, size)
        position.append(rest)
    return position[::-1]
