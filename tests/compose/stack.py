"""The compose stack, built from a copy of the project so that the user's own `.env` is safe."""

import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

from tests.support import free_port
from tests.support.wheels import wheel

ROOT = Path(__file__).parents[2]
# Each folder, and what of the user's own stays behind.
_SOURCES = {"client": (), "service": (), "deploy": (".env", "packages")}
_FILES = (".dockerignore", "README.md", "constraints.txt", "pyproject.toml")


def docker(*arguments, check=True, **options):
    done = subprocess.run(["docker", *arguments], capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout if check else done


class Stack:
    def __init__(self, folder):
        for name, own in _SOURCES.items():
            leave_out = shutil.ignore_patterns("__pycache__", *own)
            shutil.copytree(ROOT / name, folder / name, ignore=leave_out)
        for name in _FILES:
            shutil.copy(ROOT / name, folder)
        self.deploy = folder / "deploy"
        _add_own_packages(self.deploy / "packages")
        self.address = f"127.0.0.1:{free_port()}"
        self.web_address = f"127.0.0.1:{free_port()}"
        self.files = ["compose.yaml"]
        self.env = {
            "COMPOSE_PROJECT_NAME": f"offramp-test-{secrets.token_hex(3)}",
            "OFFRAMP_PUBLISH": self.address,
            "OFFRAMP_WEB_PUBLISH": self.web_address,
            "OFFRAMP_WORKER_TIMEOUT_SECONDS": "5",
            "OFFRAMP_ALLOWED_FACTORIES": "house_*",
        }

    def compose(self, *arguments, check=True):
        files = [f"--file={self.deploy / name}" for name in self.files]
        return docker("compose", *files, *arguments, check=check, env=os.environ | self.env)

    def generate_secrets(self):
        subprocess.run([self.deploy / "generate-secrets"], check=True)

    def up(self):
        done = self.compose("up", "--wait", "--scale", "worker=2", check=False)
        assert not done.returncode, done.stderr[-2000:] + self.compose("logs", "--tail=20")

    @property
    def secrets(self):
        return dict(line.split("=") for line in (self.deploy / ".env").read_text().split())

    @property
    def token(self):
        return self.secrets["OFFRAMP_TOKEN"]

    def containers(self, *services):
        return json.loads(docker("inspect", *self.compose("ps", "--quiet", *services).split()))


def _add_own_packages(folder):
    """One for the image, and one for a worker to install."""
    source = "import torch\nsmall = lambda: torch.nn.Linear(4, 2)\n"
    built_in = wheel(folder, "house-models", "1", {"house_models.py": source})
    (folder / "requirements.txt").write_text(f"./{built_in.name}\n")
    wheel(folder, "house-later", "1", {"house_later.py": source}, ["torch"])
    folder.chmod(0o755)
