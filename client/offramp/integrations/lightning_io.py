"""Gives Lightning's own checkpoints two tiers: this node's spool, and the server."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import torch

from offramp.checkpoints.restoring import has_weights, restore
from offramp.client import Client
from offramp.config import names, settings
from offramp.errors import CaptureError, JobNotFound, OfframpError, ServerUnavailable, UsageError
from offramp.exporter import Exporter
from offramp.integrations import lightning_bases
from offramp.integrations.together import from_rank_zero
from offramp.snapshot.format import tree
from offramp.submit import ranks
from offramp.upload.submission import Policy

log = logging.getLogger("offramp")

_NEWEST = "offramp:newest"
_POINTER = b"Offramp checkpoint, format 1. Load it through offramp.lightning.CheckpointIO.\n"
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_HYPERPARAMETER_TYPES = ("hparams_type", "datamodule_hparams_type")


class CheckpointIO(lightning_bases.CheckpointIO):
    """A Lightning plugin with which saving a checkpoint costs one copy in memory.

    Checkpoints stay on the node and go to the server, as the run `RUN.checkpoints`. A checkpoint
    is known by its file's name, and the file itself is only a marker.

    Args:
        address: The server, as for `Exporter`.
        run: The training run's name.
        token: As for `Exporter`.
        remote_every: Send the saves of every Nth step at which Lightning saves, and the last one.
        keep_local: How many of the newest saves stay on the node.
        keep_last: How many of the newest stay on the server. With neither count, all stay.
        spool_dir: As for `Exporter`.
        keep_best: How many of the best stay on the server too. Such a save is sent whatever
            `remote_every` says. Needs `monitor`.
        monitor: The `monitor` of a `ModelCheckpoint`, whose scores rank the saves.
        mode: That callback's `mode`, which is the default.

    Raises:
        UsageError: An argument is wrong.
    """

    # Also the values of a plugin that an earlier release pickled.
    _last_metrics: Mapping[str, float] = MappingProxyType({})
    _warned_of_monitor = False
    _has_mode = True

    def __init__(
        self,
        address: str | None = None,
        *,
        run: str,
        token: str | None = None,
        remote_every: int = 1,
        keep_local: int = 4,
        keep_last: int | None = None,
        spool_dir: str | os.PathLike[str] | None = None,
        keep_best: int | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        self.run = f"{names.check_run(run)}.checkpoints"
        names.check_count("remote_every", remote_every, least=1)
        names.check_count("keep_local", keep_local, least=1)
        self._remote_every = remote_every
        self._where: dict[str, Any] = {"token": token, "spool_dir": settings.spool_dir(spool_dir)}
        self._address = address
        # Lightning calls `save_checkpoint` on one rank only.
        self._exporter = Exporter(
            address,
            run=self.run,
            keep_local=keep_local,
            keep_last=keep_last,
            keep_best=keep_best,
            monitor=monitor,
            mode=mode,
            rank=0,
            **self._where,
        )
        self._has_mode = mode is not None
        self._saves = -1
        self._last_step: int | None = None
        self._only_here: str | None = None
        self._left_out: set[str] = set()

    def latest(self) -> str | None:
        """Find the checkpoint to resume from.

        Returns:
            A `ckpt_path` for the newest one on the node or the server, or None if there is none.

        Raises:
            ServerUnavailable: The node has none, and the server does not answer.
        """
        client = Client(self._address, **self._where)
        return _NEWEST if has_weights(self.run, client) else None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None or "://" in str(path):
            raise UsageError("Offramp's CheckpointIO takes a local path, and no storage_options.")
        step = checkpoint.get("global_step")
        if step is None or step != self._last_step:  # `save_last` saves one step twice.
            self._saves, self._last_step = self._saves + 1, step
        self._last_metrics, is_among_best = self._rank(checkpoint, Path(path))
        local_only = self._saves % self._remote_every != 0 and not is_among_best
        self._submit(self._storable(checkpoint), step, Path(path).name, local_only=local_only)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(_POINTER)  # Lightning finds `last` by looking at the folder.

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a checkpoint. Call it on every rank: rank 0 loads for all.

        Args:
            path: A marker, the result of `latest()`, or a file that Lightning wrote itself.
            map_location: For a file that Lightning wrote itself, as in `torch.load`.
            weights_only: The same.

        Returns:
            Lightning's checkpoint dict.

        Raises:
            JobNotFound: Neither the node nor the server has that checkpoint.
        """
        if str(path) != _NEWEST and _is_ordinary(Path(path)):
            safe = weights_only is not False
            return dict(torch.load(path, map_location=map_location or "cpu", weights_only=safe))
        name = None if str(path) == _NEWEST else Path(path).name
        rank = ranks.detect()
        result: dict[str, Any] | OfframpError | None = None
        if rank.number == 0 or rank.variable is not None:
            try:
                result = restore(self.run, self._address, name=name, **self._where).state_dict
            except OfframpError as error:
                result = error
        agreed = from_rank_zero(result)
        if isinstance(agreed, OfframpError):
            raise agreed
        return dict(agreed)

    def remove_checkpoint(self, path: str | Path) -> None:
        """Only the marker goes. The save that replaces this one may not be on the server."""
        Path(path).unlink(missing_ok=True)

    def teardown(self) -> None:
        """However the count stands, the last save of all goes to the server."""
        if (name := self._only_here) is not None:
            # If the spool was full, the save has gone there already, and this finds an older one.
            with suppress(JobNotFound, ServerUnavailable):
                state, step = restore(self.run, self._address, name=name, wait=0, **self._where)
                if step == self._last_step:
                    self._submit(state, step, name, local_only=False)
        self._exporter.close()

    @property
    def _ranking(self) -> Policy:
        return self._exporter._policy

    def _submit(
        self, state: dict[str, Any], step: int | None, name: str, *, local_only: bool
    ) -> None:
        self._exporter.submit(
            None,
            state_dict=state,
            formats=(),
            step=step,
            metrics=self._last_metrics,
            name=name,
            local_only=local_only,
        )
        self._only_here = name if local_only else None

    def _rank(self, checkpoint: Mapping[str, Any], path: Path) -> tuple[dict[str, float], bool]:
        """This save's metrics, and whether they put it among the `keep_best` best."""
        monitor = self._ranking.monitor
        if monitor is None or (scores := self._scores(checkpoint)) is None:
            return {}, False
        # NaN has no rank. Without the metric, retention would keep every `last.ckpt` for good.
        metrics = {monitor: scores.get(path, math.nan)}
        in_order = sorted(scores, key=scores.__getitem__, reverse=self._ranking.mode == "max")
        return metrics, path in in_order[: self._ranking.keep_best or 0]

    def _scores(self, checkpoint: Mapping[str, Any]) -> dict[Path, float] | None:
        """The best saves of the `ModelCheckpoint`s with our monitor, this one included."""
        monitor = self._ranking.monitor
        states = {
            key: state
            for key, state in checkpoint.get("callbacks", {}).items()
            if isinstance(state, Mapping) and state.get("monitor") == monitor
            if "best_k_models" in state
        }
        if not states:
            if not self._warned_of_monitor:
                self._warned_of_monitor = True
                log.warning(
                    "Offramp: CheckpointIO cannot rank a save, since it holds no scores for %r. "
                    "That takes a ModelCheckpoint with this monitor, and no `save_weights_only`.",
                    monitor,
                )
            return None
        # The callback's mode is only in its key. With the wrong one, the worst saves would stay.
        if not self._has_mode:
            is_max = "'mode': 'max'" in next(iter(states))
            self._exporter._policy = self._ranking.directed("max" if is_max else "min")
        opposite = "max" if self._ranking.mode == "min" else "min"
        ours = [state for key, state in states.items() if f"'mode': {opposite!r}" not in key]
        if not ours:
            raise UsageError(
                f"The ModelCheckpoint for {monitor!r} has mode={opposite!r}. Give CheckpointIO the "
                "same."
            )
        return {Path(p): float(score) for s in ours for p, score in s["best_k_models"].items()}

    def _storable(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        """Without the hyperparameters that only a pickle could hold. A resume needs none."""
        kept = {k: value for k, value in checkpoint.items() if k not in _HYPERPARAMETER_TYPES}
        for key in kept.keys() & set(_HYPERPARAMETERS):
            kept[key] = {k: v for k, v in kept[key].items() if self._is_storable(k, v)}
        return kept

    def _is_storable(self, name: str, value: Any) -> bool:
        with suppress(CaptureError):
            tree.encode(value, name, lambda tensor, path: path)
            return True
        if name not in self._left_out:
            self._left_out.add(name)
            log.warning("Offramp: checkpoints leave out the hyperparameter %r, an object.", name)
        return False


def _is_ordinary(path: Path) -> bool:
    """Whether Lightning wrote this file itself, before the plugin was in use."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not _POINTER.startswith(file.read(len(_POINTER)))
