"""Archives what this version stores: `python -m tests.project.stored.make NAME`.

Run it when a stored format changes. Earlier archives stay as they are, for good.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from offramp import Client
from tests.support import Server

# Each step's model computes (step + 1) * sum(x) * SCALE. A TorchScript file would hold this
# checkout's paths, so there is none.
TRAINER = """
import sys, torch, offramp

SCALE = 2.0

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1, bias=False)

    def forward(self, x):
        return self.layer(x) * SCALE

model, step = Net(), int(sys.argv[1])
torch.nn.init.constant_(model.layer.weight, step + 1)
exporter = offramp.Exporter(run="stored", monitor="loss")
options = {"metrics": {"loss": step}, "dynamic_axes": "batch", "formats": ["onnx"]}
exporter.submit(model, torch.ones(2, 3), step=step, **options)
exporter.close(patience=2)
"""


def fill(folder):
    """Step 0 has succeeded, 1 is cancelled, 2 is queued, and 3 waits in the spool."""
    server = Server(folder)
    env = {"OFFRAMP_SPOOL_DIR": str(folder / "spool"), "OFFRAMP_LINGER_SECONDS": "1"}
    os.environ.update(server.client_env | env)
    (folder / "train.py").write_text(TRAINER)

    def train(step):
        subprocess.run([sys.executable, "train.py", str(step)], cwd=folder, check=True)

    with server:
        train(0)
        Client().latest("stored", wait=120).set_alias("production")
    server.flags = ["--workers", "0"]
    with server:
        train(1)
        Client().jobs("stored")[-1].cancel()
        train(2)
    train(3)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fill(Path(scratch))
        with tarfile.open(Path(__file__).with_name(f"{sys.argv[1]}.tar.xz"), "x:xz") as archive:
            for name in ("data", "spool"):
                archive.add(Path(scratch, name), name, filter=anonymous)
