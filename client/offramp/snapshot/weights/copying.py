"""Copies weights into host memory on another thread, and keeps a later write from tearing them."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from offramp.errors import CaptureError
from offramp.snapshot.weights.checksum import Checksums
from offramp.snapshot.weights.replacement import listed

_POLL_SECONDS = 0.0002


class Copy:
    """Made on the trainer's thread, and run on another.

    Args:
        targets: By key, where each tensor goes.
        sources: Some or all of those keys, with the live tensors.
        guarded: Whether the trainer goes on before the copy has ended.
    """

    def __init__(
        self, targets: Mapping[str, Tensor], sources: Mapping[str, Tensor], *, guarded: bool = False
    ) -> None:
        self._targets = targets
        self._sources: dict[torch.device, dict[str, Tensor]] = {}
        exposed: dict[str, Tensor] = {}
        for key, tensor in sources.items():
            if guarded and (tensor := _copy_on_write(live := tensor.detach())) is live:
                exposed[key] = tensor
            self._sources.setdefault(tensor.device, {})[key] = tensor
        self._before = Checksums.of_tensors(exposed)
        self._streams = {each: _side_stream(each) for each in self._sources if each.type == "cuda"}
        self._error: Exception | None = None
        self._has_ended = False

    def run(self) -> None:
        """Never raises. `verify` does."""
        try:
            with torch.inference_mode():
                while self._sources:
                    self._copy_from(*self._sources.popitem())
        except Exception as error:
            self._error = error
        finally:
            self._has_ended = True

    def _copy_from(self, device: torch.device, sources: Mapping[str, Tensor]) -> None:
        targets, stream = [self._targets[key] for key in sources], self._streams.get(device)
        with _on(stream):
            # One call for all, which needs the interpreter's lock only once.
            torch._foreach_copy_(targets, [*sources.values()], non_blocking=stream is not None)

    def wait(self) -> None:
        """Polling takes no lock, which a Ctrl-C could leave taken."""
        while not self._has_ended:
            time.sleep(_POLL_SECONDS)

    def verify(self) -> None:
        """After `run`: raise unless the targets hold what the sources did at the start."""
        if self._error is not None:
            raise self._error
        before = self._before.values()
        after = Checksums.of_tensors({key: self._targets[key] for key in before}).values()
        if torn := [key for key in before if before[key] != after[key]]:
            raise CaptureError(
                f"{listed(torn, 1)} changed while it was being copied. After `overlap`, only the "
                "optimizers that were given to it may write to parameters between submit() and "
                "their next step."
            )


def _copy_on_write(tensor: Tensor) -> Tensor:
    """A twin that keeps the present values, since whoever writes gets memory of their own.

    Or else the tensor itself, if others may know its address: NumPy, a process, a CUDA graph.
    """
    storage = tensor.untyped_storage()
    if type(tensor) is Tensor and tensor.is_cpu and storage.resizable() and not storage.is_shared():
        with suppress(RuntimeError):  # Another allocator's, such as that of pinned memory.
            return torch._lazy_clone(tensor)
    return tensor


@functools.cache
def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch deals streams from a small pool, so a new one each time would come to be NCCL's."""
    return torch.cuda.Stream(device)


def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One that begins after all that the trainer has queued so far."""
    stream = _own_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return stream


@contextmanager
def _on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()
