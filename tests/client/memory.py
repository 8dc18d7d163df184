from contextlib import suppress
from pathlib import Path


def buffer_bytes():
    """The memory that the kernel has given to this process's shared buffers."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().name.startswith("memfd:offramp "):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())
