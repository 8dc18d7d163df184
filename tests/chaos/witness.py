"""Watches the bucket throughout a run, for an export that goes while it should be kept.

It judges by what the trainers did, and shares no code with the server's retention.
"""

import re
from collections import defaultdict

from tests.chaos import loss

_MANIFEST = re.compile(r"runs/seat-(\d+)/step-\d+_(\d+)_[^/]+/manifest\.json")


def keepers(serials, policy):
    """Which of one series' exports its policy keeps."""
    if not policy:
        return set(serials)
    last = sorted(serials)[-policy.get("keep_last", 1) :]
    best = sorted(serials, key=loss, reverse=policy.get("mode") == "max")
    return {*last, *best[: policy.get("keep_best", 0)]}


class Witness:
    def __init__(self, cluster):
        self._cluster = cluster
        self.exports = {}
        """By seat and serial, the id of each job that the server ever said was published."""
        self._excused = set()
        self._suspects = set()
        self.problems = []

    def saw(self, job):
        self.exports[int(job.spec.run.removeprefix("seat-")), int(job.spec.name)] = job.id

    def look(self):
        expected = self.exports.keys() - self._excused
        found = map(_MANIFEST.fullmatch, self._cluster.objects("runs/"))
        stored = {(int(match[1]), int(match[2])) for match in found if match}
        series = defaultdict(set)
        for seat, serial in stored:
            series[seat, self._life(seat, serial).series].add(serial)

        suspects = set()
        for seat, serial in expected - stored:
            life = self._life(seat, serial)
            is_kept = serial in keepers({serial, *series[seat, life.series]}, life.policy)
            job_id = self.exports[seat, serial]
            if is_kept or job_id in self._cluster.protected:
                # A listing is no snapshot: it can miss both an export and its replacement.
                if (seat, serial) not in self._suspects:
                    suspects.add((seat, serial))
                    continue
                self.problems.append(
                    f"Job {job_id}, {serial} of seat-{seat}, was deleted too soon."
                )
            self._excused.add((seat, serial))
        self._suspects = suspects

    def _life(self, seat, serial):
        return self._cluster.trainers[seat].life_at(serial)
