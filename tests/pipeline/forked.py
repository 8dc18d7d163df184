"""Runs each workspace on the command line in a child of one warm process, as a worker does."""

import os
import shutil
import sys
from pathlib import Path

from offramp_service import pipeline
from offramp_service.workspace import Workspace

if __name__ == "__main__":
    pipeline.warm_up()
    assert len(list(Path("/proc/self/task").iterdir())) == 1, "The warm-up left a thread."
    workspaces = [Workspace(Path(root)) for root in sys.argv[1:]]
    for index, workspace in enumerate(workspaces):
        for earlier in workspaces[:index]:
            shutil.copytree(earlier.new_graph, workspace.graphs, dirs_exist_ok=True)
        if os.fork() == 0:
            pipeline.run(workspace)
            os._exit(0)
        *_, usage = os.wait4(-1, 0)
        (workspace.root / "peak-bytes").write_text(str(usage.ru_maxrss * 1024))
