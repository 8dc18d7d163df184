"""A GGUF file in llama.cpp: its tokenizer, and its logits."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import llama_cpp
import torch
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from torch import Tensor

from offramp.snapshot import tokens
from offramp.snapshot.tokens import Tokens

CONVERTER = Path(llama_cpp.__file__).with_name("converter") / "convert_hf_to_gguf.py"
"""Where deploy/install-llama-cpp puts it."""


def logits(path: Path, rows: Sequence[Sequence[int]]) -> list[Tensor]:
    """For each row of tokens, with a row for each position."""
    threads, found = torch.get_num_threads(), []
    settings = {"n_threads": threads, "n_threads_batch": threads, "logits_all": True}
    with _opened(path, n_ctx=max(map(len, rows)), **settings) as model:
        for row in rows:
            model.reset()
            model.eval(row)
            found.append(torch.tensor(model.scores[: len(row)]))
    return found


def tokenized(path: Path, texts: Iterable[str], stops: Iterable[int]) -> tuple[Tokens, list[int]]:
    """Also those of the `stops` at which it would go on."""
    with _opened(path, vocab_only=True) as model:
        ends, conversation = (model.token_bos(), model.token_eos()), None
        if template := model.metadata.get("tokenizer.chat_template"):
            first, stop = (model._model.token_get_text(each) if each >= 0 else "" for each in ends)
            formatter = Jinja2ChatFormatter(tokens.undated(template), stop, first)
            text = formatter(messages=list(tokens.CONVERSATION)).prompt
            conversation = model.tokenize(text.encode(), add_bos=False, special=True)
        encoded = {text: model.tokenize(text.encode(), special=True) for text in texts}
        vocabulary = model._model.vocab
        missed = [each for each in stops if not llama_cpp.llama_vocab_is_eog(vocabulary, each)]
    return Tokens(encoded, conversation, *ends), missed


def quantize(source: Path, target: Path, kind: str, importance: Mapping[str, Tensor]) -> None:
    """`importance` has a number for each column of some weights, by their names in Transformers."""
    settings = llama_cpp.llama_model_quantize_default_params()
    if columns := _by_own_names(source, importance):
        entry, floats = llama_cpp.llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
        entries = [
            entry(name.encode(), ctypes.cast(each.data_ptr(), floats), len(each))
            for name, each in columns.items()
        ]
        settings.imatrix = (entry * (len(entries) + 1))(*entries)  # An empty one ends them.
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    settings.nthread = torch.get_num_threads()
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), settings):
        raise RuntimeError(f"llama.cpp cannot quantize it as {kind}")


def _by_own_names(path: Path, columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that fit one of the file's weights."""
    if not columns:
        return {}
    with mock.patch.object(sys, "path", [str(CONVERTER.with_name("gguf-py")), *sys.path]):
        import gguf

    file = gguf.GGUFReader(path)
    name = file.fields["general.architecture"].contents()
    kind = next(kind for kind, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    names = gguf.get_tensor_name_map(kind, file.fields[f"{name}.block_count"].contents())
    widths = {each.name: each.shape[0] for each in file.tensors if len(each.shape) == 2}
    renamed = {names.get_name(key, [".weight"]): each for key, each in columns.items()}
    return {key: each for key, each in renamed.items() if widths.get(key) == len(each)}


def _opened(path: Path, **settings: Any) -> closing[Any]:
    return closing(llama_cpp.Llama(str(path), verbose=False, **settings))
