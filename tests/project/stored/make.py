"""Records a release: `python -m tests.project.stored.make KIND NAME`, in a checkout of it.

KIND is `single` (SQLite and a folder), `cluster` (PostgreSQL and S3), `pickles` or `surface`.
What earlier releases recorded stays as it is, for good.
"""

import os
import pickle
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import offramp
from offramp import Client
from tests.project.stored.surface import surface
from tests.support import Minio, Postgres, Server, program

HERE = Path(__file__).parent
BUCKET = "stored"
# The test replaces these in the pickles, which are text.
ADDRESS, TOKEN, SPOOL = "server.invalid:1", "THE-TOKEN", "/THE-SPOOL"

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


def fill(folder, settings=None):
    """Step 0 has succeeded, 1 is cancelled, 2 is queued, and 3 waits in the spool."""
    server = Server(folder, env=settings)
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


def single(folder, name):
    fill(folder)
    archive(folder, name, "data", "spool")


def cluster(folder, name):
    with Minio(folder / "minio") as minio, Postgres() as postgres:
        settings = minio.new_bucket() | postgres.new_database()
        fill(folder, settings | {"OFFRAMP_STORAGE_URL": f"s3://{BUCKET}/exports"})
        store = minio.client()
        for item in store.list_objects(bucket_name=BUCKET, recursive=True):
            target = str(folder / "bucket" / item.object_name)
            store.fget_object(bucket_name=BUCKET, object_name=item.object_name, file_path=target)
        pg_dump = Path(program("postgres")).resolve().with_name("pg_dump")
        command = [pg_dump, "--inserts", "--no-owner", settings["OFFRAMP_DATABASE_URL"]]
        dump = subprocess.check_output(command, text=True)
    # Without psql's own commands and the session's settings, any version of PostgreSQL loads it.
    (folder / "database.sql").write_text(re.sub(r"(?m)^(\\|SET ).*\n", "", dump))
    archive(folder, name, "database.sql", "bucket", "spool")


def archive(folder, name, *members):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(HERE / f"{name}.tar.xz", "x:xz") as file:
        for member in members:
            file.add(folder / member, member, filter=anonymous)


def pickles(folder, name):
    from offramp.lightning import CheckpointIO, ExportCallback

    where = {"token": TOKEN, "spool_dir": SPOOL}
    exporter = offramp.Exporter(ADDRESS, run="pickled", monitor="loss", keep_best=2, **where)
    exporter.best_score = 0.5
    skipped = offramp.Exporter(ADDRESS, run="pickled", rank=1, **where).submit(None)
    objects = {
        "exporter": exporter,
        "client": Client(ADDRESS, **where),
        "job": skipped,
        "error": offramp.ExportFailed(skipped.status()),
        "report": offramp.CheckReport(skipped.status()),
        "restored": offramp.Restored({}, 7),
        "axis": offramp.Axis("batch", max=8),
        "architectures": [offramp.Factory("a.b:c", {"n": 1}), offramp.Transformers("Bert", {})],
        "callback": ExportCallback(ADDRESS, run="pickled-callback", formats=["onnx"], **where),
        "plugin": CheckpointIO(ADDRESS, run="pickled", **where),
    }
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(objects, protocol=0))


def public_surface(folder, name):
    (HERE / f"{name}.surface").write_text("".join(f"{line}\n" for line in sorted(surface())))


if __name__ == "__main__":
    kinds = {"single": single, "cluster": cluster, "pickles": pickles, "surface": public_surface}
    with tempfile.TemporaryDirectory() as scratch:
        kinds[sys.argv[1]](Path(scratch), sys.argv[2])
