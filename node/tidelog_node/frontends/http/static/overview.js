// The overview page: shards, nodes, plots, groups, dead letters, the keys and the policies.

import { h } from "./dom.js";
import { fetchJsonOrError } from "./api.js";
import {
  GROUP_COLUMNS, PAGE_ROWS, renderCard, renderLink, renderName, renderNote, renderPageLink,
  renderPoliciesCard, renderStats, renderTable, sortByName,
} from "./components.js";
import { formatAge, formatBytes, formatCount, formatDuration, formatExpiry } from "./format.js";
import { renderPlot } from "./plot.js";
import { renderShardsCard } from "./shards.js";

export class Overview {
  title = "Tidelog";
  db = 0;
  search = "";
  types = "stream";
  policies = {};
  // The start cursor of each page, up to the current page.
  cursors = [0];
  list = { keys: [], cursor: 0, isSearching: true };
  // When to reload the list. A slow search is repeated less often, to limit the load on the node.
  nextListLoadAt = 0;
  // Identifies the running load of the list. It is null while there is none.
  listLoad = null;

  constructor(_query, renderPage) {
    this.renderPage = renderPage;
  }

  // Does not wait for the list: among many keys, a search would delay the rest of the page.
  async load() {
    if (!this.listLoad && performance.now() >= this.nextListLoadAt) this.loadList();
  }

  close() {
    this.listLoad = null;
  }

  async loadList() {
    const listLoad = this.listLoad = Symbol();
    const startedAt = performance.now();
    this.policies = await fetchJsonOrError("policies", { db: this.db });
    let list = { keys: [], cursor: this.cursors.at(-1) };
    do {
      const query = { db: this.db, types: this.types, search: this.search, cursor: list.cursor };
      const response = await fetchJsonOrError("keys", query);
      if (this.listLoad !== listLoad) return;
      list = { ...response, types: query.types, keys: [...list.keys, ...(response.keys ?? [])] };
      list.isSearching = Boolean(list.cursor) && list.keys.length < PAGE_ROWS;
      if (!list.isSearching || !this.nextListLoadAt) this.list = list;
      this.renderPage();
    } while (list.isSearching);
    this.listLoad = null;
    this.nextListLoadAt = performance.now() + 20 * (performance.now() - startedAt - 100);
  }

  handleControl(control) {
    if (control.name === "next") this.cursors.push(this.list.cursor);
    else if (control.name === "previous") this.cursors.pop();
    else Object.assign(this, { [control.name]: control.value, cursors: [0] });
    this.nextListLoadAt = 0;
    this.listLoad = null;
  }

  render(cluster) {
    const { status, sharding, totals, now } = cluster ?? {};
    if (!cluster) return [this.renderKeysCard([0], Date.now() / 1000)];
    const formatTotal = (value) => (totals.time ? formatCount(value) : "counting…");
    return [
      sharding && renderShardsCard(sharding),
      h("div.nodes", { id: "nodes" },
        status.members.map((member) => renderNodeCard(member, status))),
      renderStats([
        ["Streams", formatTotal(totals.streams)],
        ["Entries", formatTotal(totals.entries)],
        ["Groups", formatTotal(totals.groups)],
        ["Used disk space", formatBytes(status.state_bytes + status.log_bytes)],
        ["Free disk space", formatBytes(status.free_bytes)],
      ]),
      h("div.pair",
        renderPlot("throughput", "Throughput",
          [sharding ? "Shard writes/s" : "Cluster writes/s", "Node commands/s"],
          cluster.throughput, now),
        renderPlot("backlog", "Backlog", ["Lag", "Pending"], cluster.backlog, now)),
      h("div.pair.uneven", renderGroupsCard(cluster), renderDeadLettersCard(cluster)),
      this.renderKeysCard(cluster.databases, now),
      renderPoliciesCard(this.policies, "None. XPOLICY SET adds retention, retries and dead letters."),
    ];
  }

  renderKeysCard(databases, now) {
    const { keys, types, cursor, error, isSearching } = this.list;
    const controls = h("div.controls",
      h("select", { name: "db", "aria-label": "Database", hidden: databases.length < 2 },
        databases.map((db) => h("option", { value: db }, `Database ${db}`))),
      h("select", { name: "types", "aria-label": "Types" },
        h("option", { value: "stream" }, "Streams"), h("option", { value: "other" }, "Other types")),
      h("input", { name: "search", type: "search", placeholder: "Search by name", "aria-label": "Search" }),
      h("button", { name: "previous", disabled: this.cursors.length < 2 }, "Newer"),
      h("button", { name: "next", disabled: !cursor || isSearching }, "Older"));
    const emptyText = this.search ? "No name matches the search." : "None yet.";
    return renderCard("keys", "Keys", controls,
      renderTable(keys, error ?? (isSearching ? "Searching…" : emptyText), listKeyColumns(types, now)),
      isSearching && keys.length > 0 && renderNote("Searching…"));
  }
}

function listKeyColumns(types, now) {
  if (types === "other") {
    return [
      ["Name", (key) => renderPageLink({ db: key.db, key: key.number }, renderName(key.name))],
      ["Type", (key) => key.type],
      ["Size", (key) => formatBytes(key.bytes), "number"],
      ["Expires in", (key) => formatExpiry(key.expiresMs, now), "number"],
    ];
  }
  return [
    ["Name", (stream) => renderLink(stream.db, stream.number, stream.name)],
    ["Length", (stream) => formatCount(stream.length), "number"],
    ["Groups", (stream) => formatCount(stream.groups), "number"],
    ["Last ID", (stream) => stream.lastId, "number.id"],
    ["Last added", (stream) => formatAge(stream.lastId, now), "number"],
  ];
}

function renderNodeCard(member, status) {
  const lagEntries = Math.max(0, status.commit_index - member.applied_index);
  const state = member.reachable ? `applied ${formatCount(member.applied_index)}` : "unreachable";
  return h(`div.node.${member.reachable ? member.role : "down"}`,
    { title: `${formatCount(lagEntries)} log entries behind` },
    h("div", h("b", `Node ${member.node_id}`),
      member.node_id === status.node_id && h("span.muted", " (this node)"),
      h("span.badge", member.role)),
    h("div.muted", h("span.id", member.endpoints.resp ?? member.address), h("span", state)));
}

// Compares only the number of digits, so that rows do not move at every refresh.
function sortByBacklog(groups) {
  const countDigits = (group) => String(group.lag + group.pending).length;
  return sortByName(groups).sort((left, right) => countDigits(right) - countDigits(left));
}

function renderGroupsCard({ groups, totals, now }) {
  const stream = ["Stream", (group) => renderLink(group.db, group.stream.number, group.stream.name)];
  const staleMs = Math.round(1000 * (now - totals.time));
  const remarks = [
    groups.length < totals.groups && `the ${groups.length} with the largest backlog`,
    totals.time && staleMs > 5000 && `selected ${formatDuration(staleMs)} ago`,
  ];
  return renderCard("groups", "Groups", h("span.muted", remarks.filter(Boolean).join(", ")),
    renderTable(sortByBacklog(groups), totals.time ? "No consumer groups yet." : "Scanning…",
      [stream, ...GROUP_COLUMNS]));
}

function renderDeadLettersCard({ deadLetters, now }) {
  return renderCard("dead-letters", "Dead letters", null,
    renderTable(deadLetters, "None. A policy with DEADLETTER sends failed entries here.", [
      ["Stream", (stream) => renderLink(stream.db, stream.number, stream.name)],
      ["Entries", (stream) => h(stream.length ? "b.alert" : "span", formatCount(stream.length)), "number"],
      ["Newest", (stream) => formatAge(stream.lastId, now), "number"],
    ]));
}
