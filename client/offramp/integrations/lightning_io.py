"""Gives Lightning's own checkpoints two tiers: this node's spool, and the server."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from offramp.checkpoints.restoring import has_weights, restore
from offramp.client import Client
from offramp.config import names, settings
from offramp.errors import CaptureError, JobNotFound, OfframpError, ServerUnavailable, UsageError
from offramp.exporter import Exporter
from offramp.integrations import lightning_bases
from offramp.integrations.driver import from_rank_zero
from offramp.snapshot.format import tree
from offramp.submit import ranks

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
        keep_last: How many stay on the server. The default is all.
        spool_dir: As for `Exporter`.

    Raises:
        UsageError: An argument is wrong.
    """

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
    ) -> None:
        self.run = f"{names.check_run(run)}.checkpoints"
        names.check_count("remote_every", remote_every, least=1)
        names.check_count("keep_local", keep_local, least=1)
        self._remote_every = remote_every
        self._where: dict[str, Any] = {"token": token, "spool_dir": settings.spool_dir(spool_dir)}
        self._address = address
        # Lightning calls `save_checkpoint` on one rank only.
        self._exporter = Exporter(
            address, run=self.run, keep_local=keep_local, keep_last=keep_last, rank=0, **self._where
        )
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
        return _NEWEST if has_weights(self.run, client, self._where["spool_dir"]) else None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None or "://" in str(path):
            raise UsageError("Offramp's CheckpointIO takes a local path, and no storage_options.")
        step = checkpoint.get("global_step")
        if step is None or step != self._last_step:  # `save_last` saves one step twice.
            self._saves, self._last_step = self._saves + 1, step
        local_only = self._saves % self._remote_every != 0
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

    def _submit(
        self, state: dict[str, Any], step: int | None, name: str, *, local_only: bool
    ) -> None:
        self._exporter.submit(
            None, state_dict=state, formats=(), step=step, name=name, local_only=local_only
        )
        self._only_here = name if local_only else None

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
