"""What the models of some libraries need no options for. Nothing here imports a library."""

from __future__ import annotations

import copy
import json
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, redirect_stderr
from io import StringIO
from typing import Any

from torch import Tensor, nn

from offramp.errors import UsageError
from offramp.snapshot import prompts
from offramp.snapshot.format.inputs import Call
from offramp.snapshot.options import AUTO, GENERATE
from offramp.snapshot.signatures import signature_of
from offramp.snapshot.weights.inventory import Inventory
from offramp.snapshot.weights.wrappers import inner_module
from offramp.submit import arguments
from offramp.submit.arguments import ExportOptions
from offramp.submit.example import no_collectives, undisturbed
from offramp.submit.parts import Part
from offramp.submit.watching import Samples, Watch, Watched

_TEXTS = ["A train leaves the station at noon on every working day.", "Where is it?", "It rains."]
_DENOISERS = {"unet": "out_sample", "transformer": "out_hidden_states"}
_NESTED = dict.fromkeys(("added_cond_kwargs", "cross_attention_kwargs"), "")
_SELDOM_CALLED = {"vae_encoder", "image_encoder"}
_NOT_EXPORTED = ("safety_checker",)


_components = weakref.WeakKeyDictionary[Any, nn.ModuleDict]()


def is_pipeline(model: Any) -> bool:
    return any(cls.__name__ == "DiffusionPipeline" for cls in type(model).__mro__)


def module_of(model: Any) -> Any:
    """A pipeline is no module. Its networks make one, the same for as long as they are."""
    if not is_pipeline(model):
        return model
    found = {name: each for name, each in model.components.items() if isinstance(each, nn.Module)}
    found = {name: each for name, each in found.items() if name not in _NOT_EXPORTED}
    if model not in _components or dict(_components[model]) != found:
        _components[model] = nn.ModuleDict(found)
    return _components[model]


def parts_of(pipeline: Any) -> dict[str, Part]:
    """With the names that optimum-onnx looks for."""
    parts = {}
    for name in module_of(pipeline):
        if name in _DENOISERS:
            parts[name] = Part(name, input_names=_NESTED, output_names=[_DENOISERS[name]])
        elif name == "vae":
            parts["vae_decoder"] = Part(
                "vae.decode", input_names={"z": "latent_sample"}, output_names=["sample"]
            )
            parts["vae_encoder"] = Part(
                "vae.encode",
                input_names={"x": "sample"},
                outputs=["latent_dist.parameters"],
                output_names=["latent_parameters"],
            )
        else:
            parts[name] = Part(name)
    return parts


def samples_of(model: Any, parts: Mapping[str, Part], watched: Watched) -> list[Samples]:
    found = {part.method: watched.of(module_of(model), part.method) for part in parts.values()}
    adapters = dict.fromkeys(_DENOISERS, _with_real_timestep) | {"vae.decode": _without_generator}
    for name in found.keys() & adapters if is_pipeline(model) else ():
        found[name].adapt = adapters[name]
    return list(found.values())


def completed(
    model: Any, args: Any, kwargs: Any, given: ExportOptions, watched: Watched
) -> tuple[Any, Any, ExportOptions]:
    """The example and the options, with all that the model's family supplies."""
    formats = arguments.parse_options(given).formats
    if formats == () or not (is_pipeline(model) or isinstance(model, nn.Module)):
        return args, kwargs, given
    if is_pipeline(model):
        if given.get("parts"):
            return args, kwargs, given
        parts = _recorded_parts(model, arguments.parse_call(args, kwargs), watched)
        files, formats = [_saved(model), given.get("files") or []], formats or ("onnx",)
        return (), None, given | {"parts": parts, "files": files, "formats": formats}
    is_plain = given.get("method") in (None, "forward") and not given.get("parts")
    is_plain &= GENERATE not in (formats or ())
    has_calls = any(arguments.parse_call(args, kwargs)) or watched.find(model, None) is not None
    if is_plain and not has_calls and (example := _made_up(inner_module(model), given)):
        return *example, given | {"dynamic_axes": given.get("dynamic_axes") or AUTO}
    return args, kwargs, given


def _made_up(model: Any, given: ExportOptions) -> Call | None:
    if prompts.is_sentence_model(model):
        texts = list(zip(_TEXTS, _TEXTS[::-1], strict=True)) if hasattr(model, "rank") else _TEXTS
        return (dict(getattr(model, "preprocess", model.tokenize)(texts)),), {}
    if (found := prompts.pretrained(model)) is None or found.can_generate():
        return None
    tokenizer = getattr(given.get("files"), "tokenizer", given.get("files"))
    names = getattr(tokenizer, "model_input_names", None)
    call = prompts.texts_and_pictures(found.config.to_dict(), names)
    if call is None:
        return None
    return (), call | {"pixel_values": call["pixel_values"].to(found.dtype)}


def _with_real_timestep(call: Call) -> Call:
    """Some schedulers count in fractions, and a runtime would round those to fit the file."""

    def real(step: Any) -> Any:
        return step.float() if isinstance(step, Tensor) and step.dim() < 2 else step

    args, kwargs = call
    if "timestep" in kwargs:
        return args, kwargs | {"timestep": real(kwargs["timestep"])}
    return (*args[:1], *map(real, args[1:2]), *args[2:]), kwargs


def _without_generator(call: Call) -> Call:
    return call[0], {name: value for name, value in call[1].items() if name != "generator"}


def _recorded_parts(pipeline: Any, call: Call, watched: Watched) -> dict[str, Part]:
    """Those that the pipeline calls. If some have no recorded call, it runs for two steps."""
    module, parts = module_of(pipeline), parts_of(pipeline)
    samples = dict(zip(parts, samples_of(pipeline, parts, watched), strict=True))
    if not all(samples[name] for name in parts.keys() - _SELDOM_CALLED):
        _run(pipeline, call, list(samples.values()))
    for name in (name for name in parts if not (samples[name] or name in _SELDOM_CALLED)):
        raise UsageError(
            f"No call of the pipeline's {name} was recorded, because "
            f"{samples[name].problem or 'the pipeline made none'}. Pass a call that uses it, or "
            "name the parts with `parts=`."
        )
    if "vae_encoder" in parts and not samples["vae_encoder"]:
        with _recording(module, [samples["vae_encoder"]]):
            for latents in samples["vae_decoder"].first_inputs():
                pipeline.vae.encode(pipeline.vae.decode(latents.to(pipeline.vae.dtype))[0])
    return {name: part for name, part in parts.items() if samples[name]}


def _run(pipeline: Any, call: Call, samples: list[Samples]) -> None:
    parameters = signature_of(pipeline.__call__).parameters
    wanted = {"num_inference_steps": 2, "output_type": "pt"}
    wanted |= {} if call[0] or "prompt_embeds" in call[1] else {"prompt": _TEXTS[0]}
    kwargs = {name: value for name, value in wanted.items() if name in parameters} | call[1]
    apart = copy.copy(pipeline)  # A call changes it, and its scheduler, which training may share.
    vars(apart)["scheduler"] = copy.deepcopy(getattr(pipeline, "scheduler", None))
    try:
        with _recording(module_of(pipeline), samples), redirect_stderr(StringIO()):
            apart(*call[0], **kwargs)
    except Exception as error:
        raise UsageError(
            f"To find its parts, the pipeline was called with {', '.join(kwargs)}, and it raised "
            f"{error!r}. Pass the arguments of a call, as in submit(pipeline, kwargs=...), or call "
            "exporter.watch(pipeline) before you use it."
        ) from error


def _recording(module: nn.Module, samples: list[Samples]) -> ExitStack:
    stack = ExitStack()
    stack.enter_context(undisturbed(Inventory.of(module), {}))
    stack.enter_context(no_collectives())
    stack.enter_context(Watch(module, (each for each in samples if not each.is_watched)))
    return stack


def _saved(pipeline: Any) -> dict[str, Any]:
    """All but the networks, as `files` takes it."""
    index = json.loads(pipeline.to_json_string()) | {name: [None, None] for name in _NOT_EXPORTED}
    index = {key: index[key] for key in pipeline.config.keys() | {"_class_name"} if key in index}
    index.pop("_name_or_path", None)
    others = {n: each for n, each in pipeline.components.items() if not isinstance(each, nn.Module)}
    saved = {name: each for name, each in others.items() if hasattr(each, "save_pretrained")}
    for name in (name for name, each in saved.items() if hasattr(each, "backend_tokenizer")):
        # Only under this name does Transformers 4, which optimum-onnx needs, read tokenizer.json.
        index[name] = [index[name][0], f"{index[name][1].removesuffix('Fast')}Fast"]
    return saved | {"model_index.json": json.dumps(index, indent=2, sort_keys=True).encode()}
