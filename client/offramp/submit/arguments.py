"""Turns the arguments of `submit()` into checked values, or an error that names the mistake."""

from __future__ import annotations

import difflib
import inspect
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec
import torch
from torch import nn

from offramp.config import names
from offramp.config.promotion import Promotion
from offramp.errors import UsageError
from offramp.snapshot import prompts
from offramp.snapshot.format.description import Captured, Factory, Transformers
from offramp.snapshot.format.inputs import Call, Inputs
from offramp.snapshot.options import AUTO, GENERATE, Axis, Options, needs_no_example
from offramp.snapshot.signatures import signature_of
from offramp.snapshot.take import Request
from offramp.snapshot.weights.wrappers import inner_module, located
from offramp.submit.watching import Samples

if TYPE_CHECKING:
    from offramp.submit.evaluation import Evaluation

_LINE = re.compile(r".+:\d+")
_FORMAT = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
_FACTORY = re.compile(r"[\w.]+:[\w.]+")


class ConversionOptions(TypedDict, total=False):
    """The less common options of `Exporter.submit`. Its docstring describes them."""

    method: str
    opset: int | None
    output_names: Sequence[str] | None
    atol: float | None
    rtol: float | None
    check_inputs: Iterable[Any]
    expected_outputs: Any
    merge_lora: bool
    require_proof: bool | None
    accept_branches: Iterable[str]
    files: Any
    outputs: Iterable[str] | None
    input_names: Mapping[str, str] | None
    parts: Mapping[str, Any] | None
    prepare: Callable[[Any], Any] | None
    accept_reduced: Callable[[Any, Any], Any] | None
    evaluation: Evaluation | None
    promote: Promotion | None


class ExportOptions(ConversionOptions, total=False):
    formats: Iterable[str] | None
    dynamic_axes: Mapping[str, Any] | str | None
    state_dict: Mapping[str, Any] | None
    architecture: Any


def parse(
    model: Any, args: Any, kwargs: Any, given: ExportOptions, samples: Samples | None = None
) -> Request:
    """`samples` are the model's recorded calls, if it is watched."""
    options = parse_options(given)
    state_dict, architecture = given.get("state_dict"), _architecture(given.get("architecture"))
    if model is not None and not isinstance(model, nn.Module):
        hint = " Pass weights as `state_dict=`." if isinstance(model, Mapping) else ""
        raise UsageError(f"The model must be an nn.Module, not a {type(model).__name__}.{hint}")
    if state_dict is not None and not (
        isinstance(state_dict, Mapping) and all(isinstance(key, str) for key in state_dict)
    ):
        raise UsageError("`state_dict` must map names to tensors.")
    if model is None and (state_dict is None or not (architecture or options.formats == ())):
        raise UsageError("With no model, pass both `state_dict=` and `architecture=`.")
    if options.formats == ():
        return Request(options=options)

    if "adapter" in (options.formats or ()) and model is not None:
        size = _base_vocabulary(inner_module(model))
        options = msgspec.structs.replace(options, base_vocabulary=size)
    example = parse_call(args, kwargs)
    functions = _functions(given, is_captured=architecture is None)
    has_none = not any(example) and (samples is None or samples.example() is None)
    if has_none and needs_no_example(options.formats):
        return Request(architecture or Captured(), Inputs(**functions), options)
    shown = example if any(example) else _recorded_example(model, samples)
    if samples is not None and not any(example):
        axes = AUTO if given.get("dynamic_axes") is None else options.dynamic_axes
        options = msgspec.structs.replace(options, method=samples.method, dynamic_axes=axes)
    checks = given.get("check_inputs") or ()
    if isinstance(checks, torch.Tensor | Mapping):
        raise UsageError("`check_inputs` must be a list, with one entry for each call.")
    inputs = Inputs(
        *example, tuple(map(_check_call, checks)), given.get("expected_outputs"), **functions
    )
    if model is not None and architecture is None and inputs.prepare is None:
        _check_signature(inner_module(model), Inputs(*shown, inputs.check_inputs), options)
    return Request(architecture or Captured(), inputs, options)


def _base_vocabulary(model: nn.Module) -> int | None:
    """From the config that it was loaded with, if this machine still has that."""
    with suppress(Exception):
        config = prompts.pretrained(model).config
        revision = getattr(config, "_commit_hash", None)
        saved = config.from_pretrained(
            config.name_or_path, revision=revision, local_files_only=True
        )
        return int(saved.get_text_config().vocab_size) if config.name_or_path else None
    return None


def _functions(given: Mapping[str, Any], *, is_captured: bool) -> dict[str, Any]:
    found = {name: given[name] for name in ("prepare", "accept_reduced") if given.get(name)}
    for name, function in found.items():
        if not callable(function):
            raise UsageError(f"`{name}` must be a function, not a {type(function).__name__}.")
        if not is_captured:
            raise UsageError(f"`{name}` is code, and with `architecture=` no code is sent.")
    return found


def _recorded_example(model: Any, samples: Samples | None) -> Call:
    if samples is None:
        raise UsageError(
            "An example input is needed to convert the model. Call exporter.watch(model) before "
            "validating, or pass one: submit(model, (batch,)). To store the weights alone, pass "
            "formats=()."
        )
    if (example := samples.example()) is None:
        why = (
            f"Its latest call was not, because {samples.problem}."
            if samples.problem
            else "Only calls in eval mode are, and with fullgraph=True only if watch() got the "
            "compiled module."
        )
        raise UsageError(
            f"No call of {type(inner_module(model)).__name__}.{samples.method} has been recorded "
            f"yet, so there is no example input. {why} Submit after a validation, or pass an "
            "example: submit(model, (batch,))."
        )
    return example


def parse_options(given: ExportOptions) -> Options:
    known = ExportOptions.__optional_keys__
    for name in given.keys() - known:
        raise UsageError(f"There is no option {name!r}.{_suggestion(name, known)}")
    values = {
        "formats": _formats(given.get("formats")),
        "method": given.get("method") or "forward",
        "opset": given.get("opset"),
        "output_names": _distinct("output_names", given.get("output_names")),
        "outputs": _distinct("outputs", given.get("outputs")),
        "input_names": given.get("input_names") or {},
        "atol": _tolerance("atol", given.get("atol")),
        "rtol": _tolerance("rtol", given.get("rtol")),
        "merge_lora": given.get("merge_lora", False),
        "require_proof": given.get("require_proof") or False,
        "accept_branches": _lines(given.get("accept_branches")),
    }
    try:
        options = msgspec.convert(values, Options)
    except msgspec.ValidationError as error:
        raise UsageError(f"An option has the wrong type: {error}") from None
    _check_promotion(given, options.formats)
    return msgspec.structs.replace(options, dynamic_axes=_dynamic_axes(given.get("dynamic_axes")))


def _check_promotion(given: ExportOptions, formats: Sequence[str] | None) -> None:
    if (rule := given.get("promote")) is None:
        return
    if not isinstance(rule, Promotion):
        raise UsageError(f"`promote` must be an offramp.Promotion, not a {type(rule).__name__}.")
    if given.get("evaluation") is None:
        raise UsageError("`promote` goes by scores, and so needs an `evaluation`.")
    made = ("onnx", "torchscript") if formats is None else formats
    if GENERATE in made:  # The reduced formats are then variants of it.
        variants = [re.sub("^onnx-(?=fp16|int[48])", f"{GENERATE}-", each) for each in made]
        made = list(dict.fromkeys([*variants, *made])) if "onnx" in made else variants
    if rule.format not in made:
        raise UsageError(f"`promote` goes by {rule.format!r}, and the formats are {list(made)}.")


def parse_step(step: Any) -> int | None:
    try:
        number = None if step is None else operator.index(step)
    except TypeError:
        raise UsageError(f"`step` must be a whole number, not {step!r}.") from None
    if number is not None and abs(number) >= 2**63:
        raise UsageError(f"`step` must fit in 64 bits, and {number} does not.")
    return number


def parse_metrics(metrics: Any) -> dict[str, float]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or len(metrics) > names.MAX_METRICS:
        raise UsageError(f"`metrics` must map at most {names.MAX_METRICS} names to numbers.")
    parsed = {}
    for name, value in metrics.items():
        if not name:
            raise UsageError("A metric needs a name.")
        if (number := as_number(value)) is None:
            raise UsageError(f"The metric {name!r} must be one number, not {value!r}.")
        parsed[names.check_label("A metric's name", name)] = number
    return parsed


def as_number(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def parse_call(args: Any, kwargs: Any) -> Call:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"`kwargs` must be a mapping, not a {type(kwargs).__name__}.")
    if isinstance(args, Mapping):
        args, kwargs = (), {**args, **(kwargs or {})}
    elif args is None:
        args = ()
    elif type(args) is list:
        raise UsageError(
            "`args` is a list, which could be one argument or several. Write tuple(batch) for "
            "several, or (batch,) for one."
        )
    elif type(args) is not tuple:
        args = (args,)
    if not all(isinstance(name, str) for name in kwargs or ()):
        raise UsageError("Keyword arguments need string keys. To pass a dict itself: (batch,).")
    return args, dict(kwargs or {})


def _check_call(entry: Any) -> Call:
    is_pair = type(entry) is tuple and len(entry) == 2
    if is_pair and type(entry[0]) is tuple and isinstance(entry[1], Mapping):
        return parse_call(*entry)
    return parse_call(entry, None)


def check_method(model: Any, name: str) -> Any:
    """The model's method of that name."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    inner = inner_module(model)
    try:
        owner, own_name = located(model, name)
        method = getattr(inner_module(owner), own_name)
    except AttributeError:
        method = None
    if not callable(method):
        raise UsageError(f"{type(inner).__name__}.{name} is not a method or a submodule.")
    return method


def _check_signature(model: nn.Module, inputs: Inputs, options: Options) -> None:
    title, method = f"{type(model).__name__}.{options.method}", check_method(model, options.method)
    model = inner_module(located(model, options.method)[0])
    try:
        signature = signature_of(method)
    except (TypeError, ValueError):
        return  # TorchScript's methods have none.
    for args, kwargs in ((inputs.args, inputs.kwargs), *inputs.check_inputs):
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            # Hooks may change the arguments on their way in.
            if not model._forward_pre_hooks:
                hint = " To pass a dict as one argument: (batch,)." if kwargs and not args else ""
                parameters = ", ".join(signature.parameters)
                raise UsageError(
                    f"The inputs do not fit {title}({parameters}): {error}.{hint}"
                ) from None
    keeps_names = not (model._forward_pre_hooks or options.input_names)
    if isinstance(options.dynamic_axes, dict) and keeps_names:
        _check_axes(title, signature, inputs, options.dynamic_axes)


def _check_axes(
    title: str, signature: inspect.Signature, inputs: Inputs, axes: Mapping[str, Mapping[int, Axis]]
) -> None:
    """As far as can be told without running the model. Some of the names may be of outputs."""
    given = dict(signature.bind(*inputs.args, **inputs.kwargs).arguments)
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            return  # The worker finds the real names.
        if parameter.kind is parameter.VAR_KEYWORD:
            given |= given.pop(parameter.name, {})
    if axes and not any(name.partition(".")[0] in given for name in axes):
        raise UsageError(
            f"`dynamic_axes` names {', '.join(axes)}, and the inputs of {title} are "
            f"{', '.join(given)}."
        )
    for name, indices in axes.items():
        value = given.get(name)
        for index in indices if isinstance(value, torch.Tensor) else ():
            if value is not None and not -value.ndim <= index < value.ndim:
                raise UsageError(
                    f"`dynamic_axes` names axis {index} of {name}, whose shape is "
                    f"{list(value.shape)}."
                )


def _formats(formats: Iterable[str] | None) -> tuple[str, ...] | None:
    if formats is None:
        return None
    listed = tuple(dict.fromkeys([formats] if isinstance(formats, str) else formats))
    for name in listed:
        if not (isinstance(name, str) and _FORMAT.fullmatch(name)):
            raise UsageError(f'{name!r} is not the name of a format, such as "onnx".')
    return listed


def _distinct(option: str, given: Iterable[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    listed = (given,) if isinstance(given, str) else tuple(given)
    if len(set(listed)) != len(listed) or not all(listed) or (option == "outputs" and not listed):
        raise UsageError(f"`{option}` must be distinct and not empty: {listed}")
    return listed


def _lines(given: Iterable[str] | None) -> tuple[str, ...]:
    lines = (given,) if isinstance(given, str) else tuple(given or ())
    for line in lines:
        if not (isinstance(line, str) and _LINE.fullmatch(line)):
            raise UsageError(f'`accept_branches` takes lines such as "net.py:41", not {line!r}.')
    return lines


def _tolerance(name: str, value: Any) -> float | None:
    number = as_number(value)
    if value is not None and (number is None or not 0 <= number < math.inf):
        raise UsageError(f"`{name}` must be a finite number, 0 or more, not {value!r}.")
    return number


def _dynamic_axes(given: Any) -> dict[str, dict[int, Axis]] | str:
    if given is None:
        return {}
    if isinstance(given, str) and given:
        return given
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise UsageError(
            '`dynamic_axes` must be "auto", "batch", or look like {"x": {0: "batch"}}.'
        )
    parsed = {}
    for name, axes in given.items():
        if isinstance(axes, list | tuple):  # As `torch.onnx.export` takes it.
            axes = {index: f"{name}_{index}" for index in axes}
        if not isinstance(axes, Mapping) or not all(type(index) is int for index in axes):
            raise UsageError(f'dynamic_axes[{name!r}] must look like {{0: "batch"}}, not {axes!r}.')
        parsed[name] = {index: _axis(name, axis) for index, axis in axes.items()}
    return parsed


def _axis(owner: str, given: Any) -> Axis:
    axis = Axis(given) if isinstance(given, str) else given
    if isinstance(given, torch.export.Dim):
        bounded = isinstance(given.max, int)
        axis = Axis(given.__name__, given.min or None, given.max if bounded else None)
    if not isinstance(axis, Axis) or not axis.name or not isinstance(axis.name, str):
        raise UsageError(f"An axis of {owner!r} must be a name or an offramp.Axis, not {given!r}.")
    bounds = [bound for bound in (axis.min, axis.max) if bound is not None]
    if not all(type(bound) is int and bound >= 0 for bound in bounds) or bounds != sorted(bounds):
        raise UsageError(
            f"The bounds of {axis.name!r} must be sizes, the smaller one first: {axis}"
        )
    if (step := axis.multiple_of) is not None and (type(step) is not int or step < 1):
        raise UsageError(f"`multiple_of` of {axis.name!r} must be a whole number from 1: {axis}")
    return axis


def _architecture(given: Any) -> Factory | Transformers | None:
    if isinstance(given, str):
        given = Factory(given)
    elif hasattr(given, "to_json_string") and len(getattr(given, "architectures", ()) or ()) == 1:
        given = Transformers(given.architectures[0], given)
    if isinstance(given, Transformers) and hasattr(given.config, "to_json_string"):
        config = msgspec.json.decode(given.config.to_json_string(use_diff=False))
        given = Transformers(given.class_name, config)
    if given is None:
        return None
    if not isinstance(given, Factory | Transformers):
        raise UsageError(
            '`architecture` must be "package.module:function", an offramp.Factory, or '
            f"offramp.Transformers(class_name, config), not a {type(given).__name__}."
        )
    if isinstance(given, Factory) and not _FACTORY.fullmatch(given.factory):
        raise UsageError(f"A factory is written package.module:function, not {given.factory!r}.")
    try:
        return msgspec.json.decode(msgspec.json.encode(given), type=type(given))
    except (TypeError, msgspec.ValidationError) as error:
        raise UsageError(f"An architecture's arguments must be a dict of JSON: {error}") from None


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
