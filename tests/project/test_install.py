"""The package as users get it: built, and installed away from the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]

TRAIN = """
import importlib.util, torch, offramp

assert not any(map(importlib.util.find_spec, ["onnx", "minio", "dbos"]))
assert "site-packages" in offramp.__file__

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE

SCALE = 3
with offramp.Exporter(run="installed") as exporter:
    job = exporter.submit(Net(4, 2), torch.ones(1, 4))
print(job.wait(200).state, *sorted(path.name for path in job.download("out").iterdir()))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("client", "service"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)
    return folder


def install(source, folder, extra=""):
    """An environment with Offramp and what it declares that it needs, linked from this one."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    subprocess.run([*PIP, "--target", packages, source], check=True)
    pending = [(next(importlib.metadata.distributions(path=[str(packages)])), extra)]
    seen = set()
    for distribution, wanted in pending:
        for needed in map(Requirement, distribution.requires or ()):
            if needed.marker and not needed.marker.evaluate({"extra": wanted}):
                continue
            found = importlib.metadata.distribution(needed.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    link(found.locate_file(top), packages / top)
            for its_extra in {"", *needed.extras}:
                if (found.name, its_extra) not in seen:
                    seen.add((found.name, its_extra))
                    pending.append((found, its_extra))
    return folder / "bin" / "python"


def link(source, target):
    """Hard links, since a job may not follow a symbolic one out of the installed packages."""

    def link_file(source, target):
        try:
            os.link(source, target)
        except OSError:  # Another file system.
            shutil.copy2(source, target)

    if source.is_dir():
        shutil.copytree(source, target, copy_function=link_file)
    else:
        link_file(source, target)


def test_a_client_from_git_exports_through_a_server_from_a_wheel(
    repository, start_server, tmp_path, monkeypatch
):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository]
    subprocess.run(build, check=True, capture_output=True)
    client = install(f"git+file://{repository}", tmp_path / "client")
    service = install(next(tmp_path.glob("*.whl")), tmp_path / "service", "server")
    assert list((tmp_path / "client").glob("lib/*/site-packages/offramp/py.typed"))

    refusal = subprocess.run([client, "-m", "offramp", "serve"], capture_output=True, text=True)
    assert (refusal.returncode, "`server` extra" in refusal.stderr) == (1, True)

    monkeypatch.setattr(sys, "executable", str(service))
    server = start_server()
    (tmp_path / "train.py").write_text(TRAIN)
    env = os.environ | server.client_env
    output = subprocess.check_output([client, "train.py"], cwd=tmp_path, env=env, text=True)
    assert output == "SUCCEEDED manifest.json model.onnx model.pt weights.safetensors\n"


@pytest.mark.parametrize("version", ["2.6.0a0+df5bbc09d1.nv24.12", "2.13.0a0+8145d630e8.nv26.6"])
def test_the_torch_of_nvidias_containers_is_accepted(version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = project["dependencies"] + project["optional-dependencies"]["export"] * (
        "2.13" in version
    )
    for requirement in map(Requirement, needed):
        assert requirement.name != "torch" or version in requirement.specifier
