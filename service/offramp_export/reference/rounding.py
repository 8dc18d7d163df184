"""Telling a wrong artifact from an output that rounding alone moves far.

Two correct runtimes sum in different orders. A saturated softmax or a near tie under an argmax
turns that last bit into a visible difference. To measure this, the eager model is run again with
the results of its inexact operators moved by a few units in the last place.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offramp_export.internals import OperatorMode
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
_ORDERING = frozenset({"sort", "topk"})
_ULPS = 8
_MARGIN = 4
_SEEDS = (1, 2)


class _Jitter(OperatorMode):
    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._sign = sign

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _ORDERING and args[0].is_floating_point() and not kwargs.get("stable"):
            # Elements that are nearly equal may change places.
            keys = args[0] + self._noise(args[0]) * (scale_of(args[0]) or 1)
            args = (keys, *args[1:])
        if _ILL_CONDITIONED.search(name):
            args = [self._moved(arg, 1) for arg in args[:2]] + list(args[2:])
        elif name in _SUMS and args[0].is_floating_point():
            # Terms that cancel leave their errors behind. Counts have none.
            args = (self._moved(args[0], (args[0] != args[0].round()) / 4), *args[1:])
        result = operator(*args, **kwargs)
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
            with _Jitter(seed, sign):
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
