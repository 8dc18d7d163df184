"""A layer that exists only as a Triton kernel."""

import torch
import triton
import triton.language as tl

_BLOCK = 256


@triton.jit
def _square(source, target, count, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    x = tl.load(source + places, mask=places < count)
    tl.store(target + places, x * x, mask=places < count)


def squared(x):
    result = torch.empty_like(x)
    _square[(triton.cdiv(x.numel(), _BLOCK),)](x, result, x.numel(), block=_BLOCK)
    return result
