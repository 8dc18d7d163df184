"""The files that tell onnxruntime-genai how to drive a folder, for the models that it can."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from offramp_export.formats.generate.steps import Decoder, Step
from offramp_export.formats.generate.trials import longest
from offramp_export.runtimes.decoding import GRID, PAST

CONFIG, PROCESSOR = "genai_config.json", "genai_processor.json"
WITH_PICTURES = ("gemma3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe")
"""It has code of its own for each model that reads pictures."""

_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_KINDS = ({"key", "value"}, {"key", "value", "conv"}, {"key", "value", "conv", "recurrent"})
_USUAL_CONTEXT = 2048


def files(
    steps: Sequence[Step], users_files: Mapping[str, Path], *, in_place: bool
) -> dict[str, Any]:
    """`in_place` is whether the decoder can add to its keys and values where they lie."""
    decoder = steps[-1]
    if not isinstance(decoder, Decoder) or (driven := _decoder(decoder)) is None:
        return {}
    model, settings = decoder.model, decoder.model.generation_config
    text, context = model.config.get_text_config(decoder=True), longest(model) or _USUAL_CONTEXT

    def token(name: str, otherwise: Any) -> Any:
        found = (getattr(holder, f"{name}_token_id", None) for holder in (settings, text))
        return next((each for each in found if each is not None), otherwise)

    end = token("eos", 0)
    described = {
        "type": "lfm2" if "conv_cache_size" in driven else "decoder",
        "vocab_size": decoder.outputs[0].shape[2],
        "context_length": context,
        "bos_token_id": token("bos", 0),
        "eos_token_id": end,
        "pad_token_id": token("pad", end[0] if isinstance(end, list) else end),
        "decoder": driven,
    }
    search = {
        name: value for name in _SEARCH if (value := getattr(settings, name, None)) is not None
    }
    search |= {
        "max_length": context,
        "past_present_share_buffer": in_place and decoder.layout.is_plain,
    }
    found = {CONFIG: {"model": described, "search": search}}
    if len(steps) == 1:
        return found
    if model.config.model_type not in WITH_PICTURES:
        return {}
    described |= _with_pictures(model.config, *steps[1:3])
    with suppress(KeyError, TypeError, ValueError):  # The format's caveat says that it is missing.
        found[PROCESSOR] = _processor(
            _image_settings(users_files), has_grid=len(steps[1].inputs) > 1
        )
    return found


def _graph(step: Step, inputs: int | None = None, outputs: int | None = None) -> dict[str, Any]:
    return {
        "filename": f"onnx/{step.stem}.onnx",
        "session_options": {"provider_options": []},
        "inputs": {spec.name: spec.name for spec in step.inputs[:inputs]},
        "outputs": {spec.name: spec.name for spec in step.outputs[:outputs]},
    }


def _decoder(decoder: Decoder) -> dict[str, Any] | None:
    """None unless it knows all that the cache holds, and each kind has one shape in all layers."""
    shapes: dict[str, set[Any]] = {}
    layers: dict[int, str] = {}
    for spec in decoder.layout.inputs(PAST):
        prefix, index, kind = (*spec.name.split("."), "", "")[:3]
        shapes.setdefault(kind := kind or prefix.removeprefix("past_"), set()).add(spec.shape)
        layers[int(index) if index.isdecimal() else -1] = kind
    if shapes.keys() not in _KINDS or any(len(each) > 1 for each in shapes.values()):
        return None
    if shapes["key"] != shapes["value"]:
        return None
    config, ((_, heads, _, head_size),) = decoder.model.config.get_text_config(), shapes["key"]
    graph, embeddings = _graph(decoder, len(decoder.leading), 1), decoder.inputs[0].shape[2:]
    for kind in shapes:
        is_pair = kind in _KINDS[0]
        past, present = ("_key_values.%d.", ".%d.") if is_pair else ("_", "_")
        end = kind if is_pair else f"{kind}.%d"
        graph["inputs"][f"past_{kind}_names"] = f"past{past}{end}"
        graph["outputs"][f"present_{kind}_names"] = f"present{present}{end}"
    if shapes.keys() == _KINDS[1]:
        graph["conv_cache_size"] = next(iter(shapes["conv"]))[-1]
        graph["layer_types"] = [
            "conv" if k == "conv" else "full_attention" for k in layers.values()
        ]
    return graph | {
        "head_size": head_size,
        "hidden_size": embeddings[0] if embeddings else config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": len(layers),
    }


def _with_pictures(config: Any, vision: Step, merger: Step) -> dict[str, Any]:
    found = {"type": config.model_type, "embedding": _graph(merger)}
    found["vision"] = _graph(vision) | {"config_filename": PROCESSOR}
    if GRID in found["vision"]["inputs"]:
        names = ("image_token_id", "video_token_id", "vision_start_token_id")
        found |= {name: getattr(config, name) for name in names}
        sizes = ("spatial_merge_size", "patch_size")
        found["vision"] |= {name: getattr(config.vision_config, name) for name in sizes}
    return found


def _image_settings(users_files: Mapping[str, Path]) -> dict[str, Any]:
    names = users_files.keys() & {"preprocessor_config.json", "processor_config.json"}
    saved = [json.loads(users_files[name].read_bytes()) for name in sorted(names)]
    found = (each.get("image_processor", each) for each in saved)
    return next((each for each in found if "image_mean" in each), {})


def _processor(saved: Mapping[str, Any], *, has_grid: bool) -> dict[str, Any]:
    """The steps of the user's image processor, as onnxruntime-extensions spells them."""
    size, normal = saved.get("size", {}), {"mean": saved["image_mean"], "std": saved["image_std"]}
    steps: dict[str, dict[str, Any]] = {"DecodeImage": {"color_space": "RGB"}}
    resize = {"interpolation": "LINEAR" if saved.get("resample") == 2 else "CUBIC"}
    if has_grid:
        patches = {name: saved[name] for name in ("patch_size", "merge_size")}
        least = saved.get("min_pixels") or size["shortest_edge"]
        most = saved.get("max_pixels") or size["longest_edge"]
        steps["ConvertRGB"] = {}
        steps["Resize"] = (
            resize | patches | {"smart_resize": 1, "min_pixels": least, "max_pixels": most}
        )
        normal["qwen2_5_vl"] = 1
        last = {"PatchImage": patches | {"temporal_patch_size": saved["temporal_patch_size"]}}
    else:
        steps["Resize"] = resize | size | {"keep_aspect_ratio": 0}
        last = {"Permute3D": {"dims": [2, 0, 1]}}
    steps |= {
        "Rescale": {"rescale_factor": saved.get("rescale_factor", 1 / 255)},
        "Normalize": normal,
    } | last
    transforms = [{"operation": {"name": n, "type": n, "attrs": each}} for n, each in steps.items()]
    return {"processor": {"name": "image_processor", "transforms": transforms}}
