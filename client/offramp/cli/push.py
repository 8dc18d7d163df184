"""The command that exports a checkpoint file."""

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
from offramp.cli.options import json_option, server_options
from offramp.errors import UsageError
from offramp.remote.status import JobState
from offramp.snapshot.format.description import Factory, Transformers
from offramp.snapshot.options import GENERATE
from offramp.upload.submission import pushing

if TYPE_CHECKING:
    import torch

    from offramp.job import Job

_INPUT = re.compile(r"(?:(?P<name>\w+)\s*=\s*)?(?P<dtype>\w*)\s*\[(?P<shape>[^\]]*)\]")
_DIMENSION = re.compile(r"(?:(?P<axis>[A-Za-z_]\w*)\s*=\s*)?(?P<size>\d+)")
_COMPANION = re.compile(
    r"(tokenizer|vocab|added_tokens|special_tokens_map|normalizer|chat_template)\.(json|txt|jinja)"
    r"|(tokenizer|generation|(video_)?(pre)?processor)_config\.json|merges\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)
_EXISTING = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("file", type=_EXISTING)
@click.option("--run", required=True, help="The run that the job belongs to.")
@click.option("--step", type=int, help="The default is the checkpoint's own, if it has one.")
@click.option("--name", default="", help="A label for the job.")
@click.option(
    "--architecture",
    metavar="NAME",
    help="A factory that the server allows (package.module:function), or a Transformers class. A "
    "Transformers folder names its own.",
)
@click.option("--arguments", metavar="JSON", help="For the factory; or the Transformers config.")
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="SPEC",
    help="An input to make up, with its dynamic axes named: 'x=float32[batch=2,3,224,224]'.",
)
@click.option("--example", type=_EXISTING, help="A safetensors or .pt file of real inputs by name.")
@click.option("--dynamic-axes", metavar="JSON", help="As in submit(), or just: batch")
@click.option("--format", "formats", multiple=True, metavar="NAME", help="As in submit(), or: none")
@click.option("--file", "files", multiple=True, type=_EXISTING, help="Publish it with the model.")
@click.option("--method", default="forward", help="The method to export.")
@click.option("--opset", type=int)
@click.option(
    "--key", help="Where the weights are: `ema`, or a submodule such as `state_dict.net`."
)
@click.option("--ignore-objects", is_flag=True, help="Pass over pickled objects, unloaded.")
@click.option("--keep-prefix", is_flag=True, help="Keep `model.` in the keys, and all beside it.")
@click.option("--wait/--no-wait", default=True, help="Wait for the export, or only the upload.")
@json_option
@server_options
def push(file: Path, **flags: Any) -> None:
    """Export a checkpoint: a torch.save or safetensors file, a Lightning .ckpt, a Transformers or
    diffusers folder, an index of shards, or a torch.distributed.checkpoint folder. No code is sent,
    and none is loaded.
    """
    from offramp.checkpoints import reading
    from offramp.client import Client
    from offramp.exporter import Exporter
    from offramp.snapshot.weights.replacement import listed

    where = {key: flags[key] for key in ("address", "token", "spool_dir")}
    exporter = Exporter(run=flags["run"], rank=0, **where)
    formats = (
        tuple(name for name in flags["formats"] if name != "none") if flags["formats"] else None
    )
    args, kwargs, axes = _example(flags["inputs"], flags["example"])
    if flags["dynamic_axes"]:
        axes = _dynamic_axes(flags["dynamic_axes"])

    checkpoint = reading.read(file, key=flags["key"], ignore_objects=flags["ignore_objects"])
    architecture = _architecture(flags["architecture"], flags["arguments"], checkpoint.architecture)
    if formats != () and architecture is None:
        raise UsageError("Name the model with --architecture, or store weights with --format none.")
    if formats != () and not (args or kwargs or GENERATE in (formats or ())):
        raise UsageError("Give an example with --example, or --input 'x=float32[batch=2,3,32,32]'.")
    keep_prefix = flags["keep_prefix"] or checkpoint.architecture is not None

    next(Client(**where).statuses(flags["run"]), None)  # An absent server is an error here.

    def submit(state: dict[str, Any]) -> Job:
        with exporter, pushing():
            return exporter.submit(
                None,
                args,
                kwargs,
                step=checkpoint.step if flags["step"] is None else flags["step"],
                name=flags["name"],
                formats=formats,
                dynamic_axes=axes,
                state_dict=reading.canonical(state, keep_prefix=keep_prefix),
                architecture=architecture,
                method=flags["method"],
                opset=flags["opset"],
                files=[
                    _beside(file) if checkpoint.architecture and formats != () else {},
                    *flags["files"],
                ],
            )

    state, losses = checkpoint.state_dict, list[str]()
    if architecture is not None and not keep_prefix:
        state, losses = reading.without_losses(state)
    if losses:
        click.echo(display.plain(f"Leaving out {listed(losses)}, as no part of `model`."), err=True)
    job = submit(state)
    if flags["wait"] and _lacked(job, losses):
        click.echo("The architecture has those too. Pushing all the weights.", err=True)
        job.delete()
        job = submit(checkpoint.state_dict)
    status = job.status()
    if flags["wait"] and status.state is not JobState.PENDING:
        finish(job, None, as_json=flags["as_json"])
    display.show(status, as_json=flags["as_json"])
    sys.exit(1 if status.state in (JobState.PENDING, JobState.FAILED) else 0)


def _beside(checkpoint: Path) -> dict[str, bytes]:
    """The tokenizer, the processor and the settings for generation of a Transformers folder."""
    from offramp.submit.files import for_other_readers

    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    found = (path for path in folder.iterdir() if _COMPANION.fullmatch(path.name))
    try:
        return for_other_readers({path.name: path.read_bytes() for path in found})
    except (OSError, ValueError) as error:
        raise UsageError(f"The tokenizer's files in {folder} cannot be read: {error}.") from None


def _lacked(job: Job, keys: Sequence[str]) -> bool:
    """Whether the job failed for want of these weights. Only the worker knows the architecture."""
    if not keys or job.status().state is JobState.PENDING:
        return False
    error = job.wait().error
    return bool(
        error and error.code == "weights_mismatch" and any(k in error.message for k in keys)
    )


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
