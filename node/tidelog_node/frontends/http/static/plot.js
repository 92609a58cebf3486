// A time series plot. A point is [Unix time in seconds, one value for each series].

import { h } from "./dom.js";
import { renderCard } from "./components.js";
import { formatCompact, formatCount, formatDuration } from "./format.js";

const WIDTH = 600;
const HEIGHT = 100;
const [MIN_SPAN_SECONDS, MAX_SPAN_SECONDS] = [20, 300];

// Returns the smallest round, even number that is at least `value`, for the top of the y-axis.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  const candidates = [1, 1.6, 2, 3, 4, 5, 6, 8, 10].map((step) => Math.round(step * power));
  return candidates.find((top) => top >= value && top % 2 === 0);
}

export function renderPlot(id, title, labels, history, now) {
  const historySeconds = history.length ? now - history[0][0] : 0;
  const span = Math.min(Math.max(historySeconds, MIN_SPAN_SECONDS), MAX_SPAN_SECONDS);
  const points = history.filter(([time]) => now - time <= span);
  const top = roundUp(Math.max(0, ...points.flatMap((point) => point.slice(1))));
  const x = ([time]) => (WIDTH * (1 - (now - time) / span)).toFixed(1);

  const paths = labels.flatMap((_, series) => {
    if (!points.length) return [];
    const y = (point) => (HEIGHT * (1 - point[series + 1] / top)).toFixed(1);
    const line = `M${points.map((point) => `${x(point)},${y(point)}`).join("L")}h0`;
    return [
      h(`path.area.series${series}`, { d: `${line}V${HEIGHT}H${x(points[0])}Z` }),
      h(`path.line.series${series}`, { d: line }),
    ];
  });
  const gridLines = [0, HEIGHT / 2, HEIGHT].map((y) => h("line", { x2: WIDTH, y1: y, y2: y }));
  const legend = labels.map((label, series) =>
    h(`span.series${series}`, `${label} `,
      h("b", points.length ? formatCount(points.at(-1)[series + 1]) : "–")));
  const svgAttributes = {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img",
  };

  return renderCard(id, title, h("div.legend", legend), h("div.plot",
    h("div.values", [top, top / 2, 0].map((value) => h("span", formatCompact(value)))),
    h("svg", { ...svgAttributes, "aria-label": title }, gridLines, paths),
    h("div.times", h("span", `${formatDuration(1000 * span)} ago`), h("span", "now")),
  ));
}
