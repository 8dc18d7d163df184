"""A job's process that is started before its job, so that its packages are loaded by then.

They cannot be loaded in the fork server, which is not confined.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

from offramp_export.workspace import Workspace
from offramp_service.base.scratch import locked, remove_tree
from offramp_service.sandbox import Outcome, Preload, Sandbox
from offramp_service.worker.packages.install import SITE


class Standby:
    def __init__(self, sandbox: Sandbox, workspace: Workspace, environment: Path) -> None:
        self.workspace = workspace
        self.environment = environment
        self._keep_going: Callable[[str], bool] = lambda stage: True
        self._preload = Preload(environment / SITE, threading.Event())
        with ExitStack() as held:
            held.enter_context(locked(environment, shared=True))
            held.callback(remove_tree, workspace.root)
            workspace.create()
            thread = ThreadPoolExecutor(1, thread_name_prefix="standby")
            self._outcome = thread.submit(
                sandbox.run, workspace, lambda stage: self._keep_going(stage), self._preload
            )
            thread.shutdown(wait=False)
            self._held = held.pop_all()

    @property
    def is_alive(self) -> bool:
        return not self._outcome.done()

    def run(self, keep_going: Callable[[str], bool]) -> Outcome:
        """Run the job that the workspace now holds, as `Sandbox.run` does."""
        self._keep_going = keep_going
        self._preload.cue.set()
        return self._outcome.result()

    def close(self) -> None:
        self._keep_going = lambda stage: False
        wait([self._outcome])
        self._held.close()
