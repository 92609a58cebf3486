"""A real kube-apiserver on loopback. It has no kubelet, so it validates and stores objects."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.certificates import CertificateFiles
from tests.support.cluster import HOST, allocate_ports, wait_until

TOOLS = ("etcd", "helm", "kube-apiserver", "kubectl")


class KubernetesClient:
    def __init__(self, directory):
        self.config_path = directory / "kubeconfig"
        self._environment = os.environ | {"KUBECONFIG": str(self.config_path), "HOME": directory}

    def run(self, *args, input=None):
        """Run `helm` or `kubectl` against this server only."""
        options = {"env": self._environment, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(list(map(str, args)), input=input, **options)


@contextmanager
def run_api_server(directory):
    files, token = CertificateFiles(directory), secrets.token_hex(16)
    etcd_port, etcd_peer_port, port = allocate_ports(3)
    etcd_url, etcd_peer_url = f"http://{HOST}:{etcd_port}", f"http://{HOST}:{etcd_peer_port}"
    (directory / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    etcd_options = {
        "data-dir": directory / "etcd",
        "listen-client-urls": etcd_url,
        "advertise-client-urls": etcd_url,
        "listen-peer-urls": etcd_peer_url,
        "unsafe-no-fsync": "true",
    }
    server_options = {
        "etcd-servers": etcd_url,
        "bind-address": HOST,
        "advertise-address": HOST,
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": files.cert_path,
        "tls-private-key-file": files.key_path,
        "token-auth-file": directory / "tokens.csv",
        "service-account-key-file": files.key_path,
        "service-account-signing-key-file": files.key_path,
        "service-account-issuer": "test",
        "service-cluster-ip-range": "10.96.0.0/24",
    }
    client = KubernetesClient(directory)
    cluster = {"server": f"https://{HOST}:{port}", "certificate-authority": files.ca_path}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    client.config_path.write_text(json.dumps(config))
    with ExitStack() as stack:
        for program, options in (("etcd", etcd_options), ("kube-apiserver", server_options)):
            log = stack.enter_context((directory / f"{program}.log").open("w"))
            command = [program, *(f"--{name}={value}" for name, value in options.items())]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)

        def is_ready():
            assert process.poll() is None, (directory / "kube-apiserver.log").read_text()
            return client.run("kubectl", "get", "--raw", "/readyz").returncode == 0

        wait_until(is_ready, timeout=120, interval=1)
        yield client
