"""Other values for an input, of a kind that the model is likely to accept."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Generator, Tensor

from offramp_export.model.signature import Sizes, TensorSpec

_MASK_NAME = re.compile(r"mask|valid|pad|keep", re.IGNORECASE)
_SAMPLE = 2**16


class Kind(Enum):
    REAL = auto()
    MASK = auto()
    INDEX = auto()
    POSITION = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Template:
    """What a probe's input is made from: the example's values, stretched to the probe's shape."""

    kind: Kind
    tensor: Tensor
    levels: tuple[float, float] = (0, 1)
    """A mask's two values, or the lowest and highest valid index."""
    is_token: bool = False


Variation = Callable[[Template, Generator], Tensor]


def classify(name: str, example: Tensor, table_size: int | None) -> Template:
    if not example.numel() or example.is_complex():
        return Template(Kind.OTHER, example)
    if example.dtype == torch.bool:
        return Template(Kind.MASK, example)
    low, high = example.min().item(), example.max().item()
    two_valued = example.dim() > 0 and bool(((example == low) | (example == high)).all())
    if example.is_floating_point() and two_valued and low <= -1e4 and high == 0:
        return Template(Kind.MASK, example, (low, 0))
    binary = two_valued and {low, high} <= {0, 1} and table_size is None
    if binary and (low != high or _MASK_NAME.search(name)):
        return Template(Kind.MASK, example)
    if example.is_floating_point():
        return Template(Kind.REAL, example)
    if "position" in name and example.dim() and bool((example.diff() == 1).all()):
        return Template(Kind.POSITION, example, (low, high))
    if table_size is not None:
        return Template(Kind.INDEX, example, (0, table_size - 1), is_token=True)
    return Template(Kind.INDEX, example, (low, high))


def stretched(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    for dim, size in enumerate(shape):
        if size != tensor.shape[dim]:
            tensor = tensor.index_select(
                dim, torch.arange(size) * tensor.shape[dim] // max(size, 1)
            )
    return tensor


def resized(template: Template, spec: TensorSpec, before: Sizes, after: Sizes) -> Template:
    """Stretch an input to other sizes. Order survives, and so does the layout of padding."""
    tensor = stretched(template.tensor, spec.shape_at(after))
    low, high = template.levels
    if template.kind is Kind.POSITION:
        tensor = (torch.arange(tensor.shape[-1]) + int(low)).to(tensor.dtype).expand_as(tensor)
    elif template.kind is Kind.INDEX and not template.is_token:
        # Lengths of an axis, and indices into one, must not outgrow it.
        for axis, size in before.items():
            if template.levels[1] <= size and after[axis] < size:
                high = min(high, after[axis] - (template.levels[1] < size and low < 1))
        low = min(low, high)
        tensor = tensor.clamp(max=int(high))
    return replace(template, tensor=tensor.contiguous(), levels=(low, high))


def unchanged(template: Template, generator: Generator) -> Tensor:
    return template.tensor


def fresh(template: Template, generator: Generator) -> Tensor:
    """New values from within the example's range."""
    tensor = template.tensor
    if not tensor.numel():
        return tensor
    if template.kind is Kind.INDEX:
        low, high = map(int, template.levels)
        drawn = torch.randint(low, max(high, low) + 1, tensor.shape, generator=generator)
        return drawn.to(tensor.dtype) if template.is_token else _ordered_like(tensor, drawn)
    if template.kind is not Kind.REAL:
        return tensor
    pool = tensor.flatten()[:: tensor.numel() // _SAMPLE | 1]
    if pool.min() == pool.max():  # A dummy of zeros or ones says nothing of real inputs.
        return tensor + torch.rand(tensor.shape, generator=generator).to(tensor.dtype)
    first, second = pool[torch.randint(len(pool), (2, *tensor.shape), generator=generator)].unbind()
    if bool((pool == pool.round()).all()) or not pool.isfinite().all():
        return first
    return first.lerp(second, torch.rand(tensor.shape, generator=generator).to(tensor.dtype) / 4)


def _ordered_like(example: Tensor, drawn: Tensor) -> Tensor:
    """Offsets and sorted lengths are valid only in order, and from the same first element."""
    drawn = drawn.to(example.dtype)
    if example.dim() == 1 and len(example) > 1:
        steps = example.long().diff()
        descending = bool((steps <= 0).all())
        if descending or bool((steps >= 0).all()):
            drawn = drawn.sort(descending=descending).values
            drawn[0] = example[0]
    return drawn


def scaled(factor: float) -> Variation:
    def vary(template: Template, generator: Generator) -> Tensor:
        return (
            fresh(template, generator) * factor if template.kind is Kind.REAL else template.tensor
        )

    return vary


def repeated(template: Template, generator: Generator) -> Tensor:
    """Few distinct indices, which a scatter that overwrites instead of adding gets wrong."""
    low, high = template.levels
    distinct = min(3, max(template.tensor.shape, default=1) // 2)
    return fresh(replace(template, levels=(max(low, high - distinct + 1), high)), generator)


def zeros_and_repeats(template: Template, generator: Generator) -> Tensor:
    """What noise never has and real data often does: rows of zeros, flat regions, and ties."""
    tensor = fresh(template, generator)
    if template.kind is not Kind.REAL:
        return tensor
    flat = tensor.flatten()
    levels = torch.cat([flat.new_zeros(1), flat[:1], flat[-1:]])
    drawn = levels[torch.randint(len(levels), flat.shape, generator=generator)]
    drawn[: (len(drawn) + 1) // 2] = 0
    return drawn.view(tensor.shape)


def _is_constant(template: Template) -> bool:
    return template.kind is Kind.INDEX and template.levels[0] == template.levels[1]


def shifted(template: Template, generator: Generator) -> Tensor:
    """A neighbour for an integer of which the example shows one value only, such as a timestep."""
    if not _is_constant(template):
        return fresh(template, generator)
    return template.tensor - 1 if template.levels[0] > 1 else template.tensor + 1


def padded(*, left: bool) -> Variation:
    """Rows of different lengths. Whichever value of a mask means padding, both sides get it."""

    def vary(template: Template, generator: Generator) -> Tensor:
        tensor = fresh(template, generator)
        if (
            not (template.kind is Kind.MASK or template.is_token)
            or not tensor.dim()
            or not tensor.numel()
        ):
            return tensor
        length = tensor.shape[-1]
        rows = torch.arange(len(tensor) if tensor.dim() > 1 else 1)
        used = 1 + (length // 2 + rows * 3) % max(length - 1, 1)
        kept = torch.arange(length) < used.view(-1, *[1] * (tensor.dim() - 1))
        kept = (kept.flip(-1) if left else kept).expand_as(tensor)
        if template.is_token:  # Models that take no mask tend to derive one from the token 0.
            return tensor * kept
        low, high = (torch.tensor(level).to(tensor.dtype) for level in template.levels)
        return torch.where(kept, high, low)

    return vary


ZEROS = "zeros and repeated values"

VARIATIONS: dict[str, tuple[Callable[[Template], bool], Variation]] = {
    "other values": (lambda template: template.kind in (Kind.REAL, Kind.INDEX), fresh),
    ZEROS: (lambda template: template.kind is Kind.REAL, zeros_and_repeats),
    "other integers": (_is_constant, shifted),
    "repeated indices": (lambda template: template.kind is Kind.INDEX, repeated),
    "padding on the right": (lambda d: d.kind is Kind.MASK or d.is_token, padded(left=False)),
    "padding on the left": (lambda d: d.kind is Kind.MASK or d.is_token, padded(left=True)),
}
"""Each probe's name, which inputs call for it, and how it changes them."""

SCALES = {"values times 100": 100, "values times -1": -1, "values times 0.01": 0.01}
"""Probes that leave the example's range."""
