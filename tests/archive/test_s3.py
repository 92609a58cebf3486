"""Archiving to a real S3 server."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.archive.helpers import (
    build_options,
    invoke_cli,
    mark_time,
    query_directory,
    read_metric,
    wait_until_archived,
)
from tests.support.cluster import HOST, Cluster, wait_until
from tests.support.s3_server import BUCKET, S3Server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


def test_flushall_after_leader_kill_is_undone(s3, tmp_path):
    url = f"s3://{BUCKET}/undo"
    with Cluster(tmp_path / "old", options=build_options(url), env=s3.env) as cluster:
        leader = cluster.get_leader()
        client = leader.connect_redis()
        ids = [client.xadd("orders", {"n": 0})]
        client.xgroup_create("orders", "workers", "0")
        wait_until_archived(leader)
        # The next leader must upload these, while the old one's requests may still arrive.
        s3.pause()
        try:
            ids += [client.xadd("orders", {"n": n}) for n in range(1, 20)]
            client.xreadgroup("workers", "alice", {"orders": ">"}, count=5)
            leader.kill()
        finally:
            s3.resume()
        follower = cluster.get_followers()[0]
        client = follower.connect_redis()
        ids.append(client.xadd("orders", {"n": 20}))
        client.set("lease", "held", px=1000_000)
        expiry_ms = client.pexpiretime("lease")
        until_ms = mark_time()
        client.flushall()
        wait_until_archived(follower)
        assert read_metric(follower, "gaps") == 0
        # The new leader prunes the old one's head.
        wait_until(lambda: sum("/heads/" in name for name in s3.list_names("undo")) == 1)

    assert invoke_cli("check", url, env=s3.env).count(" from ") == 1
    invoke_cli("restore", url, "--data", tmp_path / "latest", env=s3.env)
    assert query_directory(tmp_path / "latest", "DBSIZE") == [0]

    with Cluster(tmp_path / "new", size=1, start=False) as restored:
        [node] = restored.nodes
        invoke_cli("restore", url, "--until", until_ms, "--data", node.data_directory, env=s3.env)
        restored.start()
        client = node.connect_redis()
        assert [entry_id for entry_id, _ in client.xrange("orders")] == ids
        assert client.xpending("orders", "workers")["pending"] == 5
        assert client.pexpiretime("lease") == expiry_ms


def test_frozen_store_delays_no_write_and_its_gap_is_not_restored(s3, tmp_path):
    url = f"s3://{BUCKET}/frozen"
    options = build_options(url, "--log-keep-bytes", "512KiB", "--checkpoint-bytes", "32KiB")
    with Cluster(tmp_path / "cluster", size=1, options=options, env=s3.env) as cluster:
        [node] = cluster.nodes
        client = node.connect_redis(socket_timeout=4)  # Less than the timeout of an upload.

        def write_while_frozen(entry_count):
            """Return a time after the writes, by which the node has compacted what it may."""
            s3.pause()
            try:
                wait_until(lambda: read_metric(node, "lag_seconds") > 0.3)
                for _ in range(entry_count):
                    client.xadd("events", {"data": os.urandom(32 * 1024)})
                time_ms = mark_time()
                lag_seconds = read_metric(node, "lag_seconds")
                wait_until(lambda: read_metric(node, "lag_seconds") > lag_seconds + 0.7)
                return time_ms
            finally:
                s3.resume()

        wait_until_archived(node)
        retained_ms = write_while_frozen(8)
        wait_until_archived(node)
        assert read_metric(node, "gaps") == 0

        compacted_ms = write_while_frozen(64)
        wait_until_archived(node)
        assert read_metric(node, "gaps") == 1
        node.wait_for_log("the archive has a gap")

    report = invoke_cli("check", url, env=s3.env, exit_code=1)
    assert "raise --log-keep-bytes" in report and "is valid" not in report
    assert report.count(" from ") == 2 and "It has a gap after" in report
    restore = ("restore", url, "--data")
    error = invoke_cli(*restore, tmp_path / "a", "--until", compacted_ms, env=s3.env, exit_code=1)
    assert "is in a gap of the archive" in error
    invoke_cli(*restore, tmp_path / "a", "--until", retained_ms, env=s3.env)
    assert query_directory(tmp_path / "a", "XLEN events") == [8]
    invoke_cli(*restore, tmp_path / "b", env=s3.env)
    assert query_directory(tmp_path / "b", "XLEN events") == [72]


def test_credentials_file_takes_precedence_over_variables(s3, tmp_path):
    key_id, secret = s3.env["AWS_ACCESS_KEY_ID"], s3.env["AWS_SECRET_ACCESS_KEY"]
    env = s3.env | {"AWS_SECRET_ACCESS_KEY": "wrong-secret", "AWS_SESSION_TOKEN": None}
    check = ("check", f"s3://{BUCKET}/empty")
    error = invoke_cli(*check, env=env, exit_code=4)
    assert "SignatureDoesNotMatch" in error and key_id not in error

    path = tmp_path / "credentials"
    path.write_text(f"[default]\naws_access_key_id = {key_id}\naws_secret_access_key = {secret}\n")
    error = invoke_cli(*check, "--archive-credentials-file", path, env=env, exit_code=1)
    assert "holds no archive" in error

    path.write_text(secret)
    error = invoke_cli(*check, "--archive-credentials-file", path, env=env, exit_code=1)
    assert "is not an AWS credentials file" in error and secret not in error


@pytest.fixture
def echo_server():
    """Rejects every request with a copy of its headers. It is the metadata service too."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            body = server.template.format(self.headers).encode()
            self.send_response(403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_PUT = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer((HOST, 0), Handler) as server:
        address = f"http://{HOST}:{server.server_port}"
        server.paths, server.template = [], "{}"
        server.env = {
            "TIDELOG_ARCHIVE_ENDPOINT": address,
            "AWS_METADATA_ENDPOINT": address,
            "NO_PROXY": HOST,
            "AWS_ACCESS_KEY_ID": None,
            "AWS_SECRET_ACCESS_KEY": None,
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("template", ["{}", "<Error><Code>Denied</Code><Echo>{}</Echo></Error>"])
def test_error_omits_credentials_that_the_server_echoes(echo_server, template):
    echo_server.template = template
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    env = echo_server.env | {name: f"hidden-{index}" for index, name in enumerate(names)}
    error = invoke_cli("check", "s3://bucket", env=env, exit_code=4)
    assert "403" in error and "hidden" not in error
    assert "Check the URL, --archive-endpoint" in error and "Generic S3 error" not in error
    assert ("[redacted]" if template == "{}" else "Denied") in error
    assert all(path.startswith("/bucket") for path in echo_server.paths)


def test_missing_credentials_cause_no_request(echo_server):
    error = invoke_cli("check", "s3://bucket", env=echo_server.env, exit_code=1)
    assert "no credentials" in error and "--archive-iam-role" in error
    assert echo_server.paths == []


@pytest.mark.parametrize(
    "args",
    [
        ("check", "s3://id:hidden@bucket/prefix"),
        ("check", "s3://bucket/prefix?secret=hidden"),
        ("check", "s3://bucket", "--archive-endpoint", f"http://id:hidden@{HOST}"),
        ("serve", "--archive", "s3://id:hidden@bucket"),
    ],
)
def test_credentials_in_a_url_are_rejected_and_not_printed(echo_server, args):
    error = invoke_cli(*args, env=echo_server.env, exit_code=2)
    assert "without credentials" in error and "hidden" not in error
