"""What a format provides, and the search for a route to it that passes validation."""

from __future__ import annotations

import errno
import shutil
import textwrap
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from offramp_export.formats.failure import route_failed
from offramp_export.formats.timing import glance_ms, latencies_ms
from offramp_export.model.signature import Signature
from offramp_export.reference.artifact import Findings, Runner, validate_artifact
from offramp_export.reference.compare import AverageTolerance
from offramp_export.reference.reference import copies
from offramp_export.refusal import NoRoom, Refusal, short_traceback
from offramp_export.trace.conversion import Conversion
from offramp_export.workspace import FULL_BYTES

Route = Callable[[Path], None]
"""Writes an artifact that may be wrong."""
_Passed = tuple[str, Runner, dict[str, Any]]

_CLEARLY, _NOISE_MS = 0.9, 0.05

# When every route fails, the reason that says most about the model is the one reported.
_MOST_TELLING = (
    "unstable",
    "size_dependent_branch",
    "value_dependent_branch",
    "precision_lost",
    "mismatch",
    "conversion_failed",
)


class Format(ABC):
    """One kind of file. A subclass says how to write and open it, and the rest is done for it."""

    file: ClassVar[str]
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
        self.path = conversion.journal.workspace.output / self.file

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

    @abstractmethod
    def load(self, path: Path) -> Runner:
        """Open the saved file as a user would."""

    def load_route(self, route: str) -> Runner:
        """Open what a route has just written, to validate it."""
        return self.load(self.path)

    def add_probes(self, route: str) -> None:
        """Add what a route's file must pass besides the probes of values."""
        self.conversion.reference.probe_sizes()

    def files(self) -> list[Path]:
        """All that a route may write."""
        return [self.path, Path(f"{self.path}.data")]

    def validate(self, run: Runner) -> Findings:
        reference = self.conversion.reference
        return validate_artifact(run, reference, self.tolerance, checks_axes=self.checks_axes)

    def workload(self, run: Runner) -> Callable[[], object]:
        """What is timed."""
        return lambda: run(copies(self.conversion.reference.example.inputs))

    def passed(self, entry: dict[str, Any], run: Runner) -> None:  # noqa: B027
        """A route has won. `entry` is the format's part of the manifest."""

    def written(self) -> list[Path]:
        return [path for path in self.files() if path.exists()]

    def discard(self) -> None:
        for path in self.written():
            path.unlink()

    def deliver(self) -> None:
        """Leave a validated artifact, or nothing and raise a refusal."""
        journal = self.conversion.journal
        entry: dict[str, Any] = {"rejected_routes": []}
        journal.details["formats"][self.name] = entry
        journal.enter(self.stage)
        passing = self._passing(entry["rejected_routes"])
        name, run, findings = self._fastest(passing, entry) if self.races else next(passing)
        for caveat in findings.pop("caveats"):
            journal.warn(f"{self.file} {caveat}")
        size = sum(path.stat().st_size for path in self.written())
        entry.update(file=self.file, size=size, route=name, **findings)
        self.passed(entry, run)
        if "latency_ms" not in entry:
            entry["latency_ms"] = glance_ms(self.workload(run))
        journal.log(
            f"{self.name}: the route '{entry['route']}' matched on {entry['probes']} probes. "
            f"The largest error is {entry['max_abs_error']:.3g}."
        )

    def _passing(self, rejected: list[dict[str, str]]) -> Iterator[_Passed]:
        """Each route that passes, while its files are in place. Raises if there is none."""
        journal, routes = self.conversion.journal, self.routes()
        refusals: dict[str, Refusal] = {}
        for name, route in routes.items():
            journal.enter("validate")
            self.add_probes(name)
            try:
                yield name, *self._attempt(name, route)
            except Refusal as refusal:
                self.discard()
                if refusal.code not in _MOST_TELLING:
                    raise
                # A copy, since the traceback holds the loaded artifact and its memory.
                refusals[name] = Refusal(refusal.code, refusal.message, refusal.lines)
                rejected.append({"route": name, "reason": refusal.message})
                journal.log(f"{self.name}: rejected the route '{name}'. {refusal.message}")
                if refusal.__cause__:
                    journal.log(textwrap.indent(short_traceback(refusal.__cause__), "    "))
        if len(refusals) == len(routes):
            raise self._most_telling(refusals)

    def _fastest(self, passing: Iterator[_Passed], entry: dict[str, Any]) -> _Passed:
        """Each is timed in turns with the best so far, and has to beat that clearly."""
        best: _Passed | None = None
        aside: dict[Path, Path] = {}
        for passed in passing:
            ours, theirs = latencies_ms(
                [self.workload(each[1]) for each in (passed, best or passed)]
            )
            entry.setdefault("latency_ms_by_route", {})[passed[0]] = ours
            if best is None or ours < _CLEARLY * theirs - _NOISE_MS:
                for path in aside.values():
                    path.unlink()
                scratch, best = self.conversion.journal.workspace.scratch, passed
                aside = {path: path.rename(scratch / uuid.uuid4().hex) for path in self.written()}
            self.discard()
        for path, kept in aside.items():
            kept.rename(path)
        assert best is not None
        return best

    def _most_telling(self, refusals: Mapping[str, Refusal]) -> Refusal:
        worst = min(refusals.values(), key=lambda refusal: _MOST_TELLING.index(refusal.code))
        lines = worst.lines or next((each.lines for each in refusals.values() if each.lines), "")
        message = f"No route gave a correct {self.file}. {worst.message}"
        script = refusals.get("script")
        if worst.code == "size_dependent_branch" and script and script.code == "conversion_failed":
            message += " A model that torch.jit.script compiles keeps both sides of the branch."
        return Refusal(worst.code, message, lines)

    def _check_room(self, error: Exception) -> None:
        """A full disk is no fault of the route's. It shows only until the partial file is gone."""
        no_space = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        if no_space or shutil.disk_usage(self.path.parent).free < FULL_BYTES:
            raise NoRoom from error

    def _attempt(self, name: str, route: Route) -> tuple[Runner, dict[str, Any]]:
        journal = self.conversion.journal
        try:
            journal.enter(self.stage)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with journal.muted():
                route(self.path)
            journal.enter("validate")
            run = self.load_route(name)
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, Refusal) and error.code in _MOST_TELLING:
                raise
            self._check_room(error)
            raise route_failed(error, name, self.conversion.reference) from error
        return run, asdict(self.validate(run))
