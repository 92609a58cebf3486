"""How `tidelog serve` builds and validates settings from options, variables and secret files."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import pytest

from tidelog_node.cli.secrets import find_secret, read_secrets
from tidelog_node.cli.serve import build_settings, serve_node
from tidelog_node.cli.up import run_local_cluster
from tidelog_node.errors import StartError
from tidelog_node.server.log_config import format_event
from tidelog_node.server.preflight import check_exposure
from tidelog_node.settings import Address

THREE_NODE_OPTIONS = "--id 2 --peers 1=127.0.0.1:9001,2=127.0.0.1:9002,3=127.0.0.1:9003"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for option in serve_node.params:
        monkeypatch.delenv(option.envvar, raising=False)


def parse_settings(line=""):
    with serve_node.make_context("serve", line.split()) as context:
        return build_settings(context.params)


def test_serve_defaults_to_single_node_on_loopback():
    default = parse_settings()
    assert (default.node_id, default.peers) == (1, {1: ("127.0.0.1", 9379)})
    assert default.advertised_addresses == {
        "resp": ("127.0.0.1", 6379),
        "grpc": ("127.0.0.1", 7379),
        "http": ("127.0.0.1", 8379),
    }
    check_exposure(default)


def test_serve_reads_variables_and_prefers_command_line(monkeypatch):
    monkeypatch.setenv("TIDELOG_ID", "2")
    monkeypatch.setenv("TIDELOG_PEERS", " 1=one:9379, 2 = [::1]:9380,")
    monkeypatch.setenv("TIDELOG_RESP", "localhost:1")
    monkeypatch.setenv("TIDELOG_CHECKPOINT_BYTES", "2 mb")
    monkeypatch.setenv("TIDELOG_SENTINEL", "")
    settings = parse_settings("--resp localhost:2")
    assert settings.peers == {1: ("one", 9379), 2: ("::1", 9380)}
    assert (settings.node_id, settings.resp.port, settings.checkpoint_bytes) == (2, 2, 2 * 2**20)
    assert settings.sentinel is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--resp 6379", "is not HOST:PORT"),
        ("--resp localhost:70000", "is not HOST:PORT"),
        ("--peers a:1,b:2", "is not ID=HOST:PORT"),
        ("--peers 1=a:1,1=b:2", "node 1 is listed twice"),
        ("--peers 1=a:1,2=a:1", "assigned to two nodes"),
        ("--peers 0=a:1", "from 1 to"),
        ("--peers 1=a:1,2=b:2", "use --id"),
        ("--id 3 --peers 1=a:1,2=b:2", "must list this node too"),
        ("--peers 1=0.0.0.0:1", "--peer-listen"),
        ("--segment-bytes 0", "must be from 1"),
        ("--segment-bytes lots", "is not a size"),
        ("--advertise host:1", "neither a HOST nor"),
        ("--tls-cert a.pem", "needs both"),
        ("--tls-cert a.pem --tls-key b.pem --tls-client-certs", "needs --tls-ca"),
        ("--password a --password-file b", "choose one"),
        ("--password-file /no/such/file", "cannot read /no/such/file"),
    ],
)
def test_serve_reports_invalid_option(line, cause):
    with pytest.raises(click.ClickException, match=re.escape(cause)):
        parse_settings(line)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_flag_beats_variable_and_variable_beats_config_file(
    tmp_path, monkeypatch, encoding, newline
):
    lines = [
        'id = 2\nData = "node"\nmax_clients = 7\ncheckpoint-bytes = 4096\nsentinel = ""',
        'resp = "file:1"\ngrpc = "file:2"\nhttp = "file:3"\nhttp-host = ["a", "b"]',
        'password = "file"\npeer-secret-file = "secret"\n[peers]\n1 = "one:9"\n2 = "two:9"',
    ]
    config = tmp_path / "tidelog.toml"
    config.write_text("\n\n".join(lines), encoding, newline=newline)
    (tmp_path / "secret").write_text("new\n\nold\n", encoding, newline=newline)
    (tmp_path / "password").write_text("from a flag")
    monkeypatch.setenv("TIDELOG_CONFIG", str(config))
    monkeypatch.setenv("TIDELOG_RESP", "variable:1")
    monkeypatch.setenv("TIDELOG_GRPC", "variable:2")
    settings = parse_settings("--resp flag:1")
    hosts = [address.host for address in settings.front_end_addresses.values()]
    assert hosts == ["flag", "variable", "file"]
    assert (settings.node_id, settings.peers[1], settings.max_clients) == (2, ("one", 9), 7)
    assert (settings.data_directory, settings.http_hosts) == (tmp_path / "node", ("a", "b"))
    assert (settings.password, settings.peer_secrets) == ("file", ("new", "old"))

    monkeypatch.setenv("TIDELOG_PASSWORD", "variable")
    monkeypatch.setenv("TIDELOG_PEER_SECRET", "variable")
    assert parse_settings().password == parse_settings().peer_secret == "variable"
    assert parse_settings(f"--password-file {tmp_path}/password").password == "from a flag"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-client = 5", "max-client: there is no such option; did you mean max-clients?"),
        ("[server]\nid = 1", "server: there is no such option"),
        ("config = 'other.toml'", "config: there is no such option"),
        ("max-clients = 0", "max-clients: 0 is not in the range"),
        ("resp = 6379", "resp: '6379' is not HOST:PORT"),
        ("resp = true", "resp: it takes a value"),
        ("tls-optional = 'yes'", "tls-optional: it takes true or false"),
        ("password = 1234", "password: it takes a string"),
        ("log_level = 'info'\nlog-level = 'info'", "log-level: the option is set twice"),
        ("id = 1\nresp = localhost:1", "is not valid TOML: Invalid value (at line 2"),
    ],
)
def test_config_file_error_names_its_key(tmp_path, text, cause):
    (tmp_path / "tidelog.toml").write_text(text)
    with pytest.raises(click.UsageError, match=re.escape(cause)):
        parse_settings(f"--config {tmp_path}/tidelog.toml")


@pytest.mark.parametrize(
    ("line", "resp", "http"),
    [
        ("", f"{socket.gethostname()}:1", "127.0.0.1:8379"),
        ("--peers 1=db1:9379", "db1:1", "127.0.0.1:8379"),
        ("--advertise front", "front:1", "front:8379"),
        ("--advertise front,resp=[::1]:7", "[::1]:7", "front:8379"),
    ],
)
def test_serve_never_advertises_wildcard_address(line, resp, http):
    advertised = parse_settings(f"--resp 0.0.0.0:1 {line}").advertised_addresses
    assert (advertised["resp"], advertised["http"]) == (Address.parse(resp), Address.parse(http))


@pytest.mark.parametrize(
    ("line", "missing"),
    [
        (f"{THREE_NODE_OPTIONS} --resp localhost:1 --grpc 127.0.0.2:1", []),
        ("--resp 0.0.0.0:1", ["TIDELOG_PASSWORD"]),
        ("--grpc [::]:1", ["TIDELOG_PASSWORD"]),
        ("--sentinel 0.0.0.0:1", ["TIDELOG_PASSWORD"]),
        ("--http 0.0.0.0:1 --password p", []),
        ("--peer-listen 0.0.0.0:1 --password p", ["TIDELOG_PEER_SECRET"]),
        (f"{THREE_NODE_OPTIONS} --http 0.0.0.0:1", ["TIDELOG_PASSWORD", "TIDELOG_PEER_SECRET"]),
        (f"{THREE_NODE_OPTIONS} --http 0.0.0.0:1 --password p --peer-secret s", []),
    ],
)
def test_serve_requires_secrets_for_non_loopback_address(line, missing):
    try:
        check_exposure(parse_settings(line))
        reported = []
    except StartError as error:
        reported = re.findall(r"set (TIDELOG_\w+)", str(error))
    assert reported == missing


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\n{} \r\n\r\n"])
def test_read_secret_accepts_common_encodings_and_whitespace(tmp_path, encoding, form):
    (tmp_path / "secret").write_bytes(form.format("pass wörd").encode(encoding))
    assert read_secrets(tmp_path / "secret") == ["pass wörd"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b"one\ntwo\n", "several lines"),
        ("wörd".encode("cp1252"), "not UTF-8"),
        ("word".encode("utf-16-le"), "invisible characters"),
        (b"x" * 5000, "too long"),
    ],
)
def test_read_secret_rejects_invalid_file(tmp_path, content, cause):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(click.ClickException, match=cause):
        read_secrets(tmp_path / "secret")


def test_find_secret_generates_one_private_secret_under_concurrency(tmp_path):
    def generate_password(_):
        return find_secret("password", None, None, tmp_path / "secrets", generate=True)

    with ThreadPoolExecutor(8) as pool:
        [secret] = set(pool.map(generate_password, range(8)))
    assert len(secret) >= 32
    [file] = (tmp_path / "secrets").iterdir()
    assert file.stat().st_mode & 0o077 == 0

    settings = parse_settings(f"--secrets-dir {tmp_path / 'secrets'} --peer-secret mine")
    assert (settings.password, settings.peer_secret) == (secret, "mine")
    assert secret not in repr(settings)


def test_text_log_escapes_control_characters_in_fields():
    event = {"time": "2030-01-02T03:04:05.678901Z", "level": "info", "node": 1, "event": "gone"}
    line = format_event(event | {"key": "a\n\x1b[2J b"})
    assert line == '2030-01-02T03:04:05.678Z info    node 1: gone key="a\\n\\x1b[2J b"'


def test_deployment_page_lists_all_options_and_defaults():
    page = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    listed = set(re.findall(r"^\| `(--[a-z-]+)[^`]*` \| (?:`([^`]*)`)?", page, re.MULTILINE))
    defaults = {
        option: option.to_info_dict()["default"]
        for option in [*serve_node.params, *run_local_cluster.params]
    }
    assert listed == {(option.opts[0], str(value or "")) for option, value in defaults.items()}
    for option in defaults:
        assert option.envvar == "TIDELOG_" + option.opts[0][2:].upper().replace("-", "_")
