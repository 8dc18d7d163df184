"""Writes the formats that a job asks for, from the model as it was trained."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from offramp.snapshot.options import CHECKPOINTS
from offramp_export.formats import registry
from offramp_export.graphless.base import Checkpoint
from offramp_export.graphless.trained import Trained
from offramp_export.prepare.preparation import Preparation
from offramp_export.progress import Progress, muted
from offramp_export.refusal import NoRoom, Refusal, refusal_for
from offramp_export.request import Request
from offramp_export.workspace import FULL_BYTES

Kinds = dict[str, type[Checkpoint]]


@dataclass(frozen=True)
class Written:
    checkpoint: Checkpoint
    warnings: Sequence[str]


def wanted(request: Request) -> Kinds:
    """With those that they are made from, each before the ones that need it."""
    named = (name for each in request.split() for name in each.options.formats or ())
    names = [name for name in named if name in CHECKPOINTS]
    if names and request.options.parts:
        message = f"{names[0]!r} is of a whole model. Ask for it in a job without `parts`."
        raise Refusal("bad_options", message)
    return registry.in_order({name: registry.load(name) for name in names})


def write(
    kinds: Kinds, preparation: Preparation, folder: Path, progress: Progress
) -> list[Written]:
    if not kinds:
        return []
    progress.enter("convert")
    made = dict[str | None, Checkpoint]()
    trained = Trained(preparation.model, preparation.called[0], preparation.were_bfloat16)
    for name, kind in kinds.items():
        made[name] = kind(name, trained, folder, made.get(kind.needs))
        made[name].check()
    written = []
    for each in made.values():
        with explained(each, "Writing"):
            written.append(Written(each, [f"{each.file} {text}" for text in each.write()]))
    return written


@contextmanager
def explained(checkpoint: Checkpoint, doing: str) -> Iterator[None]:
    try:
        with muted():
            yield
    except MemoryError:
        raise
    except Exception as error:
        if shutil.disk_usage(checkpoint.path.parent).free < FULL_BYTES:
            raise NoRoom from error
        if isinstance(error, Refusal):
            raise
        raise refusal_for(error, "conversion_failed", f"{doing} {checkpoint.file}") from error
