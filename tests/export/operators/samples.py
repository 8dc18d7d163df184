"""PyTorch's own operator samples, each as a model, with the inputs that judge its file."""

import itertools
import re
from dataclasses import dataclass

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from offramp_export.reference.observe import Observation

NAMES = [info.full_name for info in op_db]
MOST_ELEMENTS = 2000
UNINITIALIZED = re.compile(r"empty|resize_")


class Call(nn.Module):
    """Calls an operator, with the tensors among its arguments as inputs."""

    def __init__(self, operator, args, kwargs):
        super().__init__()
        self.operator = operator
        self.leaves, self.tree = tree_flatten((args, kwargs), lambda v: isinstance(v, torch.Size))
        self.example = tuple(
            v.detach().clone().contiguous() for v in self.leaves if torch.is_tensor(v)
        )

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given).clone() if torch.is_tensor(v) else v for v in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.tree)
        return self.operator(*args, **kwargs)


@dataclass(frozen=True)
class Sample:
    name: str
    model: Call
    is_pointwise: bool


def samples(dtype, names=None):
    """For each operator, its richest sample that could be a model.

    That is a deterministic function from dense, real tensors to such tensors with finite values.
    Nothing is left out for being hard to convert.
    """
    for info in op_db:
        wanted = names is None or info.full_name in names
        if wanted and dtype in info.supported_dtypes("cpu") and not UNINITIALIZED.search(info.name):
            torch.manual_seed(0)
            drawn = itertools.islice(info.sample_inputs("cpu", dtype), 24)
            calls = [_as_model(info, sample) for sample in drawn]
            if calls := list(filter(None, calls)):
                richest = max(calls, key=_richness)
                name = f"{info.full_name}-{str(dtype).removeprefix('torch.')}"
                is_unary = isinstance(info, UnaryUfuncInfo) and len(richest.example) == 1
                yield Sample(name, richest, is_unary and dtype.is_floating_point)


def _as_model(info, sample):
    try:
        call = Call(info.op, (sample.input, *sample.args), sample.kwargs)
        if not 0 < sum(tensor.numel() for tensor in call.example) <= MOST_ELEMENTS * 10:
            return None
        with Observation() as seen:
            outputs = tree_leaves(call(*call.example))
    except Exception:
        return None
    is_model = (
        not seen.first_draw
        and outputs
        and all(map(_is_plain, (*call.example, *outputs)))
        and all(tensor.numel() for tensor in call.example)
        and any(output.numel() for output in outputs)
    )
    return call if is_model else None


def _is_plain(value):
    return (
        torch.is_tensor(value)
        and value.layout == torch.strided
        and not value.is_complex()
        and bool(value.isfinite().all())
    )


def _richness(call):
    """Enough elements to hold ties and zeros, and then as many arguments as possible."""
    size = call.example[0].numel()
    return min(size, 20), size <= MOST_ELEMENTS, len(call.leaves)


def awkward_inputs(example):
    """By name. They are drawn unlike the pipeline's own probes."""
    generator = torch.Generator().manual_seed(7)

    def chance(tensor, share):
        return torch.rand(tensor.shape, generator=generator) < share

    def large(tensor):
        top = min(torch.iinfo(tensor.dtype).max, 2**40)
        drawn = torch.randint(min(top // 2, 2**24), top, tensor.shape, generator=generator)
        return torch.where(chance(tensor, 0.4), -drawn, drawn).to(tensor.dtype)

    floats = {
        "zeros": lambda t: t.masked_fill(chance(t, 0.5), 0),
        "all zeros": torch.zeros_like,
        "ties": lambda t: (t / t.abs().max().clamp(min=1e-6) * 2).round(),
        "negative": lambda t: -t.abs(),
        "infinite": lambda t: t.masked_fill(chance(t, 0.15), torch.inf) * t.sign().add(0.5).sign(),
        "NaN": lambda t: t.masked_fill(chance(t, 0.15), torch.nan),
    }
    integers = {
        "zeros": floats["zeros"],
        "ties": lambda t: t % 3 + 1,
        "negative": lambda t: -t.abs() - 1,
        "large": large,
    }
    dtype = example[0].dtype
    for name, change in (floats if dtype.is_floating_point else integers).items():
        yield name, tuple(change(t) if t.dtype == dtype else t for t in example)
        if sum(t.dtype == dtype for t in example) > 1:
            yield f"{name} in the first", (change(example[0]), *example[1:])
