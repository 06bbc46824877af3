"""The manifests as kustomize renders them. No cluster takes part."""

import copy
import re
import shlex
import subprocess
from pathlib import Path

import kubernetes_validate
import pydantic
import pytest
import yaml

from fanline.app import load_consumers
from fanline.embedded.install import install
from fanline.processes.capacity import connections_of
from fanline.producers.app import app as post_service
from fanline.topology.layout import Layout
from tests.deploy.commands import PROCESSES, longest_batch_seconds, parse
from tests.support.held import hold

MANIFESTS = Path(__file__).parents[2] / "deploy/kubernetes"
OLDEST, NEWEST = "1.31", "1.37"


@pytest.fixture(scope="module")
def rendered():
    kustomize = install("kustomize", ["kustomize=5"]) / "bin/kustomize"
    documents = yaml.safe_load_all(subprocess.check_output([kustomize, "build", MANIFESTS]))
    by_kind = {}
    for document in documents:
        by_kind.setdefault(document["kind"], {})[document["metadata"]["name"]] = document
    return by_kind


def validate(resource, version=NEWEST):
    if resource["apiVersion"] == "keda.sh/v1alpha1":
        from cloudcoil.models.keda import v1alpha1  # Generated from KEDA's CRDs; slow to import.

        model = getattr(v1alpha1, resource["kind"])
        model.model_validate(resource, strict=True, extra="forbid", by_alias=True, by_name=False)
    else:
        kubernetes_validate.validate(resource, version, strict=True)


def pod_of(workload):
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_every_resource_fits_its_schema(rendered, version):
    for resources in rendered.values():
        for resource in resources.values():
            validate(resource, version)


CONTAINER = ("template", "spec", "containers", 0)


@pytest.mark.parametrize(
    ("kind", "place", "key", "value"),
    [
        ("Deployment", CONTAINER, "livenesProbe", {}),
        ("Deployment", (*CONTAINER, "env", 0), "value", 9464),
        ("Job", (), "backoffLimit", "6"),
        ("ScaledObject", (), "maxReplicas", 4),
        ("ScaledObject", (), "max_replica_count", 4),
        ("ScaledObject", ("triggers", 0, "metadata"), "value", 10000),
        ("TriggerAuthentication", ("secretTargetRef", 0), "parameter", None),
    ],
)
def test_the_schemas_refuse_a_mistake(rendered, kind, place, key, value):
    resource = copy.deepcopy(next(iter(rendered[kind].values())))
    part = resource["spec"]
    for step in place:
        part = part[step]
    part[key] = value
    with pytest.raises((kubernetes_validate.ValidationError, pydantic.ValidationError)) as refusal:
        validate(resource)
    assert key in str(refusal.value)


def test_the_job_migrates_and_then_declares(rendered):
    _, container = pod_of(rendered["Job"]["migrate"])
    steps = [shlex.split(step)[1:] for step in container["command"][-1].split("&&")]
    assert [parse(step)[0] for step in steps] == ["migrate", "topology declare"]


def test_every_process_is_deployed_and_probed_where_it_listens(rendered):
    (settings,) = rendered["ConfigMap"].values()
    assert rendered["Deployment"].keys() == PROCESSES.keys()
    for name, deployment in rendered["Deployment"].items():
        pod, container = pod_of(deployment)
        command, options = parse(container["args"])
        assert (command, options.get("name", name)) == (PROCESSES[name], name)
        environment = settings["data"] | {e["name"]: e["value"] for e in container.get("env", [])}
        host = options.get("host") or environment["FANLINE_METRICS_HOST"]
        port = options.get("port") or int(environment["FANLINE_METRICS_PORT"])
        assert host == "0.0.0.0"
        ports = {each["name"]: each["containerPort"] for each in container["ports"]}
        probes = [container[f"{k}Probe"]["httpGet"] for k in ("startup", "liveness", "readiness")]
        assert [probe["path"] for probe in probes] == ["/healthz", "/healthz", "/readyz"]
        assert {ports[probe["port"]] for probe in probes} == {port}
        assert pod["terminationGracePeriodSeconds"] > longest_batch_seconds()


def test_every_pod_is_restricted_and_has_the_settings(rendered):
    assert "Secret" not in rendered
    for workload in [*rendered["Deployment"].values(), *rendered["Job"].values()]:
        pod, container = pod_of(workload)
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        assert container["envFrom"][0]["configMapRef"]["name"] in rendered["ConfigMap"]
        assert container["envFrom"][1] == {"secretRef": {"name": "fanline"}}


def test_the_service_reaches_serve_alone(rendered):
    selector = rendered["Service"]["serve"]["spec"]["selector"].items()
    pods = {name: d["spec"]["template"]["metadata"] for name, d in rendered["Deployment"].items()}
    assert [name for name, pod in pods.items() if selector <= pod["labels"].items()] == ["serve"]


def test_each_consumer_scales_on_its_two_lanes_and_no_other_queue(rendered):
    layout = Layout("")
    queues = [q.name for name in post_service.consumers for q in layout.of(name, [1000]).queues] + [
        layout.dead
    ]
    for name in post_service.consumers:
        scaling = rendered["ScaledObject"][name]["spec"]
        trigger, _ = scaling["triggers"]
        counted = {queue for queue in queues if re.search(trigger["metadata"]["queueName"], queue)}
        assert counted == {layout.lane(name, vip=True), layout.lane(name, vip=False)}
        assert trigger["authenticationRef"]["name"] in rendered["TriggerAuthentication"]
        assert scaling["scaleTargetRef"] == {"name": name}
        assert "replicas" not in rendered["Deployment"][name]["spec"]


async def test_each_consumer_scales_on_its_own_held_events(rendered, db):
    for count, name in enumerate(post_service.consumers, 1):
        await hold(db, name, count)
    for count, name in enumerate(post_service.consumers, 1):
        _, trigger = rendered["ScaledObject"][name]["spec"]["triggers"]
        assert await (await db.execute(trigger["metadata"]["query"])).fetchall() == [(count,)]
        assert trigger["authenticationRef"]["name"] in rendered["TriggerAuthentication"]


def test_the_workers_at_their_caps_keep_to_the_connections_that_the_manual_gives_them(rendered):
    connections = sum(
        rendered["ScaledObject"][name]["spec"]["maxReplicaCount"] * connections_of(consumer)
        for name, consumer in load_consumers(post_service.consumers).items()
    )
    assert connections <= 140
