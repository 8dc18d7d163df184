"""Folders that only their own library can put together, and that it loads on this machine."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offramp.checkpoints import shards
from offramp.errors import SnapshotError

_SENTENCE_MODELS = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")
_HEADS = {"CAUSAL_LM": "CausalLM", "SEQ_2_SEQ_LM": "Seq2SeqLM", "SEQ_CLS": "SequenceClassification"}
_HEADS |= {"TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}


def load(folder: Path, base: str | None = None) -> Any:
    """A PEFT model, one of sentence-transformers or a diffusers pipeline. Or else None."""
    is_adapter = (folder / "adapter_config.json").is_file()
    if base and not is_adapter:
        raise SnapshotError(f"--base is for a PEFT adapter, and {folder} has none.")
    if (index := folder / "modules.json").is_file():
        classes = [str(each.get("type")) for each in shards.read_json(index, list[dict[str, Any]])]
        foreign = [name for name in classes if not name.startswith("sentence_transformers.")]
        config = folder / "config_sentence_transformers.json"
        kind = config.is_file() and shards.read_json(config, dict[str, Any]).get("model_type")
        name = kind if kind in _SENTENCE_MODELS else _SENTENCE_MODELS[0]
        return _loaded(folder, "sentence_transformers", name, foreign, device="cpu")
    if (folder / "model_index.json").is_file():
        foreign = [path.name for path in (*folder.glob("*.py"), *folder.glob("*/*.py"))]
        return _loaded(folder, "diffusers", "DiffusionPipeline", foreign)
    return (
        _on_its_base(folder, base)
        if is_adapter and (base or not shards.in_folder(folder))
        else None
    )


def _on_its_base(folder: Path, base: str | None) -> Any:
    config = shards.read_json(folder / "adapter_config.json", dict[str, Any])
    if not (name := base or config.get("base_model_name_or_path")):
        raise SnapshotError(f"{folder} has a PEFT adapter that names no base model. Pass --base.")
    try:
        import peft
        import transformers
    except ImportError as error:
        raise SnapshotError(
            f"{folder} has a PEFT adapter, which needs {error.name} here."
        ) from None
    source = {"revision": None if base else config.get("revision"), "trust_remote_code": False}
    try:
        settings = transformers.AutoConfig.from_pretrained(name, **source)
        weights = peft.load_peft_weights(str(folder), "cpu")
        kind = (config.get("auto_mapping") or {}).get("base_model_class")
        head = _HEADS.get(config.get("task_type") or "")
        kind = kind or (f"AutoModelFor{head}" if head else "AutoModel")
        model = getattr(transformers, kind).from_pretrained(
            name, config=_with_labels(settings, head, weights), dtype="auto", **source
        )
        embedding = next(n for n, m in model.named_modules() if m is model.get_input_embeddings())
        for key in (f"base_model.model.{embedding}{part}.weight" for part in ("", ".base_layer")):
            if key in weights:
                model.resize_token_embeddings(len(weights[key]), mean_resizing=False)
        adapted = peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu")
    except Exception as error:
        raise SnapshotError(
            f"The adapter in {folder} cannot be loaded on the base {name!r}: {error} If the base "
            "lies elsewhere, pass --base."
        ) from error
    adapted.active_peft_config.base_model_name_or_path = name
    return adapted


def _with_labels(settings: Any, head: str | None, weights: Mapping[str, Any]) -> Any:
    """Only the saved head tells how many classes there are."""
    ends = "classifier.weight", "score.weight", "out_proj.weight"
    rows = [len(each) for key, each in weights.items() if key.endswith(ends)]
    if rows and head and head.endswith("Classification") and settings.num_labels != min(rows):
        settings.num_labels = min(rows)
    return settings


def _loaded(folder: Path, package: str, name: str, foreign: list[str], **options: Any) -> Any:
    if foreign:
        raise SnapshotError(
            f"{folder} needs code of its own ({foreign[0]}), and none is loaded from a folder. "
            "Load it yourself, and pass the model to submit() or to offramp.export()."
        )
    try:
        kind = getattr(importlib.import_module(package), name)
    except ImportError as error:
        library = package.replace("_", "-")
        raise SnapshotError(
            f"{folder} is a model of {library}, which must be installed here to read it: {error}."
        ) from None
    try:
        return getattr(kind, "from_pretrained", kind)(str(folder), local_files_only=True, **options)
    except Exception as error:
        raise SnapshotError(f"{package} cannot load {folder}: {error}") from error
