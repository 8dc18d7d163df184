"""The one object that a training loop needs."""

from __future__ import annotations

import dataclasses
import gc
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self, Unpack

import msgspec
from torch import nn
from torch.optim import Optimizer

from offramp.config import names, settings
from offramp.errors import OfframpError, UsageError
from offramp.job import Job
from offramp.remote.connection import Connection
from offramp.remote.status import JobError, JobState, JobStatus
from offramp.snapshot import take
from offramp.snapshot.capture import Capturer
from offramp.snapshot.format.description import Captured
from offramp.snapshot.weights.collecting import Weights
from offramp.snapshot.weights.inventory import Inventory
from offramp.snapshot.weights.wrappers import inner_module
from offramp.submit import arguments, evaluation, families, overlap, ranks, watching
from offramp.submit import parts as in_parts
from offramp.submit.arguments import ConversionOptions, ExportOptions
from offramp.submit.check import CheckReport, report
from offramp.submit.evidence import Evidence
from offramp.submit.files import Files
from offramp.submit.session import CLOSE_PATIENCE_SECONDS, Session
from offramp.submit.watching import Watch, Watched
from offramp.submit.witness import MustRun, Witnesses
from offramp.upload import messages
from offramp.upload.spool import Spool
from offramp.upload.spool.record import Outcome
from offramp.upload.submission import Launch, Policy, Submission

log = logging.getLogger("offramp")

_MOST_ENDED = 1000


@dataclasses.dataclass
class _Local:
    """What an exporter has only in the process that uses it."""

    pid: int = dataclasses.field(default_factory=os.getpid)
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    capturer: Capturer = dataclasses.field(default_factory=Capturer)
    files: Files = dataclasses.field(default_factory=Files)
    launch: Launch = dataclasses.field(default_factory=Launch)
    watched: Watched = dataclasses.field(default_factory=Watched)
    optimizers: weakref.WeakSet[Optimizer] = dataclasses.field(default_factory=weakref.WeakSet)
    witnesses: Witnesses = dataclasses.field(default_factory=Witnesses)
    ended: deque[JobStatus] = dataclasses.field(default_factory=lambda: deque(maxlen=_MOST_ENDED))
    session: Session | None = None
    explained_rank: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Local, ()


class Exporter:
    """Sends snapshots of a model to an export server, without making training wait.

    An exporter starts nothing until it is first used. It can be pickled and shared between
    threads, and the same code is right on every rank. Use it in a `with` block, or call `close`.

    Args:
        address: The server, as `HOST:PORT`, or `grpcs://HOST:PORT` for TLS. The default is
            `OFFRAMP_ADDRESS`, else `127.0.0.1:50051`.
        run: The name under which the jobs are grouped: at most 128 letters, digits and `._-=+`.
        token: The default is `OFFRAMP_TOKEN`, else the token of a server on this machine.
        monitor: The name of the metric by which the run's best job is chosen.
        mode: Whether a lower (`"min"`) or a higher (`"max"`) value of that metric is better. The
            default is what its name says, as that of a loss or an accuracy does. Failing that it is
            `"min"`, with a warning, and `keep_best` and `only_improved` keep both ends.
        keep_best: How many of the best exports the server keeps. Needs `monitor`.
        keep_last: How many of the newest exports the server keeps. With neither count, all stay.
        skip_superseded: Let the server skip a queued job that `keep_best` and `keep_last` would
            remove as soon as it succeeded.
        only_improved: Skip a snapshot unless its metric beats `best_score`. Needs `monitor`.
        require_proof: By default a job fails unless the worker's copy of the model was shown to
            give this process's outputs, in that job or in an earlier one with the same code and
            settings. True asks that of each job's own weights and files, and False of none.
        rank: This process's rank, if it should not be detected. Rank 0 sends a model that is not
            sharded.
        keep_local: How many of the newest snapshots stay on this node after they are sent, for
            `offramp.restore`.
        spool_dir: The folder in which snapshots wait for the server. The default is
            `OFFRAMP_SPOOL_DIR`, else `~/.local/state/offramp/spool`.
        spool_bytes: The most disk that this run's snapshots may take, as a number or as text such
            as `"500MB"`. The default is `OFFRAMP_SPOOL_BYTES`, else 32 GiB.
        buffer_bytes: The most memory that they may take before they are on disk. The default is
            `OFFRAMP_BUFFER_BYTES`, else 2 GiB.

    Raises:
        UsageError: An argument or one of those variables is wrong.
    """

    _require_proof = _waives_proof = False  # For an exporter that an earlier release pickled.
    _highest_loss: float | None = None

    def __init__(
        self,
        address: str | None = None,
        *,
        run: str,
        token: str | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        keep_best: int | None = None,
        keep_last: int | None = None,
        only_improved: bool = False,
        rank: int | None = None,
        keep_local: int = 0,
        require_proof: bool | None = None,
        spool_dir: str | os.PathLike[str] | None = None,
        spool_bytes: int | str | None = None,
        buffer_bytes: int | str | None = None,
        skip_superseded: bool = False,
    ) -> None:
        if mode not in ("min", "max", None):
            raise UsageError(f'`mode` must be "min" or "max", not {mode!r}.')
        if monitor is None and (only_improved or keep_best is not None):
            raise UsageError("`only_improved` and `keep_best` need `monitor`, a metric's name.")
        self.run = names.check_run(run)
        self.best_score: float | None = None
        """The best monitored value so far. Set it when resuming, for `only_improved`."""
        self._policy = Policy(
            None if monitor is None else names.check_label("`monitor`", monitor),
            mode or "min",
            names.check_count("keep_best", keep_best, least=1),
            names.check_count("keep_last", keep_last, least=1),
            skip_superseded=bool(skip_superseded),
        )
        if mode is None:
            self._policy = self._policy.directed()
        self._only_improved = only_improved
        self._require_proof, self._waives_proof = bool(require_proof), require_proof is False
        self._rank = names.check_count("rank", rank, least=0)
        self._keep_local = names.check_count("keep_local", keep_local, least=0) or 0
        self._connection = Connection(address, token)
        self._spool = Spool(settings.spool_dir(spool_dir))
        self._buffer_bytes = settings.buffer_bytes(buffer_bytes)
        self._setup = messages.Setup(
            str(self._connection.address),
            self._connection.token,
            str(self._spool.folder),
            settings.spool_bytes(spool_bytes),
            settings.linger_seconds(),
        )
        self._process_local = _Local()

    def __repr__(self) -> str:
        return f"Exporter({self._setup.address!r}, run={self.run!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def watch(
        self,
        model: Any,
        *,
        method: str = "forward",
        parts: Mapping[str, Any] | None = None,
        samples: int = watching.DEFAULT_COUNT,
        max_bytes: int = watching.DEFAULT_BYTES,
    ) -> Watch:
        """Record a few of the model's calls in eval mode, with their results.

        `submit(model)` then needs no example and no axes, and the exported files are compared with
        what this very model computed. The recorded batches are sent with each snapshot, and are
        never published. Calls in training mode are not slowed. Nothing is added to the model's
        checkpoints, pickles or copies. For a model on a GPU, this also page-locks the memory for
        its snapshots.

        Args:
            model: The model as validation calls it, with any wrappers, or a diffusers pipeline.
            method: The method to record, which `submit` then exports.
            parts: The parts to record in its place, as for `submit`, which then exports them.
            samples: How many calls to keep, each of another shape.
            max_bytes: The most that they may take together, on the model's device. Of a large
                batch only the first rows are kept, and of a large output only some elements.

        Returns:
            A handle whose `remove()` ends the recording. It is also a context manager.

        Raises:
            UsageError: The model is no `nn.Module`, lacks the method, or a count is wrong.
        """
        module = families.module_of(model)
        arguments.check_method(module, method)
        names.check_count("samples", samples, least=1)
        names.check_count("max_bytes", max_bytes, least=1)
        own = families.parts_of(model) if module is not model else {"": in_parts.Part(method)}
        named = in_parts.checked(parts, module)
        with self._local.lock:
            if named:
                self._local.watched.parts[inner_module(module)] = named
            kept = families.samples_of(model, named or own, self._local.watched)
            for each in kept:
                each.count, each.max_bytes = samples, max_bytes
            if any(each.is_cuda for each in module.parameters()):
                self._prepare_buffer(module)
            return Watch(module, kept)

    def overlap(self, optimizer: Optimizer) -> None:
        """Let `submit` return while the parameters are still being copied.

        The copy runs beside the next forward and backward pass, and this optimizer's step waits
        for what is left. Call it for each optimizer of the model. If anything else writes to a
        parameter meanwhile, the snapshot either has the values from before, or its job fails with
        that parameter's name.

        Args:
            optimizer: The optimizer, with any wrappers.

        Raises:
            UsageError: It is no `torch.optim.Optimizer`.
        """
        optimizer = overlap.innermost(optimizer)
        with self._local.lock:
            if optimizer not in self._local.optimizers:
                overlap.before_each_step(optimizer, self._wait_for_copy)
                self._local.optimizers.add(optimizer)

    def submit(
        self,
        model: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        name: str = "",
        formats: Iterable[str] | None = None,
        dynamic_axes: Mapping[str, Any] | str | None = None,
        state_dict: Mapping[str, Any] | None = None,
        architecture: Any = None,
        local_only: bool = False,
        **conversion: Unpack[ConversionOptions],
    ) -> Job:
        """Copy the model and its example input, and return. The weights may change right after.

        The upload and the export happen in the background. This call makes no collective, and
        never fails because of the network or the server. If nothing yet proves the model's present
        code and settings, it runs the example once, and leaves the model as it was.

        Args:
            model: The live model, with any wrappers, or a diffusers pipeline. None needs
                `state_dict`, and either `architecture` or `formats=()`.
            args: The example's positional arguments: a tuple, or one value. A mapping means
                keyword arguments, so write `(batch,)` to pass a dict as one argument. A model
                that is watched needs no example.
            kwargs: The example's keyword arguments.
            step: The training step or epoch. A sharded model needs it, the same on every rank.
            metrics: Names to numbers or one-element tensors. If there are any, the monitored one
                must be among them.
            name: A label for people, which also names the export's folder.
            formats: Any of `"onnx"`, `"torchscript"`, `"pt2"`, `"onnx-generate"`, `"onnx-fp16"`,
                `"onnx-int8"`, `"onnx-int4"`, `"huggingface"`, `"adapter"`, `"gguf"`, `"gguf-q8"`,
                `"gguf-q4"` and those that the workers have from other packages. Each must pass.
                By default ONNX must, and TorchScript is delivered if it does. The weights are
                always stored, and `()` stores them alone.
            dynamic_axes: The axes that take any size, as in `{"x": {0: "batch", 1: Axis("length",
                max=512)}}`. `"batch"` alone means axis 0 of every input, and with `"auto"` the
                server finds them. That is the default for a recorded example. For a written one,
                the default is fixed shapes.
            state_dict: Weights to export in place of the model's own, such as an average.
            architecture: A `Factory`, a `"package.module:function"` or a `Transformers` from which
                the worker builds the model, so that no code is sent.
            local_only: Keep the snapshot on this node, for `offramp.restore`, and do not send it.
                Needs `keep_local`.
            method: The method to export. The default is `forward`.
            parts: Names to methods, submodules or `Part`s. Each becomes files in a folder of that
                name, in place of the whole. `{}` leaves out the parts that a known family has.
            input_names: New names for inputs, by their own.
            opset: The ONNX opset. The default is the exporter's own.
            output_names: A name for each output, in order.
            atol: The absolute error allowed, in place of the default.
            rtol: The relative error allowed, in place of the default.
            check_inputs: A list of more inputs to validate on, each written like `args`, or as
                `(args, kwargs)`.
            expected_outputs: What the model returned for the example, in eval mode.
            merge_lora: Merge PEFT adapters into their base weights, in the model files only.
            require_proof: In place of the exporter's.
            accept_branches: Lines, as `"net.py:41"`, at which Python branches on a tensor's value
                and you know that the example's side is right for every input.
            files: What to publish beside the model: paths, and objects with `save_pretrained` such
                as a tokenizer. A mapping gives each a name or a folder, and also takes bytes.
            outputs: The names of the outputs to keep. The default is all.
            prepare: A function that gets the worker's copy of the model, and changes it or returns
                another. It is for settings that only an export should have.
            accept_reduced: A function that gets the outputs of a reduced file and those in
                float32, each by name, and returns whether they are close enough.
            evaluation: An `Evaluation`, on which the job scores the model and each format.
            promote: A `Promotion`, by which those scores may give the job an alias.

        Returns:
            A handle on the export. It is `SKIPPED` on a rank that has nothing to send, and when
            `only_improved` passes the snapshot over.

        Raises:
            UsageError: An argument is wrong, or the example is missing or does not fit.
            CaptureError: The model or the weights cannot be copied as they are.
        """
        if local_only and not self._keep_local:
            raise UsageError("`local_only` needs an Exporter with `keep_local` of 1 or more.")
        options: ExportOptions = {
            "formats": formats,
            "dynamic_axes": dynamic_axes,
            "state_dict": state_dict,
            "architecture": architecture,
            **conversion,
        }
        with self._local.lock:
            # A capture's short-lived objects would set off full collections, of 0.3 s in a large
            # heap. A context manager would leave the collector off after an ill-timed Ctrl-C.
            was_collecting = gc.isenabled()
            try:
                gc.disable()
                submission = self._new_submission(
                    name=names.check_label("`name`", name),
                    step=arguments.parse_step(step),
                    metrics=arguments.parse_metrics(metrics),
                    keep_local=self._keep_local,
                    local_only=local_only,
                )
                return self._submit(submission, model, args, kwargs, options)[0]
            finally:
                if was_collecting:
                    gc.enable()

    def check(
        self,
        model: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **options: Unpack[ExportOptions],
    ) -> CheckReport:
        """Export as `submit` would, but wait, publish nothing, and raise if anything is wrong.

        Call it before training, with the options that `submit` will get. It also pays the first
        call's costs and converts the graph, so the first real export is as quick as later ones.
        Unless that needs a collective, it runs the example here, to compare the files with.

        Args:
            model: As for `submit`.
            args: As for `submit`.
            kwargs: As for `submit`.
            step: As for `submit`.
            metrics: As for `submit`.
            timeout: How many seconds to wait. The default is no limit.
            **options: Any other option of `submit` but `name` and `local_only`.

        Returns:
            The outcome, and a list of what each snapshot takes off this machine. Print it.

        Raises:
            ExportFailed: The export failed. The error's `status` has the cause.
            ServerUnavailable: The server does not answer, or is too old for this client.
            AuthenticationError: The server does not accept the token.
            WaitTimeout: The time ran out.
            UsageError: As for `submit`.
            CaptureError: As for `submit`.
        """
        return self._begin_check(model, args, kwargs, step, metrics, options)(timeout)

    def close(self, patience: float = CLOSE_PATIENCE_SECONDS) -> None:
        """Wait until the server holds every snapshot, though not until the exports end.

        `submit` may follow, and starts the uploader again.

        Args:
            patience: After this many seconds without progress, or at once if the token is
                rejected, stop waiting. The log then says which snapshots are in the spool and how
                to send them, and which are only in memory.
        """
        with self._local.lock:
            if self._local.session is not None:
                self._local.session.close(patience)

    def improves(self, metrics: Mapping[str, float]) -> bool:
        """Compare a score with the best one submitted so far.

        Args:
            metrics: Names to numbers.

        Returns:
            Whether the monitored metric is among them, and is better than `best_score`. If the
            mode is not known, a value above all that were submitted counts too.
        """
        loss = self._policy.loss(metrics)
        if loss is None or self.best_score is None:
            return loss is not None
        if self._policy.mode_is_guessed and (
            self._highest_loss is None or loss > self._highest_loss
        ):
            return True
        return loss < (self.best_score if self._policy.mode == "min" else -self.best_score)

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the process that sends a model which is not sharded."""
        return self._own_rank().number == 0

    @property
    def _proof_rule(self) -> bool | None:
        return False if self._waives_proof else self._require_proof or None

    @property
    def _local(self) -> _Local:
        if self._process_local.pid != os.getpid():
            self._process_local = _Local(watched=self._process_local.watched)
        return self._process_local

    def _session(self) -> Session:
        local = self._local
        if local.session is None or not local.session.is_open:
            local.session = Session(self._setup, self._buffer_bytes)
            weakref.finalize(self, local.session.close_in_background).atexit = False
        return local.session

    def _prepare_buffer(self, model: nn.Module) -> None:
        with suppress(OfframpError):  # `submit` will say why.
            inventory = self._take_stock(model)
            if self.is_rank_zero or inventory.is_sharded:
                weights = take.list_weights(inventory, None)
                self._session().writer.prepare(take.WeightFiles(weights))

    def _wait_for_copy(self) -> None:
        if (session := self._local.session) and session.is_open:
            session.writer.wait()

    def _new_submission(self, **fields: Any) -> Submission:
        return self._local.launch.submission(self._setup.address, self.run, self._policy, **fields)

    def _begin_check(
        self, model: Any, args: Any, kwargs: Any, step: Any, metrics: Any, options: ExportOptions
    ) -> Callable[[float | None], CheckReport]:
        """Submit a dry run. The result takes a timeout and only waits, on any thread."""
        with self._local.lock:
            submission = self._new_submission(
                step=arguments.parse_step(step),
                metrics=arguments.parse_metrics(metrics),
                dry_run=True,
            )
            job, plan = self._submit(submission, model, args, kwargs, options)

        def finish(timeout: float | None) -> CheckReport:
            status = job.wait(timeout)
            with self._local.lock:
                self._local.witnesses.hear(status)
            return report(status, plan)

        return finish

    def _own_rank(self) -> ranks.Rank:
        return ranks.detect() if self._rank is None else ranks.Rank(self._rank)

    def _submit(
        self, submission: Submission, model: Any, args: Any, kwargs: Any, options: ExportOptions
    ) -> tuple[Job, take.Plan | None]:
        """Take stock of the model, parse, decide, plan, and then copy and hand off."""
        self._wait_for_copy()
        state_dict, submitted, model = options.get("state_dict"), model, families.module_of(model)
        # Stock comes first: a rank that sends nothing may pass any arguments.
        takes_stock = isinstance(model, nn.Module) and (state_dict is None or self.is_rank_zero)
        inventory = self._take_stock(model) if takes_stock else None
        is_sharded = state_dict is None and inventory is not None and inventory.is_sharded
        if not (is_sharded or self.is_rank_zero):
            return self._skipped_on_this_rank(submission), None

        if options.get("require_proof") is None:
            options = options | {"require_proof": self._proof_rule}
        watched = self._local.watched
        args, kwargs, options = families.completed(submitted, args, kwargs, options, watched)
        request, called = in_parts.parse(model, args, kwargs, options, watched)
        request = self._local.files.added(request, options)
        if self.is_rank_zero:
            request = evaluation.added(request, options.get("evaluation"))
        submission = msgspec.structs.replace(submission, promotion=options.get("promote"))
        weights = take.list_weights(inventory, state_dict)
        decision = self._decide(submission, is_sharded=is_sharded)
        if isinstance(decision, Job):
            return decision, None

        if inventory is None or request.architecture is None:
            plan = self._send(decision, request, inventory, weights)
        else:
            evidence = Evidence.of(request, inventory, weights, called, state_dict)
            is_waived = options["require_proof"] is False or decision.local_only
            needs_proof = isinstance(request.architecture, Captured) and not is_waived
            plan = self._send_with(evidence, decision, needs_proof=needs_proof)
        if not decision.dry_run:
            self._note_score(decision.metrics)
        return self._job(decision), plan

    def _note_score(self, metrics: Mapping[str, float]) -> None:
        if (loss := self._policy.loss(metrics)) is None:
            return
        sign = 1 if self._policy.mode == "min" else -1
        if self.best_score is None or loss < sign * self.best_score:
            self.best_score = sign * loss
        if self._highest_loss is None or loss > self._highest_loss:
            self._highest_loss = loss

    def _send_with(
        self, evidence: Evidence, submission: Submission, *, needs_proof: bool
    ) -> take.Plan:
        """Only a capture shows whether the example must run, and then it is made anew."""
        self._hear()
        witness = self._local.witnesses.of(evidence.inventory.model, evidence.variant)

        def send(evidence: Evidence) -> take.Plan:
            lineage = partial(evidence.lineage, witness, submission) if needs_proof else None
            request, inventory = evidence.added(), evidence.inventory
            return self._send(submission, request, inventory, evidence.weights, lineage)

        try:
            if needs_proof or not submission.dry_run:
                with suppress(MustRun):
                    return send(evidence)
                self._wait_for_copy()
            return send(evidence.with_example_run(self._take_stock))
        finally:
            evidence.forget_examples()

    def _send(
        self,
        submission: Submission,
        request: take.Request,
        inventory: Inventory | None,
        weights: Weights,
        lineage_for: take.LineageFor | None = None,
    ) -> take.Plan:
        if submission.rank != 0:
            request, weights = request.for_other_ranks(), weights.shards_only()
        files, overlaps = take.WeightFiles(weights), bool(self._local.optimizers)
        make_plan = partial(take.plan, request, inventory, files, self._local.capturer, lineage_for)
        return self._session().writer.send(submission, files, make_plan, overlaps=overlaps)

    def _hear(self) -> None:
        """Take the outcomes that the uploader has told of."""
        local = self._local
        while local.session and local.session.handoff.ended:
            local.ended.append(status := local.session.handoff.ended.popleft())
            local.witnesses.hear(status)

    def _take_stock(self, model: nn.Module) -> Inventory:
        return Inventory.of(model)

    def _decide(self, submission: Submission, *, is_sharded: bool) -> Submission | Job:
        """The submission as this rank must send it, or else the job that has ended without it."""
        if submission.dry_run:
            self._connection.require(submission.protocol)
        if is_sharded:
            try:
                submission = ranks.join(submission)
            except (TimeoutError, RuntimeError) as error:
                message = f"The ranks' rendezvous store did not answer: {error!r}"
                log.error("Offramp: %s FAILED. %s", submission.label, message)
                return self._settled(submission, JobState.FAILED, "no_rendezvous", message)
        if submission.rank != 0 or submission.dry_run:
            return submission
        if (reason := self._why_not_improved(submission.metrics)) is None:
            return submission
        if not is_sharded:
            return self._settled(submission, JobState.SKIPPED, "not_improved", reason)
        # The other ranks are sending their shards, so the server has to be told.
        outcome = Outcome(JobState.SKIPPED, "not_improved", reason)
        self._session().handoff.withdraw(submission, outcome)
        return self._job(submission)

    def _why_not_improved(self, metrics: Mapping[str, float]) -> str | None:
        """Why `only_improved` passes over a snapshot with these metrics, if it does."""
        monitor = self._policy.monitor
        if monitor is not None and monitor not in metrics and (metrics or self._only_improved):
            raise UsageError(
                f"The exporter monitors {monitor!r}, and `metrics` has {sorted(metrics) or 'none'}."
            )
        if monitor is None or not self._only_improved or self.improves(metrics):
            return None
        return f"{monitor} is {metrics[monitor]:g}, and the best so far is {self.best_score}."

    def _skipped_on_this_rank(self, submission: Submission) -> Job:
        rank = self._own_rank()
        message = f"This is rank {rank.number}, and rank 0 sends a model that is not sharded."
        if rank.variable is not None and not self._local.explained_rank:
            self._local.explained_rank = True
            log.warning(
                "Offramp: this process exports nothing, because %s=%d. If it trains a model of "
                "its own, pass rank=0 to its Exporter.",
                rank.variable,
                rank.number,
            )
        return self._settled(submission, JobState.SKIPPED, "not_rank_zero", message)

    def _settled(self, submission: Submission, state: JobState, code: str, message: str) -> Job:
        status = submission.status(state, JobError(code, message))
        return self._job(submission, status)

    def _job(self, submission: Submission, settled: JobStatus | None = None) -> Job:
        return Job(submission.job_id, self._connection, self._spool, settled=settled)
