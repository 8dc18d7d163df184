"""The keys under which things are stored.

Only a pointer's key is ever written twice. Every other has a part that is never used again, so
deleting an old object cannot hit a new one with the same contents.
"""

from __future__ import annotations

import re
import secrets

RUNS = "runs"
MANIFEST = "manifest.json"


def new_chunk(sha256: str) -> str:
    return f"chunks/{sha256[:2]}/{sha256}.{secrets.token_hex(6)}"


def new_graph() -> str:
    return f"graphs/{secrets.token_hex(12)}/"


def export(run: str, step: int | None, name: str, job_id: str, attempt: int) -> str:
    """The prefix of one attempt's files, named so that people can browse a run."""
    words = [
        "" if step is None else f"step-{step:08d}",
        re.sub(r"[^A-Za-z0-9._=-]+", "-", name)[:80].strip(".-"),
        f"{job_id}.{attempt}",
    ]
    return f"{RUNS}/{run}/{'_'.join(filter(None, words))}/"


def pointer(run: str, name: str) -> str:
    return f"{RUNS}/{run}/{name}.json"
