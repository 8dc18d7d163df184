"""What this worker has installed, and which of it a job with other packages may see."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from offramp.snapshot.options import FORMATS_GROUP
from offramp.snapshot.packages import canonical
from offramp_service.base.settings import Settings
from offramp_service.jobs.pools import Pool, minor

_PIPELINE = ("torch", "onnx", "onnxruntime", "onnxscript", "numpy", "msgspec", "cloudpickle")

_Installed = Mapping[str, metadata.Distribution]


def own_pool(settings: Settings) -> Pool:
    python = minor(platform.python_version())
    return Pool(
        python,
        tuple(sorted(_formats())),
        *_offer(),
        settings.allowed_packages,
        settings.allowed_factories,
        settings.pool or "",
    )


def hide_the_rest(site: Path, needed: Iterable[str]) -> None:
    """Keep the worker's packages from an environment that does not need them.

    A library uses optional ones when it finds them, and fails on a version that it does not know.
    """
    added = _by_name(metadata.distributions(path=[str(site)]))
    visible = {*_offer()[1], *added, *_with_dependencies(needed, {**_own(), **added})}
    hidden = sorted(
        module
        for module, providers in metadata.packages_distributions().items()
        if visible.isdisjoint(map(canonical, providers)) and not (site / module).exists()
    )
    code = f"import sys\n\nfor name in {hidden!r}:\n    sys.modules.setdefault(name, None)\n"
    (site / "sitecustomize.py").write_text(code)


@cache
def _offer() -> tuple[dict[str, str], tuple[str, ...]]:
    """Each distribution's version, and the names of those that the pipeline runs on."""
    versions = {name: each.version for name, each in _own().items()}
    needed = [*_PIPELINE, *(name for names in _formats().values() for name in names)]
    return versions, tuple(sorted({"offramp", *_with_dependencies(needed, _own())}))


@cache
def _formats() -> dict[str, list[str]]:
    """The formats whose extras are installed, each with the packages that it brings."""
    found = {}
    for point in metadata.entry_points(group=FORMATS_GROUP):
        assert point.dist is not None
        needed = [
            canonical(each.name)
            for each in map(Requirement, point.dist.requires or ())
            if each.marker and any(each.marker.evaluate({"extra": e}) for e in point.extras)
        ]
        if all(name in _own() for name in needed):
            found[point.name] = needed + [canonical(point.dist.name)] * (
                point.dist.name != "offramp"
            )
    return found


@cache
def _own() -> _Installed:
    return _by_name(metadata.distributions())


def _by_name(found: Iterable[metadata.Distribution]) -> _Installed:
    """Where a distribution is on the path twice, the first is the one that is imported."""
    return {canonical(each.name): each for each in reversed(list(found)) if each.name}


def _with_dependencies(names: Iterable[str], installed: _Installed) -> set[str]:
    pending = [(name, "") for name in names if name in installed]
    for name, extra in pending:
        for line in installed[name].requires or ():
            with suppress(InvalidRequirement):
                needed = Requirement(line)
                other, marker = canonical(needed.name), needed.marker
                if other in installed and (marker is None or marker.evaluate({"extra": extra})):
                    pending += {(other, each) for each in ("", *needed.extras)} - set(pending)
    return {name for name, _ in pending}
