"""Where to trace a model that keeps what it made for one size, such as a grid of anchors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from offramp_export.model.flat import as_tuple, copies
from offramp_export.model.state import State
from offramp_export.reference.reference import Probe, Reference
from offramp_export.trace.experiments import matches, trace


def probe_to_trace(reference: Reference) -> Probe:
    """The usual probe, unless its trace would keep a cache that other sizes replace.

    Then the model's cache is filled for an axis's maximum, or the model is traced at a size for
    which it makes the cache anew, if either gives a graph that is right on every probe.
    """
    usual = reference.for_tracing()
    renewing = _renewing(reference)
    if not renewing or holds_on_probes(reference, module := trace(reference, usual).module):
        return usual
    axes = reference.signature.axes
    for probe in renewing:
        if any(size == axes[axis].max for axis, size in probe.sizes.items()):
            with State(reference.flat.model):
                reference.flat(*copies(probe.inputs))
                suffices = holds_on_probes(reference, trace(reference, usual).module)
            if suffices:
                reference.flat(*copies(probe.inputs))
                return usual
    for probe in list(filter(reference.can_be_traced, renewing))[:2]:
        if holds_on_probes(reference, trace(reference, probe).module):
            return probe
    # A refusal tells of the first probe that fails. An exporter may also have fixed the batch size
    # that the model compared, but it is the cache that no route gets past.
    for probe in reference.probes[1:]:
        if probe in renewing and not holds_on_probes(reference, module, probe):
            reference.probes.remove(probe)
            reference.probes.insert(1, probe)
            break
    return usual


@contextmanager
def caches_used(reference: Reference) -> Iterator[None]:
    """Within this block, the model has made its caches anew, if any probe has it do so."""
    with State(reference.flat.model):
        for probe in _renewing(reference)[:1]:
            reference.flat(*copies(probe.inputs))
        yield


def _renewing(reference: Reference) -> list[Probe]:
    probes = filter(reference.caches, reference.probes)
    return sorted(probes, key=lambda probe: reference.planner.cost(probe.sizes))


def holds_on_probes(
    reference: Reference, module: torch.jit.ScriptModule | None, *only: Probe
) -> bool:
    """Whether a traced module gives PyTorch's outputs on every probe, or on the given ones."""
    if module is None:
        return False
    with State(reference.flat.model), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        try:
            return all(
                matches(reference, probe, as_tuple(module(*copies(probe.inputs))))
                for probe in only or reference.probes
                if reference.signature.allows(probe.sizes)
            )
        except Exception:
            return False
