"""The configs that a Transformers model brings to its export."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from offramp.snapshot.prompts import pretrained
from offramp_export.refusal import summary

_OF_THE_TRAINER = ("_name_or_path", "quantization_config", "distributed_config", "tp_size")


@dataclass(frozen=True)
class Configs:
    files: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def write(self, folder: Path, graphs: Collection[str], taken: Collection[str]) -> list[str]:
        """The names of those written. One that the user gave has precedence."""
        # transformers.js fetches a graph's weights only if the config says that they lie apart.
        apart = [name for name in graphs if name.endswith(".onnx_data")]
        listed = {name.removeprefix("onnx/").removesuffix("_data"): True for name in apart}
        files = {name: config for name, config in self.files.items() if name not in taken}
        for name, config in files.items():
            if name == "config.json" and listed:
                config = config | {"transformers.js_config": {"use_external_data_format": listed}}
            (folder / name).write_text(json.dumps(config, indent=2) + "\n")
        return list(files)


def of(model: nn.Module) -> Configs:
    if (found := pretrained(model)) is None:
        return Configs()
    try:
        config = json.loads(found.config.to_json_string())
        files = {"config.json": {k: v for k, v in config.items() if k not in _OF_THE_TRAINER}}
        files["config.json"]["architectures"] = [type(found).__name__]
        if found.can_generate():
            files["generation_config.json"] = json.loads(found.generation_config.to_json_string())
    except Exception as error:
        warning = f"The model's config was left out: saving it raised {summary(error)}."
        return Configs(warnings=(warning,))
    return Configs(files)
