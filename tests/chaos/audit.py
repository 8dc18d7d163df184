"""What must hold after the faults. Each check yields a sentence for everything that is wrong."""

import hashlib
import io
import json
import os
import re
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import onnxruntime
import psutil
import psycopg
import safetensors.torch
import torch

from offramp.v1 import export_pb2 as pb
from tests.chaos.model import example, formats
from tests.chaos.witness import keepers
from tests.support.protocol import tensor_bytes

_FILES = {"onnx": "model.onnx", "torchscript": "model.pt"}
_POINTER = re.compile(r"runs/[^/]+/(latest|best|release-\d+|(pins|released)/\w+)\.json")
_IN_FLIGHT_SECONDS = 15
"""How long a write that began before a restore can go on, in a process that was frozen."""
# Pools of connections fill up as a run goes on. A leak of one for each job is far past this.
_SPARE_DESCRIPTORS = {"socket": 30, "other": 6}
# A chunk must have exactly as many pins as there are snapshots that name it and will expire.
_DUE_FOR_DELETION = """
    SELECT key FROM garbage UNION SELECT prefix FROM graphs UNION
    SELECT 'receipts/' || id || '/' FROM jobs WHERE due IS NOT NULL UNION
    SELECT key FROM chunks WHERE key IS NOT NULL AND pins = (
        SELECT count(*) FROM parts JOIN jobs ON jobs.id = parts.job_id
        WHERE jobs.due IS NOT NULL AND position(convert_to(sha256, 'UTF8') IN parts.record) > 0
    )
"""


def jobs(cluster, history, secured):
    """`secured` has the ids that were ever seen in a spool or on the server."""
    ids = {(job.spec.run, int(job.spec.name)): job.id for job in history}
    for (run, name), count in Counter((job.spec.run, job.spec.name) for job in history).items():
        if count > 1:
            yield f"Snapshot {name} of {run} became {count} jobs."
    # A restored database knows nothing of a job that came and was removed after the backup.
    forgotten = cluster.removed() if cluster.restores else set()
    for job_id in secured - set(ids.values()) - forgotten:
        yield f"Job {job_id} reached a spool or the server, and is gone."
    for trainer in cluster.trainers:
        for serial, job_id in trainer.submitted().items():
            life = trainer.life_at(serial)
            may_be_lost = (life.trainer_killed and life.uploader_killed) or job_id in forgotten
            if ids.get((trainer.run, serial)) != job_id and not may_be_lost:
                yield f"Snapshot {serial} of {trainer.run}, job {job_id}, never reached the server."
    for job in history:
        was_removed = job.error.code == "already_removed" and job.id in forgotten
        if job.state != pb.JOB_STATE_SUCCEEDED and not (was_removed or _is_orphan(job, forgotten)):
            yield f"Job {job.id} is {pb.JobState.Name(job.state)}: {job.error.message}"


def _is_orphan(job, forgotten):
    """Its witness went with a restore, and no export is left that says it had passed."""
    return job.error.code == "no_proof" and any(each in job.error.message for each in forgotten)


def inherited(cluster, api):
    for job_id, data in cluster.inherited.items():
        if (job := api.job(job_id)).state != pb.JOB_STATE_SUCCEEDED:
            yield f"Job {job_id} of the old release is {pb.JobState.Name(job.state)}."
        elif tensor_bytes(api.read(job_id)) != data:
            yield f"Job {job_id} of the old release has other weights."


def runs(cluster, api, history):
    """Each run is in its true order, and lists just the exports that it should keep."""
    history = [job for job in history if job.state != pb.JOB_STATE_FAILED]  # `jobs` judges those.
    for trainer in cluster.trainers:
        own = {int(job.spec.name): job for job in history if job.spec.run == trainer.run}
        for earlier, later in pairwise(own):
            if earlier > later:
                yield f"{trainer.run} lists snapshot {earlier} before {later}."
        if (latest := api.job(f"{trainer.run}@latest")).id != own[max(own)].id:
            yield f"{trainer.run}@latest is snapshot {latest.spec.name}, and not {max(own)}."
        listed = {serial for serial, job in own.items() if job.artifacts}
        due = {serial for serial, job in own.items() if job.id in cluster.protected}
        for number, life in {life.series: life for life in trainer.lives}.items():
            series = [serial for serial in own if trainer.life_at(serial).series == number]
            due |= keepers(series, life.policy)
        if due - listed:
            yield f"{trainer.run} has lost the exports {sorted(due - listed)}."
        # Reindexing applies no retention, so only a series that went on is sure to be trimmed.
        current = trainer.lives[-1].series
        if extra := [s for s in listed - due if trainer.life_at(s).series == current]:
            yield f"{trainer.run} still has the exports {sorted(extra)}."
    marked = {job.id for job in history if job.pinned or job.aliases}
    yield from (f"Job {each} lost its pin or its alias." for each in cluster.protected - marked)


def artifacts(cluster, api, job, model):
    """`model` is any `Net`, which is costly to make."""
    serial = int(job.spec.name)
    model.learn(int(job.spec.run.removeprefix("seat-")), serial)
    files = {each.name: api.read(job.id, each.name) for each in job.artifacts}
    faults = _compare(job, files, model, formats(serial, cluster.convert_every))
    return [f"Job {job.id}: {fault}." for fault in faults]


@torch.no_grad()
def _compare(job, files, model, wanted):
    if set(files) != {"manifest.json", "weights.safetensors", *map(_FILES.get, wanted)}:
        yield f"it has the files {sorted(files)}"
        return
    for each in job.artifacts:
        if hashlib.sha256(files[each.name]).hexdigest() != each.digest.sha256:
            yield f"{each.name} does not match its digest"
    if json.loads(files["manifest.json"])["step"] != job.spec.step:
        yield "its manifest names another step"
    stored = safetensors.torch.load(files["weights.safetensors"])
    true = model.state_dict() if wanted else model.trained()
    if stored.keys() != true.keys() or not all(stored[key].equal(true[key]) for key in true):
        yield "its weights are not those of its step"
    if not wanted:
        return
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
    stored = cluster.objects()
    with psycopg.connect(cluster.env["OFFRAMP_DATABASE_URL"]) as database:
        known = [key for (key,) in database.execute(_DUE_FOR_DELETION)]
    known += (job.location[job.location.index("runs/") :] for job in on_server if job.location)
    prefixes = tuple(known)
    for key, each in stored.items():
        if key == "offramp.json" or _POINTER.fullmatch(key) or key.startswith(prefixes):
            continue
        # A write that a restored database forgot is left alone, but not a complete export.
        written = each.last_modified.timestamp()
        is_forgotten = any(
            r.began <= written <= r.ended + _IN_FLIGHT_SECONDS for r in cluster.restores
        )
        if not is_forgotten or key.endswith("manifest.json"):
            yield f"Nothing will ever delete the object {key}."


def processes(expected=()):
    """This process adopts orphans, so every process that the run started is its descendant."""
    roots = [psutil.Process(each.pid) for each in expected]
    allowed = {each for root in roots for each in (root, *root.children(recursive=True))}
    for process in set(psutil.Process().children(recursive=True)) - allowed:
        with suppress(psutil.NoSuchProcess):
            # What forks the trainers lasts as long as this process does.
            is_ours = process.ppid() == os.getpid() and "multiprocessing" in str(process.cmdline())
            if process.status() != psutil.STATUS_ZOMBIE and not is_ours:
                yield f"Process {process.pid} is still running: {' '.join(process.cmdline())}"
