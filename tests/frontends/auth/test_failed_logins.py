"""The rate limit on the log of failed logins."""

import asyncio

from structlog.testing import capture_logs

from tidelog_node.frontends.auth.client_address import ClientAddress
from tidelog_node.frontends.auth.failed_logins import FailedLoginTracker


def test_failed_logins_log_is_bounded_and_counts_every_failure():
    async def record_failures():
        failed_logins = FailedLoginTracker(log_interval_seconds=0.01)
        for index in range(5000):
            failed_logins.record_failure(
                ClientAddress("resp", f"127.0.0.1:{index}"), b"\xff\n%d" % (index // 2)
            )
        await asyncio.sleep(0.05)

    with capture_logs() as events:
        asyncio.run(record_failures())
    assert [event["user"] for event in events[:-1]] == [f"\\xff\\n{index}" for index in range(10)]
    assert events[-1]["count"] == 4990
