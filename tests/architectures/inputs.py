"""Guesses at a Transformers model's inputs, from the names of its parameters and its config."""

import inspect
import itertools
from dataclasses import dataclass

import torch

from tests.architectures.shrinking import WORDS


@dataclass(frozen=True)
class Size:
    batch: int
    length: int
    """Of a text. Sound is a multiple of it."""
    zoom: float = 1
    """Of a picture."""


def guesses(model):
    """Functions from a `Size` to keyword arguments, those with the most inputs first."""
    takes, config = inspect.signature(model.forward).parameters, model.config
    kinds = [
        list(kind(config))
        for name, kind in _KINDS.items()
        if name in takes and (name != "decoder_input_ids" or config.is_encoder_decoder)
    ]
    extras = [{name: make} for name, make in _EXTRAS.items() if _is_required(takes.get(name))]
    for count in range(len(kinds), 0, -1):
        for chosen in itertools.combinations(kinds, count):
            for parts in itertools.product(*chosen):
                makers = {n: f for part in (*parts, *extras) for n, f in part.items() if n in takes}
                yield lambda size, makers=makers: {n: make(size) for n, make in makers.items()}


def _is_required(parameter):
    return parameter is not None and parameter.default is parameter.empty


def _setting(config, names, default, within=("vision", "audio", "encoder", "backbone")):
    owners = [getattr(config, f"{name}_config", None) for name in within]
    for owner, name in itertools.product((*owners, config), names.split()):
        if value := getattr(owner, name, None):
            return value
    return default


def _words(config, shorter=0):
    count = min(_setting(config, "vocab_size", WORDS, ["text"]), WORDS - 50)
    return lambda size: torch.randint(min(4, count - 1), count, (size.batch, size.length - shorter))


def _mask(size):
    mask = torch.ones(size.batch, size.length, dtype=torch.long)
    mask[1:2, -3:] = 0
    return mask


def _text(config):
    yield {"input_ids": _words(config), "attention_mask": _mask}


def _target(config):
    yield {"decoder_input_ids": _words(config, 3)}


def _pictures(config, name="pixel_values"):
    given = _setting(config, "image_size img_size", 128)
    given = [given] * 2 if isinstance(given, int) else list(given)
    channels = _setting(config, "num_channels in_channels", 3)
    channels = channels if isinstance(channels, int) else 3
    frames = _setting(config, "num_frames", 2)

    def picture(sides, *between):
        return lambda size: torch.randn(size.batch, *between, *(int(n * size.zoom) for n in sides))

    for sides in dict.fromkeys([tuple(min(n, 256) for n in given), tuple(given)]):
        yield {name: picture(sides, channels)}
        yield {name: picture(sides, frames, channels)}


def _waves(config):
    yield {"input_values": lambda size: torch.randn(size.batch, 400 * size.length) / 4}
    yield {"input_values": lambda size: torch.randn(size.batch, 1, 400 * size.length) / 4}
    for guess in _spectra(config):
        yield {"input_values": guess["input_features"]}


def _spectra(config):
    names = (
        "num_mel_bins feature_projection_input_dim input_feat_per_channel input_dim feature_size"
    )
    bins = _setting(config, names, 80)
    fixed = 2 * _setting(config, "max_source_positions", 8), _setting(config, "max_length", 16)
    yield {"input_features": lambda size: torch.randn(size.batch, 8 * size.length, bins)}
    yield {"input_features": lambda size: torch.randn(size.batch, bins, 8 * size.length)}
    yield {"input_features": lambda size: torch.randn(size.batch, bins, fixed[0])}
    yield {"input_features": lambda size: torch.randn(size.batch, fixed[1], bins)}


def _series(config):
    steps, channels = (
        _setting(config, "context_length", 32),
        _setting(config, "num_input_channels", 1),
    )
    yield {"past_values": lambda size: torch.randn(size.batch, steps, channels)}
    yield {"past_values": lambda size: torch.randn(size.batch, steps)}


_KINDS = {
    "input_ids": _text,
    "pixel_values": _pictures,
    "pixel_values_videos": lambda config: _pictures(config, "pixel_values_videos"),
    "input_values": _waves,
    "input_features": _spectra,
    "past_values": _series,
    "decoder_input_ids": _target,
}
_EXTRAS = {"attention_mask": _mask}
