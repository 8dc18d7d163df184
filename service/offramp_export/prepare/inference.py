"""The settings under which a model is run and exported."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.nn import attention

from offramp_export.internals import autocast_disabled, autograd_functions_inlined
from offramp_export.internals.speed import (
    arithmetic_remembered,
    constancy_remembered,
    linear_in_weights,
)


@contextmanager
def inference() -> Iterator[None]:
    # The fused attention path zeroes padded rows, which no exporter can record.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            autograd_functions_inlined(),
            autocast_disabled(),
            # GPU code may allow only attention kernels that a CPU lacks. All compute the same.
            mock.patch.object(attention, "_sdpa_kernel", return_value=None),
            mock.patch.multiple(
                torch.cuda, synchronize=_idle, empty_cache=_idle, device=nullcontext
            ),
            mock.patch.multiple(torch.cuda.nvtx, range_push=_idle, range_pop=_idle, mark=_idle),
            linear_in_weights(),
            arithmetic_remembered(),
            constancy_remembered(),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _idle(*args: object, **kwargs: object) -> None:
    """In place of a call to CUDA that changes no result."""
