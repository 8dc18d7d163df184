"""What a format provides: a part in, files out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from offramp.snapshot.options import Options
from offramp_export.cache.store import CachedGraph
from offramp_export.manifest import FormatEntry
from offramp_export.model.flat import copies
from offramp_export.model.signature import Signature, Tensors, misfit
from offramp_export.reference.artifact import Findings, Runner, validate_artifact
from offramp_export.reference.compare import AverageTolerance
from offramp_export.trace.conversion import Conversion
from offramp_export.workspace import meant

Route = Callable[[Path], None]
"""Writes an artifact that may be wrong."""

_ON_THE_HUB = {"model.onnx": "", "model.fp16.onnx": "_fp16", "model.int8.onnx": "_quantized"}
_ON_THE_HUB |= {"model.int4.onnx": "_q4"}


class Format(ABC):
    """One kind of file. A subclass says how to write and open it, and the rest is done for it."""

    file: str
    """Its name in the export, which may lie in a folder."""
    stage: ClassVar[str] = "convert"
    needs: ClassVar[str | None] = None
    """The format from whose validated file, `source`, this one is made."""
    tolerance: ClassVar[AverageTolerance | None] = None
    """For reduced precision. It replaces the usual comparison."""
    checks_axes: ClassVar[bool] = True
    """Whether a file must raise for sizes outside the declared axes."""
    races: ClassVar[bool] = False
    """Whether the fastest route that passes wins, and not the first."""

    def __init__(self, name: str, conversion: Conversion, made_from: Format | None = None) -> None:
        self.name = name
        self.conversion = conversion
        self.made_from = made_from
        self.file = _placed(self.file, conversion.options)
        self.path = conversion.folder / self.file

    @property
    def source(self) -> Path:
        assert self.made_from is not None
        return self.made_from.path

    @property
    def signature(self) -> Signature:
        """The inputs that a file takes, and their axes."""
        return self.conversion.signature

    @abstractmethod
    def routes(self) -> Mapping[str, Route]:
        """By name, best first."""

    @cached_property
    def all_routes(self) -> Mapping[str, Route]:
        return self.routes()

    @property
    def rivals(self) -> Collection[str]:
        """The routes that race each other. Any other wins by passing."""
        return self.all_routes if self.races else ()

    @abstractmethod
    def load(self, path: Path) -> Runner:
        """Open the saved file as a user would."""

    def load_route(self, route: str) -> Runner:
        """Open what a route has just written, to validate it."""
        return self.load(self.path)

    def load_published(self) -> Runner:
        """Open the finished files, to replay the trainer's calls."""
        return self.load(self.path)

    def add_probes(self, route: str) -> None:
        """Add what a route's file must pass besides the probes of values."""
        self.conversion.reference.probe_sizes()

    def files(self) -> list[Path]:
        """All that a route may write."""
        is_hubs = self.conversion.options.hub_name and self.path.suffix == ".onnx"
        return [self.path, Path(f"{self.path}{'_' if is_hubs else '.'}data")]

    def validate(self, run: Runner) -> Findings:
        reference = self.conversion.reference
        return validate_artifact(run, reference, self.tolerance, checks_axes=self.checks_axes)

    def misfit(self, inputs: Tensors) -> str | None:
        """Why the files do not take these inputs of the model, if they do not."""
        return misfit(self.signature, inputs)

    def answer(self, run: Runner, inputs: Tensors, like: Tensors) -> Tensors:
        """The model's outputs as the files give them. `like` are PyTorch's."""
        return run(inputs)

    def lacks(self) -> str:
        """A sentence on what the model takes and the files do not, if there is such a thing."""
        return ""

    def workload(self, run: Runner) -> Callable[[], object]:
        """What is timed."""
        return lambda: run(copies(self.conversion.reference.example.inputs))

    def describe(self, entry: FormatEntry, run: Runner) -> FormatEntry:
        """The entry of the route that has won, with what only this format knows."""
        return entry

    def caveats(self, entry: FormatEntry) -> list[str]:
        """Each continues a sentence about the file."""
        return []

    def graph_to_keep(self, entry: FormatEntry) -> CachedGraph | None:
        return None

    def written(self) -> list[Path]:
        return [path for path in self.files() if path.exists()]

    def stamp(self) -> list[tuple[int, ...]]:
        """Any change to the files changes it."""
        return [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, self.written())]

    def size(self) -> int:
        return sum(meant(path).stat().st_size for path in self.written())

    def discard(self) -> None:
        for path in self.written():
            path.unlink()


def _placed(file: str, options: Options) -> str:
    if options.hub_name and file in _ON_THE_HUB:
        return f"{options.hub_name}{_ON_THE_HUB[file]}.onnx"
    return f"{options.folder}/{file}" if options.folder else file
