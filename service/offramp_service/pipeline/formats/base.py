"""What a format provides, and the search for a route to it that passes validation."""

from __future__ import annotations

import errno
import shutil
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from offramp_service.pipeline.formats.failure import route_failed
from offramp_service.pipeline.refusal import NoRoom, Refusal, short_traceback
from offramp_service.pipeline.tracing.conversion import Conversion
from offramp_service.pipeline.validation.artifact import Runner, validate_artifact
from offramp_service.pipeline.validation.compare import AverageTolerance
from offramp_service.workspace import FULL_BYTES

Route = Callable[[Path], None]
"""Writes an artifact that may be wrong."""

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
    name: ClassVar[str]
    file: ClassVar[str]
    stage: ClassVar[str]
    needs: ClassVar[str | None] = None
    """The format from whose file this one is made."""
    tolerance: ClassVar[AverageTolerance | None] = None
    """Replaces the usual comparison."""

    def __init__(self, conversion: Conversion) -> None:
        self.conversion = conversion
        self.path = conversion.journal.workspace.output / self.file

    @abstractmethod
    def routes(self) -> Mapping[str, Route]:
        """By name, best first."""

    @abstractmethod
    def load(self, path: Path) -> Runner:
        """Open the saved file as a user would."""

    def passed(self, entry: dict[str, Any], run: Runner) -> None:  # noqa: B027
        """A route passed validation. `entry` is the format's part of the manifest."""

    def files(self) -> list[Path]:
        return [path for path in (self.path, Path(f"{self.path}.data")) if path.exists()]

    def discard(self) -> None:
        for path in self.files():
            path.unlink()

    def deliver(self) -> None:
        """Leave a validated artifact, or nothing and raise a refusal."""
        journal = self.conversion.journal
        entry: dict[str, Any] = {"rejected_routes": []}
        journal.details["formats"][self.name] = entry
        journal.enter(self.stage)
        refusals: dict[str, Refusal] = {}
        for name, route in self.routes().items():
            try:
                run, findings = self._attempt(name, route)
            except Refusal as refusal:
                self.discard()
                # A copy, since the traceback holds the loaded artifact and its memory.
                refusals[name] = Refusal(refusal.code, refusal.message, refusal.lines)
                entry["rejected_routes"].append({"route": name, "reason": refusal.message})
                journal.log(f"{self.name}: rejected the route '{name}'. {refusal.message}")
                if refusal.__cause__:
                    journal.log(textwrap.indent(short_traceback(refusal.__cause__), "    "))
                continue
            for caveat in findings.pop("caveats"):
                journal.warn(f"{self.file} {caveat}")
            size = sum(path.stat().st_size for path in self.files())
            entry.update(file=self.file, size=size, route=name, **findings)
            self.passed(entry, run)
            journal.log(
                f"{self.name}: the route '{entry['route']}' matched on {entry['probes']} probes. "
                f"The largest error is {entry['max_abs_error']:.3g}."
            )
            return
        raise self._most_telling(refusals)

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
            with journal.muted():
                route(self.path)
            journal.enter("validate")
            run = self.load(self.path)
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, Refusal) and error.code in _MOST_TELLING:
                raise
            self._check_room(error)
            raise route_failed(error, name, self.conversion.reference) from error
        return run, asdict(validate_artifact(run, self.conversion.reference, self.tolerance))
