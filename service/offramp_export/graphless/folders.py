"""`huggingface/`, with any adapter merged, and `adapter/`, with the adapter alone."""

from __future__ import annotations

import copy
import shutil
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from offramp.snapshot import hub
from offramp.snapshot.tokens import Tokens
from offramp.snapshot.weights.wrappers import unwrapped_key
from offramp_export.graphless.base import Checkpoint, Runner, read_tokens, runner
from offramp_export.graphless.trained import State
from offramp_export.reference.compare import PRECISION
from offramp_export.refusal import Refusal, some

_SHARD = "5GB"
_GENERATION = "generation_config.json"
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class _Folder(Checkpoint):
    _exact: Mapping[str, Tensor] = {}
    """Weights as they were before the folder rounded them."""

    @abstractmethod
    def _loaded(self) -> tuple[Any, Runner]: ...

    @property
    def rounding(self) -> float:
        dtypes = [*self.trained.cast_buffers.values()]
        dtypes += [self.trained.dtype] if self.merges and self.trained.is_rounded else []
        return max(map(PRECISION.__getitem__, dtypes), default=0)

    def open(self) -> Runner:
        return self._loaded()[1]

    def open_unrounded(self) -> Runner | None:
        if not self.rounding:
            return None
        model, run = self._loaded()
        self.trained.round_buffers(model)
        model.load_state_dict(self._exact, strict=False, assign=True)
        return run

    def tokens(self, trainers: Tokens) -> Tokens:
        return read_tokens(self.path, trainers.texts)

    def _add_companions(self) -> list[str]:
        given = self.trained.request.users_files
        for name in filter(hub.COMPANION.fullmatch, given):
            (self.path / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(given[name], self.path / name)
        warnings = []
        if not hub.has_tokenizer(given) and self.trained.inner.main_input_name == "input_ids":
            warnings.append("has no tokenizer. Pass files=tokenizer.")
        if rounded := list(self.trained.cast_buffers):
            warnings.append(
                f"cannot hold {some(rounded)}, which model.to() has rounded in the trainer. "
                "Whoever loads it gets exact ones, so it is proved only for the lengths of the "
                "calls that it repeats. Load the model with dtype= in the trainer."
            )
        return warnings


class HuggingFace(_Folder):
    file, route, merges = "huggingface", "transformers", True

    def write(self) -> list[str]:
        trained = self.trained
        configs = getattr(trained.model, "peft_config", {}).values()
        if any(each.is_prompt_learning for each in configs):
            message = "A learned prompt cannot be merged into weights. Ask for 'adapter'."
            raise Refusal("bad_options", message)
        (state, self._exact), config = trained.merged(), copy.deepcopy(trained.config)
        if _is_untied(trained.base, state):  # Most readers would tie them again.
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        with torch.device("meta"):
            shell = trained.cls(config).to(trained.dtype)
        settings = getattr(shell, "generation_config", None)
        if settings is not None:  # The library refuses to save many that it has loaded itself.
            shell.generation_config = type(settings)()
        shell.save_pretrained(self.path, state_dict=state, max_shard_size=_SHARD)
        if trained.inner.can_generate():
            settings = copy.deepcopy(trained.inner.generation_config)
            settings.use_cache = True
            settings.to_json_file(self.path / _GENERATION)
        return self._add_companions()

    def _loaded(self) -> tuple[Any, Runner]:
        model = self.trained.loaded(self.path, dtype="auto")
        return model, runner(model, self.trained)


def _is_untied(base: State, merged: State) -> bool:
    """Whether an adapter has parted tied weights. Those that it has not become one tensor again."""
    first: dict[Tensor, Tensor] = {}
    is_untied = False
    for name, tensor in base.items():
        twin = first.setdefault(tensor, merged[name])
        if twin is merged[name] or torch.equal(twin, merged[name]):
            merged[name] = twin
        else:
            is_untied = True
    return is_untied


class Adapter(_Folder):
    file, route = "adapter", "peft"

    def write(self) -> list[str]:
        import peft

        trained, model = self.trained, self.trained.model
        name = self._active()
        config = copy.deepcopy(model.peft_config[name])
        if str(start := getattr(config, "init_lora_weights", "")).startswith(_CHANGE_THE_BASE):
            raise _beyond_the_adapter(f"{start!r} has changed the base's weights")
        base = config.base_model_name_or_path or trained.inner.name_or_path or None
        config.base_model_name_or_path, config.inference_mode = base, True
        config.revision = config.revision or getattr(trained.config, "_commit_hash", None)

        is_peft = isinstance(model, peft.PeftModel)
        state = model.state_dict(keep_vars=True)
        state = {unwrapped_key(model, key): trained.narrowed(each) for key, each in state.items()}
        state = peft.get_peft_model_state_dict(
            model, state, name, save_embedding_layers=self._needs_embeddings(config)
        )
        prefix = "" if is_peft else "base_model.model."
        own = {prefix + key: each.contiguous().clone() for key, each in state.items()}
        named = {"base_model_class": trained.cls.__name__, "parent_library": trained.cls.__module__}
        config.save_pretrained(self.path, auto_mapping_dict=None if config.task_type else named)
        save_file(own, self.path / peft.utils.SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
        nameless = [] if base else ["names no base, since the model was not loaded from one."]
        return [*nameless, *self._add_companions()]

    def _active(self) -> str:
        model = self.trained.model
        names = getattr(model, "peft_config", None) and model.active_adapters
        names = names() if callable(names) else names
        if not names:
            message = "The model has no PEFT adapter. Ask for 'huggingface' in place of 'adapter'."
            raise Refusal("bad_options", message)
        if len(names) > 1:
            raise _beyond_the_adapter(f"the adapters {some(names)} are active together")
        return str(names[0])

    def _needs_embeddings(self, config: Any) -> bool:
        """They are the adapter's if they were trained, or may have been resized."""
        trained = self.trained
        layers = trained.inner.get_input_embeddings(), trained.inner.get_output_embeddings()
        theirs = tuple(
            f"{unwrapped_key(trained.inner, name)}."
            for name, module in trained.inner.named_modules()
            if module in layers
        )
        changed = trained.trainable()
        others = [name for name in changed if not name.startswith(theirs)]
        if others := [name for name in others if not _is_saved_bias(name, config)]:
            raise _beyond_the_adapter(f"{some(others)} of the base are trained too")
        size = getattr(trained.config.get_text_config(), "vocab_size", None)
        is_resized = (
            config.base_model_name_or_path and size != trained.request.options.base_vocabulary
        )
        return bool(is_resized) or any(name.startswith(theirs) for name in changed)

    def _loaded(self) -> tuple[Any, Runner]:
        import peft

        model = peft.PeftModel.from_pretrained(self.trained.untuned(), str(self.path))
        run = runner(model, self.trained)
        # A head that was trained in float32 has just been rounded to the base's dtype.
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(self.path)))
        return model, run


def _is_saved_bias(name: str, config: Any) -> bool:
    return name.endswith(".bias") and getattr(config, "bias", "none") != "none"


def _beyond_the_adapter(reason: str) -> Refusal:
    message = f"One adapter on its base would not be this model: {reason}. Ask for 'huggingface'."
    return Refusal("bad_options", message)
