// What a view shows is all in the address after "#", so it can be shared and reloaded, and no
// proxy logs a prompt.

export function here() {
  const [, path, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  return { path: path || "/", query: new URLSearchParams(query) };
}

/** The query with these changes. An array repeats its name, and an empty value removes it. */
export function changed(query, changes) {
  const result = new URLSearchParams(query);
  for (const [name, value] of Object.entries(changes)) {
    result.delete(name);
    for (const each of [value].flat()) if (each) result.append(name, each);
  }
  return result;
}

export function link(path, query = {}) {
  const text = String(query instanceof URLSearchParams ? query : changed("", query));
  return `#${path}${text && `?${text}`}`;
}

export const linkHere = (changes) => link(here().path, changed(here().query, changes));

/** Changes the address with no new step in the history, as when the reader types. */
export const remember = (changes) => history.replaceState(history.state, "", linkHere(changes));

export const batchPath = (id) => `/batches/${encodeURIComponent(id)}`;
