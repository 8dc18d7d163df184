"""What must hold after the faults. Each check yields a sentence for everything that is wrong."""

import hashlib
import io
import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import onnxruntime
import psutil
import psycopg
import safetensors.torch
import torch

from offramp.v1 import export_pb2 as pb
from tests.chaos.model import Net, example

# Pools of connections fill up as a run goes on. A leak of one for each job is far past this.
_SPARE_DESCRIPTORS = {"socket": 30, "other": 6}
# A chunk must have exactly as many pins as there are snapshots that name it and will expire.
_DUE_FOR_DELETION = """
    SELECT key FROM garbage UNION SELECT prefix FROM graphs UNION
    SELECT key FROM chunks WHERE key IS NOT NULL AND pins = (
        SELECT count(*) FROM parts JOIN jobs ON jobs.id = parts.job_id
        WHERE jobs.due IS NOT NULL AND position(convert_to(sha256, 'UTF8') IN parts.record) > 0
    )
"""


def jobs(cluster, on_server, secured):
    """`secured` has the ids that were ever seen in a spool or on the server."""
    ids = {(job.spec.run, job.spec.step): job.id for job in on_server}
    for (run, step), count in Counter((job.spec.run, job.spec.step) for job in on_server).items():
        if count > 1:
            yield f"Step {step} of {run} became {count} jobs."
    for job_id in secured - set(ids.values()):
        yield f"Job {job_id} reached a spool or the server, and is gone."
    for trainer in cluster.trainers:
        for step, job_id in trainer.submitted().items():
            life = trainer.life_at(step)
            may_have_died_in_memory = life.trainer_killed and life.uploader_killed
            if ids.get((trainer.run, step)) != job_id and not may_have_died_in_memory:
                yield f"Step {step} of {trainer.run}, job {job_id}, never reached the server."
    for job in on_server:
        if job.state != pb.JOB_STATE_SUCCEEDED:
            yield f"Job {job.id} is {pb.JobState.Name(job.state)}: {job.error.message}"


def artifacts(api, on_server):
    model = Net()
    for job in on_server:
        if job.state == pb.JOB_STATE_SUCCEEDED:
            model.learn(int(job.spec.run.removeprefix("seat-")), job.spec.step)
            files = {each.name: api.read(job.id, each.name) for each in job.artifacts}
            yield from (f"Job {job.id}: {fault}." for fault in _compare(job, files, model))


@torch.no_grad()
def _compare(job, files, model):
    names = {"manifest.json", "weights.safetensors", "model.onnx"}
    if set(files) != (names if job.spec.step % 4 else names | {"model.pt"}):
        yield f"it has the files {sorted(files)}"
        return
    for each in job.artifacts:
        if hashlib.sha256(files[each.name]).hexdigest() != each.digest.sha256:
            yield f"{each.name} does not match its digest"
    if json.loads(files["manifest.json"])["step"] != job.spec.step:
        yield "its manifest names another step"
    stored, true = safetensors.torch.load(files["weights.safetensors"]), model.state_dict()
    if stored.keys() != true.keys() or not all(stored[key].equal(true[key]) for key in true):
        yield "its weights are not those of its step"
    session = onnxruntime.InferenceSession(files["model.onnx"])
    outputs = {"model.onnx": torch.from_numpy(session.run(None, {"x": example().numpy()})[0])}
    if "model.pt" in files:
        outputs["model.pt"] = torch.jit.load(io.BytesIO(files["model.pt"]))(example())
    for name, output in outputs.items():
        if not torch.allclose(output, model(example()), atol=1e-4):
            yield f"{name} does not compute what its step did"


def logs(cluster):
    for process in cluster.processes:
        if "Traceback" in process.log:
            yield f"{process.folder.name} logged a traceback."
        if cluster.token in process.log:
            yield f"{process.folder.name} logged the token."


def count_descriptors(cluster):
    """Of the processes that last the whole run."""
    worker = psutil.Process(cluster.workers[0].pid)
    lasting = {
        "API": cluster.apis[0],
        "worker": worker,
        "fork server": worker.children()[0],
        "trainer": cluster.trainers[0],
        "uploader": cluster.trainers[0].uploader(),
    }
    counts = Counter()
    for name, process in lasting.items():
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            counts[name, "socket" if link.is_socket() else "other"] += 1
    return counts


def descriptors(before, after):
    for (name, kind), count in after.items():
        if count > before[name, kind] + _SPARE_DESCRIPTORS[kind]:
            yield f"The {name} went from {before[name, kind]} to {count} {kind} descriptors."


def files(cluster):
    left = [*cluster.temporary.iterdir()]
    for service in (*cluster.apis, *cluster.workers):
        left += service.data_dir.glob("work/*/*")
    for spool in cluster.spools:
        left += spool.glob("*/live/*")
    yield from (f"{path} was left behind." for path in left)


def objects(cluster, on_server):
    """An object is part of an export, or the database lists it and will delete it in time."""
    bucket, _, prefix = cluster.env["OFFRAMP_STORAGE_URL"].removeprefix("s3://").partition("/")
    stored = cluster.minio.client().list_objects(bucket_name=bucket, recursive=True)
    keys = [each.object_name.removeprefix(f"{prefix}/") for each in stored]
    with psycopg.connect(cluster.env["OFFRAMP_DATABASE_URL"]) as database:
        known = [key for (key,) in database.execute(_DUE_FOR_DELETION)]
    known += (job.location.partition(f"/{prefix}/")[2] for job in on_server if job.location)
    for key in keys:
        is_fixture = re.fullmatch(r"offramp\.json|runs/[^/]+/latest\.json", key)
        if not is_fixture and not key.startswith(tuple(known)):
            yield f"Nothing will ever delete the object {key}."


def processes(expected=()):
    """This process adopts orphans, so every process that the run started is its descendant."""
    roots = [psutil.Process(each.pid) for each in expected]
    allowed = {each for root in roots for each in (root, *root.children(recursive=True))}
    for process in set(psutil.Process().children(recursive=True)) - allowed:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                yield f"Process {process.pid} is still running: {' '.join(process.cmdline())}"
