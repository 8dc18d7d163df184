"""`model.pt2`. The program itself checks the shapes of its inputs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import msgspec
import torch
from torch.export.pt2_archive import PT2ArchiveReader, PT2ArchiveWriter

from offramp.snapshot.nesting import map_tensors
from offramp.snapshot.weights.collecting import is_dense
from offramp_export.cache.digest import bytes_of
from offramp_export.formats.base import Route
from offramp_export.formats.reusable import Reusable, Skeleton
from offramp_export.internals import drop_assumptions
from offramp_export.model.flat import PREFIX
from offramp_export.reference.artifact import Runner
from offramp_export.runtimes.pytorch import open_program

_WEIGHTS = "data/weights/"
_BY_THE_WRITER = ("archive_format", "archive_version", "byteorder", ".data/")


class Pt2(Reusable):
    file = "model.pt2"
    stage = "trace"

    def conversions(self) -> Mapping[str, Route]:
        return {"export": self._export, "export-relaxed": self._relaxed}

    def _export(self, path: Path) -> None:
        program = self.conversion.standalone_program()
        # The file keeps its example, which may be a batch of the user's data.
        program.example_inputs = map_tensors(program.example_inputs, torch.zeros_like)
        torch.export.save(program, path)

    def _relaxed(self, path: Path) -> None:
        """A program rejects sizes that its graph handles, such as a batch of 1 in attention."""
        drop_assumptions(self.conversion.standalone_program())
        self._export(path)

    def skeleton(self) -> Skeleton | None:
        """The archive's records, with a tensor's name in place of each that is just its bytes."""
        tensors = self.tensors
        if not all(map(is_dense, tensors.values())):
            return None
        with PT2ArchiveReader(str(self.path)) as archive:
            listed = json.loads(archive.read_bytes(f"{_WEIGHTS}model_weights_config.json"))
            owners = {
                _WEIGHTS + entry["path_name"]: name.removeprefix(PREFIX)
                for name, entry in listed["config"].items()
            }
            records: dict[str, bytes | str] = {}
            for record in archive.get_file_names():
                data, tensor = archive.read_bytes(record), tensors.get(owners.get(record, ""))
                is_bound = (
                    tensor is not None and tensor.is_contiguous() and data == bytes_of(tensor)
                )
                if not record.startswith(_BY_THE_WRITER):
                    records[record] = owners[record] if is_bound else data
        sources = [source for source in records.values() if isinstance(source, str)]
        return Skeleton(msgspec.msgpack.encode(records), sources)

    def bind(self, graph: bytes, path: Path) -> None:
        tensors = self.tensors
        with PT2ArchiveWriter(str(path)) as archive:
            for record, held in msgspec.msgpack.decode(graph).items():
                data = bytes(bytes_of(tensors[held])) if isinstance(held, str) else held
                archive.write_bytes(record, data)

    def load(self, path: Path) -> Runner:
        return open_program(path)
