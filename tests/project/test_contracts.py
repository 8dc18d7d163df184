"""What outside programs are written against."""

import enum
import importlib
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import offramp
from offramp import cli
from offramp.submit.arguments import ConversionOptions
from tests.project.stored import make
from tests.project.stored.surface import MODULES, surface
from tests.support import program

ROOT = Path(__file__).parents[2]


def test_the_protocol_passes_buf_lint():
    subprocess.run([program("buf"), "lint"], cwd=ROOT / "proto", check=True)


def test_the_committed_stubs_are_current(tmp_path):
    subprocess.run([ROOT / "scripts" / "generate-stubs", tmp_path], check=True)
    fresh = {path.name: path.read_text() for path in (tmp_path / "offramp" / "v1").iterdir()}
    committed = (ROOT / "client" / "offramp" / "v1").glob("export_*")
    assert fresh == {path.name: path.read_text() for path in committed}, "run `make stubs`"


CHANGED = {
    "offramp.Exporter has the default require_proof=False",
    "offramp.Exporter has the default mode='min'",
    "offramp.lightning.CheckpointIO has the default mode='min'",
}
"""Each has its upgrade step in CHANGELOG.md."""


@pytest.mark.parametrize("path", sorted(make.HERE.glob("*.surface")), ids=lambda path: path.stem)
def test_nothing_that_a_release_offered_is_gone(path):
    assert set(path.read_text().splitlines()) - surface() <= CHANGED


OLD_CLIENT = """
import json, sys, torch, offramp

assert offramp.__file__.startswith(sys.argv[2]), offramp.__file__
SCALE = 3.0

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE

run, model, client = sys.argv[1], Net(4, 2), offramp.Client()
with offramp.Exporter(run=run, monitor="loss", keep_best=1) as exporter:
    options = {"dynamic_axes": "batch", "formats": ["onnx"]}
    exporter.check(model, torch.ones(2, 4), **options)
    for step, loss in enumerate([2, 1, 3]):
        job = exporter.submit(model, torch.ones(2, 4), step=step, metrics={"loss": loss}, **options)
        assert job.wait(200).state == "SUCCEEDED"
client.best(run).set_alias("production")
weights, step = offramp.restore(run)
assert torch.equal(weights["weight"], model.weight) and client.workers()
(summary,) = (found for found in client.runs() if found.name == run)
files = sorted(path.name for path in client.job(f"{run}@production").download("out").iterdir())
kept = [status.step for status in client.statuses(run)]
print(json.dumps([step, kept, list(summary.aliases), files]))
"""


@pytest.mark.parametrize("commit", [path.stem for path in sorted(make.HERE.glob("*.surface"))])
def test_the_client_of_a_release_works_with_this_server(commit, server, run_name, tmp_path):
    archive = subprocess.run(["git", "archive", commit, "client"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"This copy of the repository lacks the commit {commit}.")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    (tmp_path / "train.py").write_text(OLD_CLIENT)
    env = os.environ | server.client_env | {"PYTHONPATH": str(tmp_path / "client")}
    command = [sys.executable, "train.py", run_name, tmp_path]
    output = subprocess.check_output(command, cwd=tmp_path, env=env)
    files = ["manifest.json", "model.onnx", "weights.safetensors"]
    assert json.loads(output) == [2, [1, 2], ["best", "latest", "production"], files]


def public_definitions():
    for module in map(importlib.import_module, MODULES):
        for value in (getattr(module, name) for name in module.__all__ if name != "__version__"):
            yield value
            if value in (offramp.Exporter, offramp.Client, offramp.Job):
                members = vars(value).items()
                yield from (member for name, member in members if not name.startswith("_"))


def test_help_describes_every_argument():
    for value in public_definitions():
        assert value.__doc__, value
        is_error = inspect.isclass(value) and issubclass(value, Exception | enum.Enum)
        if is_error or isinstance(value, property) or value in (offramp.Job, offramp.Watch):
            continue
        names = set(inspect.signature(value).parameters) - {"self", "conversion"}
        if value is offramp.Exporter.submit:
            names |= ConversionOptions.__optional_keys__
        assert [name for name in names if f"{name}: " not in value.__doc__] == [], value


def test_the_layout_has_a_small_top_level_and_no_name_twice():
    packages = [
        p.parent.name for part in ("client", "service") for p in (ROOT / part).rglob("__init__.py")
    ]
    assert len(packages) == len(set(packages))
    assert len(list((ROOT / "client" / "offramp").glob("*.py"))) <= 10


def test_every_public_name_and_command_is_documented():
    api = "".join(
        (ROOT / "docs" / "reference" / page).read_text() for page in ("python-api.md", "results.md")
    )
    for name in set(offramp.__all__) - {"__version__"}:
        value = getattr(offramp, name)
        members = vars(value) if name in ("Exporter", "Client", "Job") else ()
        for word in (name, *(member for member in members if not member.startswith("_"))):
            assert word in api, f"{name}: {word}"
    commands = (ROOT / "docs" / "reference" / "command-line.md").read_text()
    assert not [name for name in cli.main.list_commands(None) if f"`{name}" not in commands]
