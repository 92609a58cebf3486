"""Authentication, host validation and connection limits on the HTTP port."""

import signal
import socket
import subprocess
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPSConnection

import pytest

from tests.frontends.http.http_client import (
    DEFAULT_CREDENTIALS,
    MetricsScrape,
    build_auth_header,
    fetch_json,
    send_request,
)
from tests.support.certificates import CertificateFiles
from tests.support.cluster import HOST, PYTHON, Cluster, build_environment, wait_until
from tidelog_node.frontends.http.listener import (
    AUTH_TIMEOUT_SECONDS,
    MAX_UNAUTHENTICATED_CONNECTIONS,
)

PROTECTED_PATHS = ["/", "/static/main.js", "/metrics", "/api/overview", "/api/keys", "/api/entries"]


@pytest.mark.parametrize("path", PROTECTED_PATHS)
def test_http_requires_password_for_protected_path(node, path):
    for credentials in (None, ("default", "wrong"), ("nobody", DEFAULT_CREDENTIALS[1])):
        response = send_request(node, path, credentials)
        assert response.status == 401
        assert response.getheader("WWW-Authenticate").startswith("Basic ")
    assert send_request(node, path, None, Authorization="Basic \xff!").status == 401
    assert send_request(node, path).status == (404 if path == "/api/entries" else 200)
    assert send_request(node, path, method="POST").status == 405


def test_health_checks_require_no_password(node):
    assert send_request(node, "/healthz", None).text == "ok\n"
    assert send_request(node, "/readyz", None).text == "ready\n"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8379", 200),
        ("LOCALHOST.", 200),
        ("127.0.0.1", 200),
        ("[::1]:80", 200),
        ("queue.example:443", 200),
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("127.0.0.1.other.example:8379", 403),
        ("localhost:80@other.example", 403),
    ],
)
def test_host_header_must_be_allowed(node, host, status):
    assert [send_request(node, path, Host=host).status for path in ("/", "/healthz")] == [
        status
    ] * 2


def test_response_headers_forbid_cross_origin_reads_and_framing(node):
    response = send_request(node, "/api/overview", Origin="http://other.example")
    assert response.getheader("Access-Control-Allow-Origin") is None
    assert "frame-ancestors 'none'" in response.getheader("Content-Security-Policy")


def test_api_and_metrics_apply_acl_rules(node):
    client = node.connect_redis()
    for key in ("app:jobs", "secret"):
        client.xadd(key, {"a": "b"})
        client.xgroup_create(key, "g", "0")
    object_ids = {stream["name"]: stream["number"] for stream in fetch_json(node, "keys")["keys"]}
    wait_until(lambda: MetricsScrape(node).get_value("lag") == 2)
    app_credentials = ("app", "word")

    client.execute_command("ACL", "SETUSER", "app", "reset", "on", ">word", "~app:*", "+@all")
    assert [stream["name"] for stream in fetch_json(node, "keys", app_credentials)["keys"]] == [
        "app:jobs"
    ]
    assert [
        sample.labels["stream"]
        for sample in MetricsScrape(node, app_credentials).get_series("group_lag")
    ] == ["app:jobs"]
    assert "secret" not in send_request(node, "/api/overview", app_credentials).text
    for page in ("stream", "group", "entries"):
        assert (
            send_request(node, f"/api/{page}?stream={object_ids['secret']}", app_credentials).status
            == 403
        )
    tail_path = f"/api/entries?stream={object_ids['app:jobs']}"
    assert send_request(node, tail_path, app_credentials).status == 200

    client.execute_command("ACL", "SETUSER", "app", "-xrevrange", "-info")
    assert [
        send_request(node, path, app_credentials).status for path in (tail_path, "/metrics")
    ] == [403, 403]

    client.execute_command("ACL", "SETUSER", "app", "~*", "-@all", "+info", "+xinfo|groups")
    assert len(MetricsScrape(node, app_credentials).get_series("group_lag")) == 2
    assert send_request(node, tail_path, app_credentials).status == 403
    client.execute_command("ACL", "DELUSER", "app")
    assert send_request(node, "/", app_credentials).status == 401


@pytest.mark.parametrize(
    "query", ["db=16", "db=-1", "cursor=x", "cursor=" + "9" * 5000, "db=%C2%B2"]
)
def test_api_rejects_invalid_integer_parameters(node, query):
    assert send_request(node, f"/api/keys?{query}").status == 400


def test_http_rejects_oversized_request_without_logging_it(tmp_path):
    # The shared node logs a summary of other tests' failed logins at any time.
    with Cluster(tmp_path, size=1) as cluster:
        [node] = cluster.nodes
        for event in ("raised the cluster version", "node 1: ready"):
            node.wait_for_log(event)
        log_offset = len(node.read_log())
        for headers in ({"Cookie": "x" * 10_000}, {f"X{n}": "x" for n in range(60)}):
            assert send_request(node, "/healthz", None, **headers).status == 400
        node.process.send_signal(signal.SIGUSR1)  # Its line follows any line of the requests.
        node.wait_for_log("ignored a signal")
        assert len(node.read_log()[log_offset:].splitlines()) == 1


def test_http_limits_count_and_duration_of_unauthenticated_connections(node):
    with ExitStack() as stack:
        authenticated_connection = stack.enter_context(
            closing(HTTPConnection(node.host, node.http_port))
        )

        def fetch_index_page():
            authenticated_connection.request(
                "GET", "/", headers=build_auth_header(DEFAULT_CREDENTIALS)
            )
            return authenticated_connection.getresponse().read()

        page = fetch_index_page()
        authenticated_connection.auto_open = False
        idle_connections = []
        for _ in range(MAX_UNAUTHENTICATED_CONNECTIONS + 1):
            idle_connections.append(
                stack.enter_context(socket.create_connection((node.host, node.http_port)))
            )
        idle_connections[-1].sendall(b"GET / HTTP/1.1\r\n")

        idle_connections[0].settimeout(AUTH_TIMEOUT_SECONDS / 2)
        assert idle_connections[0].recv(1) == b""
        assert send_request(node, "/healthz", None).status == 200
        idle_connections[-1].settimeout(4 * AUTH_TIMEOUT_SECONDS)
        assert idle_connections[-1].recv(1) == b""
        assert fetch_index_page() == page


def test_tls_requires_client_certificate_and_probe_presents_it(tmp_path):
    files = CertificateFiles(tmp_path)
    anonymous_context = files.create_client_context()
    certificate_context = files.create_client_context(with_certificate=True)
    settings = {
        "TIDELOG_TLS_CA": files.ca_path,
        "TIDELOG_TLS_CERT": files.cert_path,
        "TIDELOG_TLS_KEY": files.key_path,
    }

    with Cluster(
        tmp_path, 1, ["--tls-client-certs"], settings, http_tls=certificate_context
    ) as cluster:
        [node] = cluster.nodes

        def get_metrics_status(connection):
            with closing(connection):
                connection.request("GET", "/metrics")
                return connection.getresponse().status

        def run_probe():
            env = build_environment(settings | {"TIDELOG_HTTP": f"0.0.0.0:{node.http_port}"})
            return subprocess.run(
                [PYTHON, "-m", "tidelog_node.frontends.http.probe"], env=env
            ).returncode

        assert (
            get_metrics_status(HTTPSConnection(HOST, node.http_port, context=certificate_context))
            == 200
        )
        with pytest.raises(OSError):
            get_metrics_status(HTTPSConnection(HOST, node.http_port, context=anonymous_context))
        with pytest.raises(OSError):
            get_metrics_status(HTTPConnection(HOST, node.http_port))
        assert run_probe() == 0
        node.kill()
        assert run_probe() == 1
