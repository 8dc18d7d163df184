import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from offramp_service.sandbox import Limits, SandboxError
from tests.service.sandbox.scripts import ENTRIES, is_dead, workspace_for
from tests.support import eventually

SLEEP_WITH_A_CHILD = """
    import os, time
    if child := os.fork():
        (workspace.scratch / "pids").write_text(f"{os.getpid()} {child} {os.getppid()}\\n")
    time.sleep(60)
"""


def pids_in(workspace):
    """Of the job, its child and its supervisor."""
    file = workspace.scratch / "pids"
    eventually(lambda: file.exists() and file.read_text().endswith("\n"))
    return [int(pid) for pid in file.read_text().split()]


def test_jobs_share_neither_state_nor_random_numbers(run):
    script = """
        import numpy, random
        print(hasattr(numpy, "mark"), random.random(), numpy.random.rand())
        numpy.mark = True
    """
    first, second = run(script).log.split(), run(script).log.split()
    assert first[0] == second[0] == "False"
    assert first[1] != second[1]
    assert first[2] != second[2]


def test_a_job_collects_its_garbage(run):
    assert run("import gc; print(gc.isenabled())").log.split() == ["True"]


def test_jobs_run_side_by_side(sandbox, tmp_path):
    script = """
        import time
        (workspace.scratch / "here").touch()
        while not (workspace.input / "go").exists():
            time.sleep(0.01)
        print(workspace.root)
    """
    workspaces = [workspace_for(script, tmp_path) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        outcomes = [pool.submit(sandbox.run, each, lambda stage: True) for each in workspaces]
        eventually(lambda: all((each.scratch / "here").exists() for each in workspaces))
        for each in workspaces:
            (each.input / "go").touch()
    assert [each.result().log for each in outcomes] == [f"{each.root}\n" for each in workspaces]


def test_the_caller_sees_the_stage_and_can_stop_the_job(sandbox, tmp_path):
    workspace = workspace_for(SLEEP_WITH_A_CHILD, tmp_path)
    pids = []

    def keep_going(stage):
        if stage == "trace":
            pids.extend(pids_in(workspace))
        return not pids

    outcome = sandbox.run(workspace, keep_going)
    assert outcome.stopped
    assert outcome.report.failure is None
    assert all(map(is_dead, pids[:2]))


def test_the_job_is_dead_when_the_callers_own_error_comes_back(sandbox, tmp_path):
    workspace = workspace_for(SLEEP_WITH_A_CHILD, tmp_path)
    pids = []

    def keep_going(stage):
        pids.extend(pids_in(workspace))
        raise ConnectionRefusedError("the database is down")

    with pytest.raises(ConnectionRefusedError):
        sandbox.run(workspace, keep_going)
    assert all(map(is_dead, pids[:2]))


def test_what_a_finished_job_left_running_is_killed(run):
    outcome = run("""
        import os, time
        print(os.fork() or time.sleep(60) or os._exit(0))
    """)
    assert outcome.report.failure is None
    assert is_dead(int(outcome.log))


def test_close_stops_running_jobs_and_later_ones(make_sandbox, tmp_path):
    sandbox, workspace = make_sandbox(), workspace_for(SLEEP_WITH_A_CHILD, tmp_path)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sandbox.run, workspace, lambda stage: True)
        pids = pids_in(workspace)
        sandbox.close()
        assert all(map(is_dead, pids[:2]))
    assert running.result().stopped
    assert sandbox.run(workspace_for("pass", tmp_path), lambda stage: True).stopped


def test_a_killed_fork_server_is_replaced_and_its_jobs_go_on(make_sandbox, run, tmp_path):
    sandbox, workspace = make_sandbox(), workspace_for(SLEEP_WITH_A_CHILD, tmp_path)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sandbox.run, workspace, lambda stage: True)
        job, _, supervisor = pids_in(workspace)
        psutil.Process(supervisor).parent().kill()
        # The first may still find the supervisor that was standing by.
        assert [run("pass", on=sandbox).report.failure for _ in range(2)] == [None, None]
        assert not is_dead(job)
        sandbox.close()


def test_a_killed_supervisor_takes_its_job_along_and_is_not_the_jobs_fault(sandbox, tmp_path):
    workspace = workspace_for(SLEEP_WITH_A_CHILD, tmp_path)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sandbox.run, workspace, lambda stage: True)
        pids = pids_in(workspace)
        os.kill(pids[2], signal.SIGKILL)
        with pytest.raises(SandboxError, match="was killed"):
            running.result()
    eventually(lambda: all(map(is_dead, pids)))


def test_a_fork_server_that_cannot_start_is_the_servers_fault(make_sandbox, run):
    with pytest.raises(SandboxError, match="No module named 'no_such_entry'"):
        run("pass", on=make_sandbox(entry="no_such_entry"))


def test_the_job_computes_with_as_many_threads_as_its_limits_say(make_sandbox, run):
    sandbox = make_sandbox(limits=Limits(threads=3))
    assert run("import os; print(os.environ['OMP_NUM_THREADS'])", on=sandbox).log == "3\n"


@pytest.mark.parametrize("warm", [True, False], ids=["in mid-job", "while warming up"])
def test_nothing_outlives_a_killed_worker(tmp_path, warm):
    workspace = workspace_for(SLEEP_WITH_A_CHILD, tmp_path)
    (temporary := tmp_path / "tmp").mkdir()
    (tmp_path / "slow_entry.py").write_text(
        "import time\ndef warm_up():\n    open('begun', 'w')\n    time.sleep(60)"
    )
    program = f"""if True:
        from pathlib import Path
        from offramp_service.sandbox import Limits, Sandbox
        from offramp_export.workspace import Workspace
        sandbox = Sandbox(Limits(), entry_module={"script_entry" if warm else "slow_entry"!r})
        sandbox.run(Workspace(Path({str(workspace.root)!r})), lambda stage: True)
    """
    variables = {"PYTHONPATH": f"{ENTRIES}:{tmp_path}", "TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, "-c", program], env=variables) as worker:
        try:
            pids_in(workspace) if warm else eventually(lambda: list(temporary.glob("*/begun")))
            family = psutil.Process(worker.pid).children(recursive=True)
        finally:
            worker.kill()
    assert len(family) >= (4 if warm else 1)
    eventually(lambda: all(is_dead(process.pid) for process in family), timeout=30)
    assert not list(temporary.iterdir())
