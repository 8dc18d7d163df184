"""Page-locks a buffer, so that CUDA copies into it directly and asynchronously."""

from __future__ import annotations

import logging
from functools import partial

import torch

from offramp.upload.buffers import Buffer

log = logging.getLogger("offramp")

_PORTABLE = 1  # cudaHostRegisterPortable: for every device, not only the current one.


def pin(buffer: Buffer, device: torch.device) -> None:
    """Costs time once for each buffer. Where it fails, copies are slower and just as right.

    Each thread's current device starts at 0, so without `device` every rank that submits or cleans
    up on another thread would get a CUDA context there.
    """
    if buffer.unpin is not None:
        return
    address = torch.frombuffer(buffer.memory, dtype=torch.uint8).data_ptr()
    with torch.cuda.device(device):
        error = torch.cuda.cudart().cudaHostRegister(address, buffer.capacity, _PORTABLE)
    if int(error) == 0:
        buffer.resident = buffer.capacity
        buffer.unpin = partial(_unpin, address, device)
        return
    buffer.unpin = lambda: None
    log.warning("Offramp: %d bytes could not be page-locked (%s).", buffer.capacity, error)
    try:
        torch.ones(1, device=device)  # Zeros need no kernel.
    except RuntimeError:
        # CUDA reports the failure again at the next kernel launch. Better here than in training.
        return


def _unpin(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
