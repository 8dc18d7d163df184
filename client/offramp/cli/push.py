"""The commands that export a checkpoint file, through a server or on this machine."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from offramp.cli import display
from offramp.cli.jobs import finish
from offramp.cli.options import Command, json_option, server_options
from offramp.client import Client
from offramp.config import names
from offramp.errors import ExportFailed, UsageError
from offramp.remote.connection import Connection
from offramp.remote.status import JobState, JobStatus
from offramp.snapshot.format.description import Factory, Transformers, Twin
from offramp.snapshot.hub import COMPANION, for_other_readers
from offramp.snapshot.options import AUTO, needs_no_example

if TYPE_CHECKING:
    import torch

    from offramp.checkpoints import flux

_INPUT = re.compile(r"(?:(?P<name>\w+)\s*=\s*)?(?P<dtype>\w*)\s*\[(?P<shape>[^\]]*)\]")
_DIMENSION = re.compile(r"(?:(?P<axis>[A-Za-z_]\w*)\s*=\s*)?(?P<size>\d+)")
_EXISTING = click.Path(exists=True, path_type=Path)


def _checkpoint_options(command: Command) -> Command:
    options = (
        click.option(
            "--step", type=int, help="The default is the checkpoint's own, if it has one."
        ),
        click.option("--name", default="", help="A label for the job."),
        click.option(
            "--architecture",
            metavar="NAME",
            help="A factory (package.module:function), or a Transformers class. A Transformers "
            "folder names its own. A server must allow the factory.",
        ),
        click.option(
            "--base", metavar="MODEL", help="For a PEFT adapter: its base, if not the one it names."
        ),
        click.option(
            "--arguments", metavar="JSON", help="For the factory; or the Transformers config."
        ),
        click.option(
            "--input",
            "inputs",
            multiple=True,
            metavar="SPEC",
            help="An input to make up, its dynamic axes named: 'x=float32[batch=2,3,224,224]'.",
        ),
        click.option(
            "--example", type=_EXISTING, help="A safetensors or .pt file of real inputs by name."
        ),
        click.option("--dynamic-axes", metavar="JSON", help="As in submit(), or just: batch"),
        click.option(
            "--format", "formats", multiple=True, metavar="NAME", help="As in submit(), or: none"
        ),
        click.option(
            "--file", "files", multiple=True, type=_EXISTING, help="Publish it with the model."
        ),
        click.option("--method", default="forward", help="The method to export."),
        click.option("--opset", type=int),
        click.option(
            "--key", help="Where the weights are: `ema`, or a submodule such as `state_dict.net`."
        ),
        click.option("--ignore-objects", is_flag=True, help="Pass over pickled objects, unloaded."),
        click.option(
            "--keep-prefix", is_flag=True, help="Keep `model.` in the keys, and all beside it."
        ),
        json_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("file", type=_EXISTING)
@click.option("--run", required=True, help="The run that the job belongs to.")
@_checkpoint_options
@click.option("--wait/--no-wait", default=True, help="Wait for the export, or only the upload.")
@server_options
def push(file: Path, **flags: Any) -> None:
    """Export a checkpoint: a torch.save or safetensors file, a Lightning .ckpt, a folder of
    Transformers, PEFT, sentence-transformers or diffusers, an index of shards, a
    torch.distributed.checkpoint folder, or Flux's .jld2. No code is loaded from it.
    """
    from offramp.checkpoints import sending

    run, connection = names.check_run(flags["run"]), Connection(flags["address"], flags["token"])
    client = Client(**{key: flags[key] for key in ("address", "token", "spool_dir")})
    checkpoint = _Checkpoint(file, flags)
    next(client.statuses(run), None)  # An absent server is an error at once.
    job = client.job(sending.push(connection, run, **checkpoint.options()))
    if flags["wait"] and checkpoint.losses and checkpoint.lacked(job.wait()):
        job.delete()
        job = client.job(sending.push(connection, run, **checkpoint.options(whole=True)))
    if flags["wait"]:
        finish(job, None, as_json=flags["as_json"])
    display.show(status := job.status(), as_json=flags["as_json"])
    sys.exit(1 if status.state is JobState.FAILED else 0)


@click.command("export")
@click.argument("file", metavar="CHECKPOINT", type=_EXISTING)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@_checkpoint_options
def export_here(file: Path, folder: Path, **flags: Any) -> None:
    """Export a checkpoint into FOLDER, with no server. It takes what `offramp push` does. A factory
    may lie in the working folder.
    """
    from offramp.local import export

    def run(options: dict[str, Any]) -> JobStatus:
        try:
            return export(folder=folder, **options)
        except ExportFailed as failed:
            return failed.status

    checkpoint = _Checkpoint(file, flags)
    sys.path.append(str(Path.cwd()))
    status = run(checkpoint.options())
    if checkpoint.lacked(status):
        status = run(checkpoint.options(whole=True))
    display.show(status, as_json=flags["as_json"])
    sys.exit(0 if status.state is JobState.SUCCEEDED else 1)


class _Checkpoint:
    """A file and the flags, as the arguments of an export."""

    def __init__(self, file: Path, flags: Mapping[str, Any]) -> None:
        from offramp.checkpoints import libraries

        formats = tuple(n for n in flags["formats"] if n != "none") if flags["formats"] else None
        args, kwargs, axes = _example(flags["inputs"], flags["example"])
        if flags["dynamic_axes"]:
            axes = _dynamic_axes(flags["dynamic_axes"])
        self.losses: Sequence[str] = ()
        """The keys that are left out at first."""
        is_told = flags["architecture"] or flags["key"]
        self._options = {
            "model": None if is_told else libraries.load(file, flags["base"]),
            "args": args,
            "kwargs": kwargs,
            "formats": formats,
            "dynamic_axes": axes or None,
            "files": list(flags["files"]),
            **{key: flags[key] for key in ("step", "name", "method", "opset")},
        }
        if self._options["model"] is None:
            self._read(file, flags)
        elif hasattr(self._options["model"], "peft_config"):
            self._options["files"].insert(0, _beside(file))

    def _read(self, file: Path, flags: Mapping[str, Any]) -> None:
        from offramp.checkpoints import reading

        options, converts = self._options, self._options["formats"] != ()
        found = reading.read(file, key=flags["key"], ignore_objects=flags["ignore_objects"])
        architecture = _architecture(flags["architecture"], flags["arguments"], found.architecture)
        if converts and architecture is None:
            raise UsageError(
                "Name the model with --architecture, or store weights with --format none."
            )
        if found.of_flux and architecture and converts:
            architecture, example = _twin(architecture, found.of_flux, options)
            options |= example
        beside = _beside(file) if found.architecture and converts else {}
        if converts and not (options["args"] or options["kwargs"]):
            options |= _default_example(architecture, beside, options)
        self._keep_prefix = bool(flags["keep_prefix"] or found.architecture or found.of_flux)
        self._whole = self._state = found.state_dict
        if architecture is not None and not self._keep_prefix:
            self._state, self.losses = reading.without_losses(found.state_dict)
        options["step"] = found.step if flags["step"] is None else flags["step"]
        options |= {"architecture": architecture, "files": [beside, *flags["files"]]}

    def options(self, *, whole: bool = False) -> dict[str, Any]:
        from offramp.checkpoints.reading import canonical
        from offramp.snapshot.weights.replacement import listed

        if self._options["model"] is not None:
            return self._options
        if whole:
            click.echo("The architecture has those too. Taking all the weights.", err=True)
        elif self.losses:
            note = f"Leaving out {listed(self.losses)}, as no part of `model`."
            click.echo(display.plain(note), err=True)
        state = self._whole if whole else self._state
        if not isinstance(self._options["architecture"], Twin):  # Its layers name their keys.
            state = canonical(state, keep_prefix=self._keep_prefix)
        return self._options | {"state_dict": state}

    def lacked(self, status: JobStatus) -> bool:
        """Whether the job failed for want of the `losses`. Only it knows the architecture."""
        error = status.error
        is_mismatch = error is not None and error.code == "weights_mismatch"
        return is_mismatch and any(key in str(error) for key in self.losses)


def _twin(
    architecture: Factory | Transformers, saved: flux.State, options: Mapping[str, Any]
) -> tuple[Twin, dict[str, Any]]:
    """It, and the options by which the file's own inputs and outputs prove it."""
    if not isinstance(architecture, Factory):
        raise UsageError("The twin of a Flux model is a factory: package.module:function.")
    twin = Twin(architecture.factory, architecture.arguments, saved.layers)
    given = options["args"], options["kwargs"]
    example = {"args": saved.inputs, "kwargs": {}, "expected_outputs": saved.outputs}
    example |= {
        "check_inputs": [given] * any(given),
        "dynamic_axes": options["dynamic_axes"] or AUTO,
    }
    return twin, example if saved.inputs else {}


def _default_example(
    architecture: Factory | Transformers | None,
    beside: Mapping[str, bytes],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """The options that stand for an example, where the model needs none."""
    from offramp.snapshot.prompts import texts_and_pictures

    if needs_no_example(options["formats"]):
        return {}
    if isinstance(architecture, Transformers) and architecture.class_name.endswith("Model"):
        names = json.loads(beside.get("tokenizer_config.json", "{}")).get("model_input_names")
        if call := texts_and_pictures(architecture.config, names):
            return {"kwargs": call, "dynamic_axes": options["dynamic_axes"] or AUTO}
    raise UsageError("Give an example with --example, or --input 'x=float32[batch=2,3,32,32]'.")


def _beside(checkpoint: Path) -> dict[str, bytes]:
    """The tokenizer, the processor and the settings for generation of a Transformers folder."""
    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    found = (path for path in folder.iterdir() if COMPANION.fullmatch(path.name))
    try:
        return for_other_readers({path.name: path.read_bytes() for path in found})
    except (OSError, ValueError) as error:
        raise UsageError(f"The tokenizer's files in {folder} cannot be read: {error}.") from None


def _architecture(
    name: str | None, arguments: str | None, found: Transformers | None
) -> Factory | Transformers | None:
    values = _json("--arguments", arguments) if arguments else {}
    if name is not None and not name.isidentifier():
        return Factory(name, values)
    class_name = name or (found and found.class_name)
    if not class_name:
        return None
    if not (found or values):
        raise UsageError(
            f"As a Transformers class, {name} needs its config in --arguments. A factory is "
            "written package.module:function."
        )
    return Transformers(str(class_name), (found.config if found else {}) | values)


def _example(
    specs: Sequence[str], file: Path | None
) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any] | str]:
    import torch

    from offramp.checkpoints import reading

    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    axes: dict[str, Any] = {}
    if file is not None:
        given = reading.read_file(file)
        if isinstance(given, Mapping):
            kwargs |= given
        else:
            args += given if isinstance(given, tuple | list) else [given]
    generator = torch.Generator().manual_seed(0)
    for spec in specs:
        name, tensor, named = _made_up(spec, generator)
        if name is None and named:
            raise UsageError(f"To have a dynamic axis, the input needs its name: x={spec}")
        if name is None:
            args.append(tensor)
        else:
            kwargs[name] = tensor
            axes |= {name: named} if named else {}
    return tuple(args), kwargs, axes


def _made_up(spec: str, generator: torch.Generator) -> tuple[str | None, Any, dict[int, str]]:
    import torch

    match = _INPUT.fullmatch(spec.strip())
    texts = [text.strip() for text in match["shape"].split(",") if text.strip()] if match else []
    dimensions = [found for text in texts if (found := _DIMENSION.fullmatch(text))]
    dtype = vars(torch).get(match["dtype"] or "float32") if match else None
    if match is None or len(dimensions) != len(texts) or not isinstance(dtype, torch.dtype):
        raise UsageError(f"--input {spec!r} must look like 'x=float32[batch=2,3,224,224]'.")
    shape = [int(dimension["size"]) for dimension in dimensions]
    if "mask" in (match["name"] or ""):
        tensor = torch.ones(shape, dtype=dtype)
    elif dtype.is_floating_point:
        tensor = torch.randn(shape, generator=generator).to(dtype)
    else:  # The only indices that every table has.
        tensor = torch.randint(2, shape, generator=generator).to(dtype)
    return match["name"], tensor, {i: d["axis"] for i, d in enumerate(dimensions) if d["axis"]}


def _dynamic_axes(text: str) -> dict[str, Any] | str:
    if text.isidentifier():
        return text
    try:
        given = _json("--dynamic-axes", text)
        return {name: {int(i): axis for i, axis in axes.items()} for name, axes in given.items()}
    except (AttributeError, ValueError):
        raise UsageError('--dynamic-axes must be a name, or like {"x": {"0": "batch"}}.') from None


def _json(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise UsageError(f"{flag} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise UsageError(f"{flag} must be a JSON object.")
    return value
