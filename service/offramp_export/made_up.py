"""Small made-up calls with PyTorch's answers, for checking a file where it is served.

The manifest holds a recipe for each input and some elements of each output. This needs no torch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy
from msgspec import Struct
from numpy.typing import NDArray

_MOST_ELEMENTS = 256

Array = NDArray[Any]


class Recipe(Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    values: Literal["normal", "uniform", "ones", "positions"] | int
    """A number means whole numbers below it."""


class Answer(Struct, frozen=True, array_like=True):
    shape: tuple[int, ...]
    elements: bytes
    """At its `places`, as little-endian float32."""

    @staticmethod
    def of(output: Array) -> Answer:
        return Answer(output.shape, output.flat[places(output.size)].astype("<f4").tobytes())

    def error(self, output: Array) -> float:
        """The root mean square of the difference, as a share of the answer's."""
        if output.shape != self.shape:
            return math.inf
        wanted, found = (
            numpy.frombuffer(each.elements, "<f4").astype(float) for each in (self, self.of(output))
        )
        error = float(numpy.linalg.norm(found - wanted)) / (float(numpy.linalg.norm(wanted)) or 1)
        return error if math.isfinite(error) else math.inf


class Check(Struct, frozen=True):
    file: str
    seed: int
    inputs: dict[str, Recipe]
    outputs: dict[str, Answer]
    allowed: float = 0
    """The largest `error` that passes."""

    def feed(self) -> dict[str, Array]:
        chance = numpy.random.RandomState(self.seed)  # Unlike a Generator's, its stream is frozen.
        return {name: _made(recipe, chance) for name, recipe in self.inputs.items()}

    def error(self, outputs: Mapping[str, Array]) -> float:
        return max(answer.error(outputs[name]) for name, answer in self.outputs.items())


def places(count: int) -> Array:
    if count <= _MOST_ELEMENTS:
        return numpy.arange(count)
    return numpy.random.RandomState(0).randint(count, size=_MOST_ELEMENTS, dtype="int64")


def _made(recipe: Recipe, chance: numpy.random.RandomState) -> Array:
    values: Any = 1
    if isinstance(recipe.values, int):
        values = chance.randint(recipe.values, size=recipe.shape, dtype="int64")
    elif recipe.values == "positions":
        values = numpy.arange(recipe.shape[-1])
    elif recipe.values != "ones":
        values = getattr(chance, recipe.values)(size=recipe.shape)
    return numpy.broadcast_to(values, recipe.shape).astype(recipe.dtype, order="C")
