"""The Helm chart, installed into a real API server."""

import json
import os
import subprocess
from pathlib import Path

import psycopg
import pytest
import yaml

from offramp_service.app import commands
from offramp_service.backend import open_backend
from offramp_service.base.settings import ServeSettings, Settings, load
from offramp_service.db import records
from offramp_service.db.model import Job, Spec
from offramp_service.jobs import lifecycle
from offramp_service.jobs.pools import Pool
from tests.support import eventually, program
from tests.support.kubernetes import api_server

CHART = Path(__file__).parents[2] / "deploy" / "helm"
VALUES = {
    "image": "offramp:py311",
    "backendSecret": "backend",
    "storage": {"url": "s3://models/offramp", "credentials": "role"},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "a-role"}},
    "api": {"tokensSecret": "access", "tlsSecret": "tls"},
    "env": {"OFFRAMP_JOB_MEMORY_BYTES": 8_000_000_000, "OFFRAMP_WARM_START": False},
    "pools": {
        "default": {"replicas": 0},
        "py312": {
            "image": "offramp:py312",
            "slots": 2,
            "env": {"OFFRAMP_ALLOWED_PACKAGES": "transformers,lab-*"},
            "autoscaling": {"enabled": True},
        },
    },
}
# It stands in for KEDA's own definition, and checks no field.
ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
SCALED_OBJECTS = {
    "metadata": {"name": "scaledobjects.keda.sh"},
    "spec": {
        "group": "keda.sh",
        "scope": "Namespaced",
        "names": {"plural": "scaledobjects", "kind": "ScaledObject"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": ANYTHING}],
    },
}


def helm(*arguments, values=VALUES):
    command = [program("helm"), *arguments, "--values", "-"]
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    return subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, env=env
    )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as (client, config):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        client.post("/api/v1/namespaces", json={"metadata": {"name": "ml", "labels": labels}})
        client.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=SCALED_OBJECTS)
        eventually(lambda: client.get("/apis/keda.sh/v1alpha1/scaledobjects").status_code == 200)
        for verb in ("install", "upgrade"):
            done = helm(verb, "offramp", CHART, "--namespace", "ml", "--kubeconfig", config)
            assert done.returncode == 0, done.stderr
            assert "Warning" not in done.stderr
        yield client


def listed(cluster, group, kind):
    items = cluster.get(f"/{group}/namespaces/ml/{kind}").json()["items"]
    return {item["metadata"]["name"]: item for item in items}


def pods(cluster):
    deployments = listed(cluster, "apis/apps/v1", "deployments")
    assert set(deployments) == {"offramp-api", "offramp-worker-default", "offramp-worker-py312"}
    return {name: each["spec"]["template"]["spec"] for name, each in deployments.items()}


def test_the_restricted_profile_admits_every_pod(cluster):
    def create(name, spec):
        pod = {"metadata": {"name": name}, "spec": spec}
        return cluster.post("/api/v1/namespaces/ml/pods?dryRun=All", json=pod)

    for name, spec in pods(cluster).items():
        assert create(name, spec).status_code == 201
        assert "PodSecurity" in create(name, spec | {"securityContext": {}}).text


def test_offramp_takes_the_flags_and_variables_of_every_pod(cluster, tmp_path):
    (tmp_path / "mounted").touch()
    found = {}
    for name, spec in pods(cluster).items():
        (container,) = spec["containers"]
        command, *arguments = container["args"]
        flags = getattr(commands, command).make_context(command, arguments).params
        kind = ServeSettings if command == "serve" else Settings
        with pytest.MonkeyPatch.context() as patch:
            for variable in container["env"]:
                assert variable["name"].removeprefix("OFFRAMP_").lower() in kind.model_fields
                patch.setenv(variable["name"], variable.get("value", ""))
            mounts = tuple(each["mountPath"] for each in container["volumeMounts"])
            files = {k: tmp_path / "mounted" for k, v in flags.items() if str(v).startswith(mounts)}
            found[name] = load(kind, flags | files)

    worker = found["offramp-worker-py312"]
    assert (worker.workers, worker.job_memory_bytes) == (2, 8 * 10**9)
    assert worker.allowed_packages == ("transformers", "lab-*")
    assert (worker.pool, worker.job_threads) == ("py312", 2)
    assert found["offramp-worker-default"].job_memory_bytes == 8 * 10**9
    on_disk = 1.25 * worker.job_input_bytes + worker.job_output_bytes
    assert worker.workers * on_disk + worker.environments_bytes < 100 * 2**30
    resources = pods(cluster)["offramp-worker-py312"]["containers"][0]["resources"]
    assert int(resources["requests"]["ephemeral-storage"]) > 101 * 2**30
    assert not found["offramp-worker-default"].allowed_packages
    grace = pods(cluster)["offramp-worker-py312"]["terminationGracePeriodSeconds"]
    assert grace > worker.drain_seconds
    assert found["offramp-api"].tls_cert


def test_a_pool_has_its_own_image_and_scales_on_the_queue(cluster):
    ((name, scaler),) = listed(cluster, "apis/keda.sh/v1alpha1", "scaledobjects").items()
    target = scaler["spec"]["scaleTargetRef"]["name"]
    default = listed(cluster, "apis/apps/v1", "deployments")["offramp-worker-default"]

    assert pods(cluster)[target]["containers"][0]["image"] == "offramp:py312", name
    assert scaler["spec"]["triggers"][0]["metadata"]["targetQueryValue"] == "4"
    assert default["spec"]["replicas"] == 0
    account = listed(cluster, "api/v1", "serviceaccounts")["offramp"]
    assert account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"] == "a-role"


def rendered(kind, **changes):
    documents = yaml.safe_load_all(helm("template", CHART, values=VALUES | changes).stdout)
    return [each["spec"] for each in documents if each and each["kind"] == kind]


@pytest.mark.parametrize(
    ("resources", "threads", "gibibytes"),
    [
        ({}, "4", 12),
        ({"requests": {"cpu": "1500m", "memory": "4Gi"}}, "1", 2),
        ({"requests": None, "limits": {"cpu": 8, "memory": "64Gi"}}, "8", 48),
    ],
)
def test_a_job_gets_what_its_pod_is_sure_of(resources, threads, gibibytes):
    _, worker = rendered("Deployment", env={}, pools={}, workers={"resources": resources})
    variables = worker["template"]["spec"]["containers"][0]["env"]
    env = {each["name"]: each["value"] for each in variables}
    assert env["OFFRAMP_JOB_THREADS"] == threads
    assert int(env["OFFRAMP_JOB_MEMORY_BYTES"]) == gibibytes * 2**30


def test_each_autoscaler_counts_the_jobs_of_its_own_pool(postgres, tmp_path):
    scalers = rendered("ScaledObject", workers={"autoscaling": {"enabled": True}})
    (url,) = postgres.new_database().values()
    pool = Pool("3.12", (), {}, label="py312").name
    settings = Settings(data_dir=tmp_path, database_url=url)
    with open_backend(settings) as backend, backend.database.write() as tx:
        for number, queue in enumerate([pool, pool, None, None]):
            spec = Spec(f"run-{number}")
            job = Job(id=str(number), spec=spec, owner="", submit_micros=0, create_time=0)
            records.insert(tx, job)
            ticket = lifecycle.enqueue(tx, job, pool=queue).ticket
        lifecycle.claim(tx, ticket, "worker", pool)
    with psycopg.connect(url) as database:
        queries = (each["triggers"][0]["metadata"]["query"] for each in scalers)
        assert [database.execute(query).fetchone() for query in queries] == [(1,), (3,)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": ""}, "`image`"),
        ({"storage": {"url": "/data"}}, "s3://"),
        ({"workers": {"scratch": "100GB"}}, "not a quantity"),
        ({"api": {"tokensSecret": "access"}}, "api.tlsSecret"),
    ],
)
def test_values_that_cannot_work_are_named(change, cause):
    assert cause in helm("template", CHART, values=VALUES | change).stderr
