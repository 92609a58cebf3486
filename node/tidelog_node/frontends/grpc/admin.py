"""The Admin service: membership changes, leadership transfer, shards, digests and backups."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Final

from tidelog.v1 import admin_pb2
from tidelog_node.frontends.grpc.call import Call, CallHandler
from tidelog_node.frontends.grpc.errors import CallAbortedError
from tidelog_node.frontends.node import Node
from tidelog_node.keyspace.layout import SHARD
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import CommandError
from tidelog_node.replication.admin import AdminError
from tidelog_node.settings import Address
from tidelog_node.sharding.records import FIRST_SHARD_ID, ShardState, decode_record
from tidelog_node.storage.backup_file import BackupDescription, encode_backup
from tidelog_node.storage.overlay import StoreClosedError
from tidelog_node.storage.snapshot import SnapshotReader

SERVICE: Final = admin_pb2.DESCRIPTOR.services_by_name["Admin"]

# Well below the default message limit of gRPC clients, which is 4 MiB.
_CHUNK_BYTES: Final = 2 * MIB
# An open backup prevents the node from reusing freed space and from installing a snapshot.
_SEND_TIMEOUT_SECONDS: Final = 60
_MAP_TIMEOUT_SECONDS: Final = 5.0
_POLL_INTERVAL_SECONDS: Final = 0.02
_PLAN_ACTIONS: Final = {
    admin_pb2.PlanSlotsRequest.ACTION_ADD: "add",
    admin_pb2.PlanSlotsRequest.ACTION_REMOVE: "remove",
    admin_pb2.PlanSlotsRequest.ACTION_REBALANCE: "rebalance",
}


async def _add_member(call: Call) -> None:
    request = await call.receive_first()
    await call.node.admin.add_member(request.node_id, _parse_address(request.address))
    await call.send(admin_pb2.AddMemberResponse())


async def _remove_member(call: Call) -> None:
    request = await call.receive_first()
    await call.node.admin.remove_member(request.node_id)
    await call.send(admin_pb2.RemoveMemberResponse())


async def _replace_member(call: Call) -> None:
    request = await call.receive_first()
    address = _parse_address(request.address) if request.address else None
    await call.node.admin.replace_member(request.node_id, address)
    await call.send(admin_pb2.ReplaceMemberResponse())


async def _transfer_leader(call: Call) -> None:
    request = await call.receive_first()
    await call.node.admin.transfer_leader(request.node_id or None)
    await call.send(admin_pb2.TransferLeaderResponse(leader_id=call.node.get_status().leader_id))


async def _plan_slots(call: Call) -> None:
    request = await call.receive_first()
    action = _PLAN_ACTIONS.get(request.action)
    if action is None:
        raise CommandError(f"ERR unknown action {request.action}".encode())
    if (action == "rebalance") == bool(request.shard_ids):
        raise CommandError(b"ERR shard_ids must be empty for ACTION_REBALANCE, and only for it")
    node = call.node
    if node.shards.is_enabled and node.shards.state is None:
        raise CommandError(b"NOSHARD this node's cluster has not become a shard yet; see its log")
    await node.plan_slots(action, list(request.shard_ids))
    await _wait_for_shard_map(node)
    await call.send(admin_pb2.PlanSlotsResponse())


async def _wait_for_shard_map(node: Node) -> None:
    """Wait until this node has shard 1's current map, so that its status shows the new plan."""
    record = await node.call_shard(FIRST_SHARD_ID, [b"shardstate"])
    assert isinstance(record, bytes)
    revision = decode_record(record, ShardState).shard_map.revision
    deadline = time.monotonic() + _MAP_TIMEOUT_SECONDS
    while (state := node.shards.state) is None or state.shard_map.revision < revision:
        if time.monotonic() > deadline:
            raise AdminError(
                "the plan is stored, but this node has not received it; "
                "follow it with `tidelog shards list` on a node of shard 1"
            )
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


async def _collect_digests(call: Call) -> None:
    await call.receive_first()
    index, digests = await call.node.admin.compute_digests()
    silent_node_ids = [
        member.node_id for member in call.node.get_status().members if member.node_id not in digests
    ]
    await call.send(
        admin_pb2.DigestResponse(index=index, digests=digests, silent_node_ids=silent_node_ids)
    )


async def _stream_backup(call: Call) -> None:
    await call.receive_first()
    reader = await call.node.admin.export_snapshot()
    description = BackupDescription(
        call.node.get_status().cluster_id,
        reader.applied_index,
        taken_at_ms=time.time_ns() // 1_000_000,
        shard_record=reader.get_record(SHARD) or b"",
    )
    chunks = _iterate_backup_chunks(reader, description)
    # A single thread orders `close` after a read that is still running when the call is cancelled.
    executor = ThreadPoolExecutor(1, "backup")
    try:
        while chunk := await asyncio.wrap_future(executor.submit(lambda: next(chunks, b""))):
            response = admin_pb2.BackupResponse(data=chunk, estimated_bytes=reader.total_bytes)
            async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
                await call.send(response)
    except TimeoutError:
        raise AdminError(
            f"the backup was not read for {_SEND_TIMEOUT_SECONDS} s; try again"
        ) from None
    except StoreClosedError:
        raise AdminError(
            "a snapshot replaced this node's data during the backup; try again"
        ) from None
    finally:
        executor.submit(reader.close)
        executor.shutdown(wait=False)


def _iterate_backup_chunks(
    reader: SnapshotReader, description: BackupDescription
) -> Iterator[bytes]:
    for frame in encode_backup(reader, description):
        for start in range(0, len(frame), _CHUNK_BYTES):
            yield frame[start : start + _CHUNK_BYTES]


def _parse_address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise CommandError(f"ERR {error}".encode()) from None


async def _run_authorized(command: str, handler: CallHandler, call: Call) -> None:
    """Run `handler` if the user's ACL rules allow the admin command named `command`."""
    call.access_controller.check_admin_call(call.user, command)
    try:
        await handler(call)
    except AdminError as error:
        raise CallAbortedError("FAILED_PRECONDITION", str(error)) from None


HANDLERS: Final[dict[str, CallHandler]] = {
    "AddMember": partial(_run_authorized, "members", _add_member),
    "RemoveMember": partial(_run_authorized, "members", _remove_member),
    "ReplaceMember": partial(_run_authorized, "members", _replace_member),
    "TransferLeader": partial(_run_authorized, "failover", _transfer_leader),
    "PlanSlots": partial(_run_authorized, "shards", _plan_slots),
    "Digest": partial(_run_authorized, "digest", _collect_digests),
    "Backup": partial(_run_authorized, "backup", _stream_backup),
}
