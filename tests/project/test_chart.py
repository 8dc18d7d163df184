"""The Helm chart, installed into a real API server."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from offramp_service.app import commands
from offramp_service.base.settings import ServeSettings, Settings, load
from tests.support import program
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
    assert not found["offramp-worker-default"].allowed_packages
    grace = pods(cluster)["offramp-worker-py312"]["terminationGracePeriodSeconds"]
    assert grace > worker.drain_seconds
    assert found["offramp-api"].tls_cert


def test_a_pool_has_its_own_image_and_scales_on_the_queue(cluster):
    ((name, scaler),) = listed(cluster, "apis/autoscaling/v2", "horizontalpodautoscalers").items()
    target = scaler["spec"]["scaleTargetRef"]["name"]
    default = listed(cluster, "apis/apps/v1", "deployments")["offramp-worker-default"]

    assert pods(cluster)[target]["containers"][0]["image"] == "offramp:py312", name
    assert scaler["spec"]["metrics"][0]["external"]["target"]["averageValue"] == "4"
    assert default["spec"]["replicas"] == 0
    account = listed(cluster, "api/v1", "serviceaccounts")["offramp"]
    assert account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"] == "a-role"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": ""}, "`image`"),
        ({"storage": {"url": "/data"}}, "s3://"),
        ({"api": {"tokensSecret": "access"}}, "api.tlsSecret"),
    ],
)
def test_values_that_cannot_work_are_named(change, cause):
    assert cause in helm("template", CHART, values=VALUES | change).stderr
