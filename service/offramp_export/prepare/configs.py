"""The configs that a model of Transformers, sentence-transformers or diffusers brings along."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from offramp.snapshot import prompts
from offramp.snapshot.hub import for_other_readers
from offramp.snapshot.interception import Interception
from offramp_export.model.flat import Method
from offramp_export.refusal import summary
from offramp_export.request import Request

OF_THE_TRAINER = ("_name_or_path", "quantization_config", "distributed_config", "tp_size")
_SIZES = ("hidden_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")


@dataclass(frozen=True)
class Configs:
    files: Mapping[str, bytes] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def write(self, folder: Path, graphs: Collection[str], taken: Collection[str]) -> list[str]:
        """The names of those written. One that the user gave has precedence."""
        files = {name: data for name, data in self.files.items() if name not in taken}
        for name, data in files.items():
            # transformers.js fetches a graph's weights only if the config says that they lie apart.
            beside = f"{name.removesuffix('config.json')}onnx/"
            apart = (each.removeprefix(beside) for each in graphs if each.startswith(beside))
            if listed := {each[:-5]: True for each in apart if each.endswith(".onnx_data")}:
                added = {"transformers.js_config": {"use_external_data_format": listed}}
                data = _encoded(json.loads(data) | added)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return list(files)


def of(model: nn.Module, parts: Sequence[Request]) -> Configs:
    """A part that is a model in its own right has them in its folder too."""
    owners = {f"{each.part}/": Method.at(model, each.options.method).model for each in parts}
    inner = {name: each for name, each in owners.items() if each is not prompts.pretrained(model)}
    try:
        found = ((folder, _files(each)) for folder, each in {"": model, **inner}.items())
        return Configs({folder + n: data for folder, files in found for n, data in files.items()})
    except Exception as error:
        warning = f"The model's config was left out: saving it raised {summary(error)}."
        return Configs(warnings=(warning,))


def _files(model: Any) -> dict[str, bytes]:
    if encoder := prompts.sentence_encoder(model):
        return _of_sentence_model(model, encoder) | _files(encoder)
    if any(cls.__name__ == "ConfigMixin" for cls in type(model).__mro__):
        return {"config.json": _encoded(json.loads(model.to_json_string()))}
    if (found := prompts.pretrained(model)) is None:
        return {}
    config = json.loads(found.config.to_json_string()) | {"architectures": [type(found).__name__]}
    if config.get("model_type") == "qwen2_vl":  # transformers.js still expects these at the top.
        config = {name: getattr(found.config.get_text_config(), name) for name in _SIZES} | config
    files = {"config.json": config}
    if found.can_generate():
        files["generation_config.json"] = json.loads(found.generation_config.to_json_string())
    return {name: _encoded(each) for name, each in files.items()}


def _of_sentence_model(model: Any, encoder: nn.Module) -> dict[str, bytes]:
    """Its tokenizer and the modules after the encoder, which that library runs by itself."""
    without_weights = Interception(encoder, "save_pretrained", lambda *call: None)
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save(folder, create_model_card=False)
        finally:
            without_weights.remove()
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return for_other_readers({p.relative_to(folder).as_posix(): p.read_bytes() for p in paths})


def _encoded(config: Mapping[str, Any]) -> bytes:
    kept = {key: value for key, value in config.items() if key not in OF_THE_TRAINER}
    return json.dumps(kept, indent=2).encode() + b"\n"
