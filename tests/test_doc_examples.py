"""Runs the Python examples of every documentation page, in order, against a real cluster.

A comment `# -> text` gives the expected output of its line.
"""

import re
from pathlib import Path

import pytest

from tests.support.cluster import HOST, Cluster

ROOT = Path(__file__).parent.parent
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE_PATTERN.search(page.read_text())
]
CONNECT_CALL_PATTERN = re.compile(r"\b(?:connect|connect_async|Redis|from_url|\w+_channel)\(.*")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("examples")) as cluster:
        yield cluster


def substitute_addresses(cluster, code):
    """Return `code` with the addresses of `cluster` instead of the documented ones."""
    ports = {}
    for offset, node in enumerate(cluster.nodes):
        for default, port in [
            (6379, node.resp_port),
            (7379, node.grpc_port),
            (26379, node.sentinel_port),
        ]:
            ports[str(default + offset)] = str(port)
        code = code.replace(f'("db{node.id}", 26379)', f'("{HOST}", {26379 + offset})')
    code = code.replace("Redis()", "Redis(port=6379)")
    code = re.sub(r"\d+", lambda number: ports.get(number[0], number[0]), code)
    for connect_call in CONNECT_CALL_PATTERN.findall(code):
        assert set(re.findall(r"\d+", connect_call)) & set(ports.values()), (
            f"not this cluster: {connect_call}"
        )
    return code


def check_sentinel_client(namespace, redis):
    namespace["client"].xadd("found", {"n": 1})
    assert redis.xlen("found") == 1


def check_worker(namespace, redis):
    def handle_entry(fields):
        if fields[b"n"] == b"stop":
            raise InterruptedError

    redis.xgroup_create("jobs", "workers", mkstream=True)
    _, last_id = (redis.xadd("jobs", {"n": n}) for n in ("work", "stop"))
    with pytest.raises(InterruptedError):
        namespace["work"](redis, "worker-1", handle_entry)
    assert redis.xpending("jobs", "workers")["min"] == last_id


# For pages whose examples only define a client or a function.
FOLLOW_UP_CHECKS = {"deployment.md": check_sentinel_client, "work-queues.md": check_worker}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_doc_examples_run_and_print_documented_output(page, cluster, capsys):
    redis = cluster.nodes[0].connect_redis()
    redis.flushall()
    namespace = {"__name__": __name__, "password": None}
    for example in EXAMPLE_PATTERN.findall(page.read_text()):
        exec(compile(substitute_addresses(cluster, example), str(page), "exec"), namespace)
        output_lines = iter(capsys.readouterr().out.splitlines())
        for expected in re.findall(r"# -> (.*)", example):
            assert expected in output_lines, example
    if page.name in FOLLOW_UP_CHECKS:
        FOLLOW_UP_CHECKS[page.name](namespace, redis)
    # FLUSHALL does not delete policies.
    for policy in redis.execute_command("XPOLICY", "LIST"):
        group = [] if policy[b"group"] is None else ["GROUP", policy[b"group"]]
        redis.execute_command("XPOLICY", "DEL", policy[b"pattern"], *group)
