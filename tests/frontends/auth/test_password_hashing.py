"""Fair scheduling of password hashes."""

import asyncio

from tidelog_node.frontends.auth.password_hashing import PasswordHasher


def test_hasher_serves_other_hosts_and_queues_before_backlog():
    async def get_completion_order():
        hasher, order = PasswordHasher(), []

        async def compute_hash(label, host, queue_id):
            await hasher.compute_hash(label.encode(), bytes(16), host, queue_id)
            order.append(label)

        backlog = [asyncio.create_task(compute_hash(f"guess{n}", "a", "retry")) for n in range(200)]
        await asyncio.sleep(0)
        await asyncio.gather(
            compute_hash("same host", "a", "first"), compute_hash("other host", "b", "retry")
        )
        for task in backlog:
            task.cancel()
        return order

    assert asyncio.run(get_completion_order()) == ["guess0", "other host", "same host"]
