// The table of all shards, with links to the dashboards of their nodes.

import { h } from "./dom.js";
import { renderCard, renderTable } from "./components.js";
import { formatCount } from "./format.js";

export const isShardServing = (shard) => shard.nodes.some((node) => node.isAvailable);

export function renderShardsCard({ shardId, shards }) {
  const remark = h("span.muted", `The rest of this page shows shard ${shardId}`);
  return renderCard("shards", "Shards", remark,
    renderTable(shards, "This shard has not reached shard 1 yet.", [
      ["Shard", (shard) => h("b", `Shard ${shard.id}`), "label"],
      ["State", renderState],
      ["Slots", (shard) => formatCount(shard.slots), "number"],
      ["Planned", (shard) => formatCount(shard.targetSlots), "number"],
      ["To move", (shard) => formatCount(shard.outgoingSlots), "number"],
      ["Nodes", renderNodeLinks, "wide"],
    ]));
}

function renderState(shard) {
  if (!isShardServing(shard)) return h("span.badge.bad", "unavailable");
  if (shard.problem) return h("span.badge.degraded", "stuck");
  return h(shard.state === "active" ? "span.badge.good" : "span.badge", shard.state);
}

function renderNodeLinks({ nodes, problem }) {
  const links = nodes.map((node) => {
    const remark = node.isAvailable ? node.isLeader && "leader" : "down";
    return h(node.isAvailable ? "span.field" : "span.field.alert",
      h("a", { href: node.http && `${location.protocol}//${node.http}/` }, `Node ${node.id}`),
      remark && ` (${remark})`);
  });
  return [...links, problem ? h("div.alert", problem) : null];
}
