import json
import platform
import time

import pytest
import torch

from offramp import Exporter
from offramp.config import node
from offramp.snapshot import packages
from tests.client.cli.test_cli import offramp
from tests.support import free_port

pytestmark = pytest.mark.usefixtures("client")


def examined(*words, code):
    found = json.loads(offramp("doctor", "--json", *words, code=code))
    return {each["subject"]: f"{each['verdict']}: {each['text']}" for each in found}


def test_a_healthy_node_fits_on_one_screen():
    lines = offramp("doctor").splitlines()
    assert [line.split()[0] for line in lines] == ["ok"] * len(lines)
    subjects = {line.split()[1] for line in lines}
    assert {"connection", "token", "clock", "workers", "python", "torch", "spool"} <= subjects
    assert len(lines) < 20


def test_the_server_the_token_and_the_disk(tmp_path):
    (tmp_path / "file").touch()
    away = examined(
        "--address", f"127.0.0.1:{free_port()}", "--spool-dir", tmp_path / "file/a", code=1
    )
    assert away["connection"].startswith("failed")
    assert "cannot be written" in away["spool"]
    assert "rejected the token" in examined("--token", "wrong", code=1)["token"]


def test_a_token_that_may_only_read_and_a_server_without_workers(start_server, tmp_path):
    (tmp_path / "tokens").write_text("read a-token-for-reading\n")
    server = start_server("--workers", 0, "--tokens-file", tmp_path / "tokens")
    found = examined("--address", server.address, "--token", "a-token-for-reading", code=1)
    assert "cannot submit" in found["token"]
    assert "would stay queued" in found["workers"]


def test_the_clock_python_and_libraries_are_held_against_the_servers(monkeypatch):
    now, versions = time.time(), {"torch": "2.6.0+cu124", "lab": "1.0"}
    monkeypatch.setattr(time, "time", lambda: now + 600)
    monkeypatch.setattr(platform, "python_version_tuple", lambda: ("3", "99", "0"))
    monkeypatch.setattr(
        packages, "providing", lambda names: {n: versions[n] for n in names if n in versions}
    )
    found = examined("lab", "nothing", code=1)

    assert "ahead of the server's" in found["clock"]
    assert found["python"].startswith("failed: 3.99 here")
    assert found["torch"].startswith("warning: 2.6.0+cu124 here, and the workers have 2.1")
    assert found["lab"] == "failed: The workers lack it. Add it to their --allowed-packages."
    assert "not installed here" in found["nothing"]


def test_a_spool_on_a_network_file_system_and_a_scheduler_are_pointed_out(
    monkeypatch, tmp_path, caplog
):
    shared = tmp_path.resolve() / "my home"
    mounts = f"/dev/a / ext4 rw\nnas:/ {tmp_path.resolve()}/my\\040home nfs4 rw\n"
    (tmp_path / "mounts").write_text(
        f"{mounts}/dev/b {tmp_path.resolve()}/my\\040home/ssd xfs rw\n"
    )
    monkeypatch.setattr(node, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert node.network_file_system(shared / "ssd" / "spool") is None

    exporter = Exporter(f"127.0.0.1:{free_port()}", run="run", spool_dir=shared / "spool")
    exporter.submit(torch.nn.Linear(2, 2), formats=())
    exporter.close(patience=2)
    assert "is on a network file system (nfs4)" in caplog.text
    assert "LOST if that folder does not outlive this SLURM job" in caplog.text

    shown = offramp("doctor", "--spool-dir", shared / "spool")
    for words in ("(nfs4)", "1 snapshot(s) wait", "cannot outlive this SLURM job"):
        assert words in shown
