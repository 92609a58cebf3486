"""Compares replies with Redis's for connection, transaction, pub/sub and ACL commands."""

import re

import pytest

from tests.support.cluster import Cluster
from tests.support.redis import ORACLE, RedisServer
from tests.support.resp_client import Resp3Map, RespClient, format_reply
from tidelog_node.acl.accounts import hash_password
from tidelog_node.frontends.auth.password_hashing import compute_salted_hash, get_salt

# "..." reads an additional reply to the previous command.
SCRIPTS = {
    "basics": """
        ping | ping a | ping a b | echo | echo '' | select x | select 99999999999 | select 16
        select -1 | select 3 | set k v | select 0 | get k | hello x | hello 4 | hello 3 x
        hello 2 auth a | hello 2 setname 'a b' | hello 2 auth a b | auth x | auth a b c | auth a b
        auth default x | select 3 | client setname a | reset | client getname | get k
        wait x 0 | wait 0 -1 | wait 0 0 | wait 1 5 | waitaof 2 0 0 | waitaof x 0 0
        waitaof 0 -1 0 | waitaof 0 0 x | config get databases | config get DataBases nope
        config get maxmemory-pol?cy | config get | config nope | info nope | quit
    """,
    "clients": """
        client | client nope | client getname | client setname 'a b' | client setname é
        client setname a | client getname | client setname '' | client getname
        client setinfo x y | client setinfo LIB-NAME 'a b' | client setinfo lib-ver 1
        client list type x | client list type master | client list id 0 | client list id x
        client list x | client kill id 0 | client kill id x | client kill id 999999
        client kill 127.0.0.1:1 | client kill user x | client kill maxage x | client kill maxage 0
        client kill maxage 9999 | client kill skipme x | client kill id 999999 x | client kill x y
        client unblock x | client unblock 999999 | client unblock 1 x | client unblock 1 error x
        command info nope | command docs nope | command list x | command list filterby x y
        command list filterby pattern XLE? | command list filterby module x
    """,
    "transactions": """
        exec | discard | multi | multi | watch a | exec | multi | exec x | exec
        multi | nope | set a 1 | exec | get a | multi | get | exec
        multi | set a x | incr a | xadd s 0-0 f v | ping | echo b | unwatch | get a | exec
        multi | select 1 | set a y | select 99 | get a | client setname n | wait 1 0 | exec | get a
        watch a | set a z | multi | select 2 | exec | get a | watch a | unwatch | set a w
        multi | get a | exec | watch a | multi | discard | set a v | multi | exec
        multi | xadd a * f v | xadd a * f v | xadd n nomkstream * f v | echo c | exec
        multi | xread block 0 streams n $ | exec | multi | set b 1 | reset | get b
    """,
    "subscriptions": """
        unsubscribe | punsubscribe | unsubscribe a | publish a m | subscribe a b | ... | subscribe a
        psubscribe 'a*' | ping | ping x | get k | client id x | nope | unsubscribe a | unsubscribe
        punsubscribe | get k | pubsub numsub | pubsub numsub a b | pubsub numpat | pubsub channels
        subscribe c | reset | pubsub numsub c | multi | subscribe d | exec | unsubscribe d
    """,
    "rules": """
        acl whoami | acl getuser u | acl setuser u | acl getuser u | acl setuser 'a b'
        acl setuser u on >a >b <a ~x* %R~y %w~y %W~z &c +@stream -xadd +client +client|id
        acl getuser u | acl setuser u -client +xadd -@stream | acl getuser u | acl users
        acl setuser u allkeys ~a | acl setuser u allchannels &a | acl setuser u nope
        acl setuser u +nope | acl setuser u +@nope | acl setuser u #12 | acl setuser u %X~a
        acl setuser u '~a b' | acl getuser u | acl list | acl setuser u nopass allcommands allkeys
        acl list | acl setuser u reset | acl list | acl deluser default | acl deluser u u v
        acl cat | acl cat x | acl cat a b
    """,
    "permissions": """
        acl setuser p on >pw ~a* %R~r %W~w &c? +@all -del -client +client|getname
        acl setuser q off >pw | auth q pw | auth p nope | auth p pw | acl whoami | del a
        client id | client getname | xadd b * f v | xlen a | xlen b | mget a b | get r | set r 1
        set w 1 | get w | set w 2 get | getdel w | xread streams a b 0 0 | watch b | publish c1 m
        publish d m | subscribe c1 d | psubscribe 'c*' | multi | xlen b | exec | multi | del a
        exec | auth default x | acl deluser p q
    """,
    "unauthenticated": """
        acl setuser default >pw | ping | reset | ping | nope | get | get a | hello 3 | exec | multi
        xadd s * f v | auth nope | auth pw | get a | acl setuser default nopass
    """,
}


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    path = tmp_path_factory.mktemp("redis-parity")
    with RedisServer(path / "redis", ORACLE) as oracle, Cluster(path, size=1) as cluster:
        yield oracle.port, cluster.nodes[0].resp_port


def remove_payload_flags(reply):
    """Redis gives each user a flag for RESTORE, which Tidelog does not implement."""
    if isinstance(reply, list):
        items = [remove_payload_flags(item) for item in reply if item != b"sanitize-payload"]
        return Resp3Map(items) if isinstance(reply, Resp3Map) else items
    return reply.replace(b" sanitize-payload", b"") if isinstance(reply, bytes) else reply


def find_unsalted_hash(match):
    """Return the SHA-256 that Redis shows for the password with the matched salted hash."""
    salted_hash = match[0].encode()
    for sha256 in map(hash_password, [b"b", b"a", b"pw"]):
        if compute_salted_hash(sha256, get_salt(salted_hash)) == salted_hash:
            return sha256.decode()
    return match[0]


def run_script(port, protocol, script):
    lines = [line.strip() for row in script.strip().splitlines() for line in row.split(" | ")]
    with RespClient(port, protocol) as connection:
        connection.call("flushall")
        replies = [connection.read() if line == "..." else connection.call(line) for line in lines]
    formatted_replies = [
        re.sub(r"\$argon2id[\w$=,+/]+", find_unsalted_hash, format_reply(reply))
        for reply in remove_payload_flags(replies)
    ]
    return [f"{line} => {reply}" for line, reply in zip(lines, formatted_replies, strict=True)]


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("name", SCRIPTS)
def test_script_replies_match_redis(ports, name, protocol):
    expected, actual = (run_script(port, protocol, SCRIPTS[name]) for port in ports)
    assert actual == expected


def test_command_info_matches_redis_on_arity_keys_and_categories(ports):
    def get_command_info(port, names):
        with RespClient(port) as connection:
            descriptions = connection.call([b"command", b"info", *names])
        return {row[0]: (row[1], row[3:6], set(row[6])) for row in descriptions if row != "$-1"}

    with RespClient(ports[1]) as connection:
        names = connection.call("command list")
    expected, actual = (get_command_info(port, names) for port in ports)
    assert len(expected) > 100
    # Tidelog adds the option IDMPTTL, so Redis's exact arity is its minimum.
    expected[b"xidmprecord"] = (-5, *expected[b"xidmprecord"][1:])
    assert [
        (name, row, actual[name]) for name, row in expected.items() if actual[name] != row
    ] == []


@pytest.mark.parametrize(
    ("commands", "reply_count"),
    [
        (["publish c 1", "ping", "publish c 2", "get missing"], 6),
        (["multi", "publish c 1", "get missing", "publish c 2", "exec", "ping"], 8),
        (["publish c 1", "multi", "publish c 2", "echo e", "exec", "ping"], 8),
    ],
)
def test_publish_reply_precedes_push_to_same_connection(ports, commands, reply_count):
    def get_replies(port):
        with RespClient(port, 3) as connection:
            connection.call("subscribe c")
            connection.send(*commands)
            replies = [connection.read() for _ in range(reply_count)]
            connection.call("unsubscribe")
            return replies

    expected, actual = map(get_replies, ports)
    assert [b"message", b"c", b"2"] in expected
    assert actual == expected
