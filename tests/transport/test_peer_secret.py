"""The peer secret of nodes that are given none."""

import click
import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.peer_handshake import is_accepted
from tidelog_node.cli.secrets import load_local_peer_secrets


def test_peer_port_rejects_empty_secret_by_default(tmp_path):
    with Cluster(tmp_path, size=1, env={"XDG_CONFIG_HOME": tmp_path}) as cluster:
        [node] = cluster.nodes
        wait_until(lambda: "raised the cluster version" in node.read_log())
        assert not is_accepted(node, "")
        assert not is_accepted(node, "", as_version_1_build=True)
        assert is_accepted(node, (tmp_path / "tidelog/peer-secret").read_text().strip())


def test_peer_port_with_configured_secret_rejects_empty_secret_at_version_1(tmp_path):
    options = ["--max-cluster-version", 1, "--peer-secret", "configured"]
    with Cluster(tmp_path, size=1, options=options) as cluster:
        assert not is_accepted(cluster.nodes[0], "", as_version_1_build=True)
        assert is_accepted(cluster.nodes[0], "configured", as_version_1_build=True)


def test_peer_secret_file_must_be_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    secret = load_local_peer_secrets(has_peers=True)
    assert load_local_peer_secrets(has_peers=False) == secret
    (tmp_path / "tidelog/peer-secret").chmod(0o644)
    with pytest.raises(click.ClickException, match="mode 600"):
        load_local_peer_secrets(has_peers=True)
    assert load_local_peer_secrets(has_peers=False)[0] not in ("", secret[0])
