"""Exports from Lightning's `Trainer`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from offramp.config.direction import Mode
from offramp.integrations.driver import CallbackBase, Progress
from offramp.integrations.following import numbers_of, texts_of
from offramp.integrations.lightning_bases import Callback
from offramp.remote.status import JobStatus

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class ExportCallback(CallbackBase, Callback):
    """A Lightning callback that exports after each validation, or as often as it is told to.

    Args:
        address: The server, as for `Exporter`.
        run: The run's name, as for `Exporter`.
        example_inputs: Like `args` of `submit`. The default is the module's `example_input_array`.
            With neither, a few batches are recorded from `validation_step`, and sent along.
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
        **options: Any option of `Exporter` or of `Exporter.submit`, such as `monitor`. The default
            of `mode` is that of a `ModelCheckpoint` or an `EarlyStopping` with the same `monitor`.

    Raises:
        UsageError: An option is wrong. Some mistakes show only when training starts.
    """

    _before: Mapping[str, Any] = MappingProxyType({})
    """The metrics as they were before the work that has just ended."""
    _trained: dict[str, int] | None = None
    """The fingerprint of the weights at the end of the latest epoch."""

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
        self._driver.begin(
            pl_module,
            example,
            trainer.global_step,
            lambda: trainer.optimizers,
            partial(_report, trainer),
            may_choose_child=True,
            mode=_mode(trainer, self._driver.monitor),
        )
        self._trained = None

        def after_train_end(hook: Callable[..., Any], args: Any, kwargs: Any) -> None:
            hook(*args, **kwargs)
            self._export_final_average(trainer)

        # The module's hook comes after those of all callbacks, in which averages are put in place.
        self._driver.source.intercept(pl_module, "on_train_end", after_train_end)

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
        self._driver.source.after_step()
        self._driver.report_finished()
        if self._driver.is_periodic:
            self._driver.after_step(self._progress(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        self._before = dict(trainer.callback_metrics)
        is_exported = self._is_exported(trainer)
        self._driver.source.begin_validation(is_exported=is_exported)
        if is_exported:
            self._driver.source.weights.before_validation()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        if self._is_exported(trainer) and self._driver.source.weights.validated is None:
            self._driver.source.weights.look()  # The step need not call any module that we observe.

    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._driver.check_set_up()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        self._driver.source.is_validating = False
        if not trainer.sanity_checking:
            self._driver.after_validation(self._progress(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validates = trainer.enable_validation
        self._driver.after_epoch(self._progress(trainer), validates=validates)
        self._trained = self._driver.source.weights.fingerprint()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._driver.end()

    def on_exception(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._driver.stop_observing()

    def _is_exported(self, trainer: Trainer) -> bool:
        is_real = trainer.state.fn == "fit" and not trainer.sanity_checking
        return is_real and self._driver.exports_epoch(trainer.current_epoch)

    def _export_final_average(self, trainer: Trainer) -> None:
        # With batch norm, SWA puts its average in place a whole epoch before the end.
        kinds = {base.__name__ for each in trainer.callbacks for base in type(each).__mro__}  # type: ignore[attr-defined]
        is_averaged = "StochasticWeightAveraging" in kinds or self._trained not in (
            None,
            self._driver.source.weights.fingerprint(),
        )
        progress = Progress(trainer.global_step, max(0, trainer.current_epoch - 1), {})
        self._driver.after_training(progress, is_averaged=is_averaged)

    def _progress(self, trainer: Trainer) -> Progress:
        metrics, monitor = dict(trainer.callback_metrics), self._driver.monitor
        # Lightning keeps a metric until it is logged again, and then holds a new tensor.
        if monitor in metrics and metrics[monitor] is self._before.get(monitor):
            del metrics[monitor]
        return Progress(trainer.global_step, trainer.current_epoch, metrics)


def _mode(trainer: Trainer, monitor: str | None) -> Mode | None:
    """That of a callback which goes by the same metric."""
    callbacks: list[Any] = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
    same = (each for each in callbacks if monitor and getattr(each, "monitor", None) == monitor)
    return next((each.mode for each in same if getattr(each, "mode", "") in ("min", "max")), None)


def _report(trainer: Trainer, status: JobStatus) -> None:
    """Lightning's loggers share a way to take numbers, and each has its own for text."""
    step, texts = trainer.global_step, texts_of(status)
    for logger in trainer.loggers:
        kinds = {base.__name__ for base in type(logger).__mro__}
        values: dict[str, Any] = numbers_of(status)
        backend: Any = getattr(logger, "experiment", None)
        if kinds & {"CSVLogger", "WandbLogger"}:
            values |= texts
        elif "MLFlowLogger" in kinds:
            for name, text in texts.items():
                backend.set_tag(getattr(logger, "run_id", None), name, text)
        elif hasattr(backend, "add_text"):
            for name, text in texts.items():
                backend.add_text(name, text, step)
        logger.log_metrics(values, step)
        logger.save()
