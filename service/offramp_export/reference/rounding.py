"""Telling a wrong result from an output that rounding alone moves far.

Two correct runtimes sum in different orders, and a trainer may compute in a lower precision. A
saturated softmax or a near tie under an argmax turns that into a visible difference. A fixed
tolerance would have to suit the worst model, and then hide real faults in all others. So the model
is run again with its operators disturbed as rounding would, to see how far it moves.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from offramp_export.internals import OperatorMode
from offramp_export.internals.widened import as_held
from offramp_export.model.signature import Tensors
from offramp_export.reference.compare import deviation, scale_of
from offramp_export.reference.observe import tensors_in

_INEXACT = frozenset(
    """
    mm addmm bmm baddbmm mv addmv dot convolution sum mean var std var_mean cumsum prod logsumexp
    linalg_vector_norm _softmax _safe_softmax _log_softmax native_layer_norm native_group_norm
    native_batch_norm _native_batch_norm_legit_no_training mkldnn_rnn_layer _fft_r2c _fft_c2r
    _fft_c2c _scaled_dot_product_flash_attention_for_cpu exp log sin cos tanh sigmoid erf gelu
    silu pow rsqrt _cdist_forward cumprod logcumsumexp _grouped_mm atan2 lgamma digamma erfinv
    """.split()  # noqa: SIM905
)
_ILL_CONDITIONED = re.compile(r"linalg_(?!vector_norm)|cholesky|logdet|(layer|group|batch)_norm")
"""Their error is that of a slightly different input, and so may be far above the last place."""
_SAMPLING = re.compile(r"upsample_(bi|tri)?(linear|cubic)|grid_sampler")
"""They round a coordinate, which moves the sample by more, the more pixels there are."""
_SUMS = frozenset({"sum", "mean", "cumsum"})
_DRIFTING = frozenset({"linalg_vector_norm", "_softmax", "_log_softmax"})
"""PyTorch itself may add their terms one by one, so a file can be nearer to the truth."""
_ORDERING = frozenset({"sort", "topk"})
_SELECTING = re.compile(r"nonzero|masked_select|unique|nms|_local_scalar_dense")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "mkldnn_rnn_layer")
_SUMMATION_BITS = 20
"""Another processor sums in another order, which costs float32 about three bits."""
_ULPS = 8
_MARGIN = 4
_SEEDS = (1, 2)


class Rounding(OperatorMode):
    """Moves inexact operators in the last place, or else products by a lower precision's error."""

    def __init__(self, seed: int, sign: int = 1, mantissa_bits: int | None = None) -> None:
        super().__init__()
        self.selects = False
        """Whether values have decided the size of a result."""
        self._generator = torch.Generator().manual_seed(seed)
        self._sign = sign
        self._step = mantissa_bits and 2.0 ** -min(mantissa_bits, _SUMMATION_BITS)

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_mask = name == "index" and any(t.dtype == torch.bool for t in tensors_in(args[1]))
        self.selects |= is_mask or _SELECTING.search(name) is not None
        if self._step is None:
            return self._in_last_place(name, operator, args, kwargs)
        is_product = name in _PRODUCTS or "scaled_dot_product" in name
        # An outer product makes a table of angles, which models keep in float32 on purpose.
        if not is_product or (name in ("mm", "bmm") and args[0].shape[-1] == 1):
            return operator(*args, **kwargs)
        result = operator(*map(self._rounded, args), **kwargs)
        is_tuple = isinstance(result, tuple)
        return tuple(map(self._rounded, result)) if is_tuple else self._rounded(result)

    def _rounded(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()) or value.is_sparse:
            return value
        if as_held(value).dtype != value.dtype:  # The trainer had these very bits.
            return value
        error = torch.rand(value.shape, generator=self._generator).sub_(0.5).mul_(self._step or 0)
        limits = torch.finfo(value.dtype)  # Masks hold the lowest number, which must stay finite.
        rounded = torch.empty_like(value).copy_(value * error.add_(1))
        return torch.where(value.isfinite(), rounded.clamp_(limits.min, limits.max), value)

    def _in_last_place(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _ORDERING and args[0].is_floating_point() and not kwargs.get("stable"):
            # Elements that are nearly equal may change places.
            keys = args[0] + self._noise(args[0]) * (scale_of(args[0]) or 1)
            args = (keys, *args[1:])
        if _ILL_CONDITIONED.search(name):
            args = [self._moved(arg, 1) for arg in args[:2]] + list(args[2:])
        elif name in _SUMS and args[0].is_floating_point():
            # Terms that cancel leave their errors behind. Counts have none.
            args = (self._moved(args[0], (args[0] != args[0].round()) / 4), *args[1:])
        if name in _DRIFTING and args[0].dtype == torch.float32 and not kwargs:
            return self._moved(operator(args[0].double(), *args[1:]).float(), 1)
        result = operator(*args, **kwargs)
        if name.startswith("_fft_"):  # A quiet band has the error of the loud ones.
            real = torch.view_as_real(result) if result.is_complex() else result
            real += self._noise(real) * (scale_of(real) / _ULPS)
        if _SAMPLING.search(name) and result.is_floating_point():
            pixels = max(args[0].shape[2:])
            result += self._noise(result) * (pixels / _ULPS * scale_of(args[0]))
        elif name == "_euclidean_dist":  # It subtracts a product from the squared lengths.
            lengths = scale_of(args[0]) ** 2 + scale_of(args[1]) ** 2
            result = (result**2 + self._noise(result) * lengths * args[0].shape[-1]).abs().sqrt()
        elif name in _INEXACT:
            for tensor in tensors_in(result):
                real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                if real.is_floating_point():
                    # Whole numbers are counts and masks, which every runtime gets exactly.
                    real.mul_(1 + self._noise(real) * (real != real.round()))
        return result

    def _moved(self, value: Any, share: Tensor | float) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        return value * (1 + self._noise(value) * share).to(value.dtype)

    def _noise(self, like: Tensor) -> Tensor:
        # Half precision is summed in float32 and rounded once.
        ulps = _ULPS if like.element_size() > 2 else 1
        noise = torch.randn(like.shape, generator=self._generator).to(like.dtype)
        return noise.mul_(self._sign * ulps * torch.finfo(like.dtype).eps)


def rounding_slack(run: Callable[[], Tensors], outputs: Tensors) -> list[Tensor]:
    """For each element of each output, flat, the error that rounding can explain."""
    moved = [torch.zeros_like(deviation(output, output)) for output in outputs]
    for seed in _SEEDS:
        for sign in (1, -1):  # One of two opposite pushes flips any near tie.
            with Rounding(seed, sign):
                again = run()
            for most, output, other in zip(moved, outputs, again, strict=True):
                torch.maximum(most, deviation(output, other).to(most.dtype), out=most)
    slack = []
    for most, output in zip(moved, outputs, strict=True):
        if not (output.is_floating_point() or output.is_complex()):
            slack.append(most.masked_fill(most > 0, torch.inf))
            continue
        # Four runs sample each element poorly, so the typical movement is added to its own.
        typical = min(scale_of(most), 1e-2 * scale_of(output))
        slack.append(_MARGIN * (most + typical))
    return slack


@contextmanager
def noting_autocast(note: Callable[[], object]) -> Iterator[None]:
    """Call `note` if the model asks for autocast itself, which the worker does not follow."""
    construct: Any = torch.autocast.__init__

    def noted(
        block: Any, device_type: str, dtype: Any = None, enabled: bool = True, *a: Any, **k: Any
    ) -> None:
        if enabled and dtype is not torch.float32:
            note()
        construct(block, device_type, dtype, enabled, *a, **k)

    with mock.patch.object(torch.autocast, "__init__", noted):
        yield
