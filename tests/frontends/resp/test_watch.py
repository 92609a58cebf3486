"""Commands follow WATCH without waiting for it, and EXEC still sees the versions that it read."""

import pytest

from tests.frontends.resp.test_stale_reads import call_pipeline
from tests.support.resp_client import RespClient

ABORTED = "*-1"


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (["WATCH k"], ["+OK"]),
        (["SET k 1", "WATCH k"], ["+OK"]),
        (["WATCH k", "SET k 1"], ABORTED),
        (["WATCH k", "SET k 1", "WATCH k"], ABORTED),
        (["WATCH k", "SET k 1", "UNWATCH"], ["+OK"]),
        (["WATCH k", "UNWATCH", "WATCH other", "SET k 1"], ["+OK"]),
        (["WATCH k", "MULTI", "DISCARD", "SET k 1"], ["+OK"]),
        (["WATCH k", "SELECT 1", "SET k 1"], ["+OK"]),
    ],
)
def test_pipelined_watch_covers_only_later_writes(module_cluster, commands, expected):
    with RespClient(module_cluster.get_followers()[0].resp_port) as client:
        replies = call_pipeline(client, *commands, "MULTI", "SET result 1", "EXEC")
        assert replies == ["+OK"] * (len(commands) + 1) + ["+QUEUED", expected]


def test_pipelined_watches_share_the_limit(module_cluster):
    commands = [[b"WATCH", *(b"%d:%d" % (part, n) for n in range(40_000))] for part in range(2)]
    with RespClient(module_cluster.get_leader().resp_port) as client:
        replies = call_pipeline(client, *commands)
        assert replies == ["+OK", "-ERR a connection can watch at most 65536 keys"]
        assert b" watch=40000 " in client.call("CLIENT INFO")
