// The page of one stream: its groups, the details of one group, its schedules and its entries.

import { renderAction } from "./actions.js";
import { fetchJson, fetchJsonOrError } from "./api.js";
import {
  GROUP_COLUMNS, PAGE_ROWS, renderCard, renderName, renderNote, renderPageLink, renderPoliciesCard,
  renderStats, renderTable, sortByName,
} from "./components.js";
import { h } from "./dom.js";
import { renderEntryCard } from "./entry.js";
import { formatAge, formatBytes, formatCount, formatDuration, formatTime } from "./format.js";
import { renderPlot } from "./plot.js";

const HISTORY_POINTS = 300;

export class StreamPage {
  title = "Tidelog";
  // The XRANGE bound of the listed entries, as {start} or {end}. Without one, the list is live.
  bound = {};
  // The start of each page of pending entries, up to the current page.
  pendingStarts = ["-"];
  rates = [];
  backlog = [];

  constructor(query) {
    this.query = query;
  }

  setQuery(query) {
    if (query.group !== String(this.query.group)) this.pendingStarts = ["-"];
    if (query.entry) scrollTo(0, 0);
    this.query = query;
  }

  async load(isLatest) {
    const { query } = this;
    const summary = await fetchJson("stream", query);
    // Keep the first group selected, even if another group's backlog becomes larger.
    if (!query.group && summary.groups.length) query.group = summary.groups[0].number;
    const [page, group, entry, policies, schedules] = await Promise.all([
      fetchJsonOrError("entries", { ...query, ...this.bound }),
      query.group && fetchJsonOrError("group", { ...query, pendingStart: this.pendingStarts.at(-1) }),
      query.entry && fetchJsonOrError("entry", query),
      fetchJsonOrError("stream-policies", query),
      fetchJsonOrError("schedules", query),
    ]);
    if (!isLatest()) return;
    this.recordSample(summary);
    const title = `${summary.stream.name} · Tidelog`;
    // `shownQuery` changes only with the data, so an action always applies to what is shown.
    Object.assign(this, { summary, page, group, entry, policies, schedules, title, shownQuery: query });
  }

  recordSample({ now, stream, lag, pending }) {
    const last = this.lastSample;
    if (last && now - last.now < 0.5) return;
    const rate = last && Math.round(Math.max(0, stream.added - last.added) / (now - last.now));
    if (last) this.rates = [...this.rates.slice(-HISTORY_POINTS), [now, rate]];
    this.backlog = [...this.backlog.slice(-HISTORY_POINTS), [now, lag, pending]];
    this.lastSample = { now, added: stream.added };
  }

  handleControl({ name, value }) {
    const entries = this.page.entries ?? [];
    if (name === "pause") {
      this.bound = this.isLive() ? { end: entries[0]?.id ?? this.summary.stream.lastId } : {};
    } else if (name === "older") this.bound = { end: `(${entries.at(-1).id}` };
    else if (name === "newer") this.bound = { start: entries.length ? `(${entries[0].id}` : "-" };
    else if (name === "position") this.bound = parsePosition(value) ?? this.bound;
    else if (name === "previous") this.pendingStarts.pop();
    else if (name === "next") this.pendingStarts.push(`(${this.group.pending.at(-1).id}`);
  }

  isLive() {
    return !this.bound.start && !this.bound.end;
  }

  render() {
    if (!this.summary) return [];
    const { stream, groups, now } = this.summary;
    const query = this.shownQuery;
    const groupsLabel = groups.length < stream.groups
      && `the ${groups.length} with the largest backlog`;
    const question = `Delete "${stream.name}" permanently, with its `
      + `${formatCount(stream.length)} entries and all its groups?`;
    return [
      h("div.title",
        h("h1", h("a.muted", { href: "#" }, "Streams"), h("span.muted", " / "), renderName(stream.name)),
        renderAction("delete-key", "Delete stream", question, { ...query, name: stream.name })),
      // An optional part keeps its element, so that the inputs after it keep their content.
      h("div", { hidden: !this.entry }, this.entry && renderEntryCard(this.entry, query, stream.name)),
      renderStats([
        ["Length", formatCount(stream.length)],
        ["Total added", formatCount(stream.added)],
        ["Size, uncompressed", formatBytes(stream.bytes)],
        ["Last added", formatAge(stream.lastId, now)],
        ["Database", String(stream.db)],
      ]),
      h("div.pair",
        renderPlot("throughput", "Throughput", ["Entries/s"], this.rates, now),
        renderPlot("backlog", "Backlog", ["Lag", "Pending"], this.backlog, now)),
      renderCard("groups", "Groups", h("span.muted", groupsLabel),
        renderTable(sortByName(groups), "No groups.", GROUP_COLUMNS)),
      h("div.pair", { hidden: !this.group }, this.group ? this.renderGroupCards() : []),
      h("div", { hidden: !this.group?.isOrdered }, this.group?.isOrdered && this.renderLocksCard()),
      this.renderEntriesCard(),
      renderPoliciesCard(this.policies, "No policy applies."),
      renderSchedulesCard(this.schedules),
    ];
  }

  renderEntryLink = ({ id }) => renderPageLink({ ...this.shownQuery, entry: id }, id);

  renderEntriesCard() {
    const { entries = [], hasOlder, hasNewer, error } = this.page;
    const controls = h("div.controls",
      h("input", {
        name: "position", type: "search", "aria-label": "Go to", placeholder: "ID or 2030-01-31 09:00",
      }),
      h("button", { name: "newer", disabled: !hasNewer }, "Newer"),
      h("button", { name: "older", disabled: !hasOlder }, "Older"),
      h("button", { name: "pause" }, this.isLive() ? "Pause" : "Resume"));
    const failureColumns = [
      ["Failed in", ({ deadLetter }) =>
        deadLetter && renderName(`${deadLetter.stream} / ${deadLetter.group}`)],
      ["Reason", ({ deadLetter }) => deadLetter && h("bdi.name.alert", deadLetter.reason), "reason"],
    ];
    return renderCard("entries", this.isLive() ? "Entries, live" : "Entries", controls,
      renderTable(entries, error ?? (hasNewer ? "No entry is that old." : "No entries."), [
        ["ID", this.renderEntryLink, "id"],
        ...(entries.some((entry) => entry.deadLetter) ? failureColumns : []),
        ["Fields", renderFields, "wide"],
      ]));
  }

  renderGroupCards() {
    const { group } = this;
    if (group.error) return [renderCard("consumers", "Consumers", null, renderNote(group.error))];
    const countLabel = group.consumers.length < group.consumerCount
      && `${group.consumers.length} of ${formatCount(group.consumerCount)}`;
    const emptyText = group.consumerCount ? "Too many to list here." : "No consumers.";
    const controls = h("div.controls",
      h("button", { name: "previous", disabled: this.pendingStarts.length < 2 }, "Previous"),
      h("button", { name: "next", disabled: !group.hasMorePending }, "Next"));
    return [
      renderCard("consumers", ["Consumers of ", renderName(group.name)], h("span.muted", countLabel),
        renderTable(sortByName(group.consumers), emptyText, [
          ["Name", (consumer) => renderName(consumer.name)],
          ["Pending", (consumer) => formatCount(consumer.pending), "number"],
          ["Idle", (consumer) => formatDuration(consumer.idleMs), "number"],
        ])),
      renderCard("pending", ["Pending in ", renderName(group.name)], controls,
        renderTable(group.pending, "Nothing is pending.", [
          ["ID", this.renderEntryLink, "id"],
          ["Consumer", (entry) => renderConsumer(entry.idleMs < 0 ? null : entry.consumer)],
          ["Idle", (entry) => formatDuration(entry.idleMs), "number"],
          ["Deliveries", (entry) => formatCount(entry.count), "number"],
        ])),
    ];
  }

  renderLocksCard() {
    const { name, locks } = this.group;
    const remark = locks.length >= PAGE_ROWS && `the first ${PAGE_ROWS}`;
    return renderCard("locks", ["Locked keys in ", renderName(name)], h("span.muted", remark),
      renderTable(locks, "No key is locked.", [
        ["Key", (lock) => renderName(lock.key)],
        ["Held by entry", this.renderEntryLink, "id"],
        ["Consumer", (lock) => renderConsumer(lock.consumer)],
        ["Waiting entries", (lock) => formatCount(lock.queued), "number"],
      ]));
  }
}

// Returns the bound for an entry ID or a date and time, or null while the text is neither.
function parsePosition(text) {
  const position = text.trim();
  if (!position) return {};
  if (/^\d+(-\d+)?$/.test(position) && !/^\d{4}-\d\d$/.test(position)) return { end: position };
  const unixMs = /^\d{4}-\d\d-\d\d[ T]\d\d:\d\d/.test(position) ? Date.parse(position) : NaN;
  return unixMs >= 0 ? { end: String(unixMs) } : null;
}

const renderConsumer = (name) => (name == null ? h("span.muted", "released") : renderName(name));

function renderFields({ fields, moreFields }) {
  return [
    ...fields.map(([field, value]) => h("span.field", h("bdi.muted", field), " ", h("bdi", value))),
    moreFields > 0 && h("span.muted", `and ${formatCount(moreFields)} more`),
  ];
}

function renderSchedulesCard({ schedules = [], limit, error }) {
  const renderRule = ({ name, intervalMs, cron }) => {
    if (name == null) return "once";
    return renderName(`${name}: ${intervalMs ? `every ${formatDuration(intervalMs)}` : cron}`);
  };
  const remark = schedules.length >= limit && `the first ${limit} of each kind`;
  return renderCard("schedules", "Schedules", h("span.muted", remark),
    renderTable(schedules, error ?? "Nothing is scheduled.", [
      ["Next", (schedule) => formatTime(schedule.dueMs), "label"],
      ["Rule", renderRule, "reason"],
      ["Fields", renderFields, "wide"],
    ]));
}
