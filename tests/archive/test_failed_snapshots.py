"""Snapshots whose upload fails or hangs, on a real node with a faulty store."""

import asyncio
import os

from tests.support.in_process_node import run_in_event_loop, run_node, wait_until
from tidelog_node.archive.errors import ObjectStoreError
from tidelog_node.archive.object_store import ObjectStore
from tidelog_node.archive.verification import verify_archive
from tidelog_node.settings import ArchiveLocation, ArchiveSettings
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.wal.disk import LocalDisk

store_object = ObjectStore.put


def run_archived_node(tmp_path, **options):
    archive = ArchiveSettings(ArchiveLocation(f"file://{tmp_path}/archive"), interval_ms=10)
    return run_node(tmp_path, archive=archive, **options)


@run_in_event_loop
async def test_parts_of_failed_attempts_are_deleted(tmp_path, monkeypatch):
    names = set()

    async def put(store, name, data):
        await store_object(store, name, data)
        if "/parts/" in name:
            names.add(name)
            raise ObjectStoreError("the request timed out")

    monkeypatch.setattr(ObjectStore, "put", put)
    async with run_archived_node(tmp_path):
        await wait_until(lambda: len(names) >= 4)
        assert len(list(tmp_path.glob("archive/*/parts/0*"))) <= 1


@run_in_event_loop
async def test_manifest_that_arrives_after_its_timeout_has_its_parts(tmp_path, monkeypatch):
    delayed_puts = []

    async def put(store, name, data):
        if "/snapshots/" in name:
            delayed_puts.append((store, name, data))
            raise ObjectStoreError("the request timed out")
        await store_object(store, name, data)

    monkeypatch.setattr(ObjectStore, "put", put)
    async with run_archived_node(tmp_path) as node:
        await wait_until(lambda: len(delayed_puts) >= 6)
        await store_object(*delayed_puts[0])
        await wait_until(lambda: node.archiver.get_status().restorable_unix_ms)
    report = await verify_archive(delayed_puts[0][0])
    assert (report.damage, report.omissions) == ([], [])


@run_in_event_loop
async def test_hung_snapshot_is_cancelled_before_the_disk_is_full(tmp_path, monkeypatch):
    part_names = []

    async def put(store, name, data):
        if "/parts/" in name:
            part_names.append(name)
            await asyncio.Event().wait()
        await store_object(store, name, data)

    monkeypatch.setattr(ObjectStore, "put", put)
    # The disk becomes nearly full once the upload hangs. Any earlier, the snapshot's own checkpoint
    # could cancel it before its first part.
    reserve_bytes = 2**30
    monkeypatch.setattr(
        LocalDisk, "get_free_bytes", lambda disk: int(reserve_bytes * (1.1 if part_names else 10))
    )
    async with run_archived_node(
        tmp_path, disk_reserve_bytes=reserve_bytes, checkpoint_bytes=1024
    ) as node:
        await wait_until(lambda: part_names and node.is_ready)
        await node.execute(parse_request(0, [b"SET", b"key", os.urandom(2**20)]))
        await wait_until(lambda: node.archiver.get_status().error_count >= 3)
        assert len(part_names) == 1
