"""The dashboard in headless Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.frontends.http.http_client import PASSWORD, REFRESH_TIMEOUT_SECONDS, fetch_json
from tests.support.host_network import lock_host_network
from tests.support.sharded_cluster import ShardedCluster

# The first test's fixtures may wait for all of the Docker tests.
pytestmark = pytest.mark.timeout(func_only=True)

MARKUP = '<img src=x onerror="document.title=1"><script>alert(1)</script>'
expect.set_options(timeout=1000 * REFRESH_TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with lock_host_network(), sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, node):
    """The overview page, authenticated. It must raise no error and request no other origin."""
    origin, errors = f"http://{node.host}:{node.http_port}/", []
    credentials = {"username": "default", "password": PASSWORD}
    with browser.new_context(http_credentials=credentials) as context:
        context.set_default_timeout(1000 * REFRESH_TIMEOUT_SECONDS)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on(
            "console", lambda message: "Content Security" in message.text and errors.append(message)
        )
        page.on(
            "request", lambda request: request.url.startswith(origin) or errors.append(request.url)
        )
        page.goto(origin)
        yield page
    assert errors == []


def save_screenshot(page, name):
    """With TIDELOG_SCREENSHOTS set to a directory, save the page there for a person to look at."""
    if directory := os.environ.get("TIDELOG_SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png", full_page=True)


def get_first_row_cells(page, card):
    return page.locator(f"#{card} tbody tr").first.locator("td")


def test_dashboard_shows_nodes_groups_consumers_and_entries(page, node):
    expect(page.locator("#nodes")).to_contain_text(re.compile("Node 1.*leader"))
    expect(page.locator("#health")).to_contain_text("Healthy")
    client = node.connect_redis()
    client.execute_command("XPOLICY", "SET", "orders", "GROUP", "*", "DEADLETTER", "failed")
    ids = [client.xadd("orders", {"item": f"rope {n}"}).decode() for n in range(9)]
    client.xgroup_create("orders", "billing", "0")
    client.xreadgroup("billing", "worker-1", {"orders": ">"}, count=3)
    client.execute_command("XNACK", "orders", "billing", "FATAL", "IDS", 1, ids[0])

    any_text = re.compile(".")
    expect(get_first_row_cells(page, "groups")).to_have_text(
        ["orders", "billing", "6", "2", any_text, "1"]
    )
    expect(get_first_row_cells(page, "dead-letters")).to_have_text(["failed", "1", any_text])
    expect(page.locator("#backlog .legend")).to_have_text("Lag 6Pending 2")
    expect(page.locator("#throughput path.line")).to_have_count(2)
    assert any(
        writes and commands for _, writes, commands in fetch_json(node, "overview")["throughput"]
    )

    page.get_by_role("link", name="billing").click()
    expect(get_first_row_cells(page, "consumers")).to_have_text(["worker-1", "2", any_text])
    expect(get_first_row_cells(page, "pending")).to_have_text([ids[1], "worker-1", any_text, "1"])
    expect(get_first_row_cells(page, "entries")).to_have_text([ids[-1], "item rope 8"])
    new_id = client.xadd("orders", {"item": "anchor"}).decode()
    expect(get_first_row_cells(page, "entries")).to_have_text([new_id, "item anchor"])

    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    client.xadd("orders", {"item": "sail"})
    expect(page.locator(".stats dd").first).to_have_text("11")
    expect(get_first_row_cells(page, "entries").first).to_have_text(new_id)

    client.delete("orders")
    expect(page.get_by_role("alert")).to_have_text("This stream no longer exists.")


def test_dashboard_escapes_markup_in_user_data(page, node):
    client = node.connect_redis()
    client.xadd(MARKUP, {MARKUP: MARKUP, "binary": b"\xff\x1b", "long": "é" * 100_000})
    client.xgroup_create(MARKUP, MARKUP, "0")
    client.xreadgroup(MARKUP, MARKUP, {MARKUP: ">"})

    page.locator("#keys").get_by_role("link", name=MARKUP).click()
    for card in ("groups", "consumers"):
        expect(get_first_row_cells(page, card).first).to_have_text(MARKUP)
    expect(page.locator("#entries .field")).to_have_text(
        [f"{MARKUP} {MARKUP}", "binary \\xff\\x1b", f"long {'é' * 150}… (200,000 bytes)"]
    )
    expect(page.locator("main img, main script")).to_have_count(0)


def test_dashboard_paginates_and_searches_streams(page, node):
    pipeline = node.connect_redis().pipeline(transaction=False)
    for index in range(3000):
        pipeline.xadd(f"Order:{index:04}", {"n": 1})
    pipeline.execute()
    names = page.locator("#keys tbody a")

    expect(names).to_have_text([f"Order:{index}" for index in range(2999, 2949, -1)])
    page.get_by_role("button", name="Older").click()
    expect(names.first).to_have_text("Order:2949")
    page.get_by_role("button", name="Newer").click()
    expect(names.first).to_have_text("Order:2999")

    page.get_by_role("searchbox").fill("order:000")
    expect(names).to_have_text([f"Order:000{index}" for index in range(9, -1, -1)])
    expect(page.get_by_role("searchbox")).to_be_focused()


def test_overview_lists_the_worst_group_first_while_a_key_search_runs(page, node):
    client, group_names = node.connect_redis(), page.locator("#groups td:nth-child(2)")
    for group in ("audit", "billing"):
        client.xgroup_create("orders", group, "$", mkstream=True)
    # The scan that finds new groups can be due later than a held request times out.
    expect(group_names).to_have_text(["audit", "billing"])

    held_routes = []
    page.route("**/api/keys?*", lambda route: held_routes.append(route))
    page.reload()
    expect(page.locator("#health")).to_contain_text("Healthy", timeout=9000)  # A request's is 10 s.
    pipeline = client.pipeline()
    for index in range(10):
        pipeline.xadd("orders", {"n": index})
    pipeline.xgroup_setid("orders", "audit", "$").execute()

    expect(group_names).to_have_text(["billing", "audit"])
    expect(page.locator("#keys")).to_contain_text("Searching…")
    for route in held_routes:
        route.continue_()
    page.unroute_all()
    expect(page.locator("#keys tbody a")).to_have_text(["orders"])


def confirm_action(page, label, expected_result):
    page.get_by_role("main").get_by_role("button", name=label, exact=True).click()
    page.get_by_role("dialog").get_by_role("button", name=label).click()
    expect(page.get_by_role("status")).to_have_text(expected_result)


def open_entry(page, card, entry_id):
    page.locator(f"#{card}").get_by_role("link", name=entry_id, exact=True).click()
    expect(page.locator("#entry h2")).to_have_text(f"Entry {entry_id}")


def test_dashboard_pages_through_entries_and_opens_one_whole(page, node):
    client, start_ms = node.connect_redis(), 1_700_000_000_000
    ids = [client.xadd("log", {"n": n}, f"{start_ms + 60_000 * n}-0").decode() for n in range(60)]
    large_value = b"\xff" + bytes(300_000)
    last_id = client.xadd("log", {"text": "x" * 5000 + "end", "large": large_value}).decode()
    page.locator("#keys").get_by_role("link", name="log").click()
    first_id = get_first_row_cells(page, "entries").first

    for label, index in [("Older", 35), ("Older", 10), ("Newer", 35)]:
        page.get_by_role("button", name=label).click()
        expect(first_id).to_have_text(ids[index])
    for position, index in [(ids[7], 7), ("2023-11-14T22:33:20Z", 20)]:
        page.get_by_label("Go to").fill(position)
        expect(first_id).to_have_text(ids[index])
    page.get_by_role("button", name="Resume").click()

    open_entry(page, "entries", last_id)
    expect(page.locator("#entry .value").first).to_have_text("x" * 5000 + "end")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == large_value


def test_on_call_engineer_inspects_releases_acks_redrives_and_deletes(page, node):
    client = node.connect_redis()
    options = "REDELIVER 600000 DEADLETTER jobs:dead ORDERBY customer"
    client.execute_command(f"XPOLICY SET jobs GROUP mail {options}")
    client.execute_command("XRECUR SET jobs report EVERY 7200000 FIELDS kind report")
    client.execute_command("XSCHEDULE jobs DELAY 3600000 kind reminder")
    ids = [client.xadd("jobs", {"customer": name}).decode() for name in "abcdea"]
    client.xgroup_create("jobs", "mail", "0")
    client.xreadgroup("mail", "worker-1", {"jobs": ">"})
    nack = ("XNACK", "jobs", "mail")
    client.execute_command(*nack, "FAIL", "IDS", 1, ids[1], "DELAY", 600000, "REASON", "timeout")
    client.execute_command(*nack, "FATAL", "IDS", 3, *ids[2:5], "REASON", MARKUP)

    def list_pending():
        rows = client.xpending_range("jobs", "mail", "-", "+", 10)
        return {row["message_id"].decode(): row["consumer"] for row in rows}

    expect(page.locator("#policies")).to_contain_text(options)
    page.get_by_role("link", name="mail").click()
    expect(page.locator("#policies")).to_contain_text(options)
    expect(page.locator("#schedules tbody tr")).to_contain_text(["every 2 h", "reminder"])
    expect(get_first_row_cells(page, "locks")).to_have_text(["a", ids[0], "worker-1", "1"])
    open_entry(page, "pending", ids[1])
    expect(page.locator("#entry")).to_contain_text(
        re.compile("retry at.*failuretimeout.*customerb")
    )
    save_screenshot(page, "pending")

    page.get_by_role("button", name="Acknowledge").click()
    save_screenshot(page, "confirmation")
    page.get_by_role("button", name="Cancel").click()
    open_entry(page, "pending", ids[0])
    confirm_action(page, "Release", "The entry is released.")
    assert list_pending() == {ids[0]: b"", ids[1]: b""}
    confirm_action(page, "Acknowledge", "The entry is acknowledged.")
    # The refresh after an action moves the controls, so a click during it could miss.
    expect(page.locator("#entry button")).to_have_text(["Delete"])
    confirm_action(page, "Delete", "The entry is deleted.")
    assert ids[0] not in list_pending() and client.xrange("jobs", ids[0], ids[0]) == []

    page.get_by_role("link", name="Tidelog").click()
    page.locator("#dead-letters").get_by_role("link", name="jobs:dead").click()
    expect(get_first_row_cells(page, "entries").nth(2)).to_have_text(MARKUP)
    dead_ids = [entry_id.decode() for entry_id, _ in client.xrange("jobs:dead")]
    open_entry(page, "entries", dead_ids[0])
    save_screenshot(page, "dead-letter")
    confirm_action(page, "Redrive", "Dead letters redriven: 1.")
    expect(page.locator("#entries tbody tr")).to_have_count(2)
    open_entry(page, "entries", dead_ids[2])
    confirm_action(page, "Redrive all", "Dead letters redriven: 2.")
    [[_, entries]] = client.xreadgroup("mail", "worker-2", {"jobs": ">"})
    assert sorted(entry_id.decode() for entry_id, _ in entries) == ids[2:]
    assert client.xlen("jobs:dead") == 0
    expect(page.locator("main img, main script")).to_have_count(0)
    node.wait_for_log(f'user=default client={node.host} db=0 command="XACK jobs mail {ids[0]}"')
    client.execute_command("XPOLICY DEL jobs GROUP mail")


def test_dashboard_shows_and_deletes_keys_of_other_types(page, node):
    client = node.connect_redis()
    client.set("text", MARKUP, ex=7300)
    client.hset("user", "name", "ann")
    client.sadd("tags", "red")
    client.zadd("ranks", {"ann": 1.5})
    client.rpush("queue", *range(60))
    expected_rows = {"text": [MARKUP], "user": ["name", "ann"], "tags": ["red"]}
    for key, cells in (expected_rows | {"ranks": ["ann", "1.5"], "queue": ["0"]}).items():
        page.get_by_role("link", name="Tidelog").click()
        page.get_by_label("Types").select_option("other")
        page.locator("#keys").get_by_role("link", name=key).click()
        expect(get_first_row_cells(page, "content")).to_have_text(cells)
    page.get_by_role("button", name="Next").click()
    expect(get_first_row_cells(page, "content")).to_have_text(["50"])
    save_screenshot(page, "list")
    confirm_action(page, "Delete key", "The key is deleted.")
    assert client.dbsize() == 4 and not client.exists("queue")


def test_page_of_another_origin_cannot_act_with_stored_credentials(page, node):
    client = node.connect_redis()
    client.xadd("orders", {"n": 1})
    [stream] = fetch_json(node, "keys")["keys"]
    url = f"http://{node.host}:{node.http_port}/api/action?stream={stream['number']}&name=orders"
    other_page = page.context.new_page()
    other_page.route(
        "**/other",
        lambda route: route.fulfill(
            content_type="text/html", body=f'<form method=post action="{url}">'
        ),
    )
    other_page.goto(f"http://{node.host}:{node.resp_port}/other")
    request = (
        "{method: 'POST', credentials: 'include', headers: {'X-Tidelog-Action': 'delete-key'}}"
    )
    assert other_page.evaluate(f"fetch('{url}', {request}).catch(() => 'blocked')") == "blocked"
    with other_page.expect_response(url) as response:
        other_page.evaluate("document.forms[0].submit()")
    assert response.value.status == 403
    assert client.exists("orders")


def test_dashboard_reports_unreachable_node(page):
    expect(page.locator("#health")).to_contain_text("Healthy")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("does not respond")
    expect(page.locator("#health")).to_contain_text("Unknown")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_dashboard_shows_every_shard(browser, tmp_path):
    with ShardedCluster(tmp_path, 2, size=1) as cluster, browser.new_context() as context:
        second = cluster.shards[2].nodes[0]
        page = context.new_page()
        page.goto(f"http://{second.host}:{second.http_port}/")
        rows = page.locator("#shards tbody tr")
        expect(rows.first.locator("td"), "shard 1").to_have_text(
            ["Shard 1", "active", "8,192", "8,192", "0", "Node 1 (leader)"]
        )
        rows.first.get_by_role("link").click()
        expect(page.locator("#shards")).to_contain_text("page shows shard 1")
        second.kill()
        expect(page.locator("#health")).to_contain_text("Shard 2 is unavailable")


def test_dashboard_asks_for_a_reload_if_a_script_fails_to_load(page):
    page.route("**/static/plot.js", lambda route: route.abort())
    page.reload()
    expect(page.get_by_role("main")).to_contain_text("reload the page")

    page.unroute_all()
    page.reload()
    expect(page.locator("#health")).to_contain_text("Healthy")
    expect(page.get_by_role("main")).not_to_contain_text("reload the page")
