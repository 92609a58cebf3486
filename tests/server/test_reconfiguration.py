"""The procedures of docs/reconfiguration.md, on real processes and under load."""

import signal
from datetime import UTC, datetime
from pathlib import Path

import pytest
import redis

from tests.support.certificates import CertificateFiles
from tests.support.cluster import Cluster, wait_until
from tests.support.load import BackgroundProducer, assert_success
from tests.support.peer_handshake import connect_as_peer, is_accepted

RELOADED = "reloaded the configuration"


def write_config(node, *lines):
    path = node.cluster.path / f"node{node.id}.toml"
    path.write_text("\n".join([f'peer-secret-file = "secret{node.id}"', *lines]))
    node.options = ["--config", path]


def write_secrets(node, *secrets):
    (node.cluster.path / f"secret{node.id}").write_text("\n".join(secrets))


def reload_node(node, expected_message=RELOADED):
    count = node.read_log().count(expected_message)
    node.process.send_signal(signal.SIGHUP)
    wait_until(lambda: node.read_log().count(expected_message) > count)


def build_tls_lines(files):
    paths = {"ca": files.ca_path, "cert": files.cert_path, "key": files.key_path}
    return [f'tls-{name} = "{path}"' for name, path in paths.items()]


@pytest.fixture
def create_cluster(tmp_path):
    def create_cluster(size):
        cluster = Cluster(tmp_path / "cluster", size, start=False)
        for node in cluster.nodes:
            write_config(node)
            write_secrets(node, "old")
        return cluster

    return create_cluster


def test_peer_secret_is_rotated_without_an_error(create_cluster):
    with create_cluster(3) as cluster:
        cluster.start()
        first, *_, last = cluster.nodes
        with BackgroundProducer(first, "s") as producer:
            for secrets in (["old", "new"], ["new", "old"], ["new"]):
                for node in cluster.nodes:
                    write_secrets(node, *secrets)
                    reload_node(node)
                    producer.wait_for_progress()
                    if node is first:  # Its links are opened again between two different steps.
                        last.kill()
                        last.start(wait=True)
        producer.assert_stored_on(*cluster.nodes)
        assert is_accepted(first, "new") and not is_accepted(first, "old")
        assert "in one step" not in first.read_log()


def test_tls_is_turned_on_without_an_error(create_cluster, tmp_path):
    files = CertificateFiles(tmp_path)
    with create_cluster(3) as cluster:
        cluster.start()
        with BackgroundProducer(cluster.nodes[0], "plaintext") as plaintext_producer:
            for node in cluster.nodes:
                write_config(node, *build_tls_lines(files), "tls-optional = true")
                reload_node(node)
                if node is cluster.nodes[1]:  # It has a peer with TLS, and one without.
                    node.stop()
                    node.start(wait=True)
                plaintext_producer.wait_for_progress()
        assert_success(cluster.run_cli("status"))
        assert_success(cluster.run_cli("status", "--tls-ca", files.ca_path))
        plaintext_client = cluster.nodes[0].connect_redis(single_connection_client=True)
        assert plaintext_client.ping()

        cluster.client_options |= {"ssl": True, "ssl_ca_certs": files.ca_path}
        with BackgroundProducer(cluster.nodes[0], "tls") as producer:
            for node in cluster.nodes:
                write_config(node, *build_tls_lines(files))
                reload_node(node)
                producer.wait_for_progress()
        for finished_producer in (plaintext_producer, producer):
            finished_producer.assert_stored_on(*cluster.nodes)
        for _ in range(2):  # The open connection, and then a new one.
            with pytest.raises(redis.ConnectionError):
                plaintext_client.ping()


def test_node_that_skips_a_step_logs_how_to_rejoin(create_cluster, tmp_path):
    tls_lines = build_tls_lines(CertificateFiles(tmp_path))
    with create_cluster(2) as cluster:
        cluster.start()
        peer, node = cluster.nodes

        write_secrets(node, "new")
        reload_node(node, "write the old secret and then the new one")
        wait_until(lambda: "put both secrets" in peer.read_log())
        write_secrets(node, "old", "new")
        write_config(node, *tls_lines)
        reload_node(node, "set tls-optional = true")
        wait_until(lambda: "it has no TLS; set --tls-optional here" in node.read_log())
        wait_until(lambda: "it uses TLS, and this node does not" in peer.read_log())

        write_config(node, *tls_lines, "tls-optional = true")
        reload_node(node)
        wait_until(lambda: "Healthy" in cluster.run_cli("status").stdout)


def test_password_certificate_and_log_level_are_reloaded(create_cluster, tmp_path):
    old_files = CertificateFiles(tmp_path)
    lines = [*build_tls_lines(old_files), 'password-file = "password"']
    with create_cluster(1) as cluster:
        [node] = cluster.nodes
        password_path = cluster.path / "password"
        password_path.write_text("one")
        write_config(node, *lines, 'log-level = "warning"')
        cluster.http_tls = old_files.create_client_context()
        cluster.client_options = {"ssl": True, "ssl_ca_certs": old_files.ca_path}
        cluster.start()
        open_client = node.connect_redis(password="one", single_connection_client=True)
        assert open_client.ping()

        password_path.write_text("two")
        for invalid_lines in ([*lines, "log-level = 'loud'"], lines[:-1], lines[-1:]):
            write_config(node, *invalid_lines)
            reload_node(node, "the configuration was not reloaded")
        assert node.connect_redis(password="one").ping()
        assert " info " not in node.read_log()

        old_authority = Path(old_files.ca_path).read_text()
        CertificateFiles(tmp_path)
        write_config(node, *lines, "max-clients = 5")
        reload_node(node)
        node.wait_for_log("these changes need a restart settings=max_clients")
        assert open_client.ping() and node.connect_redis(password="two").ping()
        with pytest.raises(redis.AuthenticationError):
            node.connect_redis(password="one").ping()
        with pytest.raises(redis.ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
            node.connect_redis(ssl_ca_certs=None, ssl_ca_data=old_authority).ping()
        assert f"info    node 1: {RELOADED}" in node.read_log()
        assert node.stop() == 0
        assert "stopping" in node.read_log()


def test_faulty_reloads_are_rejected_and_idle_connection_gets_new_secret(create_cluster, tmp_path):
    lines = [*build_tls_lines(CertificateFiles(tmp_path)), "tls-optional = true"]
    with create_cluster(1) as cluster:
        [node] = cluster.nodes
        write_config(node, *lines)
        cluster.start()
        idle_connection = connect_as_peer(node)
        assert is_accepted(node, "old")

        write_config(node, *lines, "max-clients = " + "[" * 5000)
        reload_node(node, "not reloaded: RecursionError")
        write_config(node, *lines)
        CertificateFiles(tmp_path, not_after=datetime(2020, 1, 1, tzinfo=UTC))
        reload_node(node, "not reloaded: the TLS certificate expired")

        CertificateFiles(tmp_path)
        write_secrets(node, "new")
        reload_node(node)
        assert not is_accepted(node, "old", connection=idle_connection)


def test_reload_keeps_local_peer_secret_whose_file_is_missing(tmp_path):
    with Cluster(tmp_path / "cluster", size=1, env={"XDG_CONFIG_HOME": tmp_path}) as cluster:
        [node] = cluster.nodes
        secret_path = tmp_path / "tidelog/peer-secret"
        secret = secret_path.read_text().strip()
        secret_path.unlink()
        reload_node(node)
        assert is_accepted(node, secret)


def test_reload_that_sets_a_peer_secret_rejects_the_empty_secret(tmp_path):
    config_path = tmp_path / "node.toml"
    config_path.touch()
    options = ["--max-cluster-version", 1, "--config", config_path]
    with Cluster(tmp_path / "cluster", 1, options=options) as cluster:
        [node] = cluster.nodes
        assert is_accepted(node, "", as_version_1_build=True)
        config_path.write_text('peer-secret = "configured"')
        reload_node(node)
        assert not is_accepted(node, "", as_version_1_build=True)


def test_sighup_during_the_imports_of_a_start_is_a_reload(tmp_path):
    with Cluster(
        tmp_path / "cluster", 1, env={"XDG_CONFIG_HOME": tmp_path}, start=False
    ) as cluster:
        [node] = cluster.nodes
        node.start()
        wait_until((tmp_path / "tidelog/peer-secret").exists)
        wait_until(lambda: "/lmdb/" in Path(f"/proc/{node.process.pid}/maps").read_text())
        reload_node(node)
