"""GGUF files, made from `huggingface/` by llama.cpp's own converter and quantizer."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping
from typing import ClassVar

import torch
from msgspec.structs import replace
from torch import Tensor

from offramp.snapshot import hub, prompts
from offramp.snapshot.format.inputs import Call
from offramp.snapshot.tokens import Tokens
from offramp_export.graphless import importance
from offramp_export.graphless.base import Checkpoint, Runner
from offramp_export.model.flat import Outputs
from offramp_export.reference.compare import PRECISION
from offramp_export.reference.language import EIGHT_BITS, FOUR_BITS
from offramp_export.refusal import Refusal, some
from offramp_export.runtimes import llama_cpp

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_OF_TEXT = ("input_ids", "attention_mask")


class Gguf(Checkpoint):
    file, route, needs = "model.gguf", "llama.cpp", "huggingface"

    @property
    def rounding(self) -> float:
        """llama.cpp keeps its cache in float16, and rounds activations to the weights' dtype."""
        return max(PRECISION[torch.float16], PRECISION[self.trained.dtype])

    def check(self) -> None:
        model, files = self.trained.inner, self.trained.request.users_files
        if not llama_cpp.CONVERTER.exists():
            message = "The worker lacks llama.cpp's converter. Run deploy/install-llama-cpp."
            raise Refusal("missing_package", message)
        is_decoder = model.can_generate() and not model.config.is_encoder_decoder
        if not is_decoder or model.main_input_name != "input_ids" or prompts.image_token(model):
            raise Refusal(
                "bad_options",
                f"GGUF is for a causal model of text alone, and this is a {type(model).__name__}. "
                "Ask for 'huggingface' or 'onnx-generate'.",
            )
        if not hub.has_tokenizer(files):
            raise Refusal("bad_options", "A GGUF file holds the tokenizer. Pass files=tokenizer.")

    def write(self) -> list[str]:
        assert self.source is not None
        options = ["--outfile", self.path, "--outtype", _TYPES.get(self.trained.dtype, "f32")]
        options += ["--model-name", self.trained.request.config.labels.get("offramp.run", "model")]
        command = [sys.executable, llama_cpp.CONVERTER, self.source.path, *options]
        ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if ended.returncode:
            cause = ended.stderr.strip().rpartition("\n")[2] or f"status {ended.returncode}"
            message = f"llama.cpp's converter does not take this model: {cause}"
            raise Refusal("conversion_failed", message)
        return []

    def misfit(self, call: Call, outputs: Outputs) -> str:
        given = _by_name(call)
        ids, places = given.get("input_ids"), given.pop("position_ids", None)
        if others := [name for name in given if name not in _OF_TEXT]:
            return f"llama.cpp takes tokens alone, and it has {some(others)}."
        if ids is None or any(each.shape != ids.shape for each in given.values()):
            return "llama.cpp takes rows of tokens."
        if places is not None and (places.diff() < 0).any():
            return "It packs several texts into a row."
        if "logits" not in outputs or outputs["logits"].shape[:2] != ids.shape:
            return "It has no logits for each position."
        return ""

    def meant(self, call: Call) -> Tensor:
        given = _by_name(call)
        return given.get("attention_mask", torch.ones_like(given["input_ids"])).bool()

    def open(self) -> Runner:
        def run(call: Call, like: Outputs) -> Outputs:
            ids, is_text = _by_name(call)["input_ids"], self.meant(call)
            rows = [row[kept].tolist() for row, kept in zip(ids, is_text, strict=True)]
            found = torch.cat(llama_cpp.logits(self.path, list(filter(None, rows))))
            logits = like["logits"].clone()
            logits[is_text] = found.to(logits.dtype)
            return like | {"logits": logits}

        return run

    def tokens(self, trainers: Tokens) -> Tokens:
        stops = self.trained.inner.generation_config.eos_token_id
        stops = [stops] if isinstance(stops, int) else stops or []
        found, missed = llama_cpp.tokenized(self.path, trainers.texts, stops)
        if missed:
            raise Refusal(
                "tokens_differ",
                f"The model's generation config stops at the tokens {missed}, and llama.cpp would "
                f"go on. Its stop token is {found.stop}: make the config and the tokenizer agree.",
            )
        # It fills in a token that the tokenizer lacks, and the texts show whether it uses that.
        lacking = {name: None for name in ("first", "stop") if getattr(trainers, name) is None}
        return replace(found, **lacking)


def _by_name(call: Call) -> dict[str, Tensor]:
    names = (*_OF_TEXT, *(f"argument {n}" for n in range(len(_OF_TEXT), len(call[0]))))
    given = dict(zip(names, call[0], strict=False)) | call[1]
    return {name: each for name, each in given.items() if isinstance(each, Tensor) and each.dim()}


class _Quantized(Gguf):
    needs = "gguf"
    kind: ClassVar[str]

    def write(self) -> list[str]:
        assert self.source is not None
        llama_cpp.quantize(self.source.path, self.path, self.kind, self._importance())
        return []

    def _importance(self) -> Mapping[str, Tensor]:
        return {}


class GgufQ8(_Quantized):
    file, kind, limit = "model.q8.gguf", "Q8_0", EIGHT_BITS


class GgufQ4(_Quantized):
    file, kind, limit = "model.q4.gguf", "Q4_K_M", FOUR_BITS

    def _importance(self) -> Mapping[str, Tensor]:
        """A written example may be made up, and then would mislead."""
        recorded = (each.arguments for each in self.trained.prepared.calls if not each.is_written)
        calls = [(call, self.meant(call)) for call in recorded if "input_ids" in _by_name(call)]
        return importance.mean_squares(self.trained, calls)
