"""Changing the members of a cluster that is serving."""

import asyncio
import json
import re

from tests.support.cluster import HOST, Cluster, allocate_ports, run_cli, wait_until
from tests.support.in_process_node import run_in_event_loop, run_node
from tests.support.load import BackgroundProducer, assert_failure, assert_success
from tidelog_node.settings import Address
from tidelog_node.state_machine.transaction import PrecomputedReply


def get_roles(cluster):
    rows = map(
        json.loads, assert_success(cluster.run_cli("members", "list", "--json")).splitlines()
    )
    return {row["id"]: row["role"] for row in rows}


def format_members(nodes):
    return ",".join(f"{node.id}={node.peer_address}" for node in nodes)


def test_members_add_and_remove_grow_and_shrink_a_serving_cluster(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        first = cluster.nodes[0]
        with BackgroundProducer(first, "orders") as producer:
            second, third = cluster.create_node(), cluster.create_node()
            second.start()
            third.start()
            assert_success(cluster.run_cli("members", "add", format_members([second, third])))
            cluster.wait_ready()
            assert get_roles(cluster) == {1: "leader", 2: "follower", 3: "follower"}

            assert_success(cluster.run_cli("transfer-leader", 2))
            assert cluster.get_leader() is second

            # Members can be added before their nodes exist, and survive a change of leader.
            fourth, fifth = cluster.create_node(), cluster.create_node()
            assert_success(
                cluster.run_cli("members", "add", "--no-wait", format_members([fourth, fifth]))
            )
            fourth.start()
            fifth.start()
            second.kill()
            # A member that became a voter before the kill may win the election.
            wait_until(
                lambda: all(
                    n.get_raft_info().get("raft_role") in ("follower", "leader")
                    for n in (fourth, fifth)
                )
            )

            # Three of five are a majority only if both new members vote.
            producer.wait_for_progress()
            third.kill()
            producer.wait_for_progress()
            assert "too few voters" in assert_failure(cluster.run_cli("members", "remove", 4))
            for removed in (second, third):
                assert_success(cluster.run_cli("members", "remove", removed.id))
            assert get_roles(cluster).keys() == {1, 4, 5}

            # A leader that is asked to remove itself first transfers leadership.
            assert_success(cluster.run_cli("transfer-leader", 5))
            assert_success(run_cli("members", "remove", 5, "--address", fifth.grpc_address))
            wait_until(lambda: "was removed from the cluster" in fifth.read_log())
        producer.assert_stored_on(first, fourth)


def test_node_with_wiped_directory_cannot_vote_until_replaced(cluster, tmp_path):
    leader, (wiped, other) = cluster.get_leader(), cluster.get_followers()
    with BackgroundProducer(leader, "orders") as producer:
        wiped.kill()
        wiped.wipe()
        wiped.start()
        wait_until(lambda: f"tidelog members replace {wiped.id}" in wiped.read_log())
    assert not wiped.is_ready()

    # If it voted, it and the leader would be a majority.
    other.pause()
    wait_until(lambda: not leader.is_ready())
    backup = run_cli("backup", tmp_path / "backup", "-a", leader.grpc_address, "--timeout", 2)
    assert re.search("has no quorum.*Start the nodes that are down", assert_failure(backup, 4))
    other.resume()

    # The logged command works on the node's host, where the default address is its own.
    wait_until(leader.is_ready)
    logged_command = re.findall(r'command="tidelog (.*)"', wiped.read_log())[-1]
    assert_success(run_cli(*logged_command.split(), env={"TIDELOG_ADDRESS": wiped.grpc_address}))
    leader.kill()
    producer.assert_stored_on(wiped, other)


def test_bootstrap_is_not_repeated_by_wiped_first_node(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        first_node = cluster.nodes[0]
        first_node.options = ["--peers", format_members([first_node])]
        entry_id = first_node.connect_redis().xadd("orders", {"item": "rope"})
        others = [cluster.create_node(), cluster.create_node()]
        for node in others:
            node.start()
        assert_success(cluster.run_cli("members", "add", format_members(others)))

        first_node.kill()
        first_node.wipe()
        first_node.start()
        wait_until(lambda: "tidelog members replace 1" in first_node.read_log())
        assert not first_node.is_ready()
        assert_success(cluster.run_cli("members", "replace", 1))
        assert first_node.connect_redis().xrange("orders") == [(entry_id, {b"item": b"rope"})]


def test_members_add_fails_if_node_never_starts(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        members = format_members([cluster.create_node()])
        result = cluster.run_cli("members", "add", members, "--start-timeout", "200ms")
        assert result.returncode == 4
        assert "node 2 has been unreachable for 200ms. The change is stored" in result.stderr


def test_members_rejects_invalid_change(shared_cluster):
    initial_roles = get_roles(shared_cluster)
    used_address = shared_cluster.nodes[0].peer_address
    for command, status, cause in [
        (["members", "add", f"9={used_address}"], 1, "has the address"),
        (["members", "add", "2=127.0.0.1:1"], 1, "is a member already"),
        (["members", "add", "9"], 2, "ID=HOST:PORT"),
        (["members", "remove", "9"], 1, "node 9 is not a member"),
        (["transfer-leader", "9"], 1, "node 9 is not a member"),
    ]:
        assert cause in assert_failure(shared_cluster.run_cli(*command), status)
    assert get_roles(shared_cluster).keys() == initial_roles.keys()


@run_in_event_loop
async def test_change_is_repeated_after_concurrent_change(tmp_path):
    """The leader also changes the configuration, when it assigns a new member's replica."""
    async with run_node(tmp_path) as node:
        addresses = [Address(HOST, port) for port in allocate_ports(2)]
        await asyncio.gather(*map(node.admin.add_member, (2, 3), addresses))
        await node.execute(PrecomputedReply(None))
        assert node.replica.applier.config.members.keys() == {1, 2, 3}
