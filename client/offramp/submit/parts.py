"""A model in several parts: the option `parts`, and the request that it makes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, cast

from msgspec import structs
from torch import nn

from offramp.errors import UsageError
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.options import AUTO, GENERATE, MOST_PARTS
from offramp.snapshot.take import Request
from offramp.snapshot.weights.wrappers import inner_module
from offramp.submit import arguments
from offramp.submit.arguments import ExportOptions
from offramp.submit.evidence import Called
from offramp.submit.watching import Samples, Watched

_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,63}", re.ASCII)
_TAKEN = ("graph", "scratch", "stage")
_OF_FILES = ("input_names", "outputs", "output_names")
_OF_CALLS = ("method", "check_inputs", "expected_outputs")


@dataclass(frozen=True)
class Part:
    """A method or a submodule that becomes files of its own, for `parts`.

    Attributes:
        method: The name of a method, or the path of a submodule or of its method.
        args: Its example, as for `Exporter.submit`. A part without one has its recorded calls, or
            else those that the whole model's calls make to it.
        kwargs: Its example's keyword arguments.
        dynamic_axes: The default is the job's.
        formats: The default is the job's.
        input_names: As for `Exporter.submit`.
        outputs: As for `Exporter.submit`.
        output_names: As for `Exporter.submit`.
        check_inputs: As for `Exporter.submit`. They need `args`.
        expected_outputs: As for `Exporter.submit`. They need `args`.
    """

    method: str = "forward"
    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    _: KW_ONLY
    dynamic_axes: Mapping[str, Any] | str | None = None
    formats: Iterable[str] | None = None
    input_names: Mapping[str, str] | None = None
    outputs: Iterable[str] | None = None
    output_names: Iterable[str] | None = None
    check_inputs: Iterable[Any] | None = None
    expected_outputs: Any = None

    @property
    def has_example(self) -> bool:
        """Whether it has `args` or `kwargs`."""
        return any(arguments.parse_call(self.args, self.kwargs))


def checked(given: Any, model: nn.Module | None = None) -> dict[str, Part]:
    """With a model, each must be one of its methods or submodules."""
    if not isinstance(given := {} if given is None else given, Mapping) or len(given) > MOST_PARTS:
        raise UsageError(
            f"`parts` must map at most {MOST_PARTS} names to methods or submodules, as in "
            '{"image": "get_image_features"}.'
        )
    parts = {name: Part(each) if isinstance(each, str) else each for name, each in given.items()}
    for name, part in parts.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or name in _TAKEN:
            raise UsageError(
                f"A part cannot be named {name!r}. Its name is a folder's: letters, digits, `-` "
                f"and `_`, but not {', '.join(_TAKEN)}."
            )
        if not (isinstance(part, Part) and isinstance(part.method, str)):
            raise UsageError(
                f"The part {name!r} must be a method's name, a submodule's path or an "
                f"offramp.Part, not a {type(getattr(part, 'method', part)).__name__}."
            )
        if model is not None:
            arguments.check_method(model, part.method)
    if len({name.lower() for name in parts}) < len(parts):
        raise UsageError("The names in `parts` must differ in more than their case.")
    return parts


def parse(
    model: Any, args: Any, kwargs: Any, given: ExportOptions, watched: Watched
) -> tuple[Request, dict[str, Called]]:
    """The request, and by name all in it that has calls of its own."""
    is_live = isinstance(model, nn.Module)
    if (named := given.get("parts")) is None and is_live and not given.get("method"):
        named = watched.parts.get(inner_module(model))
    is_final = is_live and not (given.get("prepare") or given.get("architecture"))
    parts = checked(named, model if is_final else None)
    if not parts or arguments.parse_options(given).formats == ():
        whole, called = _parse(model, args, kwargs, given, watched.find(model, given.get("method")))
        options = structs.replace(whole.options, parts=None if named is None else {})
        return replace(whole, options=options), {"": called}

    _refuse_options_of_one_graph(given)
    shared = {key: value for key, value in given.items() if key not in _OF_CALLS}
    own: dict[str, Called] = {}
    inputs, options_of, inside = {}, {}, []
    for name, part in parts.items():
        fields = {key: value for key, value in vars(part).items() if value is not None}
        example = fields.pop("args", ()), fields.pop("kwargs", None)
        merged = cast(ExportOptions, shared | fields)
        options, samples = arguments.parse_options(merged), watched.find(model, part.method)
        if options.formats == ():
            raise UsageError(f"The part {name!r} has no formats. Leave it out.")
        if part.has_example and any(each.samples is samples for each in own.values()):
            samples = None  # Two examples of one method each need a place for their result.
        if part.has_example or samples or GENERATE in (options.formats or ()):
            request, own[name] = _parse(model, *example, merged, samples)
            options, written = request.options, request.inputs
            inputs[name] = replace(written, prepare=None, accept_reduced=None)
        elif part.check_inputs is not None or part.expected_outputs is not None:
            raise UsageError(f"The part {name!r} needs an example for its other inputs or outputs.")
        else:
            inside.append(name)
            if merged.get("dynamic_axes") is None:
                options = structs.replace(options, dynamic_axes=AUTO)
        options_of[name] = structs.replace(options, folder=name)

    has_example = any(arguments.parse_call(args, kwargs))
    if inside or has_example or any(given.get(key) is not None for key in _OF_CALLS[1:]):
        samples = watched.find(model, given.get("method") or "forward")
        if inside and not (samples or has_example):
            raise UsageError(
                f"The part {inside[0]!r} has no example, and none of its calls has been recorded. "
                "Call exporter.watch(model, parts=...) before validating, or give it one with "
                "offramp.Part(method, args), or pass an example of the whole model that calls it."
            )
        whole, own[""] = _parse(model, args, kwargs, given | {"formats": None}, samples)
    else:
        functions = Inputs(prepare=given.get("prepare"), accept_reduced=given.get("accept_reduced"))
        whole = replace(request, inputs=functions, options=arguments.parse_options(given))
    options = structs.replace(whole.options, parts=options_of)
    return replace(whole, inputs=replace(whole.inputs, parts=inputs), options=options), own


def _parse(
    model: Any, args: Any, kwargs: Any, given: ExportOptions, samples: Samples | None
) -> tuple[Request, Called]:
    request = arguments.parse(model, args, kwargs, given, samples)
    if samples is None or samples.method != request.options.method:
        samples = Samples(request.options.method)
    return request, Called(request.inputs, request.options, samples)


def _refuse_options_of_one_graph(given: Mapping[str, Any]) -> None:
    named = [name for name in _OF_FILES if given.get(name)]
    named += ["dynamic_axes"] * isinstance(given.get("dynamic_axes"), Mapping)
    if named:
        raise UsageError(f"With `parts`, give `{named[0]}` to each offramp.Part that it is for.")
