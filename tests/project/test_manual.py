"""Each page's Python and each `offramp` command, run as written and in order against a server.

A command that starts a server has its flags checked. Those of pip, make, Docker, Kubernetes and
SLURM are left to the tests of the installation, of Compose and of the chart.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from offramp import Client, cli
from tests.support import Server

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
PATH = [Path(__file__).parent / "manual", ROOT]
MLFLOW = ROOT / ".tools" / "mlflow"
WITH_A_TEST_OF_ITS_OWN = ("formats", "protocol")

START = """
import subprocess, time, pathlib
_running = []

def _shell(command):
    if command.endswith("&"):
        _running.append(subprocess.Popen(f"exec {command[:-1]}", shell=True))
        while not pathlib.Path(command.split()[-2]).exists() and _running[-1].poll() is None:
            time.sleep(0.1)
    else:
        subprocess.run(command, shell=True, check=True, stdin=subprocess.DEVNULL)

import atexit
atexit.register(lambda: [each.terminate() for each in _running])
"""
STAGE = """
from tests.project.manual import stage
globals().update(stage.common({page!r}))
globals().update(getattr(stage, {page!r}, lambda names: {{}})(globals()))
"""


def steps(page):
    """Python's statements, for its blocks and its commands alike."""
    for kind, text in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S):
        if kind == "python":
            yield text
            continue
        for line in text.replace("\\\n", "").splitlines():
            words = shlex.split(line, comments=True) if line.startswith("offramp ") else []
            if words[1:2] in (["serve"], ["worker"]):
                command = cli.main.get_command(None, words[1])
                command.make_parser(click.Context(command)).parse_args(words[2:])
            elif words:
                yield f"_shell({line.partition(' #')[0].strip()!r})"


def cases():
    for page in PAGES:
        if page.stem not in WITH_A_TEST_OF_ITS_OWN and list(steps(page)):
            marks = [pytest.mark.serving, pytest.mark.timeout(1800)]
            yield pytest.param(page, id=page.stem, marks=marks * (page.stem == "language-model"))


def search_path(*first):
    return os.pathsep.join(map(str, [*first, *PATH, *filter(None, [os.getenv("PYTHONPATH")])]))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("server"), {"PYTHONPATH": search_path()}
    with Server(folder, "--allowed-factories", "lab.*:*", env=env) as server:
        yield server


@pytest.mark.parametrize("page", list(cases()))
def test_a_page_runs_as_it_is_written(page, server, tmp_path):
    statements, is_reference = list(steps(page)), page.parent.name == "reference"
    if is_reference:
        statements = [
            STAGE.format(page=page.stem.replace("-", "_")),
            *statements,
            "exporter.close()",
        ]
    (tmp_path / "page.py").write_text("\n".join([START, *statements]))
    env = os.environ | server.client_env | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    env["PYTHONPATH"] = search_path(*[MLFLOW] * (page.stem == "frameworks"))
    client = Client(server.address, token=server.token)
    before = set(client.jobs())

    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=env, check=True)

    errors = [job.wait().error for job in set(client.jobs()) - before]
    assert not any(errors), errors


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    broken = [
        (page.name, link, anchor)
        for page in PAGES
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text())
        for target in [page.parent / link if link else page]
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []
