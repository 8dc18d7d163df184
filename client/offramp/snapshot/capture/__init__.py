"""Pickles a live model without its tensors, along with as much of the user's code as it needs.

The user's modules are rebuilt from their live namespaces, not from their files, so a global that
was set at run time keeps its value and a later edit on disk changes nothing. The live model is
only ever read.
"""

from __future__ import annotations

import logging
import pickle
import sys
from dataclasses import dataclass

import torch

from offramp.errors import CaptureError
from offramp.snapshot.capture import secrets
from offramp.snapshot.capture.layer_cache import LayerCache
from offramp.snapshot.capture.pickler import ModelPickler
from offramp.snapshot.capture.reach import Reach
from offramp.snapshot.capture.settings import ModelSettings
from offramp.snapshot.capture.sources import Sources
from offramp.snapshot.capture.stand_ins import refuse_what_needs_a_gpu
from offramp.snapshot.format.description import CODE, DESCRIPTION
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.weights.collecting import Weights
from offramp.snapshot.weights.inventory import Inventory

log = logging.getLogger("offramp")


@dataclass(frozen=True)
class Capture:
    code: bytes
    """The contents of `model.pkl`."""
    extras: dict[str, torch.Tensor]
    source_files: tuple[str, ...]
    versions: dict[str, str]
    """Of the libraries that the model's code and objects come from."""
    libraries: set[str]
    replaced: dict[str, str]
    settings: ModelSettings


class Capturer:
    """Remembers what does not change between captures: which names matter, and source text."""

    def __init__(self) -> None:
        self._reaches: dict[tuple[type, tuple[str, ...]], Reach] = {}
        self._sources = Sources()
        self._layer_cache = LayerCache()
        self._warned: set[str] = set()

    def withhold_secrets(
        self, files: dict[str, bytes], inventory: Inventory | None
    ) -> tuple[str, ...]:
        """Blank them in a snapshot's files, and return the names of their variables."""

        def is_a_name(word: str) -> bool:
            modules = inventory.model.named_modules() if inventory else ()
            return word.isidentifier() and (
                word in sys.modules
                or any(reach.has_in_code(word) for reach in self._reaches.values())
                or any(word in (path.rpartition(".")[2], *dir(each)) for path, each in modules)
            )

        known, variables = secrets.of_environment(), set[str]()
        for name, data in files.items():
            is_ours = name in (CODE, DESCRIPTION)
            files[name], found = secrets.withhold(data, known, is_a_name if is_ours else None)
            variables |= found
        for variable in variables - self._warned:
            self._warned.add(variable)
            log.warning(
                "Offramp: the model holds the value of the variable %s, which looks like a secret. "
                "It stays on this machine, and the worker gets asterisks. If the model needs it, "
                "rename the variable.",
                variable,
            )
        return tuple(sorted(variables))

    def capture(
        self, inventory: Inventory, weights: Weights, inputs: Inputs, *methods: str
    ) -> Capture:
        model = inventory.model
        reach = self._reaches.setdefault((type(model), methods), Reach(*methods))
        # What travels depends on the names that travelling code mentions, and those are found on
        # the way. So pickle until nothing was left out in error: once, after the first capture.
        while True:
            reach.begin()
            pickler = ModelPickler(reach, self._sources, weights, inventory)
            try:
                body = pickler.dump_model(model, inputs, self._layer_cache)
            except (pickle.PicklingError, RecursionError) as error:
                raise CaptureError(
                    f"The model cannot be captured: {error}. Keep that object outside the model, "
                    "or name the architecture with `architecture=`."
                ) from error
            if reach.is_settled():
                break
        refuse_what_needs_a_gpu(inventory, reach)
        for name in pickler.doubtful.keys() - self._warned:
            self._warned.add(name)
            log.warning(
                "Offramp: %s (%s bytes) is sent with every snapshot, because the exported method "
                "may read it. If only training does, keep it outside the model or rename it.",
                name,
                f"{pickler.doubtful[name]:,}",
            )
        code = pickler.code
        header = pickle.dumps((code.texts, code.unimported), protocol=5)
        files = tuple(sorted(name for name, text in code.texts.items() if text))
        return Capture(
            header + body,
            pickler.extras,
            files,
            code.library_versions(),
            code.needed_libraries(),
            pickler.stand_ins.replaced,
            pickler.all_settings(),
        )
