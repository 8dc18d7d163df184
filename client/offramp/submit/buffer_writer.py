"""Fills one buffer after another, with the weights' copy running while the model is captured."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import msgspec
import torch
from torch import Tensor

from offramp.snapshot.format import held_out
from offramp.snapshot.format.tensorfile import Header
from offramp.snapshot.take import Plan, WeightFiles
from offramp.snapshot.weights.copying import Copy
from offramp.submit import pinning
from offramp.upload.buffers import Buffer
from offramp.upload.submission import Submission
from offramp.upload.trainer.handoff import Handoff, Reservation


class BufferWriter:
    def __init__(self, handoff: Handoff) -> None:
        self._handoff = handoff
        self._last: Copy | None = None
        self._targets: WeakKeyDictionary[Buffer, tuple[list[Header], dict[str, Tensor]]]
        self._targets = WeakKeyDictionary()

    def wait(self) -> None:
        """Until the weights may be written to."""
        if self._last is not None:
            self._last.wait()

    def prepare(self, files: WeightFiles) -> None:
        """Page-lock a buffer now, so that the first snapshot does not hold up training for that."""
        if device := _gpu_of(files):
            self._handoff.stock(files.size, partial(pinning.pin, device=device))

    def send(
        self,
        submission: Submission,
        files: WeightFiles,
        make: Callable[[], Plan],
        *,
        overlaps: bool,
    ) -> Plan:
        """With `overlaps`, the parameters may still be on their way when this returns."""
        handoff, reservation = self._handoff, Reservation()
        try:
            buffer = handoff.reserve_spare(reservation, files.size)
            copies = buffer and self._start(buffer, files, overlaps)
            plan = make()
            is_witness = plan.witness == submission.job_id
            submission = msgspec.structs.replace(
                submission, files=plan.extents, is_witness=is_witness
            )
            if not (buffer and copies) or buffer.capacity < plan.size:
                buffer = handoff.reserve(reservation, submission)
                copies = self._start(buffer, files, overlaps)
            plan.write(memory := buffer.take(plan.size))
            at_once, deferred = copies
            if has_set := held_out.FILE in plan.blobs:
                handoff.in_background(partial(plan.write_held_out, memory))
            if deferred is None and not has_set:
                handoff.offer(reservation, submission, at_once.verify)
            else:
                at_once.wait()
                at_once.verify()
                handoff.offer_later(reservation, submission, (deferred or at_once).verify)
        except BaseException:
            handoff.give_back(reservation)
            raise
        return plan

    def _start(
        self, buffer: Buffer, files: WeightFiles, overlaps: bool
    ) -> tuple[Copy, Copy | None]:
        tensors = files.weights.tensors
        if device := _gpu_of(files):
            pinning.pin(buffer, device)
        buffer.disown()
        memory = buffer.take(files.size)
        headers, targets = self._targets.get(buffer, ([], {}))
        if headers != files.headers:
            targets = files.targets(memory)
            self._targets[buffer] = files.headers, targets
        if not overlaps:
            return self._begin(Copy(targets, tensors)), None
        # The next forward pass writes to buffers, such as batch norm's.
        parameters, others = files.weights.split(files.weights.parameters)
        at_once = self._begin(Copy(targets, others))
        return at_once, self._begin(Copy(targets, parameters, guarded=True))

    def _begin(self, copy: Copy) -> Copy:
        self._handoff.in_background(copy.run)
        self._last = copy
        return copy


def _gpu_of(files: WeightFiles) -> torch.device | None:
    return next((each.device for each in files.weights.tensors.values() if each.is_cuda), None)
