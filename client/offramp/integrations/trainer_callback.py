"""Exports from the `Trainer` of Transformers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from offramp.integrations.driver import CallbackBase, Progress


class ExportCallback(CallbackBase, TrainerCallback):
    """A `Trainer` callback that exports after each evaluation, or as often as it is told to.

    Args:
        address: The server, as for `Exporter`.
        run: The run's name, as for `Exporter`.
        example_inputs: Like `args` of `submit`, usually a dict of tensors.
        submodule: Export this attribute of the model, such as `"model"`, and not the whole.
        name: A template for each job's name, with `{epoch}`, `{step}` and any metric's name.
        every_n_epochs: Export after the validations of every Nth epoch, or at its end if there are
            none. The default is 1, unless one of the next two is set and `monitor` is not.
        every_n_train_steps: Export every N optimizer steps.
        train_time_interval: Export whenever this `timedelta` has passed.
        check: Run `Exporter.check` when training starts.
        raise_on_error: Stop training on all ranks after a failed export. By default it is logged.
        **options: Any option of `Exporter` or of `Exporter.submit`, such as `monitor`.

    Raises:
        UsageError: An option is wrong. Some mistakes show only when training starts.
    """

    _training = False
    _evaluated: Mapping[str, Any] = MappingProxyType({})
    """The metrics of the evaluations since the weights last changed."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._driver.begin(kwargs["model"], self._example, state.global_step)
        self._training = True
        exporter, monitor = self._driver.exporter, self._driver.monitor
        for logged in state.log_history:  # After a resume, it has the earlier evaluations.
            if monitor is not None and exporter.improves(logged):
                exporter.best_score = logged[monitor]

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._before_weights_change(state, kwargs["model"])

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._driver.after_step(kwargs["model"], _progress(state, {}))

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._training:
            # It is called once for each evaluation set.
            self._evaluated = {**self._evaluated, **kwargs["metrics"]}
            self._driver.after_validation(kwargs["model"], _progress(state, self._evaluated))

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.eval_strategy == "no":
            logged = [entry for entry in state.log_history if entry["step"] == state.global_step]
            progress = _progress(state, logged[-1] if logged else {})
            self._driver.after_epoch(kwargs["model"], progress, validates=False)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not args.load_best_model_at_end:  # That has put other weights in place by now.
            self._before_weights_change(state, kwargs["model"])
        self._training = False
        self._driver.end()

    def _before_weights_change(self, state: TrainerState, model: Any) -> None:
        evaluated, self._evaluated = self._evaluated, {}
        if evaluated:
            self._driver.after_epoch(model, _progress(state, evaluated), validates=True)


def _progress(state: TrainerState, metrics: Mapping[str, Any]) -> Progress:
    # `state.epoch` is the work done: 1.0 at the end of the first epoch, whose index is 0.
    return Progress(state.global_step, max(0, math.ceil(state.epoch or 0) - 1), metrics)
