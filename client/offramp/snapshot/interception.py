"""Intercepts calls to one module's methods, and leaves no trace in copies or pickles of it.

A forward hook would miss `model.forward(x)` and other methods, and would be saved with the model.
So the method is replaced on the instance, along with those that copy the instance.
"""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MethodType
from typing import Any

from torch import nn

from offramp.snapshot.signatures import signature_of

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes the method and the arguments of a call, and makes that call."""

_STATE = "_offramp_interceptions"
_ORIGINAL = "_offramp_original"
_REPLICA_OF = "_offramp_replica_of"


class Interception:
    def __init__(self, module: nn.Module, name: str, around: Around) -> None:
        self._module, self._name = module, name
        self._around: Around | None = around
        self._previous = vars(module).get(name)
        method = getattr(module, name)
        function = _unbound(method, module)

        @functools.wraps(function)
        def intercepted(this: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._around is not None and this is module:
                return self._around(method, args, kwargs)
            if self._around is not None and vars(this).get(_REPLICA_OF) is module:
                return self._around(MethodType(function, this), args, kwargs)
            return function(this, *args, **kwargs)

        setattr(intercepted, _ORIGINAL, function)
        self._installed = vars(module)[name] = MethodType(intercepted, module)
        if _STATE not in vars(module):
            vars(module).update({key: MethodType(f, module) for key, f in _COPYING.items()})
        vars(module).setdefault(_STATE, []).append(self)

    def remove(self) -> None:
        """If other code has since wrapped the method, ours stays inside that and does nothing."""
        self._around = None
        own = vars(self._module)
        interceptions: list[Interception] = own.get(_STATE, [])
        for each in interceptions[::-1]:
            if each._around is None and each._undo(own):
                interceptions.remove(each)
        if _STATE in own and all(each._around is None for each in interceptions):
            for key in (_STATE, *_COPYING):
                del own[key]

    def _undo(self, state: dict[str, Any]) -> bool:
        if state.get(self._name) is not self._installed:
            return False
        if self._previous is None:
            del state[self._name]
        else:
            state[self._name] = self._previous
        return True

    def __deepcopy__(self, memo: object) -> Interception:
        return self


def without_interceptions(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes as they would be had nothing been intercepted."""
    if _STATE not in state:
        return state
    clean = {key: value for key, value in state.items() if key != _STATE and key not in _COPYING}
    for interception in reversed(state[_STATE]):
        interception._undo(clean)
    return clean


def original(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """The function that this one intercepts, if it does."""
    found = vars(function).get(_ORIGINAL)
    # `functools.wraps` copies the attribute to whatever wraps ours.
    return found if found is getattr(function, "__wrapped__", None) else None


def _unbound(method: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    if isinstance(method, MethodType) and method.__self__ is module:
        return method.__func__

    def call(this: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    with suppress(TypeError, ValueError):  # Trainers choose a dataset's columns by the signature.
        signature = signature_of(method)
        this = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(call)["__signature__"] = signature.replace(
            parameters=[this, *signature.parameters.values()]
        )
    return call


def _getstate(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    return without_interceptions(state) if isinstance(state, dict) else state


def _replicate(module: nn.Module) -> Any:
    """DataParallel calls only its replicas, so theirs count as the module's calls."""
    replica = type(module)._replicate_for_data_parallel(module)
    replica.__dict__ = without_interceptions(vars(replica)) | {_REPLICA_OF: module}
    # Weakly: in a cycle, each replica's weights would stay on its GPU until the next collection.
    this = weakref.ref(replica)
    for each in vars(module)[_STATE]:
        if (method := vars(module)[each._name]) is each._installed:
            vars(replica)[each._name] = functools.partial(_call, method.__func__, this)
    return replica


def _call(function: Callable[..., Any], this: weakref.ref[Any], /, *args: Any, **named: Any) -> Any:
    return function(this(), *args, **named)


def _scriptable(module: nn.Module) -> Any:
    plain = copy.copy(module)
    prepare = getattr(plain, "__prepare_scriptable__", None)
    return plain if prepare is None else prepare()


_COPYING: Mapping[str, Callable[[nn.Module], Any]] = {
    "__getstate__": _getstate,
    "_replicate_for_data_parallel": _replicate,
    "__prepare_scriptable__": _scriptable,
}
