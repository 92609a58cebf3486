"""The guards of the dashboard's actions, and the permissions of its other routes."""

import pytest

from tests.frontends.http.http_client import DEFAULT_CREDENTIALS, fetch_json, send_request
from tests.support.cluster import wait_until

VIEWER_CREDENTIALS = ("viewer", "secret")


@pytest.fixture
def query(node):
    """Names a pending entry. The user `viewer` may only list and describe streams."""
    client = node.connect_redis()
    client.execute_command("ACL SETUSER viewer reset on >secret ~* +scan +xinfo")
    client.xadd("jobs", {"private": "value"}, "1-1")
    client.xgroup_create("jobs", "g", "0")
    client.xreadgroup("g", "c", {"jobs": ">"})
    [stream] = fetch_json(node, "keys")["keys"]
    [group] = fetch_json(node, f"stream?stream={stream['number']}")["groups"]
    yield f"stream={stream['number']}&key={stream['number']}&group={group['number']}&entry=1-1"
    assert client.xlen("jobs") == 1
    assert client.xpending("jobs", "g")["consumers"] == [{"name": b"c", "pending": 1}]


def post_action(node, action, query, credentials=DEFAULT_CREDENTIALS, **headers):
    headers |= {"X-Tidelog-Action": action} if action else {}
    return send_request(node, f"/api/action?{query}", credentials, "POST", **headers)


@pytest.mark.parametrize("action", ["ack", "release", "delete-entry", "delete-key", "redrive"])
def test_action_needs_a_login_the_permission_and_the_own_origin(node, query, action):
    named_query = f"{query}&name=jobs"
    assert post_action(node, action, named_query, None).status == 401
    response = post_action(node, action, named_query, VIEWER_CREDENTIALS)
    assert (response.status, response.text[:6]) == (403, "NOPERM")
    assert post_action(node, "", named_query).status == 403
    assert post_action(node, action, named_query, **{"Sec-Fetch-Site": "same-site"}).status == 403
    assert post_action(node, action, f"{query}&name=another").status == 409
    assert send_request(node, f"/api/action?{named_query}").status == 405


def test_denied_action_is_logged(node, query):
    post_action(node, "delete-key", f"{query}&name=jobs", VIEWER_CREDENTIALS)
    expected = f'user=viewer client={node.host} db=0 command="DEL jobs" outcome="NOPERM'
    wait_until(lambda: expected in node.read_log())
    [entry] = node.connect_redis(decode_responses=True).acl_log(1)
    assert (entry["username"], entry["object"]) == ("viewer", "del")
    assert entry["client-info"]["port"] == "http"


@pytest.mark.parametrize(
    "route", ["entries", "entry", "entry-item", "key", "schedules", "policies", "stream-policies"]
)
def test_route_needs_the_permission_of_its_command(node, query, route):
    response = send_request(node, f"/api/{route}?{query}", VIEWER_CREDENTIALS)
    assert (response.status, response.text[:6]) == (403, "NOPERM")


def test_routes_and_actions_need_access_to_the_key(node, query):
    node.connect_redis().execute_command("ACL SETUSER viewer resetkeys ~other +@all")
    routes = [
        "stream",
        "entries",
        "entry",
        "entry-item",
        "group",
        "key",
        "schedules",
        "stream-policies",
    ]
    responses = [
        send_request(node, f"/api/{route}?{query}", VIEWER_CREDENTIALS) for route in routes
    ]
    responses += [
        post_action(node, action, f"{query}&name=jobs", VIEWER_CREDENTIALS)
        for action in ("ack", "release", "delete-entry", "delete-key", "redrive", "redrive-group")
    ]
    assert [response.status for response in responses] == [403] * len(responses)
    assert not any("jobs" in response.text for response in responses)
