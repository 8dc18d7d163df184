"""The environment of the fork server and of a job. It is built up from nothing."""

from __future__ import annotations

import os
import site
from pathlib import Path

_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")
_PASSED_ON = ("PYTHONHOME", "PYTHONNOUSERSITE", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
# A job touches gigabytes of fresh memory, once. Huge pages, and keeping what was freed, spare it
# most of the page faults, which are two thirds of the time that onnxruntime takes to load a model.
_MALLOC = {"hugetlb": 1, "mmap_threshold": 2**25, "trim_threshold": 2**28, "top_pad": 2**26}


def clean(home: Path, threads: int) -> dict[str, str]:
    variables = {
        "PATH": "/usr/bin:/bin",
        "HOME": str(home),
        "TMPDIR": str(home),
        # Without a name, `getpass.getuser` opens /etc/passwd, and torch calls it.
        "USER": "offramp",
        "PYTHONUTF8": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONUSERBASE": site.getuserbase(),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": str(threads),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={n}" for name, n in _MALLOC.items()),
    }
    for name in _SEARCH_PATHS:
        if value := os.environ.get(name):
            folders = (str(Path(entry).absolute()) for entry in value.split(os.pathsep))
            variables[name] = os.pathsep.join(folders)
    return variables | {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
