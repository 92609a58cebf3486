// The card of one entry: all its fields, its delivery or its failure, and the actions on it.

import { renderAction } from "./actions.js";
import { buildUrl } from "./api.js";
import { renderCard, renderName, renderNote, renderPageLink, renderTable } from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatTime } from "./format.js";

// `query` names the stream, the group and the entry.
export function renderEntryCard(entry, query, streamName) {
  const { entry: entryId, ...pageQuery } = query;
  const title = ["Entry ", h("span.id", entryId)];
  const closeLink = renderPageLink(pageQuery, "Close");
  if (entry.error) return renderCard("entry", title, closeLink, renderNote(entry.error));
  const actions = listActions(entry, { ...query, name: streamName });
  return renderCard("entry", title, h("div.controls", actions, closeLink),
    h("dl.facts", listFacts(entry).map(([label, value]) =>
      h("div", h("dt", label), h("dd", renderName(value))))),
    renderTable(entry.fields.map((field, index) => [...field, index]), "The entry was deleted.", [
      ["Field", ([field]) => renderName(field)],
      ["Value", ([, value, isTruncated, index]) => [
        h("bdi.value", value),
        isTruncated && h("a", { href: buildUrl("entry-item", { ...query, index }) }, "Download"),
      ], "wide"],
    ]),
    entry.moreFields > 0 && renderNote(`And ${formatCount(entry.moreFields)} more fields.`));
}

function listFacts({ id, delivery, deadLetter }) {
  const facts = [["Added", formatTime(Number(id.split("-")[0]))]];
  if (delivery) {
    const { group, consumer, timeMs, count, reason, isRedriven } = delivery;
    facts.push(["Pending in", isRedriven ? `${group}, after a redrive` : group]);
    if (consumer != null) facts.push(["Consumer", consumer], ["Last delivery", formatTime(timeMs)]);
    else facts.push(["Released", timeMs ? `retry at ${formatTime(timeMs)}` : "awaits a consumer"]);
    facts.push(["Deliveries", count == null ? "failed permanently" : formatCount(count)]);
    if (reason) facts.push(["Last failure", reason]);
  }
  if (deadLetter) {
    const { stream, group, deliveries, reason } = deadLetter;
    facts.push(["Source", `${stream} ${deadLetter.id}`], ["Failed in", group]);
    facts.push(["Deliveries", deliveries], ["Reason", reason || "none given"]);
  }
  return facts;
}

function listActions({ id, delivery, deadLetter, isDeleted }, query) {
  const target = deadLetter && `group "${deadLetter.group}" of "${deadLetter.stream}"`;
  return [
    delivery && ["ack", "Acknowledge",
      `Acknowledge ${id} in group "${delivery.group}"? It will not be delivered again.`],
    delivery && ["release", "Release",
      `Release ${id} for another delivery? Its consumer may still be working on it.`],
    deadLetter && ["redrive", "Redrive", `Deliver this entry to ${target} again?`],
    deadLetter && ["redrive-group", "Redrive all",
      `Deliver again every dead letter in "${query.name}" that came from ${target}?`],
    !isDeleted && ["delete-entry", "Delete", `Delete ${id} from "${query.name}" permanently?`],
  ].filter(Boolean).map((action) => renderAction(...action, query));
}
