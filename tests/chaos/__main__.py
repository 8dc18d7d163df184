"""`python -m tests.chaos --jobs 200 --seed 1`. The seed fixes each lane's faults and their
durations. How the lanes interleave is up to the machine.

For a long run, convert few jobs and space the faults out: `--jobs 2000 --convert-every 100
--calm 4`. The other jobs hold weights alone, and are checked in the same way.
"""

import argparse
import math
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from random import Random

import grpc
import psutil
import urllib3
from minio.error import MinioException

from offramp.upload.spool import Spool
from offramp.upload.spool.record import Phase
from offramp.v1 import export_pb2 as pb
from offramp_service.sandbox import kernel
from tests.chaos import audit, faults
from tests.chaos.cluster import Cluster
from tests.chaos.model import Net
from tests.chaos.witness import Witness
from tests.support import eventually
from tests.support.protocol import FINAL, Api

_SETTLE_SECONDS = 100
_LONG_QUEUE = 15
_UNFINISHED = (pb.JOB_STATE_PENDING, pb.JOB_STATE_QUEUED, pb.JOB_STATE_RUNNING)


class Storm:
    """Deals out faults until enough jobs are secured and every kind of fault has struck."""

    def __init__(self, cluster, api, options):
        self._cluster, self._api = cluster, api
        self._jobs, self._seed, self._calm = options.jobs, options.seed, options.calm
        self._seconds = options.seconds
        self._model = Net()
        self.witness = Witness(cluster)
        self.verified = set()
        self.problems = []
        self._began = time.monotonic()
        self._stopping = self._is_queue_long = False
        self.secured = set()
        self.struck = Counter({fault.__name__: 0 for lane, _ in faults.LANES for fault in lane})

    def run(self):
        deadline = self._began + 400 + 4 * self._jobs
        with ThreadPoolExecutor(len(faults.LANES) + 2) as pool:
            tasks = [pool.submit(self._lane, *each) for each in enumerate(faults.LANES)]
            tasks.append(pool.submit(self._watch_server))
            tasks.append(pool.submit(self._watch_bucket))
            try:
                while time.monotonic() < deadline and any(self.shortfalls()):
                    if any(task.done() and task.exception() for task in tasks):
                        break
                    self._look_at_spools()
                    time.sleep(0.2)
            finally:
                self._stopping = True
        for task in tasks:
            task.result()

    def shortfalls(self):
        if self._wants_more_jobs():
            yield f"Only {len(self.secured)} snapshots were taken in the time allowed."
        yield from (f"{name} never struck." for name, count in self.struck.items() if not count)

    def _wants_more_jobs(self):
        return len(self.secured) < self._jobs and time.monotonic() < self._began + self._seconds

    def _lane(self, number, lane):
        kinds, calm = lane
        random = Random(f"{self._seed}/{number}")
        while self._wants_more_jobs() or not all(self.struck[k.__name__] for k in kinds):
            for fault in random.sample(kinds, len(kinds)):
                until = time.monotonic() + random.uniform(0, calm * self._calm)
                while time.monotonic() < until and not self._stopping:
                    time.sleep(0.1)
                if self._stopping:
                    return
                moment = time.monotonic() - self._began
                print(f"{moment:6.1f} s {len(self.secured):4} jobs  {fault.__name__}", flush=True)
                self.struck[fault.__name__] += bool(fault(self._cluster, Random(random.random())))

    def _look_at_spools(self):
        records = [record for spool in self._cluster.spools for record in Spool(spool).records()]
        self.secured.update(r.submission.job_id for r in records if r.phase is Phase.WAITING)
        slow = self._cluster.folder / "slow"
        if self._is_queue_long or sum(record.is_unsent for record in records) > _LONG_QUEUE:
            slow.touch()
        else:
            slow.unlink(missing_ok=True)

    def _watch_server(self):
        while not self._stopping:
            time.sleep(1)
            with suppress(grpc.RpcError):
                newest = trained(self._api.ListJobs(newest_first=True, include_removed=True).jobs)
                self.secured.update(job.id for job in newest)
                queued = self._api.ListJobs(states=[pb.JOB_STATE_QUEUED], page_size=_LONG_QUEUE)
                self._is_queue_long = bool(queued.next_page_token)
                for job in newest:
                    if job.state == pb.JOB_STATE_SUCCEEDED:
                        self.witness.saw(job)
                # Retention may soon remove these. The others are read at the end.
                for job in newest:
                    policy = job.spec.policy
                    if (policy.keep_last or policy.keep_best) and job.id not in self.verified:
                        self.verify(job)

    def _watch_bucket(self):
        while not self._stopping:
            time.sleep(2 + len(self.secured) / 300)
            with suppress(MinioException, urllib3.exceptions.HTTPError):
                self.witness.look()

    def verify(self, job):
        if job.state == pb.JOB_STATE_SUCCEEDED and not job.removed:
            self.problems += audit.artifacts(self._cluster, self._api, job, self._model)
            self.verified.add(job.id)


def trained(jobs):
    return [job for job in jobs if job.spec.run.startswith("seat-")]


def all_jobs(api, **fields):
    page = api.ListJobs(**fields)
    jobs = list(page.jobs)
    while page.next_page_token:
        page = api.ListJobs(page_token=page.next_page_token, **fields)
        jobs += page.jobs
    return jobs


def settled(check, seconds=_SETTLE_SECONDS):
    """What `check` still finds wrong once the cluster has had time to tidy up."""
    deadline = time.monotonic() + seconds
    while (problems := list(check())) and time.monotonic() < deadline:
        time.sleep(0.5)
    return problems


def flush(cluster):
    """Sends what killed trainers left in the spools, as an operator would."""
    for spool in cluster.spools:
        command = [sys.executable, "-m", "offramp", "flush"]
        env = cluster.client_env(spool)
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        if done.returncode:
            yield f"`offramp flush` failed: {done.stdout}{done.stderr}"


def run(folder, options):
    with ExitStack() as stack:
        cluster = Cluster(folder, stack, options.convert_every)
        api = stack.enter_context(closing(Api(cluster.apis[0])))
        eventually(lambda: all(job.state in FINAL for job in all_jobs(api) or [pb.Job()]), 300, 0.5)
        at_first = audit.count_descriptors(cluster)
        (folder / "go").touch()
        storm = Storm(cluster, api, options)
        storm.run()
        problems = list(storm.shortfalls())

        (folder / "rest").touch()
        (folder / "slow").unlink(missing_ok=True)
        for process in cluster.old:
            process.stop()
        problems += flush(cluster)

        def unfinished():
            if api.ListJobs(states=_UNFINISHED, page_size=1).jobs:
                yield "Some jobs never became final."
            if any(each.is_unsent for spool in cluster.spools for each in Spool(spool).records()):
                yield "Some snapshots never left their spool."

        problems += settled(unfinished, _SETTLE_SECONDS + 3 * options.jobs)
        problems += settled(lambda: audit.descriptors(at_first, audit.count_descriptors(cluster)))
        at_last = audit.count_descriptors(cluster)
        (folder / "leave").touch()
        exits = [trainer.process.wait(_SETTLE_SECONDS) for trainer in cluster.trainers]
        problems += settled(unfinished)

        on_server = trained(everything := all_jobs(api, include_removed=True))
        problems += audit.inherited(cluster, api)
        problems += audit.jobs(cluster, on_server, storm.secured)
        problems += audit.runs(cluster, api, on_server)
        for job in on_server:
            storm.witness.saw(job)
            storm.verify(job)
        for _ in range(2):
            storm.witness.look()
        problems += storm.problems + storm.witness.problems
        problems += settled(lambda: audit.files(cluster))
        problems += settled(lambda: audit.objects(cluster, everything))
        exits += [service.stop() for service in (*cluster.workers, *cluster.apis)]
        if any(exits):
            problems.append(f"The trainers, workers and API replicas ended with {exits}.")
        problems += settled(lambda: audit.processes([cluster.postgres, cluster.minio]))
        problems += audit.logs(cluster)

    summarise(cluster, storm, on_server, at_first, at_last)
    return problems


def summarise(cluster, storm, on_server, at_first, at_last):
    submitted = {job for trainer in cluster.trainers for job in trainer.submitted().values()}
    print(
        f"\n{len(on_server)} jobs,",
        f"{sum(job.state == pb.JOB_STATE_SUCCEEDED for job in on_server)} succeeded,",
        f"{sum(job.attempts > 1 for job in on_server)} after more than one attempt.",
        f"{sum(job.removed for job in on_server)} were removed by retention.",
        f"The files of {len(storm.verified)} were checked.",
    )
    absent = submitted - {job.id for job in on_server}
    forgotten = absent & cluster.removed()
    print(
        f"{len(absent - forgotten)} more snapshots never reached a spool, and {len(forgotten)}",
        "came and were removed by retention between a backup and its return.",
    )
    adopted, found = (
        sum(len(each.events(event)) for each in (*cluster.apis, *cluster.workers))
        for event in ("job adopted", "job found again")
    )
    print(f"After {len(cluster.restores)} restores, {adopted} exports were adopted", end=" ")
    print(f"and {found} jobs found again. {len(cluster.inherited)} jobs came from the old release.")
    print(f"{storm.struck.total()} faults:", dict(storm.struck))
    for (name, kind), count in sorted(at_last.items()):
        print(f"Descriptors of the {name} ({kind}): {at_first[name, kind]} at first, then {count}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--convert-every", type=int, default=3, help="Convert one job in so many.")
    parser.add_argument("--calm", type=float, default=1, help="Scales the pauses between faults.")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="Settle for fewer jobs then."
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    folder, began = Path(tempfile.mkdtemp(prefix="offramp-chaos-")), time.monotonic()
    print(f"Seed {options.seed}. The logs are in {folder}, and stay if something is wrong.")
    try:
        problems = run(folder, options)
    finally:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    print(*problems, f"{len(problems)} problems in {time.monotonic() - began:.0f} s.", sep="\n")
    if problems:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
