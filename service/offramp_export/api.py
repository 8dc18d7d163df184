"""From a model to files that are shown to compute what it does: every stage, top to bottom."""

from __future__ import annotations

import dataclasses
import platform
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from offramp_export import verify
from offramp_export.cache import store
from offramp_export.evidence import calls, trainer
from offramp_export.evidence.outputs import Comparison
from offramp_export.evidence.suspects import Lookups
from offramp_export.formats import registry
from offramp_export.manifest import Bounds, Manifest
from offramp_export.model.tensors import is_large
from offramp_export.plan import choices
from offramp_export.plan.part import Part, plan
from offramp_export.plan.probing import probe
from offramp_export.prepare.inference import inference
from offramp_export.prepare.preparation import IN_ONNX, Prepared, prepare
from offramp_export.progress import Progress, log
from offramp_export.refusal import Refusal
from offramp_export.request import Request
from offramp_export.search import Bundle, Converter, search, search_optional

VERSIONS = {
    "python": platform.python_version(),
    **{name: version(name) for name in ("offramp", "torch", "onnx", "onnxscript", "onnxruntime")},
}


def export(request: Request, folder: Path, progress: Progress) -> Manifest:
    """Write the files into `folder` and describe them, or raise a `Refusal`."""
    with inference(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The exporters warn of much, and validation decides.
        formats = registry.wanted(request.options.formats or ["onnx"])
        if any(kind.needs and not IN_ONNX.fullmatch(name) for name, kind in formats.items()):
            request = dataclasses.replace(request, weights=None)  # It needs its source whole.
        with Lookups() as lookups:
            prepared = prepare(request, calls.of(request), formats)
            progress.enter("validate")
            part = plan(prepared, request.options)
        agreement = _compare_with_trainer(part, prepared, request, lookups)
        manifest = _of_model(request, prepared, part, agreement)
        progress.reached(manifest)

        converter = Converter(request, part, VERSIONS, folder, progress)
        bundle = search(converter, choices.of(part, request, formats), formats)
        manifest = _verified(manifest, bundle, agreement, request)
        configs = prepared.configs.write(folder, manifest.artifacts, request.users_files)
        manifest = replace(manifest, configs=configs)

        if request.options.formats is None and not is_large(prepared.method.model):
            progress.reached(manifest)
            bundle = search_optional(bundle, "torchscript")
            manifest = _verified(manifest, bundle, agreement, request)
    for warning in manifest.warnings:
        log(f"Warning: {warning}")
    return manifest


def _compare_with_trainer(
    part: Part, prepared: Prepared, request: Request, lookups: Lookups
) -> trainer.Agreement:
    first, applied = part.first, prepared.by_user
    comparison = Comparison(
        prepared.method,
        first.tolerance,
        skips_padding=bool(prepared.replaced),
        is_read=first.coverage.names,
        names=dict(zip(first.steps, first.outputs, strict=True)),
        is_selection=bool(first.flat.kept),
        before_steps=prepared.outputs_before.keys(),
    )
    before = applied.before if applied else None
    try:
        return trainer.agree(comparison, part.calls, before, request, lookups)
    except Refusal:
        # If the model is random or stateful, that is the better reason.
        probe(part, choices.Choice(is_found=True))
        raise


def _of_model(
    request: Request, prepared: Prepared, part: Part, agreement: trainer.Agreement
) -> Manifest:
    applied, findings = prepared.by_user, agreement.findings
    return Manifest(
        warnings=(
            *request.warnings,
            *prepared.configs.warnings,
            *part.warnings,
            *agreement.warnings,
        ),
        versions=request.trainer.worker_versions() | VERSIONS,
        method=request.options.method,
        replaced={**request.trainer.replaced, **prepared.replaced},
        upcast={"bfloat16": "float32"} if prepared.method.upcast else {},
        preparation=list(prepared.steps),
        constants=part.constants,
        accepted_branches=list(request.options.accept_branches),
        trainer_outputs=dict(findings.errors),
        proved_by=agreement.proved_by,
        proof_covers=applied.covers(bool(findings.errors)) if applied else None,
    )


def _verified(
    manifest: Manifest, bundle: Bundle, agreement: trainer.Agreement, request: Request
) -> Manifest:
    """The manifest with these formats, once the trainer's calls have been replayed on them."""
    expected = agreement.findings.expected
    replays = [verify.replay(each, bundle.calls, expected) for each in bundle.made]
    formats = manifest.formats | dict(bundle.left_out)
    for made, replay in zip(bundle.made, replays, strict=True):
        formats[made.format.name] = replace(made.entry, proof=replay.proof)
    proof = verify.weakest(entry.proof for entry in formats.values() if entry.files)
    if request.options.require_proof:
        agreement.require(proof)
    for graph in bundle.graphs:
        store.save(request.new_graphs, graph)
    reference = bundle.conversion.reference
    reused = [each.entry.reused for each in bundle.made if each.entry.reused or each.graph]
    return replace(
        manifest,
        warnings=_once(manifest.warnings, bundle.warnings, *(each.warnings for each in replays)),
        graph_reused=all(reused) and (manifest.graph_reused if manifest.formats else bool(reused)),
        proof=proof,
        inputs=[spec.describe() for spec in reference.signature.inputs],
        outputs=[spec.describe() for spec in reference.outputs()],
        axes={
            a.name: Bounds(a.min, a.max, a.multiple_of) for a in reference.signature.axes.values()
        },
        unchecked_axes=reference.unchecked_axes(),
        probes=[each.name for each in reference.probes],
        formats=formats,
        calls=[*manifest.calls, *(entry for replay in replays for entry in replay.calls)],
    )


def _once(*groups: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for group in groups for text in group))
