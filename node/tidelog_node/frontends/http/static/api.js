// Requests to the node's JSON API.

const TIMEOUT_MS = 10000;

// Resolves against the origin, because fetch rejects a URL that contains credentials.
export const buildUrl = (path, query) =>
  new URL(`api/${path}?${new URLSearchParams(query)}`, origin + location.pathname);

export async function fetchJson(path, query = {}, options = {}) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(buildUrl(path, query), { ...options, signal }).catch(() => {
    throw new Error(options.method
      ? "This node did not respond. The action may have taken effect."
      : "This node does not respond. The data shown may be stale.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// Returns `{error}` instead of throwing, so that the rest of a page still works when the user lacks
// permission for one section.
export const fetchJsonOrError = (...request) =>
  fetchJson(...request).catch((error) => ({ error: error.message }));
