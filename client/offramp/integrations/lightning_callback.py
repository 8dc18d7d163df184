"""Exports from Lightning's `Trainer`."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from offramp.integrations.driver import CallbackBase, Progress
from offramp.integrations.lightning_bases import Callback

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class ExportCallback(CallbackBase, Callback):
    """A Lightning callback that exports after each validation, or as often as it is told to.

    Args:
        address: The server, as for `Exporter`.
        run: The run's name, as for `Exporter`.
        example_inputs: Like `args` of `submit`. The default is the module's `example_input_array`.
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

    _before: Mapping[str, Any] = MappingProxyType({})
    """The metrics as they were before the work that has just ended."""

    @property
    def state_key(self) -> str:
        driver = self._driver
        return f"offramp.ExportCallback[{driver.exporter.run}, {driver.monitor}, {driver.mode}]"

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._driver.exporter.best_score = state_dict["best_score"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        example = pl_module.example_input_array if self._example is None else self._example
        if trainer.precision.endswith("-true"):  # The weights themselves have been converted.
            example = trainer.precision_plugin.convert_input(example)
        self._driver.begin(pl_module, example, trainer.global_step)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._driver.resume_at(trainer.global_step)  # Only now is a checkpoint's step restored.

    # Reading `callback_metrics` can be a collective, so below every rank reads it alike.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = dict(trainer.callback_metrics)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._driver.is_periodic:
            self._before = dict(trainer.callback_metrics)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        if self._driver.is_periodic:
            self._driver.after_step(pl_module, self._progress(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._driver.after_validation(pl_module, self._progress(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validates = trainer.enable_validation
        self._driver.after_epoch(pl_module, self._progress(trainer), validates=validates)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._driver.end()

    def _progress(self, trainer: Trainer) -> Progress:
        metrics, monitor = dict(trainer.callback_metrics), self._driver.monitor
        # Lightning keeps a metric until it is logged again, and then holds a new tensor.
        if monitor in metrics and metrics[monitor] is self._before.get(monitor):
            del metrics[monitor]
        return Progress(trainer.global_step, trainer.current_epoch, metrics)
