"""Runs each workspace named on its input in a child of one warm process, as a worker does."""

import gc
import os
import sys
from pathlib import Path

from offramp_export.workspace import Workspace
from offramp_service import entry

if __name__ == "__main__":
    entry.warm_up()
    gc.freeze()
    assert len(list(Path("/proc/self/task").iterdir())) == 1, "The warm-up left a thread."
    for line in sys.stdin:
        workspace = Workspace(Path(line.strip()))
        if os.fork() == 0:
            os.dup2(os.open(workspace.root / "log", os.O_WRONLY | os.O_CREAT), 1)
            os.dup2(1, 2)
            entry.run(workspace)
            os._exit(0)
        *_, usage = os.wait4(-1, 0)
        print(usage.ru_maxrss * 1024, flush=True)
