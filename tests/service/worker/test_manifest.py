import json

from offramp_service.db.model import Job, Result, Spec
from offramp_service.worker import manifest


def test_a_job_s_process_can_add_to_the_manifest_but_not_change_it():
    job = Job(id="job", spec=Spec("run"), owner="", submit_micros=0, create_time=0)
    honest = json.loads(manifest.encode(job, Result(), {}, {}))
    forged = dict.fromkeys(honest, "forged") | {"inputs": []}
    assert json.loads(manifest.encode(job, Result(), {}, forged)) == honest | {"inputs": []}
