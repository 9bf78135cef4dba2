// The URL holds the state of every view. Links are plain anchors, which this follows in place.

import { Store, useStore } from "./store";

const ROOT = "/console/";
export type Params = Record<string, string | string[] | undefined>;

const current = new Store(location.href);

export function search(params: Params): string {
  const pairs = Object.entries(params).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => [name, value]),
  );
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

export function href(segments: string[], params: Params = {}): string {
  return ROOT + segments.map(encodeURIComponent).join("/") + search(params);
}

/** The present URL with these parameters changed. */
export function withParams(changes: Params): string {
  const now = new URLSearchParams(location.search);
  const params = Object.fromEntries([...now.keys()].map((name) => [name, now.getAll(name)]));
  return location.pathname + search({ ...params, ...changes });
}

export function go(url: string, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", url);
  current.set(location.href);
}

export function setParams(changes: Params) {
  go(withParams(changes), { replace: true });
}

function decode(segment: string): string {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

export function useRoute() {
  const url = new URL(useStore(current));
  const segments = url.pathname.slice(ROOT.length).split("/").filter(Boolean).map(decode);
  return { segments, params: url.searchParams };
}

export function useParam(name: string): string | undefined {
  return useRoute().params.get(name) ?? undefined;
}

export function followLinks() {
  addEventListener("popstate", () => current.set(location.href));
  addEventListener("click", (event) => {
    const link = event.target instanceof Element ? event.target.closest("a") : null;
    const url = link?.getAttribute("href");
    const elsewhere = event.metaKey || event.ctrlKey || event.shiftKey || link?.target;
    if (!url?.startsWith(ROOT) || elsewhere || event.defaultPrevented) return;
    event.preventDefault();
    go(url);
  });
}
