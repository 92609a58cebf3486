// Selects the page from the URL fragment, and refreshes it every second while the tab is visible.

import { clearResult, runAction } from "./actions.js";
import { h, patchChildren } from "./dom.js";
import { KeyPage } from "./key.js";
import { Overview } from "./overview.js";
import { fetchJsonOrError } from "./api.js";
import { isShardServing } from "./shards.js";
import { StreamPage } from "./stream.js";

const REFRESH_MS = 1000;
const main = document.getElementById("page");
const health = document.getElementById("health");
const errorBanner = document.getElementById("error");

let page;
let cluster;
// Identifies the latest refresh. The results of earlier refreshes are discarded.
let latestRefreshId = 0;
let refreshTimer;

function assessHealth({ status: { ready, no_space: isFull, members }, sharding }) {
  const shards = sharding?.shards ?? [];
  const downShard = shards.find((shard) => shard.slots && !isShardServing(shard));
  const nodeFlags = shards.length
    ? shards.flatMap((shard) => shard.nodes.map((node) => node.isAvailable))
    : members.map((member) => member.reachable);
  const unreachableCount = nodeFlags.filter((isUp) => !isUp).length;
  if (!ready) return ["bad", "No leader, or catching up"];
  if (isFull) return ["bad", "A disk is full: new entries are rejected"];
  if (downShard) return ["bad", `Shard ${downShard.id} is unavailable`];
  if (!unreachableCount) return ["good", "Healthy"];
  return ["degraded", `${unreachableCount} of ${nodeFlags.length} nodes unreachable`];
}

function renderPage() {
  document.title = page.title;
  patchChildren(main, page.render(cluster));
}

function renderHealth(isCurrent) {
  if (!cluster) return;
  const [kind, text] = isCurrent ? assessHealth(cluster) : ["bad", "Unknown"];
  const detail = `term ${cluster.status.term} · version ${cluster.version}`;
  patchChildren(health, [h(`span.badge.${kind}`, text), h("span.muted", detail)]);
}

async function refresh() {
  clearTimeout(refreshTimer);
  const refreshId = ++latestRefreshId;
  const isLatest = () => refreshId === latestRefreshId;
  if (!document.hidden) {
    const [overview, pageError] = await Promise.all([
      fetchJsonOrError("overview"),
      page.load(isLatest).catch((error) => error.message),
    ]);
    if (!isLatest()) return;
    if (!overview.error) cluster = overview;
    errorBanner.textContent = pageError ?? overview.error ?? "";
    errorBanner.hidden = !errorBanner.textContent;
    renderHealth(!overview.error);
    renderPage();
  }
  refreshTimer = setTimeout(refresh, REFRESH_MS);
}

function navigate() {
  const query = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (query.stream && query.stream === page?.query?.stream) page.setQuery(query);
  else {
    const Page = (query.stream && StreamPage) || (query.key && KeyPage) || Overview;
    page?.close?.();
    page = new Page(query, () => cluster && renderPage());
    main.replaceChildren();
  }
  refresh();
}

function handleControl(control) {
  page.handleControl(control);
  refresh();
}

async function handleAction(button) {
  const isKeyDeletion = button.dataset.action === "delete-key";
  if (await runAction(button) && isKeyDeletion) location.hash = "";
  refresh();
}

main.addEventListener("input", (event) => handleControl(event.target));
main.addEventListener("click", (event) => {
  if (event.target.matches("a, button")) clearResult();
  if (event.target.matches("[data-action]")) handleAction(event.target);
  else if (event.target.matches("button")) handleControl(event.target);
});
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", refresh);
navigate();
