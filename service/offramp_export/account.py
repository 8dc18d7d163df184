"""Fills in the manifest: what the model is, and how each part's files came through the replay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import asdict, replace

from offramp.snapshot.options import CHECKPOINTS
from offramp_export import verify
from offramp_export.evidence.trainer import Agreement
from offramp_export.graphless.proof import Proved
from offramp_export.manifest import Bounds, CallEntry, FormatEntry, Manifest, PartEntry
from offramp_export.plan.part import Part
from offramp_export.prepare.configs import Configs
from offramp_export.refusal import in_part
from offramp_export.request import Request
from offramp_export.search import Bundle

Agreements = Mapping[str, Agreement]
"""By the name of each part that has calls of its own."""


def of_model(
    request: Request, configs: Configs, called: Sequence[Part], agreements: Agreements
) -> Manifest:
    prepared, errors = called[0].prepared, dict[str, float]()
    for part in called:
        errors |= {
            part.request.label(n): e for n, e in agreements[part.name].findings.errors.items()
        }
    # A job is a witness only if the trainer has answered for every part.
    provers = {each.proved_by for each in agreements.values()}
    applied = [each.prepared.by_user for each in called if each.prepared.by_user]
    changing = max(applied, key=lambda each: each.before is not None, default=None)
    of_parts = (_about(p, (*p.warnings, *agreements[p.name].warnings)) for p in called)
    return Manifest(
        warnings=_once(request.warnings, configs.warnings, *of_parts),
        versions=request.trainer.worker_versions(),
        method=request.options.method,
        replaced={**request.trainer.replaced, **prepared.replaced},
        upcast={"bfloat16": "float32"} if prepared.method.upcast else {},
        preparation=list(prepared.steps),
        constants={} if request.options.parts else called[0].constants,
        accepted_branches=list(request.options.accept_branches),
        trainer_outputs=dict(errors),
        proved_by=provers.pop() if len(provers) == 1 else request.config.proved_by or None,
        proof_covers=changing.covers(bool(errors)) if changing else None,
    )


def with_files(manifest: Manifest, bundles: Sequence[Bundle], agreements: Agreements) -> Manifest:
    """The manifest with these formats, once the trainer's calls have been replayed on them."""
    calls, proved = _together([each for each in bundles if each.part.whole], agreements)
    for bundle in bundles:
        with in_part(bundle.part.name):
            manifest = _with_bundle(manifest, bundle, agreements, proved)
    proof = verify.weakest(entry.proof for entry in manifest.formats.values() if entry.files)
    return replace(manifest, proof=proof, calls=[*manifest.calls, *calls])


def with_checkpoints(
    manifest: Manifest, proved: Sequence[Proved], request: Request, agreement: Agreement
) -> Manifest:
    for each in proved if request.options.require_proof else ():
        agreement.require(verify.weakest([each.entry.proof]))
    return replace(
        manifest,
        warnings=_once(manifest.warnings, *(each.warnings for each in proved)),
        formats=manifest.formats | {each.name: each.entry for each in proved},
        calls=[*manifest.calls, *(call for each in proved for call in each.calls)],
    )


def _together(
    bundles: Sequence[Bundle], agreements: Agreements
) -> tuple[list[CallEntry], set[str]]:
    """For the parts inside the whole's calls: those calls, and the formats that they prove."""
    calls, proved = [], set()
    for name in dict.fromkeys(made.format.name for each in bundles for made in each.made):
        made = {b.part.name: (b.part, m) for b in bundles for m in b.made if m.format.name == name}
        whole = bundles[0].part.whole
        assert whole is not None
        entries, parts = verify.together(whole, made, agreements[""].findings.expected)
        calls += entries
        proved |= {made[part][0].request.label(name) for part in parts}
    return calls, proved


def _with_bundle(
    manifest: Manifest, bundle: Bundle, agreements: Agreements, proved: set[str]
) -> Manifest:
    part, label = bundle.part, bundle.part.request.label
    agreement = agreements["" if part.whole else part.name]
    expected = {} if part.whole else agreement.findings.expected
    replays = [verify.replay(each, bundle.calls, expected) for each in bundle.made]
    formats: dict[str, FormatEntry] = {label(n): entry for n, entry in bundle.left_out.items()}
    for made, replay in zip(bundle.made, replays, strict=True):
        name = label(made.format.name)
        formats[name] = replace(made.entry, proof="trainer" if name in proved else replay.proof)
    formats = manifest.formats | formats
    own = (entry for name, entry in formats.items() if name.rpartition("/")[0] == part.name)
    proof = verify.weakest(entry.proof for entry in own if entry.files)
    if part.request.options.require_proof:
        agreement.require(proof)

    reference, axes = bundle.conversion.reference, bundle.conversion.signature.axes.values()
    entry = PartEntry(
        part.request.options.method,
        proof,
        [spec.describe() for spec in reference.signature.inputs],
        [spec.describe() for spec in reference.outputs()],
        part.constants,
        {axis.name: Bounds(axis.min, axis.max, axis.multiple_of) for axis in axes},
        reference.unchecked_axes(),
        [each.name for each in reference.probes],
    )
    reused = [each.entry.reused for each in bundle.made if each.entry.reused or each.graph]
    is_first = manifest.formats.keys() <= CHECKPOINTS
    warnings = (*part.warnings, *bundle.warnings, *(text for r in replays for text in r.warnings))
    calls = (replace(call, format=label(call.format)) for each in replays for call in each.calls)
    return replace(
        manifest,
        **{"parts": manifest.parts | {part.name: entry}} if part.name else asdict(entry),
        warnings=_once(manifest.warnings, _about(part, warnings)),
        graph_reused=all(reused) and (bool(reused) if is_first else manifest.graph_reused),
        formats=formats,
        calls=[*manifest.calls, *calls],
    )


def _about(part: Part, warnings: Sequence[str]) -> list[str]:
    return [f"In the part {part.name!r}: {text}" if part.name else text for text in warnings]


def _once(*groups: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for group in groups for text in group))
