"""What kind of place a trainer runs in."""

from __future__ import annotations

import os
import re
from pathlib import Path

_SCHEDULERS = {"SLURM_JOB_ID": "SLURM job", "KUBERNETES_SERVICE_HOST": "pod"}
_NETWORK = re.compile(
    r"nfs\d?|cifs|smb\d?|lustre|gpfs|beegfs|ceph|glusterfs|wekafs|panfs|afs|fuse\..+"
)
_MOUNTS = Path("/proc/self/mounts")


def enclosure() -> str | None:
    """What ends every process of the trainer's when it ends, the uploader included."""
    return next((name for variable, name in _SCHEDULERS.items() if os.getenv(variable)), None)


def network_file_system(folder: Path) -> str | None:
    """Its type, if the folder is on one or would be."""
    try:
        rows = [line.split() for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines()]
    except OSError:
        return None
    kinds = {Path(row[1].replace("\\040", " ")): row[2] for row in rows}
    real = folder.resolve()
    kind = next((kinds[path] for path in (real, *real.parents) if path in kinds), "")
    return kind if _NETWORK.fullmatch(kind) and "overlay" not in kind else None


def spool_warning(folder: Path) -> str | None:
    kind = network_file_system(folder)
    return kind and (
        f"the spool at {folder} is on a network file system ({kind}). Each snapshot then crosses "
        "the network three times, and nodes that share the folder need locks that work between "
        "them. Set OFFRAMP_SPOOL_DIR to a disk of the node, unless the spool has to outlive that."
    )
