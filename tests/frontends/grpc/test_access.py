"""Passwords, users and TLS on the gRPC port."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tidelog
from tests.support.certificates import CertificateFiles
from tests.support.cluster import Cluster, run_cli, wait_until
from tests.support.load import assert_failure, assert_success

PASSWORD = "s\N{LATIN SMALL LETTER E WITH ACUTE}cret:with a colon"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return CertificateFiles(tmp_path_factory.mktemp("rpc-tls"))


@pytest.fixture(scope="module")
def client_tls(files):
    return tidelog.Tls(files.ca_path, files.cert_path, files.key_path)


@pytest.fixture(scope="module")
def node(tmp_path_factory, files):
    context = files.create_client_context(with_certificate=True)
    options = files.build_options()
    client = {"ssl_ca_certs": files.ca_path, "ssl_certfile": files.cert_path}
    with Cluster(
        tmp_path_factory.mktemp("rpc-access"),
        size=1,
        options=[*options, "--tls-client-certs"],
        env={"TIDELOG_PASSWORD": PASSWORD},
        client={"ssl": True, "ssl_keyfile": files.key_path, **client},
        http_tls=context,
    ) as cluster:
        yield cluster.nodes[0]


def test_connect_requires_password_and_client_certificate(node, client_tls, key):
    def get_length(**options):
        with tidelog.connect(node.grpc_address, **options) as client:
            return client.stream(key).length()

    assert get_length(password=PASSWORD, tls=client_tls) == 0
    with pytest.raises(tidelog.AccessError, match="NOAUTH"):
        get_length(tls=client_tls)
    with pytest.raises(tidelog.AccessError, match="WRONGPASS"):
        get_length(password="guess", tls=client_tls)
    for tls in (None, tidelog.Tls(client_tls.authority)):
        with pytest.raises(tidelog.UnavailableError):
            get_length(password=PASSWORD, tls=tls)


def test_acl_rules_apply_to_pipelines_and_running_consumers(node, client_tls):
    admin = node.connect_redis()
    admin.execute_command("ACL", "SETUSER", "app", "on", ">pw", "~app:*", "+@stream")
    with tidelog.connect(node.grpc_address, user="app", password="pw", tls=client_tls) as client:
        group = client.stream("app:jobs").group("g", create=True)
        pipeline = client.pipeline()
        pipeline.stream("app:jobs").append({"n": 1})
        pipeline.stream("other").append({"n": 1})
        with pytest.raises(tidelog.AccessError, match="NOPERM"):
            pipeline.execute()
        with pytest.raises(tidelog.AccessError, match="NOPERM"):
            client.stream("app:jobs").delete()
        assert client.stream("app:jobs").length() == 0

        with ThreadPoolExecutor() as pool:
            consume_future = pool.submit(list, group.consume("c", limit=1))
            wait_until(lambda: admin.info("clients")["blocked_clients"])
            admin.execute_command("ACL", "DELUSER", "app")
            admin.xadd("app:jobs", {"n": 2})
            assert isinstance(consume_future.exception(), tidelog.AccessError)


def test_admin_commands_work_over_tls(node, files, tmp_path):
    tls_options = files.build_options()
    assert "leader" in assert_success(node.cluster.run_cli("members", "list", *tls_options))
    assert "Wrote" in assert_success(
        node.cluster.run_cli("backup", tmp_path / "backup", *tls_options)
    )


@pytest.mark.parametrize(
    ("options", "status", "advice"),
    [
        ("-a {secure}", 4, "whether it needs --tls"),
        ("-a {secure} --tls", 4, "Give --tls-ca the authority"),
        ("-a {plain.grpc_address} --tls", 4, "does not use TLS"),
        ("-a {plain.host}:{plain.http_port}", 4, "Give --address the gRPC port"),
        ("-a {secure} --tls-ca {files.key_path}", 2, "key.pem holds no PEM certificate"),
        ("-a {secure} --tls-cert {files.ca_path} --tls-key {files.key_path}", 2, "its own"),
    ],
)
def test_cli_connection_error_suggests_fix(node, shared_node, files, options, status, advice):
    substitutions = {"secure": node.grpc_address, "plain": shared_node, "files": files}
    args = [arg.format(**substitutions) for arg in options.split()]
    assert advice in assert_failure(run_cli("status", *args), status)
