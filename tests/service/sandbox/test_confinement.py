"""What a job may touch. Every file, socket and process that it tries is the test's own."""

import os
import socket
import subprocess
import textwrap

import pytest

from offramp_service.sandbox import Limits, Sandbox, landlock, seccomp
from offramp_service.sandbox.syscalls import ARCHITECTURES
from tests.service.sandbox.scripts import is_dead, needs_confinement

pytestmark = needs_confinement


@pytest.fixture
def attempt(run):
    """Runs a statement in a job, and returns "done" or the name of the error that it raised."""

    def attempt(statement, **where):
        script = textwrap.dedent(f"""
            import ctypes, fcntl, os, resource, shutil, socket, subprocess
            from pathlib import Path
            try:
                {statement}
                print("done")
            except (OSError, ImportError, subprocess.CalledProcessError) as error:
                print(type(error).__name__)
        """)
        outcome = run(script, **where)
        assert outcome.report.failure is None, outcome.log
        return outcome.log.split()[-1]

    return attempt


@pytest.fixture
def secret(tmp_path):
    file = tmp_path / "secret"
    file.write_text("made up")
    file.chmod(0o600)
    return file


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()


def test_the_workers_environment_is_nowhere_to_be_found(run):
    log = run("import os; print(os.environ, open('/proc/self/environ').read())").log
    assert "PATH" in log
    assert "a-made-up-token" not in log


def test_the_job_inherits_no_socket(run):
    log = run("""
        import contextlib, os
        for number in range(256):
            with contextlib.suppress(OSError):
                print(os.readlink(f"/proc/self/fd/{number}"))
    """).log
    assert "pipe:" in log
    assert "socket:" not in log
    assert "seccomp" not in log


def test_neither_the_job_nor_a_program_that_it_runs_has_capabilities(run):
    log = run("""
        import os, subprocess
        print(open("/proc/self/status").read())
        os.execv("/bin/cat", ["cat", "/proc/self/status"])
    """).log
    assert log.count("CapPrm:\t0000000000000000") == 2


@pytest.mark.parametrize(
    "statement",
    [
        "secret.read_text()",
        "secret.write_text('changed')",
        "os.open(secret, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(secret, 0)",
        "secret.unlink()",
        "secret.rename('mine')",
        "os.link(secret, 'mine')",
        "os.symlink(secret, 'mine')",
        "os.listdir(secret.parent)",
        "os.listdir(workspace.root.parent)",
        "secret.with_name('new').touch(exist_ok=False)",
        "open(f'/proc/self/root{secret}')",
        "subprocess.run(['cat', secret], check=True)",
        "(workspace.input / 'script.py').write_text('')",
        "os.link(workspace.input / 'script.py', 'mine')",
        "(workspace.input / 'new').mkdir()",
    ],
)
def test_files_beyond_its_output_are_out_of_reach(attempt, secret, statement):
    assert attempt(f"secret = Path({str(secret)!r}); {statement}") != "done"
    assert secret.read_text() == "made up"


def test_a_files_mode_and_times_cannot_be_changed(attempt, secret):
    before = secret.stat()
    attempt(f"os.chmod({str(secret)!r}, 0o666); os.utime({str(secret)!r}, (0, 0))")
    assert (secret.stat().st_mode, secret.stat().st_mtime) == (before.st_mode, before.st_mtime)


@pytest.mark.parametrize(
    "statement",
    [
        "shutil.copy2(workspace.input / 'script.py', 'copy'); os.rename('copy', '../moved')",
        "Path('new').touch(); open('new')",
        "import asyncio; asyncio.run(asyncio.sleep(0))",
        "import getpass, sqlite3, ssl, tempfile; getpass.getuser(); tempfile.mkdtemp()",
        "import importlib.metadata, psutil; importlib.metadata.version('numpy')",
        "import sys; subprocess.run([sys.executable, '-c', 'import numpy'], check=True)",
    ],
)
def test_ordinary_work_is_not_disturbed(attempt, statement):
    assert attempt(statement) == "done"


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_a_local_server_hears_nothing(attempt, family, kind):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else "")
        server.setblocking(False)
        if kind == "SOCK_STREAM":
            server.listen()
        arguments = f"socket.{family}, socket.{kind}"
        clients = [f"socket.socket({arguments})"]
        if family == "AF_UNIX":
            clients.append(f"socket.socketpair({arguments})[0]")
        for client in clients:
            statement = f"s = {client}; s.connect({server.getsockname()!r}); s.send(b'x')"
            assert attempt(statement) == "PermissionError"
        with pytest.raises(BlockingIOError):
            server.accept() if kind == "SOCK_STREAM" else server.recv(1)


@pytest.mark.parametrize(
    "statement",
    [
        "os.kill(pid, 9)",
        "import signal; signal.pidfd_send_signal(os.pidfd_open(pid), 9)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
        "open(f'/proc/{pid}/environ')",
        "open(f'/proc/{pid}/cmdline')",
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, 0))",
    ],
)
def test_other_processes_are_out_of_reach(attempt, bystander, statement):
    assert attempt(f"pid = {bystander.pid}; {statement}") == "PermissionError"
    assert bystander.poll() is None


def test_a_child_cannot_leave_the_jobs_process_group(attempt):
    assert attempt("subprocess.run(['true'], start_new_session=True)") == "PermissionError"


@pytest.mark.parametrize("inside", ["the data folder", "the working folder"])
def test_a_search_path_around_the_servers_files_gives_up_only_its_modules(
    attempt, make_sandbox, monkeypatch, tmp_path, inside
):
    home = tmp_path / "home"
    modules = ["lone.py", "package/__init__.py", "package/table.csv", "spaced/inner.py"]
    secrets = [".env", "spaced/key.pem", "data/token", "data/other_job.py"]
    for name in modules + secrets:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch()
    if inside == "the working folder":
        monkeypatch.chdir(home)
        secrets.pop()
        sandbox = make_sandbox(path=["."])
    else:
        sandbox = make_sandbox(path=[home], private=[home / "data"])

    assert attempt("import lone, package, spaced.inner", on=sandbox) == "done"
    assert attempt(f"open('{home}/package/table.csv')", on=sandbox) == "done"
    assert attempt(f"open('{home}/lone.py', 'w')", on=sandbox) == "PermissionError"
    assert attempt(f"os.listdir('{home}/data')", on=sandbox) == "PermissionError"
    for name in secrets:
        assert attempt(f"open('{home}/{name}')", on=sandbox) == "PermissionError"


def test_a_search_path_of_its_own_is_readable_whole(attempt, make_sandbox, tmp_path):
    (factories := tmp_path / "factories").mkdir()
    (factories / "vocabulary.txt").touch()
    (tmp_path / "elsewhere.py").touch()
    (factories / "linked.py").symlink_to(tmp_path / "elsewhere.py")
    sandbox = make_sandbox(path=[factories])
    assert attempt("import linked", on=sandbox) == "done"
    assert attempt(f"open('{factories}/vocabulary.txt')", on=sandbox) == "done"


@pytest.mark.parametrize(
    ("abi", "filtering", "words"),
    [(0, True, "Landlock is not available"), (2, True, "truncation"), (3, False, "network")],
)
def test_each_gap_of_an_older_kernel_is_named(monkeypatch, abi, filtering, words):
    monkeypatch.setattr(landlock, "version", lambda: abi)
    monkeypatch.setattr(seccomp, "available", lambda: filtering)
    (gap,) = Sandbox(Limits()).gaps()
    assert words in gap


@pytest.fixture
def older_kernel(make_sandbox, tmp_path):
    """A sandbox that uses only what a kernel with that Landlock and that seccomp would offer."""

    def older_kernel(abi, release):
        (folder := tmp_path / "entry").mkdir()
        source = f"""
            import platform
            from offramp_service.sandbox import landlock, seccomp
            from script_entry import run, warm_up
            landlock.version = lambda: {abi}
            platform.release = lambda: {release!r}
            seccomp.available = lambda: {release is not None}
        """
        (folder / "older_entry.py").write_text(textwrap.dedent(source))
        return make_sandbox(path=[folder], entry="older_entry", limits=Limits(processes=3))

    return older_kernel


def test_the_first_landlock_is_enough_to_guard_files(attempt, older_kernel, secret):
    sandbox = older_kernel(abi=1, release="5.13")
    assert attempt(f"open('{secret}')", on=sandbox) == "PermissionError"
    assert attempt(f"os.kill({os.getpid()}, 0)", on=sandbox) == "PermissionError"
    assert attempt("open('mine', 'w'); shutil.move('mine', '..')", on=sandbox) == "done"


@pytest.mark.parametrize("release", ["4.19", None], ids=["old seccomp", "no seccomp"])
def test_without_the_kernels_help_processes_are_still_counted_and_killed(
    run, older_kernel, release
):
    script = f"""
        import subprocess, time
        for _ in range(3):
            print(subprocess.Popen(["sleep", "30"], start_new_session={release is None}).pid)
        time.sleep(30)
    """
    outcome = run(script, on=older_kernel(abi=0, release=release))
    assert outcome.report.failure.code == "process_limit"
    cause, _, printed = outcome.log.partition("\n\n")
    assert cause == outcome.report.failure.message
    assert all(is_dead(int(pid)) for pid in printed.split()[:2])


@pytest.mark.parametrize("machine", ARCHITECTURES)
def test_the_filter_knows_its_calls_on_every_architecture(machine):
    architecture = ARCHITECTURES[machine]
    calls = [call for names, _ in seccomp._rules(0) for call in names.split()]
    numbers = [number for number in map(architecture.number, calls) if number is not None]
    assert len(set(numbers)) == len(numbers) > 60
