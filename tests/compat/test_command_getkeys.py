"""Compares COMMAND GETKEYS with Redis's."""

from tests.support.resp_client import RespClient

COMMANDS = """
    get a | GeT a | get | get a b | set a v ex 5 | mget a b a | del a b | rename a b | watch a b
    xadd a * f v | xgroup create a g 0 | xgroup create a | xinfo stream a | memory usage a
    xread count 1 streams a b 0 0 | xreadgroup group g c streams a b > > | xread count 1 x
    eval script 2 a b c | eval script 0 | eval script 3 a | evalsha digest x a | eval script
    ping | dbsize x | publish channel message | xgroup help | xgroup | xgroup unknown a | unknown a
"""


def test_command_getkeys_matches_redis(oracle, shared_node):
    lines = [line.strip() for line in COMMANDS.strip().replace("\n", "|").split("|")]

    def get_replies(port):
        with RespClient(port) as client:
            return {line: client.call(f"command getkeys {line}") for line in ["", *lines]}

    assert get_replies(shared_node.resp_port) == get_replies(oracle.port)
