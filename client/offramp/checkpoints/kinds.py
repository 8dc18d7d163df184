"""Names the kinds of file that people take for a checkpoint, and that Offramp does not read."""

from __future__ import annotations

import re
import zipfile
from contextlib import suppress
from pathlib import Path

from offramp.errors import SnapshotError

_BY_BYTES = {
    rb"GGUF": "a GGUF file",
    rb"(.{512})?\x89HDF": "an HDF5 file, as Keras writes",
    rb"\x93NUMPY": "a NumPy array",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"\x08[\x01-\x20]\x12": "an ONNX model",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "a compressed file",
    rb".{257}ustar": "a tar archive",
    rb"\s*<": "a web page or other markup, as a failed download leaves",
}
_BY_MEMBER = {
    r".*/(archive_format|serialized_exported_program\.json)": "a program of torch.export",
    r"[^/]+/data\.pkl": "",  # What torch.save writes.
    r"model\.weights\.h5": "a Keras model",
    r".*\.npy": "an archive of NumPy arrays",
    r".*": "a zip archive",
}


def foreign(path: Path) -> str:
    """Empty unless the file is whole enough to tell, and of another program's kind."""
    with path.open("rb") as file:
        head = file.read(520)
    if head.startswith(b"PK"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            names = archive.namelist() or [""]
            return next(
                kind
                for pattern, kind in _BY_MEMBER.items()
                if any(re.fullmatch(pattern, name, re.DOTALL) for name in names)
            )
    return next((kind for magic, kind in _BY_BYTES.items() if re.match(magic, head, re.DOTALL)), "")


def refusal(path: Path, kind: str) -> SnapshotError:
    return SnapshotError(
        f"{path} is {kind}, which Offramp does not read. It is neither a safetensors file nor one "
        "that torch.save wrote."
    )
