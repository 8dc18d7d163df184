"""Lists what a program can be written against, one fact a line."""

import dataclasses
import enum
import importlib
import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import click

import offramp
from offramp import cli
from offramp.exporter import ExportOptions
from offramp.integrations.driver import Driver
from offramp.v1 import export_pb2 as pb

MODULES = ("offramp", "offramp.lightning", "offramp.transformers")


def surface():
    return {*python(), *commands(), *variables(), *protocol()}


def python():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from definition(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"submit takes {name}" for name in ExportOptions.__optional_keys__)
    yield from parameters("a callback", Driver.__init__)


def definition(path, value):
    yield f"{path} exists"
    if inspect.isfunction(value):
        yield from parameters(path, value)
    if not inspect.isclass(value):
        return
    if issubclass(value, BaseException):
        yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-2])
    elif issubclass(value, enum.Enum):
        yield from (f"{path}.{member.name} is {member.value!r}" for member in value)
    else:
        yield from parameters(path, value)
    for base in value.__mro__:
        if base.__module__.startswith("offramp."):
            fields = dataclasses.fields(base) if dataclasses.is_dataclass(base) else ()
            for name in {*vars(base), *(field.name for field in fields)}:
                if not name.startswith(("_", "on_")):  # Hooks are a framework's names, not ours.
                    yield from definition(f"{path}.{name}", vars(base).get(name))


def parameters(path, function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    given = [p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{path} requires ({', '.join(p.name for p in given if p.default is p.empty)})"
    for position, parameter in enumerate(given):
        yield f"{path} takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{path} takes {parameter.name} at position {position}"
        if type(parameter.default) in (bool, int, float, str):
            yield f"{path} has the default {parameter.name}={parameter.default!r}"


def commands():
    for name in cli.main.list_commands(None):
        given = cli.main.get_command(None, name).params
        yield f"offramp {name} requires ({', '.join(p.opts[0] for p in given if p.required)})"
        for position, argument in enumerate(p for p in given if isinstance(p, click.Argument)):
            yield f"offramp {name} takes {argument.name.upper()} at position {position}"
        for option in (p for p in given if isinstance(p, click.Option)):
            for flag in (*option.opts, *option.secondary_opts):
                yield f"offramp {name} takes {flag}"
            choices = getattr(option.type, "choices", ())
            if option.name == "formats":  # It takes any name, and the workers decide.
                choices = ["none", *entry_points(group="offramp.formats").names]
            for choice in choices:
                yield f"offramp {name} takes {option.opts[0]} {choice}"


def variables():
    """Those that the source spells out, and the one behind each of the server's flags."""
    root = Path(offramp.__file__).parents[2]
    texts = [
        path.read_text() for part in ("client", "service") for path in (root / part).rglob("*.py")
    ]
    texts += [option.help for option in cli.main.get_command(None, "serve").params]
    for name in re.findall(r"\b(?:OFFRAMP|AWS)_[A-Z0-9_]*[A-Z]\b", "\n".join(texts)):
        yield f"the variable {name} is read"


def protocol():
    for service in pb.DESCRIPTOR.services_by_name.values():
        for rpc in service.methods:
            takes = "stream " * rpc.client_streaming + rpc.input_type.name
            gives = "stream " * rpc.server_streaming + rpc.output_type.name
            yield f"rpc {rpc.full_name}({takes}) returns ({gives})"
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        for field in message.fields:
            kind = field.message_type or field.enum_type
            described = "repeated " * field.is_repeated + (
                kind.name if kind else f"type {field.type}"
            )
            yield f"field {message.name}.{field.name} = {field.number}, {described}"
    for kind in pb.DESCRIPTOR.enum_types_by_name.values():
        yield from (f"enum {kind.name}.{value.name} = {value.number}" for value in kind.values)
