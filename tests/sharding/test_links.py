"""A shard that has no map yet keeps dialling shard 1 until it reaches a node that can serve it."""

from unittest.mock import Mock

import pytest

from tidelog_node.coordination.links import ShardLinks
from tidelog_node.coordination.messages import ShardNodeStatus, encode_shard_message
from tidelog_node.settings import Address
from tidelog_node.sharding.records import ShardMap

JOIN_ADDRESSES = ["first:9379", "second:9379"]


def build_status(shard_id, is_available):
    return ShardNodeStatus(
        cluster_id="",
        shard_id=shard_id,
        token=f"token{shard_id}",
        node_id=1,
        endpoints={},
        term=1,
        is_leader=False,
        is_available=is_available,
        map_revision=0,
        definitions_revision=0,
        problem="",
    )


@pytest.mark.parametrize(("is_available", "expected"), [(True, []), (False, JOIN_ADDRESSES)])
def test_join_addresses_are_dialled_until_a_linked_node_is_available(is_available, expected):
    host, link, own_status = Mock(), Mock(), build_status(2, True)
    links = ShardLinks(host, [Address.parse(address) for address in JOIN_ADDRESSES], Mock())
    links.tick(own_status, ShardMap())
    links.on_link_opened(link)
    links.on_frame(link, encode_shard_message(build_status(1, is_available)))

    host.reset_mock()
    for _ in range(5):
        links.tick(own_status, ShardMap())
    assert [call.args[0] for call in host.dial.call_args_list] == expected
