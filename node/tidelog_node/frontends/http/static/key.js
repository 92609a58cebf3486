// The page of one string, hash, list, set or sorted set.

import { renderAction } from "./actions.js";
import { fetchJson } from "./api.js";
import { renderCard, renderName, renderStats, renderTable } from "./components.js";
import { h } from "./dom.js";
import { formatBytes, formatExpiry } from "./format.js";

const HEADINGS = {
  string: ["Value"], hash: ["Field", "Value"], list: ["Element"], set: ["Member"],
  zset: ["Member", "Score"],
};

export class KeyPage {
  title = "Tidelog";
  // The start cursor of each page, up to the current page.
  cursors = ["0"];

  constructor(query) {
    this.query = query;
  }

  async load(isLatest) {
    const content = await fetchJson("key", { ...this.query, cursor: this.cursors.at(-1) });
    if (isLatest()) Object.assign(this, { content, title: `${content.key.name} · Tidelog` });
  }

  handleControl(control) {
    if (control.name === "next") this.cursors.push(this.content.cursor);
    else this.cursors.pop();
  }

  render() {
    if (!this.content) return [];
    const { key, rows, cursor, now } = this.content;
    const question = `Delete the ${key.type} "${key.name}" permanently?`;
    const controls = h("div.controls",
      h("button", { name: "previous", disabled: this.cursors.length < 2 }, "Previous"),
      h("button", { name: "next", disabled: cursor === "0" }, "Next"));
    return [
      h("div.title",
        h("h1", h("a.muted", { href: "#" }, "Keys"), h("span.muted", " / "), renderName(key.name)),
        renderAction("delete-key", "Delete key", question, { ...this.query, name: key.name })),
      renderStats([
        ["Type", key.type],
        ["Size, uncompressed", formatBytes(key.bytes)],
        ["Expires in", formatExpiry(key.expiresMs, now)],
        ["Database", String(key.db)],
      ]),
      renderCard("content", "Content", controls, renderTable(rows, "Nothing more.",
        HEADINGS[key.type].map((heading, index) => [heading, (row) => h("bdi.value", row[index])]))),
    ];
  }
}
