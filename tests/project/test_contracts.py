"""What outside programs are written against."""

import inspect
import subprocess
from pathlib import Path

import offramp
from offramp import cli
from tests.support import program

ROOT = Path(__file__).parents[2]


def test_the_protocol_passes_buf_lint():
    subprocess.run([program("buf"), "lint"], cwd=ROOT / "proto", check=True)


def test_the_committed_stubs_are_current(tmp_path):
    subprocess.run([ROOT / "scripts" / "generate-stubs", tmp_path], check=True)
    fresh = {path.name: path.read_text() for path in (tmp_path / "offramp" / "v1").iterdir()}
    committed = (ROOT / "client" / "offramp" / "v1").glob("export_*")
    assert fresh == {path.name: path.read_text() for path in committed}, "run `make stubs`"


PUBLIC = {
    "Exporter": "address run token monitor mode keep_best keep_last only_improved rank keep_local "
    "spool_dir spool_bytes buffer_bytes",
    "Exporter.submit": "model args kwargs step metrics name formats dynamic_axes state_dict "
    "architecture local_only conversion",
    "Exporter.check": "model args kwargs step metrics timeout options",
    "Exporter.close": "patience",
    "Client": "address token spool_dir",
    "Client.job": "id",
    "Client.jobs": "run",
    "Client.latest": "run wait",
    "Client.best": "run wait",
    "Job.wait": "timeout",
    "Job.download": "folder names progress",
    "Job.read": "name",
    "restore": "run address token spool_dir name wait",
}


def test_public_arguments_keep_their_names_and_order():
    for path, expected in PUBLIC.items():
        owner, _, method = path.partition(".")
        function = getattr(getattr(offramp, owner), method) if method else getattr(offramp, owner)
        names = [name for name in inspect.signature(function).parameters if name != "self"]
        assert names == expected.split(), path


def test_every_public_name_and_command_is_documented():
    api = "".join((ROOT / "docs" / page).read_text() for page in ("python-api.md", "results.md"))
    for name in set(offramp.__all__) - {"__version__"}:
        value = getattr(offramp, name)
        members = vars(value) if name in ("Exporter", "Client", "Job") else ()
        for word in (name, *(member for member in members if not member.startswith("_"))):
            assert word in api, f"{name}: {word}"
    commands = (ROOT / "docs" / "command-line.md").read_text()
    assert not [name for name in cli.main.list_commands(None) if f"`{name}" not in commands]
