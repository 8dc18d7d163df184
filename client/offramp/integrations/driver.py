"""What the callbacks of all frameworks share: when to export, and how the ranks agree on it.

Every rank calls every hook. With a model that is not sharded, rank 0 acts alone and no collective
is made. With a sharded one, rank 0's decision and metrics are broadcast first, so that the ranks
submit together however their clocks and metrics differ.
"""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import MappingProxyType
from typing import Any, cast

from torch import Tensor, nn

from offramp.config import names
from offramp.config.direction import Mode
from offramp.errors import ExportFailed, JobNotFound, ServerUnavailable, UsageError
from offramp.exporter import Exporter
from offramp.integrations import averaging
from offramp.integrations.following import Follower
from offramp.integrations.naming import NameTemplate
from offramp.integrations.source import Source
from offramp.integrations.together import from_rank_zero, raise_together, wait_together
from offramp.job import Job
from offramp.remote.status import JobState, JobStatus
from offramp.snapshot.weights import wrappers
from offramp.snapshot.weights.inventory import Inventory
from offramp.submit import arguments, evaluation, families, parts
from offramp.submit.overlap import innermost

log = logging.getLogger("offramp")

_EXPORTER_OPTIONS = inspect.signature(Exporter).parameters.keys()
_REGISTERING_SECONDS = 600

Report = Callable[[JobStatus], None]
"""Writes an export's outcome to the trainer's logger."""


@dataclass(frozen=True)
class Progress:
    """How far training has come."""

    step: int
    epoch: int
    metrics: Mapping[str, Any]
    """Must have the monitored metric only if these very weights earned it."""


class _Exporter(Exporter):
    validated: Mapping[str, Tensor] = MappingProxyType({})
    """Copies of tensors to export in place of the model's present ones."""

    def _take_stock(self, model: nn.Module) -> Inventory:
        return dataclasses.replace(Inventory.of(model), earlier=self.validated)

    def ended(self) -> Iterator[JobStatus]:
        """The outcomes that the uploader has told of since the last call."""
        self._hear()
        while self._local.ended:
            yield self._local.ended.popleft()

    def _why_not_improved(self, metrics: Mapping[str, float]) -> None:
        """The driver applies `only_improved` itself, since a periodic save has no metric."""


class Driver:
    """Decides when to export and does so, for any framework's callback."""

    # Defaults for a callback that an earlier release pickled.
    _run_example = _has_mode = True
    _overlaps = False
    _mlflow: str | None = None
    _wait_at_end = 0.0
    _follower: Follower | None = None
    _report: Report | None = None
    _source: Source | None = None
    _optimizers: Callable[[], Sequence[Any]] = tuple
    _unchecked = False
    _exported: tuple[int, dict[str, int] | None] | None = None
    """The step of the latest export, and the fingerprint of its weights if it was validated."""

    def __init__(
        self,
        address: str | None,
        *,
        name: str = "",
        submodule: str | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | float | None = None,
        check: bool = False,
        raise_on_error: bool = False,
        run_example: bool = True,
        overlap: bool = False,
        mlflow: str | bool = False,
        wait_at_end: timedelta | float | None = None,
        **options: Any,
    ) -> None:
        own = {key: options.pop(key) for key in options.keys() & _EXPORTER_OPTIONS}
        if not run_example:  # Whoever forbids that run does without the proof that it gives.
            own.setdefault("require_proof", False)
        self.exporter = _Exporter(address, **own)
        self.monitor: str | None = own.get("monitor")
        self.mode: str = own.get("mode") or "min"
        """As given. It is part of the key of a checkpoint's state, so it must not change."""
        self._has_mode = own.get("mode") is not None
        self.jobs: list[Job] = []
        self._only_improved = own.get("only_improved", False)
        self._options = cast(arguments.ExportOptions, options)
        arguments.parse_options(self._options)
        parts.checked(options.get("parts"))
        evaluation.checked(options.get("evaluation"))
        self._name = NameTemplate(name)
        self._submodule = submodule
        self._steps = names.check_count("every_n_train_steps", every_n_train_steps, least=1)
        self._seconds = _seconds("train_time_interval", train_time_interval)
        self._epochs = names.check_count("every_n_epochs", every_n_epochs, least=1)
        if self._epochs is None and (self.monitor or not self.is_periodic):
            self._epochs = 1
        self._check = check
        self._run_example = run_example
        self._overlaps = overlap
        self._mlflow = self.exporter.run if mlflow is True else mlflow or None
        if self._mlflow:
            importlib.import_module("offramp.integrations.mlflow")  # Raises if it is not there.
        default = _REGISTERING_SECONDS if self._mlflow and wait_at_end is None else 0
        self._wait_at_end = _seconds("wait_at_end", wait_at_end or None) or default
        self._raise_on_error = raise_on_error
        self._example: Any = None
        self._sharded = False
        self._last_step = self._last_epoch_step = self._verified = 0
        self._last_time = 0.0
        self._awaiting_monitor = False
        self._said: set[str] = set()

    @property
    def is_periodic(self) -> bool:
        return self._steps is not None or self._seconds is not None

    def model_in(self, root: nn.Module) -> nn.Module:
        model = root
        for name in self._submodule.split(".") if self._submodule else ():
            parent = wrappers.inner_module(model)
            model = getattr(parent, name, None)  # type: ignore[assignment]
            if not isinstance(model, nn.Module):
                raise UsageError(
                    f"`submodule` is {self._submodule!r}, and the modules in "
                    f"{type(parent).__name__} are {', '.join(parent._modules) or 'none'}."
                )
        return model

    def __getstate__(self) -> dict[str, Any]:
        of_a_training = ("_source", "_optimizers", "_follower", "_report")
        return {name: value for name, value in vars(self).items() if name not in of_a_training}

    @property
    def source(self) -> Source:
        assert self._source is not None
        return self._source

    def begin(
        self,
        root: nn.Module,
        example: Any,
        step: int,
        optimizers: Callable[[], Sequence[Any]],
        report: Report,
        *,
        may_choose_child: bool = False,
        labels: Collection[str] = (),
        tokenizer: Any = None,
        mode: Mode | None = None,
    ) -> None:
        """Raise, on every rank alike, for a mistake in the set-up.

        `mode` is the trainer's own for the monitored metric, if it has one.
        """
        self.stop_observing()
        if not self._has_mode:
            self.exporter._policy = self.exporter._policy.directed(mode)
        self._report, self._follower = report, self._follower or Follower(self._registration())
        if hasattr(tokenizer, "save_pretrained") and self._options.get("formats") != ():
            self._options.setdefault("files", tokenizer)
        model, options = self.model_in(root), arguments.parse_options(self._options)
        converts = options.formats != ()
        self._example = tuple(example) if type(example) is list else example
        named = parts.checked(self._options.get("parts") if converts else None, model)
        if not named and (example is not None or not converts):
            arguments.parse(model, self._example, None, self._options)
        self._sharded = Inventory.of(model).is_sharded
        self._optimizers, self._unchecked, self._exported = optimizers, self._check, None
        self._scored: dict[int, bool] = {}
        """For each step that has been exported, whether that was with the monitored metric."""
        watched = self.exporter._local.watched
        unwritten = {name: part for name, part in named.items() if not part.has_example}
        self._source = Source(
            model,
            lambda module: watched.of(module, options.method),
            families.samples_of(model, unwritten, watched) if named else None,
            example=None if example is None else arguments.parse_call(self._example, None),
            converts=converts,
            runs_example=self._run_example and (self._sharded or self.exporter.is_rank_zero),
            is_sharded=self._sharded,
            may_choose_child=may_choose_child and not self._submodule,
            labels=labels,
        )
        self.resume_at(step)
        if self.source.has_inputs:
            self.check_set_up()

    def check_set_up(self) -> None:
        """Once there is an example: raise on every rank if the model could not be exported."""
        model = self.source.model()
        if self._unchecked:
            self._unchecked = False
            call = model, self._example, None, None, None, self._options
            finish = raise_together(lambda: self.exporter._begin_check(*call))
            wait_together(lambda: finish(None))

    def stop_observing(self) -> None:
        if self._source is not None:
            self._source.close()
            self._source = None

    def exports_epoch(self, epoch: int) -> bool:
        return self._epochs is not None and (epoch + 1) % self._epochs == 0

    def resume_at(self, step: int) -> None:
        self._last_step = self._last_epoch_step = step
        self._last_time = time.monotonic()
        self.exporter._local.launch.begin_at(step)

    def after_step(self, progress: Progress) -> None:
        if not self.is_periodic or progress.step == self._last_step:  # Gradients are accumulating.
            return
        self._last_step = progress.step
        due = self._steps is not None and progress.step % self._steps == 0
        if self._seconds is not None:
            late = time.monotonic() - self._last_time >= self._seconds
            due |= from_rank_zero(late) if self._sharded or self._raise_on_error else late
        if due:
            self._last_time = time.monotonic()
            self._export(progress)

    def after_validation(self, progress: Progress) -> None:
        """If the monitored metric is not there yet, the export waits for `after_epoch`."""
        self._consider(progress, last_chance=False)

    def after_epoch(self, progress: Progress, *, validates: bool) -> None:
        """`validates` says whether this training has validations at all."""
        if self._awaiting_monitor or not validates:
            self._consider(progress, last_chance=True)

    def expect(self, available: Mapping[str, Any], when: str) -> None:
        """Say once which of the metrics that the user named are not among these."""
        for key in (*filter(None, [self.monitor]), *self._name.metrics):
            if key not in available and key not in self._said and self.exporter.is_rank_zero:
                self._said.add(key)
                log.warning(
                    "Offramp: %r was not logged %s, and exports go on without it. There are: %s.",
                    key,
                    when,
                    ", ".join(available) or "none",
                )

    def after_training(self, progress: Progress, *, is_averaged: bool) -> None:
        """Export the final weights if they are an average that no export has had."""
        step, validated = self._exported or (None, None)
        if any(map(averaging.is_schedule_free, self._optimizers())):
            is_due = step != progress.step
        else:
            is_due = is_averaged and validated != self.source.weights.fingerprint()
        if from_rank_zero(is_due) if self._sharded or self._raise_on_error else is_due:
            self.source.after_step()
            self._export(progress)

    def after_restoring(self, progress: Progress, *, is_best: bool) -> None:
        """An earlier step's weights are in place. Export them, unless an export is sure to stay.

        `is_best` says whether the trainer chose them as the run's policy would.
        """
        policy, (last, _) = self.exporter._policy, self._exported or (None, None)
        stays = progress.step == last or not (policy.keep_last or policy.keep_best)
        # The trainer's best is only the best that it has saved.
        is_best &= progress.metrics.get(self.monitor or "") == self.exporter.best_score
        stays |= bool(is_best and policy.keep_best and self._scored.get(progress.step))
        is_due = not (stays and progress.step in self._scored)
        if from_rank_zero(is_due) if self._sharded or self._raise_on_error else is_due:
            self.source.after_step()
            self.exporter._local.launch.go_back(progress.step)
            self._export(progress, is_judged=False)

    def end(self) -> None:
        self.stop_observing()
        if not (self._raise_on_error or self._wait_at_end):
            self.exporter.close()
            self.report_finished()
            return
        wait_together(self.exporter.close)
        try:
            if self._raise_on_error:
                wait_together(lambda: self._verify(wait=True))
        finally:
            if self._wait_at_end:
                wait_together(self._wait_for_outcomes)
            self.report_finished()

    def _registration(self) -> Callable[[Job], object] | None:
        if self._mlflow is None:
            return None
        from offramp.integrations.mlflow import register_apart

        return partial(register_apart, name=self._mlflow)

    def _wait_for_outcomes(self) -> None:
        if self._follower and (count := self._follower.wait(self._wait_at_end)):
            log.warning(
                "Offramp: %d export(s) did not end within `wait_at_end`. They go on, and are "
                "neither logged nor registered.",
                count,
            )

    def report_finished(self) -> None:
        if self._follower and self._report:
            self._follower.hear(self.exporter.ended())
            for status in self._follower.take_finished():
                try:
                    self._report(status)
                except Exception:
                    log.exception("Offramp: the trainer's logger did not take job %s.", status.id)

    def _consider(self, progress: Progress, *, last_chance: bool) -> None:
        if not self.exports_epoch(progress.epoch) or progress.step == self._last_epoch_step:
            return
        has_monitor = self.monitor is None or self.monitor in progress.metrics
        if self._sharded or self._raise_on_error:
            has_monitor = from_rank_zero(has_monitor)
        self._awaiting_monitor = not (has_monitor or last_chance)
        if not self._awaiting_monitor:
            self._last_epoch_step = progress.step
            self.expect(progress.metrics, "for this epoch")
            self._export(progress)

    def _export(self, progress: Progress, *, is_judged: bool = True) -> None:
        if self._unchecked:
            self.check_set_up()
        metrics = _numbers(progress.metrics) if self.exporter.is_rank_zero else {}
        tensors = self.source.weights.for_export()
        if tensors is None and self.exporter.is_rank_zero:
            metrics = {}
            log.warning(
                "Offramp: the weights that were validated at step %d had been swapped out before "
                "they could be copied, so that export has the present ones, and no metrics. Later "
                "validations are copied in time.",
                progress.step,
            )
        judged = is_judged and self._only_improved and self.monitor in metrics
        wanted = not judged or self.exporter.improves(metrics)
        if self._sharded:
            wanted, metrics = from_rank_zero((wanted, metrics))

        def submit() -> None:
            if wanted:
                self._submit(dataclasses.replace(progress, metrics=metrics), tensors or {})
            if self._raise_on_error:
                self._verify(wait=False)

        if self._raise_on_error:
            raise_together(submit)
            return
        try:
            submit()
        except Exception:
            log.exception("Offramp: the export at step %d failed. Training goes on.", progress.step)

    def _submit(self, progress: Progress, tensors: Mapping[str, Tensor]) -> None:
        source, exporter, step = self.source, self.exporter, progress.step
        name = self._name.render({**progress.metrics, "epoch": progress.epoch, "step": step})
        labels: Any = {"step": step, "metrics": progress.metrics, "name": name}
        validated = source.weights.validated
        # A validation has chosen its weights already. Without one, an optimizer's average is best.
        optimizers = self._optimizers()
        # A schedule-free optimizer also writes to the weights whenever it changes its mode.
        if self._overlaps and not any(hasattr(each, "eval") for each in map(innermost, optimizers)):
            for optimizer in optimizers:
                exporter.overlap(optimizer)
        with averaging.averaged_weights(() if validated else optimizers):
            source.ensure_result()
            exporter.validated = source.of_model(tensors)
            try:
                job = exporter.submit(source.model(), self._example, **labels, **self._options)
            finally:
                del exporter.validated
        self.jobs.append(job)
        if self._follower and exporter.is_rank_zero:
            self._follower.add(job)
        self._exported = step, validated
        self._scored[step] = self._scored.get(step) or self.monitor in progress.metrics

    def _verify(self, *, wait: bool) -> None:
        for job in self.jobs[self._verified :]:
            try:
                status = job.status()
                if wait and status.state in (JobState.QUEUED, JobState.RUNNING):
                    status = job.wait()
            except ServerUnavailable:
                return
            except JobNotFound:  # Retention has removed it, which it does only to a success.
                self._verified += 1
                continue
            if status.state is JobState.FAILED:
                raise ExportFailed(status)
            if not status.state.is_final:
                return
            self._verified += 1


class CallbackBase:
    """The constructor and the properties that the callbacks of all frameworks share."""

    def __init__(
        self, address: str | None = None, *, run: str, example_inputs: Any = None, **options: Any
    ) -> None:
        self._driver = Driver(address, run=run, **options)
        self._example = example_inputs

    @property
    def jobs(self) -> list[Job]:
        """The jobs that this process has submitted, in order."""
        return self._driver.jobs

    @property
    def best_score(self) -> float | None:
        """The best value of the monitored metric that has been submitted so far."""
        return self._driver.exporter.best_score


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = ((key, arguments.as_number(value)) for key, value in metrics.items())
    return {key: value for key, value in numbers if value is not None}


def _seconds(name: str, interval: timedelta | float | None) -> float | None:
    seconds = interval.total_seconds() if isinstance(interval, timedelta) else interval
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise UsageError(f"`{name}` must be a timedelta above zero, not {interval!r}.")
    return seconds
