// Formats numbers, sizes and durations for display.

export const formatCount = new Intl.NumberFormat("en").format;
export const formatCompact = new Intl.NumberFormat("en", { notation: "compact" }).format;

export function formatBytes(byteCount) {
  const power = Math.min(4, Math.floor(Math.log2(byteCount || 1) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${Number((byteCount / 1024 ** power).toFixed(1))} ${unit}`;
}

export function formatDuration(ms) {
  if (ms == null || ms < 0) return "–";
  for (const [unit, unitMs] of [["d", 864e5], ["h", 36e5], ["min", 6e4], ["s", 1e3]]) {
    if (ms >= 2 * unitMs) return `${Math.floor(ms / unitMs)} ${unit}`;
  }
  return `${ms} ms`;
}

// Formats a Unix time in the local zone. The first part of an entry ID need not be a time.
export function formatTime(unixMs) {
  return unixMs > 1e12 && unixMs < 1e14 ? new Date(unixMs).toLocaleString("sv") : "–";
}

export function formatExpiry(unixMs, nowSeconds) {
  return unixMs ? formatDuration(Math.max(0, Math.round(unixMs - 1000 * nowSeconds))) : "–";
}

// Formats the age of an entry ID. An ID whose first part is not a plausible timestamp has no age.
export function formatAge(entryId, nowSeconds) {
  const ms = Number(entryId.split("-")[0]);
  return ms > 1e12 ? formatDuration(Math.max(0, Math.round(1000 * nowSeconds - ms))) : "–";
}
