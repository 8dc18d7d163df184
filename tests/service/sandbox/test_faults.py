"""A job that goes wrong fails alone. Each script would end by itself if its limit did not hold."""

import pytest

from offramp_service.sandbox import Limits
from offramp_service.sandbox.supervisor import MAX_LOG_BYTES

MIB = 2**20


def test_a_healthy_job_returns_its_report_and_its_log(run):
    outcome = run("""
        import sys
        print("to stdout")
        print("to stderr", file=sys.stderr)
        (workspace.output / "model.onnx").write_bytes(b"graph")
        report.update(artifacts=["model.onnx"], timings={"trace": 0.5})
    """)
    assert outcome.report.failure is None
    assert outcome.report.artifacts == ("model.onnx",)
    assert outcome.report.timings == {"trace": 0.5}
    assert outcome.log == "to stdout\nto stderr\n"
    assert not outcome.stopped


def test_a_segfault_names_the_signal_the_stage_and_the_users_lines(run):
    report = run("""
        import ctypes
        def forward():
            return ctypes.string_at(0)
        forward()
    """).report
    assert (report.failure.code, report.stage) == ("crashed", "trace")
    assert "SIGSEGV" in report.failure.message
    assert report.failure.traceback.endswith(
        '  File "/home/ada/net.py", line 5, in <module>\n'
        "    forward()\n"
        '  File "/home/ada/net.py", line 4, in forward\n'
        "    return ctypes.string_at(0)"
    )
    assert run("pass").report.failure is None


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("import os; os._exit(0)", "status 0"),
        ("import os; os._exit(7)", "status 7"),
        ("import os; os.abort()", "SIGABRT"),
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL"),
        ("raise KeyboardInterrupt", "status 1"),
    ],
)
def test_an_early_exit_is_a_failure(run, script, cause):
    failure = run(script).report.failure
    assert failure.code == "crashed"
    assert cause in failure.message


@pytest.mark.parametrize(
    ("limit", "line", "code"),
    [
        ({"seconds": 1}, "time.sleep(30)", "timeout"),
        ({"seconds": 1}, "sum(range(3 * 10**9))", "timeout"),
        ({"memory_bytes": 100 * MIB}, "held = b'x' * 200 * 2**20; time.sleep(30)", "out_of_memory"),
        (
            {"memory_bytes": 100 * MIB},
            "held = mmap.mmap(-1, 2**28); [held.write(bytes(2**20)) for _ in range(200)]; nap()",
            "out_of_memory",
        ),
        (
            {"memory_bytes": 150 * MIB},
            "os.fork(); os.fork(); held = b'x' * 60 * 2**20; nap()",
            "out_of_memory",
        ),
        ({"output_bytes": MIB}, "Path('big').write_bytes(bytes(2**21))", "output_limit"),
        (
            {"output_bytes": MIB},
            "[Path(str(n)).write_bytes(bytes(2**19)) for n in range(4)]; nap()",
            "output_limit",
        ),
        (
            {"output_bytes": MIB},
            "held = [tempfile.TemporaryFile() for _ in 'abcd']; "
            "[file.write(bytes(2**19)) for file in held]; nap()",
            "output_limit",
        ),
        ({}, "[Path(str(n)).touch() for n in range(10_001)]; nap()", "output_limit"),
        ({"processes": 3}, "[os.fork() or nap() or os._exit(0) for _ in 'abcde']", "process_limit"),
        (
            {"threads": 1},
            "[threading.Thread(target=time.sleep, args=[30]).start() for _ in range(300)]; nap()",
            "process_limit",
        ),
    ],
)
def test_a_job_past_a_limit_is_stopped_at_the_users_line(make_sandbox, run, limit, line, code):
    sandbox = make_sandbox(limits=Limits(**{"seconds": 60} | limit))
    script = f"""
        import functools, mmap, os, tempfile, threading, time
        from pathlib import Path
        nap = functools.partial(time.sleep, 30)
        {line}
    """
    failure = run(script, on=sandbox).report.failure
    assert failure.code == code
    assert "OFFRAMP_JOB_" in failure.message
    if limit != {"threads": 1}:  # faulthandler shows only the newest hundred threads
        assert line in failure.traceback
    assert run("pass", on=sandbox).report.failure is None


def test_memory_that_forks_share_counts_once(make_sandbox, run):
    sandbox = make_sandbox(limits=Limits(memory_bytes=200 * MIB))
    script = """
        import os, time
        held = b"x" * 120 * 2**20
        os.fork() or time.sleep(0.5) or os._exit(0)
        os.wait()
    """
    assert run(script, on=sandbox).report.failure is None


def test_processes_that_have_ended_do_not_count(make_sandbox, run):
    script = """
        import subprocess
        for _ in range(10):
            print(subprocess.check_output(["echo", "hello"], text=True), end="")
    """
    outcome = run(script, on=make_sandbox(limits=Limits(processes=2)))
    assert outcome.report.failure is None
    assert outcome.log == "hello\n" * 10


def test_a_huge_log_keeps_its_beginning_and_its_end(run):
    log = run(r"""
        import os
        print("first")
        for _ in range(20):
            os.write(1, b"\xff\0" * 2**19)
        print("last")
    """).log
    assert log.startswith("first\n")
    assert log.endswith("last\n")
    assert "bytes left out" in log
    assert "\0" not in log
    assert len(log) <= MAX_LOG_BYTES
