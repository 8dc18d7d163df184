from datetime import UTC, datetime

from offramp_export.manifest import Failure, File, Manifest, Port
from offramp_service.db.model import Job, Result, Spec
from offramp_service.jobs.manifests import describe


def test_a_job_s_process_can_add_to_the_manifest_but_not_change_it():
    job = Job(id="job", spec=Spec("run"), owner="", submit_micros=0, create_time=0)
    found = {"inputs": [Port("x", "int64", [1])]}
    forged = dict.fromkeys(("job_id", "run", "name", "series"), "forged")
    forged |= dict.fromkeys(("metrics", "policy", "launch", "timings"), {"forged": 1})  # noqa: RUF024
    forged |= dict.fromkeys(("submit_time", "order_time"), datetime.now(UTC))
    forged |= {"step": 1, "pushed": True, "graph_reused": True, "proof": "trainer"}
    forged |= {"diverged": True}
    forged |= {"error": Failure("a", "b"), "files": {"a": File("b", 1)}, "warnings": ("a",)}
    forged |= {"trainer_versions": {"a": "b"}}
    fields = Manifest.__struct_fields__
    assert set(forged) == set(fields[1 : fields.index("versions")])

    honest = describe(job, Result(), {}, Manifest(**found))
    assert describe(job, Result(), {}, Manifest(**found, **forged)) == honest
    assert honest.inputs == found["inputs"]
