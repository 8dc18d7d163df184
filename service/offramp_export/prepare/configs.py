"""The configs that a Transformers model brings to its export."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from offramp.snapshot.format.description import FILES
from offramp_export.journal import Journal
from offramp_export.model.generator import pretrained
from offramp_export.refusal import summary

_OF_THE_TRAINER = ("_name_or_path", "quantization_config", "distributed_config", "tp_size")


def configs_of(model: nn.Module, journal: Journal) -> dict[str, dict[str, Any]]:
    """By file name. Call it before the model is prepared, which turns its cache off."""
    if (found := pretrained(model)) is None:
        return {}
    try:
        config = json.loads(found.config.to_json_string())
        files = {"config.json": {k: v for k, v in config.items() if k not in _OF_THE_TRAINER}}
        files["config.json"]["architectures"] = [type(found).__name__]
        if found.can_generate():
            files["generation_config.json"] = json.loads(found.generation_config.to_json_string())
    except Exception as error:
        journal.warn(f"The model's config was left out: saving it raised {summary(error)}.")
        return {}
    return files


def publish(configs: Mapping[str, dict[str, Any]], journal: Journal) -> None:
    """Call it once the graphs are among the artifacts. A file that the user gave has precedence."""
    workspace = journal.workspace
    # transformers.js fetches a graph's weights only if the config says that they lie apart.
    apart = [name for name in journal.artifacts if name.endswith(".onnx_data")]
    listed = {name.removeprefix("onnx/").removesuffix("_data"): True for name in apart}
    for name, config in configs.items():
        if name == "config.json" and listed:
            config = config | {"transformers.js_config": {"use_external_data_format": listed}}
        if not (workspace.snapshot / FILES / name).exists():
            (workspace.output / name).write_text(json.dumps(config, indent=2) + "\n")
            journal.artifacts.append(name)
