"""The Cluster service: a node's status, and its view of the shards."""

from typing import Any, Final

from tidelog.v1 import cluster_pb2
from tidelog.v1.framing import FRAMED_PROTOCOL_VERSION
from tidelog_node.coordination.view import ShardView
from tidelog_node.frontends.grpc.call import Call

SERVICE: Final = cluster_pb2.DESCRIPTOR.services_by_name["Cluster"]


async def serve_status(call: Call) -> None:
    await call.receive_first()
    status, view = call.node.get_status(), call.node.shards.get_view()
    response = _copy_fields(
        cluster_pb2.StatusResponse,
        status,
        members=[_copy_fields(cluster_pb2.Member, member) for member in status.members],
        ready=status.ready and call.node.is_available,
        shard_id=view and view.shard_id,
        sharded_cluster_id=view and view.cluster_id,
        shards=view and list(map(_build_shard, view.shards)),
        is_moving=view and view.is_moving,
        framed_protocol_version=FRAMED_PROTOCOL_VERSION,
    )
    await call.send(response)


def _build_shard(shard: ShardView) -> Any:
    return _copy_fields(
        cluster_pb2.Shard,
        shard,
        slot_ranges=[{"start": start, "stop": stop} for start, stop in shard.slot_ranges],
        nodes=[_copy_fields(cluster_pb2.ShardNode, node) for node in shard.nodes],
    )


def _copy_fields(message_type: Any, source: object, **overrides: object) -> Any:
    """Build a `message_type` from the attributes of `source` that are named like its fields."""
    names = message_type.DESCRIPTOR.fields_by_name.keys() - overrides.keys()
    return message_type(**{name: getattr(source, name) for name in names}, **overrides)
