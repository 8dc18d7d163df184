"""Julia's JLD2 files, which are HDF5, as plain nests of dicts and arrays."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from offramp.errors import SnapshotError

_MAGIC = b"HDF5-based Julia Data Format"
_MOST_VALUES = 200_000


def is_jld2(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read(path: Path) -> dict[str, Any]:
    """A tuple's keys count from 1, as in Julia. An array has its axes in reverse order."""
    try:
        import h5py
    except ImportError:
        raise SnapshotError(
            f"{path} is a JLD2 file, which needs the `flux` extra. In Offramp's folder, run: pip "
            'install ".[flux]"'
        ) from None
    arrays: dict[Any, np.ndarray] = {}
    count = 0

    def plain(value: Any) -> Any:
        nonlocal count
        if (count := count + 1) > _MOST_VALUES:
            raise SnapshotError(f"{path} holds more than {_MOST_VALUES:,} values besides arrays.")
        if isinstance(value, h5py.Reference):
            return plain(file[value]) if value else None
        if isinstance(value, h5py.Group):
            own = (n for n in value if isinstance(value.get(n, getlink=True), h5py.HardLink))
            return {name: plain(value[name]) for name in own if name != "_types"}
        if isinstance(value, h5py.Dataset):
            if value.external or value.is_virtual:
                raise SnapshotError(f"{path} has an array whose data lie in another file.")
            if value.id not in arrays and value.shape and value.dtype.kind in "biuf":
                arrays[value.id] = value[()]
            return arrays[value.id] if value.id in arrays else plain(value[()])
        if isinstance(value, np.void) and value.dtype.names:
            return {name: plain(value[name]) for name in value.dtype.names}
        if isinstance(value, np.ndarray):
            return {str(number): plain(each) for number, each in enumerate(value.flat, 1)}
        return value.item() if isinstance(value, np.number) else None

    try:
        with h5py.File(path, "r", locking=False) as file:
            contents: dict[str, Any] = plain(file)
    except (OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise SnapshotError(
            f"{path} is a JLD2 file that cannot be read ({error}). It may be unfinished, or hold "
            "more than Flux.state(model), arrays and numbers."
        ) from None
    return contents
