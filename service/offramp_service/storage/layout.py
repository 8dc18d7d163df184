"""The keys under which things are stored.

Only the marker, pointers, receipts and packs are written twice. Every other key, and a pack's,
has a part that is never used again, so deleting an old object cannot hit a new one.
"""

from __future__ import annotations

import re
import secrets

RUNS = "runs"
CHUNKS = "chunks"
PACKS = "packs"
GRAPHS = "graphs"
RECEIPTS = "receipts"
MANIFEST = "manifest.json"

CHUNK_KEY = re.compile(
    rf"{CHUNKS}/[0-9a-f]{{2}}/[0-9a-f]{{64}}\.[0-9a-f]{{12}}(\.(?P<pack>[0-9a-f]{{36}}))?"
)
PACK_KEY = re.compile(rf"{PACKS}/(?P<pack>[0-9a-f]{{36}})")
GRAPH_PREFIX = re.compile(rf"{GRAPHS}/[0-9a-f]{{24}}/")
POINTER_KEY = re.compile(
    rf"{RUNS}/(?P<run>[^/]+)/(?P<name>((pins|previous|released)/)?[A-Za-z0-9_-][\w.=+-]*)\.json"
)
EXPORT_PREFIX = re.compile(rf"(?P<stem>{RUNS}/[^/]+/[^/]+)\.(?P<attempt>[0-9]{{1,9}})(-[0-9]+)?/")


def new_chunk(sha256: str, pack: str | None = None) -> str:
    """With a pack, the object will only say where in that the bytes are."""
    return f"{CHUNKS}/{sha256[:2]}/{sha256}.{secrets.token_hex(6)}{f'.{pack}' if pack else ''}"


def pack_of(key: str) -> str | None:
    """The name of the pack that has a chunk's bytes, if one does."""
    return match["pack"] if (match := CHUNK_KEY.fullmatch(key)) else None


def pack(name: str) -> str:
    return f"{PACKS}/{name}"


def new_graph() -> str:
    return f"{GRAPHS}/{secrets.token_hex(12)}/"


def export(
    run: str, step: int | None, name: str, job_id: str, attempt: int, restored: int | None = None
) -> str:
    """The prefix of one attempt's files.

    A restored database counts some attempts a second time, and `restored` keeps those apart.
    """
    return f"{export_stem(run, step, name, job_id)}.{attempt}{f'-{restored}' if restored else ''}/"


def export_stem(run: str, step: int | None, name: str, job_id: str) -> str:
    """What the prefixes of a job's attempts begin with, named so that people can browse a run."""
    words = [
        "" if step is None else f"step-{step:08d}",
        re.sub(r"[^A-Za-z0-9._=-]+", "-", name)[:80].strip(".-"),
        job_id,
    ]
    return f"{RUNS}/{run}/{'_'.join(filter(None, words))}"


def receipts(job_id: str) -> str:
    return f"{RECEIPTS}/{job_id}/"


def pointer(run: str, name: str) -> str:
    return f"{RUNS}/{run}/{name}.json"
