"""Carries converted graphs between the storage and a workspace."""

from __future__ import annotations

from contextlib import suppress

from offramp_export.workspace import Workspace, graph_files
from offramp_service.backend import Backend
from offramp_service.blobs import garbage, graphs
from offramp_service.db.model import Job
from offramp_service.storage import MissingObject, layout


def fetch(backend: Backend, job: Job, workspace: Workspace) -> None:
    with backend.database.write() as tx:
        offered = graphs.offer(tx, job)
    for graph in offered:
        with suppress(MissingObject):  # A newer one has just replaced it.
            files = {
                name: backend.storage.get(graph.prefix + name) for name in graph_files(graph.key)
            }
            for name, data in files.items():
                (workspace.graphs / name).write_bytes(data)


def keep(backend: Backend, job: Job, workspace: Workspace, key: str, brought: int) -> None:
    graph = graphs.StoredGraph(key, layout.new_graph())
    with backend.database.write() as tx:
        garbage.reserve(tx, graph.prefix)
    for name in graph_files(key):
        backend.storage.put_file(graph.prefix + name, workspace.new_graph / name)
    with backend.database.write() as tx:
        graphs.add(tx, job, graph, brought)
