"""Rewrites a pickle of protocol 3, 4 or 5 in protocol 2, the one that torch loads safely.

Nothing is unpickled here. One instruction is exchanged for others, and torch's restricted unpickler
then judges the result as it would any file.
"""

from __future__ import annotations

import pickle
import pickletools
from typing import IO, Any

_TEXT = {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_BYTES = {"SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_NUMBERS = {"BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"}
_EQUIVALENTS = {
    "PROTO": b"",
    "FRAME": b"",
    # Sets and keyword arguments occur only among the settings beside the weights.
    "EMPTY_SET": pickle.EMPTY_LIST,
    "ADDITEMS": pickle.APPENDS,
    "FROZENSET": pickle.TUPLE,
    "NEWOBJ_EX": pickle.TUPLE2 + pickle.NEWOBJ,
}
_MAX_NAME = 500


def in_protocol_2(file: IO[bytes]) -> bytes:
    """Read one pickle from the file. Raises ValueError if it is malformed."""
    rewriter = _Rewriter()
    for opcode, argument, _ in pickletools.genops(file):
        rewriter.add(opcode, argument)
    return rewriter.result()


class _Rewriter:
    """Later protocols name a class by two strings on the stack, and protocol 2 cannot pop them.

    So all strings go into the memo first, and only those that are used as data are fetched from it.
    They take the odd places, and the file's own entries the even ones.
    """

    def __init__(self) -> None:
        self._memo: dict[int, str | None] = {}
        self._steps: list[bytes | str] = []
        """Instructions, and strings to push."""

    def add(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        match opcode.name:
            case name if name in _TEXT:
                self._steps.append(argument)
            case name if name in _BYTES:
                call = pickle.TUPLE2 + pickle.REDUCE
                self._steps += (
                    _global("_codecs", "encode"),
                    argument.decode("latin1"),
                    "latin1",
                    call,
                )
            case name if name in _NUMBERS:
                self._steps.append(pickle.dumps(argument, 2)[2:-1])
            case "MEMOIZE":
                self._remember(len(self._memo))
            case "BINPUT" | "LONG_BINPUT":
                self._remember(argument)
            case "BINGET" | "LONG_BINGET":
                text = self._memo.get(argument)
                self._steps.append(_get(2 * argument) if text is None else text)
            case "GLOBAL":
                self._steps.append(_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                self._steps[-2:] = [_global(*self._steps[-2:])]
            case name if opcode.arg is None or name in _EQUIVALENTS:
                if step := _EQUIVALENTS.get(name, opcode.code.encode("latin1")):
                    self._steps.append(step)
            case name:
                raise ValueError(f"pickle does not write {name} in this protocol")

    def result(self) -> bytes:
        places: dict[str, int] = {}
        body = [
            _get(places.setdefault(step, 2 * len(places) + 1)) if isinstance(step, str) else step
            for step in self._steps
        ]
        strings = [pickle.PROTO, b"\2"]
        for text, place in places.items():
            encoded = text.encode(errors="surrogatepass")
            strings += pickle.BINUNICODE, _four(len(encoded)), encoded, _put(place)
        return b"".join((*strings, *body))  # They stay on the stack, below the result.

    def _remember(self, place: int) -> None:
        if self._steps and isinstance(text := self._steps[-1], str):
            self._memo[place] = text
        else:
            self._memo[place] = None
            self._steps.append(_put(2 * place))


def _global(*names: bytes | str) -> bytes:
    if len(names) != 2 or not all(isinstance(n, str) and len(n) < _MAX_NAME for n in names):
        raise ValueError("a class has no proper name")
    return pickle.GLOBAL + f"{names[0]!s}\n{names[1]!s}\n".encode()


def _get(place: int) -> bytes:
    return pickle.LONG_BINGET + _four(place)


def _put(place: int) -> bytes:
    return pickle.LONG_BINPUT + _four(place)


def _four(number: int) -> bytes:
    return number.to_bytes(4, "little")
