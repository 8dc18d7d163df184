"""The file of a snapshot that holds an evaluation's batches. Like a sample, it is not published."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from offramp.errors import UsageError
from offramp.snapshot.format import tree
from offramp.snapshot.format.inputs import Call
from offramp.snapshot.format.tensors import header_for, load_tensors, views

FILE = "sample-evaluation.safetensors"
MOST_BYTES, MOST_TENSORS = 2**29, 2**16
_STRUCTURE = "structure"


class Batch(NamedTuple):
    call: Call
    targets: Any


def encode(batches: Iterable[Batch]) -> bytes:
    """The same batches give the same bytes. It stops reading as soon as they are too large."""
    tensors: dict[str, torch.Tensor] = {}
    texts, size = [], 0

    def store(tensor: torch.Tensor, path: str) -> str:
        nonlocal size
        size += tensor.nbytes
        _check(size, len(tensors))
        # A loader may fill the same memory again.
        tensors[key := str(len(tensors))] = tensor.detach().to("cpu", copy=True)
        return key

    for number, batch in enumerate(batches):
        texts.append(msgspec.json.encode(tree.encode(tuple(batch), f"batches[{number}]", store)))
        _check(size := size + len(texts[-1]), number)
    if not texts:
        raise UsageError("The evaluation has no batches. An iterator can be read only once.")
    tensors[_STRUCTURE] = torch.frombuffer(bytearray(b"\n".join(texts)), dtype=torch.uint8)
    header = header_for(tensors)
    memory = bytearray(header.file_size)
    memory[: len(header.encoded)] = header.encoded
    for key, view in views(header, memory).items():
        view.copy_(tensors.pop(key))
    return bytes(memory)


def read(path: Path) -> list[Batch]:
    tensors = load_tensors(path)
    lines = tensors[_STRUCTURE].numpy().tobytes().splitlines()
    return [Batch(*tree.decode(msgspec.json.decode(each), tensors.__getitem__)) for each in lines]


def _check(size: int, count: int) -> None:
    if size > MOST_BYTES or count >= MOST_TENSORS:
        raise UsageError(
            f"An evaluation may take {MOST_BYTES // 2**20} MiB in {MOST_TENSORS:,} tensors, and "
            "this one takes more. Pass a part of the set."
        )
