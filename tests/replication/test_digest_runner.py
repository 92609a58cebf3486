"""The cancellation of a digest, whose view of the store prevents the reuse of freed pages."""

import asyncio
import os
import shutil
import time

import pytest

from tests.support.in_process_node import run_in_event_loop, run_node, wait_until
from tidelog_node.cluster.messages import StateDigest
from tidelog_node.replication.admin import AdminError
from tidelog_node.state_machine import digest
from tidelog_node.state_machine.command_table import parse_request


@pytest.fixture
def digest_results(monkeypatch):
    """Each digest runs until it is cancelled. Its result is None until then."""
    results, hash_records = [], digest._hash_records

    def hash_after_cancellation(records, is_cancelled):
        results.append(None)
        deadline = time.monotonic() + 30
        while not is_cancelled() and time.monotonic() < deadline:
            time.sleep(0.01)
        results[-1] = hash_records(records, is_cancelled)
        return results[-1]

    monkeypatch.setattr(digest, "_hash_records", hash_after_cancellation)
    return results


async def start_comparison(node, digest_results):
    await node.execute(parse_request(0, [b"SET", b"key", b"value"]))
    comparison = asyncio.create_task(node.admin.compute_digests())
    await wait_until(lambda: digest_results)
    return comparison


@run_in_event_loop
async def test_digest_is_cancelled_before_the_disk_is_full(tmp_path, digest_results):
    reserve_bytes = shutil.disk_usage(tmp_path).free * 9 // 10
    async with run_node(tmp_path, disk_reserve_bytes=reserve_bytes, checkpoint_bytes=1024) as node:
        comparison = await start_comparison(node, digest_results)
        await node.execute(parse_request(0, [b"SET", b"key", os.urandom(2**20)]))
        with pytest.raises(AdminError, match="node 1 cancelled its digest"):
            await comparison
        await wait_until(lambda: digest_results != [None])
        assert digest_results == [b""]


@run_in_event_loop
async def test_digest_is_cancelled_when_the_node_stops(tmp_path, digest_results):
    async with run_node(tmp_path) as node:
        (await start_comparison(node, digest_results)).cancel()
    assert digest_results == [b""]


@run_in_event_loop
async def test_comparison_fails_if_a_restart_discards_a_digest(tmp_path, digest_results):
    async with run_node(tmp_path) as node:
        comparison = await start_comparison(node, digest_results)
        runner = node.replica.store_tasks.digest_runner
        runner.digest = StateDigest(runner.digest.nonce)  # As after a start from a checkpoint.
        with pytest.raises(AdminError, match="a restart"):
            await comparison
