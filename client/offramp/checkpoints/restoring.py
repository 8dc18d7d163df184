"""Gets a run's newest weights back, from this node's spool or from the server."""

from __future__ import annotations

import logging
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple

from offramp.checkpoints import candidates
from offramp.checkpoints.candidates import Candidate, Local
from offramp.client import Client
from offramp.config import names
from offramp.errors import AuthenticationError, JobNotFound, ServerUnavailable, WaitTimeout
from offramp.remote.status import JobState
from offramp.snapshot.format.assemble import Assembly
from offramp.snapshot.format.description import WEIGHTS
from offramp.snapshot.format.tensors import read_state_dict
from offramp.upload.buffers import memory_file

log = logging.getLogger("offramp")


class Restored(NamedTuple):
    """What `restore` found.

    Attributes:
        state_dict: The weights, on the CPU.
        step: The step with which they were submitted.
    """

    state_dict: dict[str, Any]
    step: int | None


def restore(
    run: str,
    address: str | None = None,
    *,
    token: str | None = None,
    spool_dir: str | os.PathLike[str] | None = None,
    name: str | None = None,
    wait: float = 600.0,
) -> Restored:
    """Get back the weights that a run submitted last, to resume training from them.

    They come from this node's spool or from the server, whichever has the newer ones. With the
    server down, the spool's newest are returned with a warning. A checkpoint that `offramp push`
    added is passed over, with a warning, unless its step is past the training's or `name` asks
    for it. So are weights that have diverged to NaN, while the run has any others.

    Args:
        run: The run's name.
        address: As for `Client`.
        token: As for `Client`.
        spool_dir: As for `Client`.
        name: Consider only jobs that were submitted with this `name`.
        wait: How many seconds in all newer jobs get to end. They have no weights until then.

    Returns:
        The weights and their step.

    Raises:
        JobNotFound: The run has no weights, here or on the server.
        ServerUnavailable: The server does not answer, and the spool has none.
    """
    deadline = time.monotonic() + wait
    client = Client(address, token=token, spool_dir=spool_dir)
    names.check_run(run)
    with ExitStack() as files:
        local = next(candidates.on_this_node(client, run, name, files), None)
        try:
            if restored := _unless_local(client, run, name, local, deadline):
                return restored
        except (ServerUnavailable, AuthenticationError) as error:
            if local is None:
                raise
            log.warning("Offramp: %s Restoring from the spool, which may be behind it.", error)
            for warning in _choose(iter([local.candidate]), can_wait=False, by_name=True)[1]:
                log.warning("Offramp: %s", warning)
        if local is None:
            named = "" if name is None else f" named {name!r}"
            raise JobNotFound(f"The run {run!r} has no weights{named}, here or on the server.")
        return Restored(_state_dict(local), local.submission.step)


def has_weights(run: str, client: Client) -> bool:
    """Whether `restore` has anything to go on. Raises rather than say no to an absent server."""
    if not all(map(client._spool.is_abandoned, candidates.spooled(client, run))):
        return True
    return any(
        WEIGHTS in status.artifacts or status.state in (JobState.QUEUED, JobState.RUNNING)
        for status in client.statuses(run, newest_first=True)
    )


def _state_dict(local: Local) -> dict[str, Any]:
    """It is put together in memory, since the spool's disk may well be full."""
    with os.fdopen(memory_file(WEIGHTS), "w+b", buffering=0) as file:
        Assembly(local.parts).write_weights(file)
        return read_state_dict(WEIGHTS, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _unless_local(
    client: Client, run: str, name: str | None, local: Local | None, deadline: float
) -> Restored | None:
    """The server's weights, if those are the ones to resume from."""
    while True:  # The run is looked at afresh after each wait, in which any job may have ended.
        left = deadline - time.monotonic()
        found = candidates.newest_first(client, run, name, local)
        chosen, warnings = _choose(found, can_wait=left > 0, by_name=name is not None)
        restored = None
        if chosen and not chosen.is_local:
            try:
                job = client.job(chosen.status.id)
                if chosen.is_unfinished:
                    job.wait(left)
                    continue
                restored = Restored(job.state_dict(), chosen.status.step)
            except (WaitTimeout, JobNotFound):  # Retention may take it meanwhile.
                continue
        for warning in warnings:
            log.warning("Offramp: %s", warning)
        return restored


def _choose(
    newest_first: Iterator[Candidate], *, can_wait: bool, by_name: bool
) -> tuple[Candidate | None, list[str]]:
    """The job to resume from, and what its user must be told."""
    late: list[Candidate] = []
    pushed: list[Candidate] = []
    diverged: list[Candidate] = []
    chosen = None
    for each in newest_first:
        if each.status.diverged:
            diverged.append(each)
        elif each.is_unfinished and not can_wait:
            late.append(each)
        elif each.pushed and not by_name:
            pushed.append(each)
        else:
            chosen = each
            break
    trained = chosen
    chosen = next((each for each in pushed if trained is None or each.is_past(trained)), trained)

    warnings = [f"{each} has not ended in time. Restoring older weights." for each in late[:1]]
    if diverged:
        instead = f"Restoring {chosen}." if chosen else "The run has no others."
        warnings.append(f"the weights of {diverged[0]} have diverged to NaN. {instead}")
    if chosen is None:
        return next(iter(diverged), None), warnings
    if pushed and chosen is not pushed[0]:
        warnings.append(
            f"restoring {chosen}, and not the checkpoint that was pushed later as {pushed[0]}. "
            "To resume from a pushed checkpoint, give it a --name and pass that as `name`."
        )
    others = [*pushed, *([] if by_name else islice(newest_first, 1))]
    if further := next((each for each in others if each.is_past(chosen)), None):
        warnings.append(
            f"restoring {chosen}, which was submitted last, though the run had already reached "
            f"{further}. If an old checkpoint was pushed by mistake, delete its job."
        )
    if chosen.status.error and not chosen.is_local:
        warnings.append(f"restoring from {chosen}, which failed: {chosen.status.error}")
    return chosen, warnings
