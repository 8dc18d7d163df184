"""Folders that only their own library can put together, and that it loads on this machine."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from offramp.checkpoints import shards
from offramp.errors import SnapshotError

_SENTENCE_MODELS = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")


def load(folder: Path) -> Any:
    """A model of sentence-transformers or a diffusers pipeline. None if the folder has neither."""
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
    return None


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
