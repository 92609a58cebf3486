"""The Helm chart: accepted by a real kube-apiserver, and its containers run as processes."""

import json
import random
import re
import shutil
import ssl
import subprocess
from base64 import b64decode, b64encode
from contextlib import ExitStack
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import pytest
import redis
import trustme
import yaml

from tests.deploy.kubernetes import TOOLS, run_api_server
from tests.deploy.test_monitoring import list_used_metrics
from tests.support.cluster import (
    HOST,
    PYTHON,
    TIDELOG_COMMAND,
    allocate_ports,
    build_environment,
    wait_until,
)
from tests.support.load import assert_failure, assert_success

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/tidelog"
IMAGE_VARIABLES = dict(re.findall(r"(TIDELOG_\w+)=(\S+:\d+)", (ROOT / "Dockerfile").read_text()))
FULL_VALUES = {
    "image": {"repository": "example.com/tidelog"},
    "shards": 2,
    "tls": {"existingSecret": "tls", "clientCertificates": True},
    "archive": {"url": "s3://bucket/prefix", "retention": "3d", "existingSecret": "s3"},
    "options": {"checkpoint-bytes": 16_000_000, "log-format": "json"},
    "antiAffinity": "preferred",
}

pytestmark = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {TOOLS}")


def render_chart(values):
    command = ["helm", "template", "db", CHART, "--kube-version", "1.32", "--values", "-"]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    return assert_success(result)


def test_api_server_accepts_installation_and_upgrades(tmp_path):
    with run_api_server(tmp_path) as kubernetes:

        def upgrade_release(*settings):
            options = [f"--set={item}" for item in ("image.repository=example", *settings)]
            return kubernetes.run("helm", "upgrade", "-i", "--no-hooks", "db", CHART, *options)

        def read_secrets():
            return assert_success(
                kubernetes.run("kubectl", "get", "secret/db", "-o=jsonpath={.data}")
            )

        # Unlike Helm, this includes the job. A violation of the pod security standard is a warning.
        policy = "pod-security.kubernetes.io/warn=restricted"
        assert_success(kubernetes.run("kubectl", "label", "namespace", "default", policy))
        apply_command = "kubectl apply -f - --dry-run=server --validate=strict --warnings-as-errors"
        assert_success(kubernetes.run(*apply_command.split(), input=render_chart(FULL_VALUES)))

        assert_success(upgrade_release())
        secrets = read_secrets()
        assert_success(upgrade_release("shards=3"))
        assert read_secrets() == secrets
        assert "tidelog shards remove" in assert_failure(upgrade_release("shards=2"))
        assert "tidelog members" in assert_failure(upgrade_release("shards=3", "replicas=5"))
        assert_success(upgrade_release("shards=2", "confirmResize=true"))
        names = assert_success(kubernetes.run("kubectl", "get", "statefulsets", "-o=name"))
        assert names.split() == ["statefulset.apps/db-1", "statefulset.apps/db-2"]


class PodRunner:
    """Stands in for the kubelet and for DNS: each pod gets a loopback address of its own."""

    def __init__(self, directory, extra_variables):
        self._directory = directory
        self._extra_variables = extra_variables
        self._network = "127.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 2))

    def get_host(self, pod_name):
        return f"{self._network}.{''.join(re.findall('[0-9]', pod_name)) or 200}"

    def build_environment(self, container, pod_name):
        fields = {"metadata.name": pod_name, "metadata.labels": pod_name[-1]}
        variables = dict(IMAGE_VARIABLES)
        for item in container["env"]:
            if "valueFrom" in item:
                item["value"] = fields[item["valueFrom"]["fieldRef"]["fieldPath"].split("[")[0]]
            variables[item["name"]] = re.sub(
                r"\$\((\w+)\)", lambda m: variables[m[1]], item["value"]
            )
        mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
        for name, value in variables.items():
            if value.startswith("/"):
                assert str(Path(value).parent) in mounts, f"{name} is in no volume"
                value = f"{self._directory}{value}".replace("/data/", f"/data/{pod_name}/")
            value = re.sub(
                r"(db-\d-\d)\.db-nodes\.default\.svc", lambda m: self.get_host(m[1]), value
            )
            variables[name] = value.replace("0.0.0.0", self.get_host(pod_name))
        return build_environment(variables | self._extra_variables)


def test_rendered_containers_form_a_sharded_cluster(tmp_path):
    # Nothing listens there, and an absent store must not stop a node.
    archive = FULL_VALUES["archive"] | {"endpoint": f"http://{HOST}:{allocate_ports(1)[0]}"}
    objects = list(
        yaml.safe_load_all(render_chart(FULL_VALUES | {"archive": archive, "replicas": 2}))
    )
    runner = PodRunner(tmp_path, {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"})
    containers = {
        f"{item['metadata']['name']}-{index}": item["spec"]["template"]["spec"]["containers"][0]
        for item in objects
        if item["kind"] == "StatefulSet"
        for index in range(1, item["spec"]["replicas"] + 1)
    }
    [job] = [item for item in objects if item["kind"] == "Job"]
    [secret] = [item for item in objects if item["kind"] == "Secret"]
    authority = trustme.CA()
    certificate = authority.issue_cert(*map(runner.get_host, containers))
    files = {f"secrets/{name}": b64decode(value) for name, value in secret["data"].items()} | {
        "tls/ca.crt": authority.cert_pem.bytes(),
        "tls/tls.crt": certificate.cert_chain_pems[0].bytes(),
        "tls/tls.key": certificate.private_key_pem.bytes(),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)

    def run_in_pod(container, pod_name, *command):
        environment = runner.build_environment(container, pod_name)
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    with ExitStack() as stack:
        for pod_name, container in containers.items():
            command = [*TIDELOG_COMMAND, *container["args"]]
            environment = runner.build_environment(container, pod_name)
            process = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(process.kill)
        [job_container] = job["spec"]["template"]["spec"]["containers"]
        job_command = (*TIDELOG_COMMAND, *job_container["args"])
        # Kubernetes restarts the job, which fails until a node listens.
        assert job["spec"]["template"]["spec"]["restartPolicy"] == "OnFailure"
        wait_until(lambda: run_in_pod(job_container, "job", *job_command).returncode == 0, 120)
        pod = (containers["db-2-1"], "db-2-1")
        assert_success(run_in_pod(*pod, *TIDELOG_COMMAND, "shards", "rebalance"))
        probe_args = pod[0]["readinessProbe"]["exec"]["command"][1:]
        wait_until(lambda: run_in_pod(*pod, PYTHON, *probe_args).returncode == 0)
        password = assert_success(run_in_pod(*pod, *TIDELOG_COMMAND, "password")).strip()

        host, tls = runner.get_host("db-2-1"), tmp_path / "tls"
        with redis.RedisCluster(
            host,
            password=password,
            ssl=True,
            ssl_ca_certs=tls / "ca.crt",
            ssl_certfile=tls / "tls.crt",
            ssl_keyfile=tls / "tls.key",
        ) as client:
            assert len(client.get_primaries()) == 2
            for key in "ab":
                client.xgroup_create(key, "g", mkstream=True)

        context = ssl.create_default_context(cafile=tls / "ca.crt")
        context.load_cert_chain(tls / "tls.crt", tls / "tls.key")
        login = b64encode(f"default:{password}".encode()).decode()
        request = Request(
            f"https://{host}:8379/metrics", headers={"Authorization": f"Basic {login}"}
        )
        with build_opener(ProxyHandler({}), HTTPSHandler(context=context)).open(
            request
        ) as response:
            metric_names = set(re.findall(r"\w+", response.read().decode()))
        assert list_used_metrics() - metric_names == set()
