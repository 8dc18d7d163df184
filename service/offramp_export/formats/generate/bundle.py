"""The folder's graphs, converted or reused, and the settings that runtimes read beside them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import nn

from offramp.snapshot import prompts
from offramp.snapshot.options import GENERATE
from offramp_export.formats import checks
from offramp_export.formats.base import Format, Route
from offramp_export.formats.generate import genai, pictures, trials
from offramp_export.formats.generate.convert import Converted, convert
from offramp_export.formats.generate.learned import Learned
from offramp_export.formats.generate.steps import CrossDecoder, Decoder, Encoder, Step
from offramp_export.formats.onnx.graph import Beside, Graph
from offramp_export.formats.onnx.oldest import oldest_runtime
from offramp_export.formats.reusable import Reusable, Skeleton
from offramp_export.manifest import FormatEntry, Ports
from offramp_export.model.on_worker import OnWorker
from offramp_export.model.signature import Tensors
from offramp_export.model.state import State
from offramp_export.model.tensors import is_held_narrow
from offramp_export.reference.artifact import Findings
from offramp_export.reference.verdict import judge
from offramp_export.refusal import NotApplicable, Refusal, some
from offramp_export.runtimes.decoding import (
    BATCH,
    CALL_INPUTS,
    IMAGES,
    PAST,
    PAST_SOURCE,
    Decoding,
    Graphs,
    logits_of_call,
)
from offramp_export.runtimes.onnxruntime import open_session

_TIMED_TOKENS, _TIMED_PAST = 8, 256
_PROMPT = defaultdict(lambda: 7, {BATCH: 1, IMAGES: 1, PAST: 0, PAST_SOURCE: 0})
"""The sizes of a made-up call."""
_FUSED, _PLAIN, _BY_TOKEN = "fused", "dynamo", "by token"


class Folder(Format):
    """Graphs that generate together, in `onnx/`."""

    file = "onnx/"
    suffix = ""
    steps: list[Step]

    def graph_files(self, step: Step) -> tuple[Path, Path]:
        """The graph, and the file for its weights past 2 GB."""
        path = self.path / f"{step.stem}{self.suffix}.onnx"
        return path, path.with_suffix(".onnx_data")

    def files(self) -> list[Path]:
        return [path for step in self.steps for path in self.graph_files(step)]

    def load(self, path: Path, *, lean: bool = False) -> Any:
        paths = (self.graph_files(step)[0] for step in self.steps)
        return Graphs(self.steps, [open_session(each, lean=lean) for each in paths])

    def misfit(self, inputs: Tensors) -> None:
        """Every axis of the folder is dynamic."""

    def answer(self, run: Any, inputs: Tensors, like: Tensors) -> Tensors:
        """The folder gives only logits, and those at padded positions mean nothing."""
        names = (spec.name for spec in self.signature.inputs)
        logits, is_real = logits_of_call(run, dict(zip(names, inputs, strict=True)))
        paths = self.conversion.reference.output_paths
        index = paths.index(("logits",)) if ("logits",) in paths else 0
        # A call may keep only the last positions, and a learned prompt adds some at the start.
        last, whole = slice(-min(like[index].shape[1], logits.shape[1]), None), like[index].clone()
        whole[:, last] = torch.where(is_real[:, last, None], logits[:, last], whole[:, last])
        return *like[:index], whole, *like[index + 1 :]

    def lacks(self) -> str:
        others = [spec.name for spec in self.signature.inputs if spec.name not in CALL_INPUTS]
        return f"{GENERATE} takes no {some(others)}. Ask for 'onnx'." if others else ""

    def workload(self, run: Any) -> Callable[[], object]:
        model = self.steps[-1].model
        source = prompts.source(model, 1, 16) if model.config.is_encoder_decoder else {}
        ids = prompts.tokens(model, 1, _TIMED_TOKENS)
        past = 0 if source else min(_TIMED_PAST, (trials.longest(model) or _TIMED_PAST) // 4)
        return lambda: list(map(Decoding(run, 1, source, past).feed, ids.split(1, 1)))

    def describe(self, entry: FormatEntry, run: Any) -> FormatEntry:
        graphs, made = {}, []
        for step, runner in zip(self.steps, run.runners, strict=True):
            file = self.graph_files(step)[0].relative_to(self.conversion.folder).as_posix()
            sides = step.inputs, step.outputs
            graphs[file] = Ports(*([spec.describe() for spec in side] for side in sides))
            first, answer = [step.outputs[0].name], partial(self._in_pytorch, step)
            made += checks.checks_of(
                checks.Subject(file, step.inputs, first, [_PROMPT], answer, runner)
            )
        entry = replace(entry, graphs=graphs, file=list(graphs)[-1], checks=made)
        return super().describe(entry, run)

    def _in_pytorch(self, step: Step, inputs: Tensors) -> Tensors:
        flat = self.conversion.flat
        with State(flat.model), OnWorker(upcast=flat.upcast):
            return step.forward(*inputs)


class Generate(Folder, Reusable):
    _converted: Sequence[Converted] = ()

    @cached_property
    def steps(self) -> list[Step]:  # type: ignore[override]
        flat = self.conversion.flat
        model = prompts.pretrained(flat.model)
        with State(flat.model), OnWorker(upcast=flat.upcast):
            learned = Learned(flat.model)
            if prompts.image_token(model) is not None:
                return pictures.steps_of(
                    model, learned, merges=model.config.model_type in genai.WITH_PICTURES
                )
            kinds = (Encoder, CrossDecoder) if model.config.is_encoder_decoder else (Decoder,)
            return [kind(model, learned) for kind in kinds]

    @property
    def model(self) -> nn.Module:
        return self.steps[-1]

    @property
    def settings(self) -> str:
        """The job's key goes by what an uncached call reads, so the whole config is added."""
        config = self.steps[-1].model.config.to_dict()
        return json.dumps(config | {"_name_or_path": ""}, sort_keys=True, default=repr)

    def _for_genai(self, *, in_place: bool = False) -> dict[Path, Any]:
        found = genai.files(self.steps, self.conversion.request.users_files, in_place=in_place)
        return {self.path.with_name(name): contents for name, contents in found.items()}

    def files(self) -> list[Path]:
        return [*super().files(), *self._for_genai()]

    def caveats(self, entry: FormatEntry) -> list[str]:
        names = {path.name for path in self._for_genai()}
        if self.conversion.request.users_files and names == {genai.CONFIG} and self.steps[1:]:
            return [
                f"has no {genai.PROCESSOR} for onnxruntime-genai: `files` has no image processor."
            ]
        return []

    def load_route(self, route: str) -> Any:
        return self.load_published()

    def load_published(self) -> Any:
        return self.load(self.path, lean=is_held_narrow(self.model))

    @property
    def rivals(self) -> Collection[str]:
        return (_FUSED, _PLAIN) if any(each.fused for each in self._converted) else ()

    def conversions(self) -> Mapping[str, Route]:
        opset, upcast = self.conversion.options.opset, self.conversion.flat.upcast

        @cache
        def converted(by_token: bool) -> list[Converted] | Exception:
            try:
                return [convert(s, opset, upcast=upcast, by_token=by_token) for s in self.steps]
            except Exception as error:
                return error

        def route(name: str, path: Path) -> None:
            graphs = converted(name == _BY_TOKEN)
            if isinstance(graphs, Exception):
                raise NotApplicable if name == _FUSED else graphs
            self._converted = graphs
            self._write(name)

        names = [_FUSED, _PLAIN, _BY_TOKEN] if isinstance(self.steps[-1], Decoder) else [_PLAIN]
        return {name: partial(route, name) for name in names}

    def skeleton(self) -> Skeleton:
        graphs = [(a.encode(), b and b.encode(), turns) for a, b, turns in self._converted]
        sources = set().union(*(each.plain.sources for each in self._converted))
        return Skeleton(msgspec.msgpack.encode(graphs), sources)

    def bind(self, graph: bytes, path: Path) -> None:
        assert self.earlier is not None
        graphs = msgspec.msgpack.decode(graph, type=list[tuple[bytes, bytes | None, trials.Turns]])
        self._converted = [
            Converted(Graph.decode(plain), Graph.decode(fused) if fused else None, turns)
            for plain, fused, turns in graphs
        ]
        self._write(self.earlier.history.route)

    def _graphs(self, route: str | None) -> list[Graph]:
        graphs = [each.fused if route == _FUSED else each.plain for each in self._converted]
        if not all(graphs):
            raise NotApplicable
        return list(filter(None, graphs))

    def _write(self, route: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for step, graph in zip(self.steps, self._graphs(route), strict=True):
            self._save(graph, *self.graph_files(step))
        for file, contents in self._for_genai(in_place=route == _FUSED).items():
            file.write_text(json.dumps(contents, indent=2))

    def _save(self, graph: Graph, file: Path, data: Path) -> None:
        beside = Beside(data, data, self.conversion.request.weights)
        graph.write(file, beside, self.tensors, self.conversion.labels)

    def unfused(self, step: Step, folder: Path) -> Path:
        """A file with the step's plain graph, which is written to `folder` if need be."""
        converted, files = self._converted[self.steps.index(step)], self.graph_files(step)
        if converted.fused is None:
            return files[0]
        self._save(converted.plain, *(folder / each.name for each in files))
        return folder / files[0].name

    def describe(self, entry: FormatEntry, run: Any) -> FormatEntry:
        entry = super().describe(entry, run)
        oldest = oldest_runtime(each.model for each in self._graphs(entry.route))
        return replace(entry, oldest_onnxruntime=oldest)

    def validate(self, run: Any) -> Findings:
        reference, example = self.conversion.reference, self.conversion.reference.example
        turns = [turn for each in self._converted for turn in each.turns]
        findings = trials.validate(run, reference, None, turns)
        # The trials run the model that was converted, and the example runs all that is around it.
        verdict = judge(
            lambda inputs: self.answer(run, inputs, example.outputs),
            reference,
            example,
            reference.tolerance,
        )
        if verdict.problem:
            message = f"On {example.name}, {verdict.problem}. {self.lacks()}"
            raise Refusal("mismatch", message.strip())
        return findings
