"""Consecutive requests share a node of the queue only if no reply must come between them."""

import pytest

from tidelog_node.frontends.resp.pending_requests import PendingRequest, PendingRequestQueue


@pytest.fixture
def queue():
    queue = PendingRequestQueue()
    queue.append(PendingRequest(1.0, 10, False))
    return queue


def test_shared_node_finishes_with_its_last_request(queue):
    assert queue.extend_newest(1.0, 20, False) and queue.extend_newest(1.0, 30, False)
    assert queue.count == 3
    assert [queue.pop_oldest().is_finished() for _ in range(3)] == [False, False, True]
    assert queue.newest is None and not queue.extend_newest(1.0, 40, False)


@pytest.mark.parametrize("arguments", [(2.0, 20, False), (1.0, 20, True), (1.0, 100_000, False)])
def test_different_request_needs_its_own_node(queue, arguments):
    assert not queue.extend_newest(*arguments)
    assert queue.count == 1


@pytest.mark.parametrize(
    ("field", "value"), [("is_muted", True), ("is_local", True), ("queued_replies", [b"PONG"])]
)
def test_node_with_a_mode_or_a_queued_reply_is_not_shared(queue, field, value):
    setattr(queue.newest, field, value)
    assert not queue.extend_newest(1.0, 20, False)
