"""The libraries' own lists of architectures, and a small model of each that PyTorch can run."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from offramp.snapshot import prompts
from tests.architectures import shrinking
from tests.architectures.inputs import Size, guesses
from tests.export.harness import eager
from tests.export.well_known import importing_timm

VALIDATION = Size(3, 12), Size(2, 17)
"""What the watched model sees."""

_GENERATING = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
_MOST_WEIGHTS = 100_000_000
_MOST_ALIKE = 5  # An error that so many sizes have in common has nothing to do with the size.
_HEADS = """
    IMAGE_TEXT_TO_TEXT SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MASKED_LM CAUSAL_LM OBJECT_DETECTION
    SEMANTIC_SEGMENTATION DEPTH_ESTIMATION IMAGE_CLASSIFICATION CTC
"""


class CannotRun(Exception):
    """PyTorch itself does not run this architecture, with what can be guessed of it."""


@dataclass(frozen=True)
class Built:
    model: nn.Module
    inputs: Callable[[Size], dict]
    generates: bool = False


def of_transformers():
    """By model type. It is built with its usual head if that works, and else without."""
    first = [*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS.split()), "MODEL_MAPPING_NAMES"]
    others = [name for name in vars(modeling_auto) if name.startswith("MODEL_FOR_")]
    classes = {}
    for table in (*first, *(name for name in others if name.endswith("_NAMES"))):
        for kind, name in getattr(modeling_auto, table).items():
            classes.setdefault(kind, []).append(name if isinstance(name, str) else name[0])
    bases = modeling_auto.MODEL_MAPPING_NAMES
    return {
        kind: partial(
            _transformer, kind, [names[0], *(n for n in names[1:] if n == bases.get(kind))]
        )
        for kind, names in sorted(classes.items())
    }


def of_generation():
    """Each type that generates from text, or from text and pictures."""
    tables = (getattr(modeling_auto, f"MODEL_FOR_{each}_MAPPING_NAMES") for each in _GENERATING)
    classes = {kind: name for table in tables for kind, name in table.items()}
    return {kind: partial(_generating, kind, name) for kind, name in sorted(classes.items())}


def _generating(kind, name):
    model = _transformer(kind, [name]).model
    if model.config.is_encoder_decoder and "ForCausalLM" not in name:
        raise CannotRun("it has an encoder")
    with torch.no_grad():
        result = model(input_ids=prompts.tokens(model, 1, 3), use_cache=True)
        if all(isinstance(each, torch.Tensor) for each in result.values()):
            raise CannotRun("it keeps no cache")
        call = prompts.made_up_call(model)
        model(**call)
    return Built(model, lambda size: call, generates=True)


def _transformer(kind, names):
    errors = []
    for name in dict.fromkeys(names):
        cls = getattr(transformers, name)
        default = (cls.config_class or transformers.CONFIG_MAPPING[kind])()
        for settings in shrinking.candidates(default.to_dict()):
            try:
                model = _small_enough(lambda: cls(type(default).from_dict(settings)))  # noqa: B023
                return _running(model, guesses(model))
            except Exception as error:
                errors.append(_line(error))
                if errors.count(errors[-1]) >= _MOST_ALIKE:
                    break
    raise CannotRun(errors[0])


def of_timm():
    """By family, of which the member with the fewest weights among the first few stands for all."""
    with importing_timm() as timm:
        families = {name: timm.list_models(module=name) for name in timm.list_modules()}
    return {name: partial(_timm, timm, members) for name, members in families.items() if members}


def _timm(timm, members):
    words = ("test", "atto", "femto", "pico", "nano", "xxs", "tiny", "xs", "small", "0", "18")
    likely = sorted(members, key=lambda name: [word not in name for word in words])[:4]
    name = min(likely, key=lambda name: _weights(partial(timm.create_model, name)))
    model = _small_enough(partial(timm.create_model, name))
    return _running(model, [_pictures(model, model.pretrained_cfg["input_size"])])


def of_torchvision():
    with importing_timm():
        from torchvision import models
    return {name: partial(_torchvision, models, name) for name in models.list_models()}


def _torchvision(models, name):
    builder = models.get_model_builder(name)
    has_backbone = "weights_backbone" in inspect.signature(builder).parameters
    build = partial(builder, **({"weights_backbone": None} if has_backbone else {}))
    model = _small_enough(build)
    shapes = (3, 224, 224), (3, 299, 299), (3, 16, 224, 224)
    shapes = [(3, 8, 64, 64), *shapes] if "video" in builder.__module__ else shapes
    return _running(model, [_pictures(model, shape) for shape in shapes])


def _pictures(model, shape):
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.default is each.empty]

    def inputs(size):
        sides = (int(side * size.zoom) for side in shape[-2:])
        return dict(
            zip(names, torch.randn(len(names), size.batch, *shape[:-2], *sides), strict=True)
        )

    return inputs


LIBRARIES = {
    "transformers": of_transformers,
    "timm": of_timm,
    "torchvision": of_torchvision,
    "generation": of_generation,
}


def _weights(build):
    try:
        with torch.device("meta"):
            model = build()
    except Exception as error:
        if "meta" not in str(error).lower():
            raise
        model = build()  # Its constructor reads a tensor's values.
    return sum(each.numel() for each in (*model.parameters(), *model.buffers()))


def _small_enough(build):
    if (count := _weights(build)) > _MOST_WEIGHTS:
        raise CannotRun(f"it has {count / 1e6:.0f} million weights")
    torch.manual_seed(0)
    return build().float().eval()


def _running(model, guesses):
    reason = ""
    for inputs in guesses:
        try:
            eager(model, **inputs(VALIDATION[1]))
            _as_if_trained(model, inputs(VALIDATION[0]))
            outputs = eager(model, **inputs(VALIDATION[1]))
        except Exception as error:
            reason = reason or _line(error)
            continue
        if outputs and not any(output.isnan().any() for output in outputs):
            return Built(model, inputs)
        reason = "it returns NaN, or nothing"
    raise CannotRun(reason or "no input could be guessed")


@torch.no_grad()
def _as_if_trained(model, inputs):
    """A branch that starts at zero, or a signal that fades to nothing, would hide any fault."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel() and parameter.abs().max() < 1e-4:
            parameter.normal_(0, 0.05)
    norms = [each for each in model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.training, norm.momentum = True, 1
    model(**inputs)
    for norm in norms:
        norm.training = False
        if norm.running_var is not None:  # Three rows give a variance that may be near zero.
            norm.running_var += norm.running_var.mean() / 4


def _line(error):
    kind = "" if isinstance(error, CannotRun) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())[:150]
