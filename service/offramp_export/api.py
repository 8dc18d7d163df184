"""From a model to files that are shown to compute what it does: every stage, top to bottom."""

from __future__ import annotations

import dataclasses
import platform
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from offramp_export import account, scoring
from offramp_export.cache import store
from offramp_export.evidence import trainer
from offramp_export.evidence.outputs import Comparison
from offramp_export.evidence.suspects import Lookups
from offramp_export.formats import registry
from offramp_export.graphless import proof, writing
from offramp_export.manifest import Manifest
from offramp_export.model.tensors import is_large
from offramp_export.plan import choices, families
from offramp_export.plan.part import Part, plan
from offramp_export.plan.probing import probe
from offramp_export.prepare.inference import inference
from offramp_export.prepare.preparation import IN_ONNX, Preparation, prepare, with_steps
from offramp_export.progress import Progress, log
from offramp_export.refusal import Refusal, in_part
from offramp_export.request import Request
from offramp_export.search import Bundle, Converter, search, search_optional

VERSIONS = {
    "python": platform.python_version(),
    **{name: version(name) for name in ("offramp", "torch", "onnx", "onnxscript", "onnxruntime")},
}
_UNSCORED = "The evaluation did not finish, so nothing was scored."


def export(request: Request, folder: Path, progress: Progress) -> Manifest:
    """Write the files into `folder` and describe them, or raise a `Refusal`."""
    with inference(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The exporters warn of much, and validation decides.
        formats = {each.part: _formats(each) for each in request.split()}
        kinds = [each for of_part in formats.values() for each in of_part.items()]
        if any(kind.needs and not IN_ONNX.fullmatch(name) for name, kind in kinds):
            request = dataclasses.replace(request, weights=None)  # It needs its source whole.
        checkpoints = writing.wanted(request)
        with Lookups() as lookups:
            preparation = prepare(request)
            written = writing.write(checkpoints, preparation, folder, progress)
            preparation = with_steps(request, preparation)
            progress.enter("validate")
            called = [plan(families.named(each)) for each in preparation.called]
        agreements = {part.name: _compare_with_trainer(part, lookups) for part in called}
        manifest = account.of_model(request, preparation.configs, called, agreements)
        progress.reached(manifest := replace(manifest, versions=manifest.versions | VERSIONS))

        agreement = agreements[called[0].name]
        proved = proof.prove(written, called[0], agreement.findings.expected)
        manifest = account.with_checkpoints(manifest, proved, request, agreement)

        parts = families.parts(request, preparation, called)
        bundles = [_convert(part, folder, progress) for part in parts if _formats(part.request)]
        manifest = _verified(manifest, bundles, agreements)
        manifest = _with_configs(manifest, preparation, request, folder)

        # What follows was not asked for, so the job succeeds without it.
        progress.reached(manifest)
        try:
            towers = [_convert(part, folder, progress) for part in families.towers(parts[0])]
            manifest = _verified(manifest, towers, agreements)
            progress.reached(manifest := _with_configs(manifest, preparation, request, folder))
        except Refusal as refusal:
            warning = f"The files for each tower were left out. {refusal.message}"
            manifest = replace(manifest, warnings=(*manifest.warnings, warning))
        defaulted = (each for each in bundles if each.part.request.options.formats is None)
        small = (each for each in defaulted if not is_large(each.part.prepared.method.model))
        optional = [search_optional(each, "torchscript") for each in small]
        manifest = _verified(manifest, optional, agreements)
        if request.held_out:
            progress.reached(replace(manifest, warnings=(*manifest.warnings, _UNSCORED)))
            progress.enter("validate")
            graphs = [m.format for b in (*bundles, *optional) if not b.part.name for m in b.made]
            others = [w.checkpoint for w in written if w.checkpoint.name in manifest.formats]
            manifest = scoring.scored(manifest, called[0], graphs, others)
    for warning in manifest.warnings:
        log(f"Warning: {warning}")
    return manifest


def _formats(request: Request) -> registry.Formats:
    return registry.wanted(request.options.formats or ["onnx"])


def _convert(part: Part, folder: Path, progress: Progress) -> Bundle:
    formats = _formats(part.request)
    with in_part(part.name):
        return search(
            Converter(part, VERSIONS, folder, progress), choices.of(part, formats), formats
        )


def _compare_with_trainer(part: Part, lookups: Lookups) -> trainer.Agreement:
    first, prepared, applied = part.first, part.prepared, part.prepared.by_user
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
    with in_part(part.name):
        try:
            return trainer.agree(comparison, part.calls, before, part.request, lookups)
        except Refusal:
            # If the model is random or stateful, that is the better reason.
            probe(part, choices.Choice(is_found=True))
            raise


def _verified(
    manifest: Manifest, bundles: Sequence[Bundle], agreements: account.Agreements
) -> Manifest:
    manifest = account.with_files(manifest, bundles, agreements)
    for bundle in bundles:
        for graph in bundle.graphs:
            store.save(bundle.part.request.new_graphs, graph)
    return manifest


def _with_configs(
    manifest: Manifest, preparation: Preparation, request: Request, folder: Path
) -> Manifest:
    written = preparation.configs.write(folder, manifest.artifacts, request.users_files)
    return replace(manifest, configs=written)
