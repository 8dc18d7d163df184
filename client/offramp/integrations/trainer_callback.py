"""Exports from the `Trainer` of Transformers."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from offramp.config.direction import Mode
from offramp.integrations.driver import CallbackBase, Progress
from offramp.integrations.following import numbers_of, texts_of
from offramp.remote.status import JobStatus

_OF_THE_BEST = "metric_for_best_model", "greater_is_better"


class ExportCallback(CallbackBase, TrainerCallback):
    """A `Trainer` callback that exports after each evaluation, or as often as it is told to.

    Args:
        address: The server, as for `Exporter`.
        run: The run's name, as for `Exporter`.
        example_inputs: Like `args` of `submit`, usually a dict of tensors. By default a few
            batches are recorded from the evaluations, without their labels, and sent along.
        submodule: Export this attribute of the model, such as `"model"`, and not the whole.
        name: A template for each job's name, with `{epoch}`, `{step}` and any metric's name.
        every_n_epochs: Export after the validations of every Nth epoch, or at its end if there are
            none. The default is 1, unless one of the next two is set and `monitor` is not.
        every_n_train_steps: Export every N optimizer steps.
        train_time_interval: Export whenever this `timedelta` has passed.
        check: Run `Exporter.check` when training starts.
        run_example: Where no validation gives the model's own outputs for the weights that are
            exported, run the example once to get them. The random state is left as it was.
        overlap: Copy the parameters beside the next step, as with `Exporter.overlap`.
        mlflow: Register each successful export in MLflow, under this name or with True the run's.
        wait_at_end: How long the end of training waits for the last exports, so that they are
            logged and registered. The default is 600 seconds with `mlflow`, and else none.
        raise_on_error: Stop training on all ranks after a failed export. By default it is logged.
        **options: Any option of `Exporter` or of `Exporter.submit`, such as `monitor`. The
            default of `files` is the trainer's tokenizer or processor, and that of `mode` is its
            `greater_is_better`.

    Raises:
        UsageError: An option is wrong. Some mistakes show only when training starts.
    """

    _training = False
    _evaluated: Mapping[str, Any] = MappingProxyType({})
    """The metrics of the evaluations since the weights last changed."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        optimizers = [kwargs.get("optimizer")]
        self._driver.begin(
            kwargs["model"],
            self._example,
            state.global_step,
            lambda: optimizers,
            partial(_report, _loggers(args), args, state, control, kwargs),
            labels=args.label_names or (),
            tokenizer=kwargs.get("processing_class"),
            mode=_mode(args, self._driver.monitor),
        )
        self._driver.source.begin_validation(is_exported=False)
        self._training = True
        for logged in state.log_history:  # After a resume, it has the earlier evaluations.
            self._driver.exporter._note_score(logged)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._before_weights_change(state)
        self._driver.source.is_validating = False

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        progress = _progress(state, {})
        self._driver.source.after_step()
        self._driver.report_finished()
        self._driver.after_step(progress)
        # No hook announces an evaluation, so any call in eval mode before the next step is one.
        self._driver.source.begin_validation(is_exported=self._driver.exports_epoch(progress.epoch))

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._training:
            # It is called once for each evaluation set.
            self._evaluated = {**self._evaluated, **kwargs["metrics"]}
            self._driver.after_validation(_progress(state, self._evaluated))

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.eval_strategy == "no":
            logged = [entry for entry in state.log_history if entry["step"] == state.global_step]
            logged = [entry for entry in logged if "offramp/job" not in entry]
            progress = _progress(state, logged[-1] if logged else {})
            self._driver.after_epoch(progress, validates=False)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            step = int(state.best_model_checkpoint.rpartition("-")[2])
            logged = (entry for entry in state.log_history if entry.get("step") == step)
            found = {k: v for entry in logged for k, v in entry.items() if k.startswith("eval_")}
            epoch = max(0, math.ceil((state.epoch or 0) * step / state.global_step) - 1)
            is_best = _mode(args, self._driver.monitor) == self._driver.exporter._policy.mode
            self._driver.after_restoring(Progress(step, epoch, found), is_best=is_best)
        else:
            self._before_weights_change(state)
            self._driver.after_training(_progress(state, {}), is_averaged=False)
        self._training = False
        self._driver.end()

    def _before_weights_change(self, state: TrainerState) -> None:
        evaluated, self._evaluated = self._evaluated, {}
        if evaluated:
            self._driver.after_epoch(_progress(state, evaluated), validates=True)


def _mode(args: TrainingArguments, monitor: str | None) -> Mode | None:
    """`greater_is_better`, unless that is about another metric."""
    theirs, is_greater = (getattr(args, name, None) for name in _OF_THE_BEST)
    if is_greater is None or (theirs and monitor not in (theirs, f"eval_{theirs}")):
        return None
    return "max" if is_greater else "min"


def _progress(state: TrainerState, metrics: Mapping[str, Any]) -> Progress:
    # `state.epoch` is the work done: 1.0 at the end of the first epoch, whose index is 0.
    return Progress(state.global_step, max(0, math.ceil(state.epoch or 0) - 1), metrics)


def _loggers(args: TrainingArguments) -> list[TrainerCallback]:
    """The trainer's callbacks, which only the handler that is calling us knows.

    Only rank 0 reports. So with several ranks it leaves out those that might make a collective.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    callbacks = frame.f_locals["self"].callbacks if frame else []
    return [
        _InMlflowRun(each) if type(each).__name__ == "MLflowCallback" else each
        for each in callbacks
        if args.world_size == 1 or type(each).__module__.startswith("transformers.")
    ]


class _InMlflowRun(TrainerCallback):
    """The trainer's callback ends its run before the last export does, and would begin another."""

    def __init__(self, callback: Any) -> None:
        self._mlflow, self._run = callback._ml_flow, callback._ml_flow.active_run()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._run is None:
            return
        run, logs = self._run.info.run_id, kwargs["logs"]
        numbers = {name: value for name, value in logs.items() if not isinstance(value, str)}
        self._mlflow.log_metrics(numbers, state.global_step, run_id=run)
        for name in logs.keys() - numbers.keys():
            self._mlflow.MlflowClient().set_tag(run, name, logs[name])


def _report(
    loggers: list[TrainerCallback],
    args: TrainingArguments,
    state: TrainerState,
    control: TrainerControl,
    context: Mapping[str, Any],
    status: JobStatus,
) -> None:
    numbers, texts = numbers_of(status), texts_of(status)
    # Programs take the history's last entry for the latest loss, or for the final summary.
    entry: dict[str, Any] = {**numbers, **texts, "step": state.global_step}
    state.log_history.insert(-1, entry)
    for logger in loggers:
        logger.on_log(args, state, control, logs=numbers | texts, **context)
