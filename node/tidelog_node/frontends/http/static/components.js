// The components that several pages use.

import { h } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";

export const PAGE_ROWS = 50;

export const renderName = (text) => h("bdi.name", text || "(empty name)");

export const renderPageLink = (query, content) =>
  h("a", { href: `#${new URLSearchParams(query)}` }, content);

export const renderLink = (db, stream, text, group) =>
  renderPageLink({ db, stream, ...(group ? { group } : {}) }, renderName(text));

export const renderNote = (text) => h("p.note", text);

export function renderCard(id, title, headerContent, ...body) {
  return h("section.card", { id }, h("div.heading", h("h2", title), headerContent), ...body);
}

export function renderStats(pairs) {
  return h("dl.stats", pairs.map(([label, value]) => h("div", h("dt", label), h("dd", value))));
}

// Each column is [heading, a function that renders a row's cell, an optional CSS class].
export function renderTable(rows, emptyText, columns) {
  if (!rows.length) return renderNote(emptyText);
  const renderCells = (tag, getContent) =>
    columns.map((column) => h(column[2] ? `${tag}.${column[2]}` : tag, getContent(column)));
  return h("div.scroller", h("table",
    h("thead", h("tr", renderCells("th", ([heading]) => heading))),
    h("tbody", rows.map((row) => h("tr", renderCells("td", ([, renderCell]) => renderCell(row))))),
  ));
}

// The API orders rows by backlog. Sorting by name keeps them from moving at every refresh.
export function sortByName(rows) {
  const getLabel = (row) => `${row.stream?.name ?? ""} ${row.name}`;
  return rows.toSorted((left, right) => getLabel(left).localeCompare(getLabel(right)));
}

export function renderPoliciesCard({ policies = [], count, error }, emptyText) {
  const remark = count > policies.length && `${policies.length} of ${formatCount(count)}`;
  return renderCard("policies", "Policies", h("span.muted", remark),
    renderTable(policies, error ?? emptyText, [
      ["Streams", (policy) => renderName(policy.pattern)],
      ["Groups", (policy) => (policy.group == null ? "–" : renderName(policy.group))],
      ["Options", (policy) => renderName(policy.options), "wide"],
    ]));
}

export const GROUP_COLUMNS = [
  ["Group", (group) => renderLink(group.db, group.stream.number, group.name, group.number)],
  ["Lag", (group) => formatCount(group.lag), "number"],
  ["Pending", (group) => formatCount(group.pending), "number"],
  ["Oldest pending", (group) => formatDuration(group.oldestPendingMs), "number"],
  ["Consumers", (group) => formatCount(group.consumers), "number"],
];
