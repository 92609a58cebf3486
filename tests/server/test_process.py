"""The node as a process: signals, its log's destination, certificates and advice on faults."""

import errno
import os
import signal
import socket
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

import tidelog
from tests.support.cluster import HOST, Cluster, wait_until
from tidelog_node.cluster import frames
from tidelog_node.errors import StartError
from tidelog_node.server.process import get_advice
from tidelog_node.settings import TlsSettings
from tidelog_node.transport.framing import encode_whole_frame
from tidelog_node.transport.handshake import Handshake
from tidelog_node.transport.tls import check_grpc_certificate


@pytest.fixture
def unstarted_node(tmp_path):
    with Cluster(tmp_path / "cluster", size=1, start=False) as cluster:
        yield cluster.nodes[0]


def test_user_signals_are_logged_and_ignored(unstarted_node):
    node = unstarted_node
    node.start(wait=True)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        node.process.send_signal(number)
        wait_until(lambda: f"ignored a signal signal={number.name}" in node.read_log())  # noqa: B023
    assert node.connect_redis().xadd("s", {"f": "v"})
    assert node.stop() == 0


def fill_pipe(descriptor):
    os.set_blocking(descriptor, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(descriptor, bytes(4096))
    os.set_blocking(descriptor, True)


@pytest.mark.parametrize("fault", ["blocked pipe", "broken pipe", "full disk", "closed"])
def test_node_serves_and_stops_when_its_log_cannot_be_written(unstarted_node, tmp_path, fault):
    node, fifo = unstarted_node, tmp_path / "fifo"
    os.mkfifo(fifo)
    target = {"full disk": "/dev/full", "closed": "&-"}.get(fault, fifo)
    node.launcher = ["sh", "-c", f'exec "$@" >{target} 2>{target}', "sh"]
    with open(fifo, "r+b", buffering=0) as pipe:
        if fault == "blocked pipe":
            fill_pipe(pipe.fileno())
        node.start(wait=True)
        if fault == "broken pipe":
            pipe.close()
        node.process.send_signal(signal.SIGHUP)  # This logs a line.
        assert node.connect_redis().xadd("s", {"f": "v"})
        assert node.stop() == 0


def test_fault_in_peer_frame_stops_node(tmp_path):
    """CI runs this on the compiled build, which once ignored such faults."""
    with Cluster(tmp_path, size=2, env={"TIDELOG_PEER_SECRET": "secret"}) as cluster:
        node = cluster.nodes[0]
        with socket.create_connection((HOST, node.peer_port), timeout=30) as connection:
            handshake = Handshake("secret", True, 2)
            connection.sendall(handshake.opening)
            while not handshake.is_complete:
                data = connection.recv(4096)
                assert data
                connection.sendall(handshake.feed(data))
            connection.sendall(encode_whole_frame(bytes([frames.MESSAGE]) + b"\xc1"))
            assert node.wait_exit() == 1
        assert "stopped: unexpected fault: DecodeError" in node.read_log()


def write_certificate(path, key):
    name = x509.Name.from_rfc4514_string("CN=node")
    now = datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1)
    ).add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))]), False)
    algorithm = None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    pem = serialization.Encoding.PEM
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        + certificate.sign(key, algorithm).public_bytes(pem)
    )
    return path


def test_certificate_check_rejects_p521(tmp_path):
    path = write_certificate(tmp_path / "node.pem", ec.generate_private_key(ec.SECP521R1()))
    with pytest.raises(StartError, match=r"node\.pem.*secp521r1.*RSA.*P-256 or P-384"):
        check_grpc_certificate(TlsSettings(path, path))


def test_node_does_not_start_with_ed25519_certificate(unstarted_node, tmp_path):
    path = write_certificate(tmp_path / "node.pem", ed25519.Ed25519PrivateKey.generate())
    unstarted_node.options = ["--tls-cert", path, "--tls-key", path]
    unstarted_node.start()
    assert unstarted_node.wait_exit() == 1
    assert "gRPC does not support its Ed25519 key. Use an RSA key" in unstarted_node.read_log()
    assert not unstarted_node.data_directory.exists()


@pytest.mark.parametrize("algorithm", ["RSA", "P-384"])
def test_grpc_serves_accepted_certificate(unstarted_node, tmp_path, algorithm):
    node = unstarted_node
    is_rsa = algorithm == "RSA"
    key = (
        rsa.generate_private_key(65537, 2048) if is_rsa else ec.generate_private_key(ec.SECP384R1())
    )
    path = write_certificate(tmp_path / "node.pem", key)
    node.options = ["--tls-cert", path, "--tls-key", path]
    node.cluster.http_tls = ssl.create_default_context(cafile=path)
    node.start(wait=True)
    with tidelog.connect(node.grpc_address, tls=tidelog.Tls(path)) as client:
        assert client.stream("s").length() == 0


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.EIO, "I/O error"), "Check the disk"),
        (OSError(errno.EACCES, "denied", "/data/identity"), "Check the disk"),
        (OSError(errno.ENOMEM, "no memory", "/data/state"), "ulimit -v"),
        (OSError(errno.EMFILE, "too many", "/data/log-1"), "ulimit -n"),
    ],
)
def test_get_advice_names_cause(error, expected):
    assert expected in get_advice(error, Path("/data"))


def test_get_advice_does_not_report_disk_for_socket_error():
    assert get_advice(OSError(errno.ENETDOWN, "network is down"), Path("/data")) is None
