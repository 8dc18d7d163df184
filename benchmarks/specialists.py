"""Our graphs for generation beside those of onnxruntime-genai's builder, both run by genai."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.bench import Bench, export
from benchmarks.results import Row, seconds
from offramp import Client, Exporter

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = {"fp32": "onnx/model.onnx", "int4": "onnx/model_q4.onnx"}
_PASTS, _TOKENS = (64, 1024), 16


def builder(bench: Bench) -> Iterator[Row]:
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    model.save_pretrained(saved := bench.folder / "saved")
    transformers.AutoTokenizer.from_pretrained(_MODEL).save_pretrained(saved)
    with Exporter(run=bench.new_run()) as exporter:
        export(exporter, model, formats=["onnx-generate", "onnx-int4"])
    ours = Client().latest(exporter.run).download(bench.folder / "ours")
    for precision, file in _FILES.items():
        theirs = bench.folder / precision
        flags = ["-i", saved, "-o", theirs, "-p", precision, "-e", "cpu", "-c", bench.folder]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *map(str, flags)]
        subprocess.run(command, check=True, capture_output=True)
        models = _load(ours, file), _load(theirs, "model.onnx")
        for past in _PASTS:
            turns = [[_token(each, past) for each in models] for _ in range(3 * bench.repeats)]
            mine, built = map(list, zip(*turns, strict=True))
            yield Row(
                f"SmolLM2-135M, {precision}: a token after {past}",
                mine,
                "the builder's",
                built,
                1.1,
            )


def _load(folder: Path, file: str) -> Any:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    options = {"intra_op_num_threads": torch.get_num_threads()}
    config.overlay(
        json.dumps({"model": {"decoder": {"filename": file, "session_options": options}}})
    )
    return genai.Model(config)


def _token(model: Any, past: int) -> float:
    import onnxruntime_genai as genai

    settings = genai.GeneratorParams(model)
    settings.set_search_options(do_sample=False, min_length=2048, max_length=2048)
    generator = genai.Generator(model, settings)
    generator.append_tokens(list(range(100, 100 + past)))
    generator.generate_next_token()  # The prompt has paid for this one.
    return statistics.median(seconds(generator.generate_next_token) for _ in range(_TOKENS))
