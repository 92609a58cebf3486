"""TLS between nodes and on the RESP and Sentinel ports, with client certificates."""

import re
import ssl
from pathlib import Path
from urllib.request import urlopen

import pytest
import redis
import trustme
from cryptography import x509

from tests.support.cluster import Cluster
from tidelog_node.errors import StartError
from tidelog_node.settings import TlsSettings
from tidelog_node.transport.tls import load_tls_contexts


def issue_certificate(authority, path):
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    return str(path)


def test_tls_cluster_accepts_only_trusted_client_certificates(tmp_path):
    authority, ca_path = trustme.CA(), str(tmp_path / "ca.pem")
    authority.cert_pem.write_to_path(ca_path)
    node_certificate, client_certificate = (
        issue_certificate(authority, tmp_path / name) for name in ("node.pem", "client.pem")
    )
    untrusted_certificate = issue_certificate(trustme.CA(), tmp_path / "foreign.pem")
    http_context = ssl.create_default_context(cafile=ca_path)
    http_context.load_cert_chain(client_certificate)
    client = {"ssl": True, "ssl_ca_certs": ca_path, "ssl_certfile": client_certificate}
    options = [
        "--tls-cert",
        node_certificate,
        "--tls-key",
        node_certificate,
        "--tls-ca",
        ca_path,
        "--tls-client-certs",
    ]

    with Cluster(
        tmp_path / "cluster", options=options, client=client, http_tls=http_context
    ) as cluster:
        first, second = cluster.get_followers()
        pipeline = first.connect_redis().pipeline(transaction=False)
        for _ in range(2000):
            pipeline.xadd("s", {"f": bytes(2000)})
        ids = pipeline.execute()
        assert [entry_id for entry_id, _ in second.connect_redis().xrange("s")] == ids
        with redis.Redis(first.host, first.sentinel_port, **client) as sentinel:
            assert sentinel.sentinel_master("tidelog")["port"] == cluster.get_leader().resp_port
        metrics_url = f"https://{first.host}:{first.http_port}/metrics"
        with urlopen(metrics_url, context=http_context) as response:
            expiry = re.search(r"\ntidelog_certificate_expiry\w+ (.*)", response.read().decode())
        certificate = x509.load_pem_x509_certificate(Path(node_certificate).read_bytes())
        assert float(expiry[1]) == certificate.not_valid_after_utc.timestamp()
        plain = {"ssl": False}
        for invalid_options in (
            {"ssl_certfile": None},
            {"ssl_certfile": untrusted_certificate},
            plain,
        ):
            with pytest.raises(redis.ConnectionError):
                first.connect_redis(**invalid_options).ping()


def test_tls_error_names_invalid_file(tmp_path):
    good, other = (
        issue_certificate(trustme.CA(), tmp_path / name) for name in ("good.pem", "other.pem")
    )
    (tmp_path / "junk.pem").write_text("junk")
    for tls, expected_error in [
        (TlsSettings(tmp_path / "missing.pem", good), "missing.pem.*No such file"),
        (TlsSettings(good, other), "other.pem: key values mismatch"),
        (TlsSettings(good, good, tmp_path / "junk.pem"), "authority .*junk.pem"),
    ]:
        with pytest.raises(StartError, match=expected_error):
            load_tls_contexts(tls)
