"""What a format without a graph provides."""

from __future__ import annotations

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import ClassVar

from torch import Tensor, nn

from offramp.snapshot import tokens
from offramp.snapshot.format.inputs import Call
from offramp.snapshot.tokens import Tokens
from offramp_export.graphless.trained import Trained
from offramp_export.model import tensors
from offramp_export.model.flat import Method, Outputs
from offramp_export.reference.language import Closeness

Runner = Callable[[Call, Outputs], Outputs]
"""The files' outputs for a call. It gets PyTorch's, for those parts that mean nothing."""


class Checkpoint(ABC):
    file: ClassVar[str]
    """Its name in the export, which may be a folder's."""
    route: ClassVar[str]
    """The program that runs it."""
    needs: ClassVar[str | None] = None
    """The format from whose files, `source`, this one is made."""
    limit: ClassVar[Closeness | None] = None
    """For reduced precision."""
    merges: ClassVar[bool] = False
    """Whether it is where an adapter is merged."""

    def __init__(self, name: str, trained: Trained, folder: Path, source: Checkpoint | None):
        self.name = name
        self.trained = trained
        self.path = folder / self.file
        self.source = source

    def check(self) -> None:  # noqa: B027
        """Refuses a model that the format is not for, before anything is written."""

    @abstractmethod
    def write(self) -> list[str]:
        """Returns any warnings, each as the end of a sentence about the file."""

    @abstractmethod
    def open(self) -> Runner:
        """As a user would."""

    def open_unrounded(self) -> Runner | None:
        """With all that accounts for the `rounding` undone, if that can be done."""
        return None

    @abstractmethod
    def tokens(self, trainers: Tokens) -> Tokens:
        """What the files' own tokenizer makes of the same texts."""

    @property
    def rounding(self) -> float:
        """The share of an output by which rounding may move it on average, if it may at all."""
        return 0

    def misfit(self, call: Call, outputs: Outputs) -> str:
        """Why the files do not take this call of the model, if they do not."""
        return ""

    def meant(self, call: Call) -> Tensor | None:
        """If the files give logits alone, the positions of a call that they give them for."""
        return None

    def files(self) -> list[Path]:
        return sorted(filter(Path.is_file, [self.path, *self.path.rglob("*")]))

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files())

    def discard(self) -> None:
        (shutil.rmtree if self.path.is_dir() else Path.unlink)(self.path)


def runner(model: nn.Module, trained: Trained) -> Runner:
    """It computes in float32, as the worker's model does, so that only the weights can differ."""
    was_narrow = tensors.has_bfloat16(model.parameters())
    tensors.upcast(model, trained.request.scratch, on_demand=tensors.is_large(model))
    method = Method.at(model.eval(), trained.request.options.method, upcast=was_narrow)
    return lambda call, like: method.outputs(call)


def read_tokens(folder: Path, texts: Iterable[str] | None = None) -> Tokens:
    import transformers

    return tokens.of(transformers.AutoTokenizer.from_pretrained(folder), texts)
