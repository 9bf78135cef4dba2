// Loading data into components, and keeping it fresh.

import { useEffect, useRef, useState } from "preact/hooks";
import { Store, useStore } from "../store";
import { get, type Page, page } from "./client";

/** Milliseconds between the loads of a live view. */
export const LIVE = 3000;
/** A list that has more pages than this on screen is no longer loaded again by itself. */
const LIVE_PAGES = 3;

const revision = new Store(0);

/** Loads every view again, as after an action. */
export const refresh = () => revision.set(revision.value + 1);

export interface Loaded<T> {
  /** It stays when a later load fails. */
  data?: T;
  error?: Error;
}

type Loader<T> = (signal: AbortSignal, last: T | undefined) => Promise<T>;

/**
 * Runs `load` when `id` changes, at a refresh, and when `again` changes. While `live` holds for the
 * result and the tab is in view, it keeps running it. Without an `id` it loads nothing.
 */
export function useLoad<T>(
  id: string | undefined,
  load: Loader<T>,
  live: (data: T) => boolean = () => false,
  again = 0,
): Loaded<T> {
  const [state, setState] = useState<Loaded<T> & { id?: string }>({});
  const shown = state.id === id ? state : {};
  const latest = useRef({ load, live, shown });
  latest.current = { load, live, shown };
  const turn = useStore(revision) + again;

  useEffect(() => {
    if (id === undefined) return;
    const stop = new AbortController();
    let timer: number | undefined;
    const tick = () => {
      const { live, shown } = latest.current;
      const isDue = shown.data !== undefined && live(shown.data) && !document.hidden;
      if (isDue) void run();
      else timer = setTimeout(tick, LIVE);
    };
    const run = async () => {
      const last = latest.current.shown.data;
      const outcome = await latest.current.load(stop.signal, last).then(
        (data) => ({ data }),
        (error: Error) => ({ data: last, error }),
      );
      if (stop.signal.aborted) return;
      setState({ id, ...outcome });
      timer = setTimeout(tick, LIVE);
    };
    void run();
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [id, turn]);
  return shown;
}

export function useGet<T>(to: string | undefined, live = false): Loaded<T> {
  const load = (signal: AbortSignal) => get<T>(to ?? "", signal);
  return useLoad(to, load, () => live);
}

export interface List<T> extends Page<T> {
  pages: number;
}

export interface Paged<T> extends Loaded<List<T>> {
  /** Asks for the next page, if there is one. */
  more(): void;
  /** Whether it has grown too long to be kept fresh. */
  isStill: boolean;
}

/** A paged list, whose later pages are loaded on demand. */
export function usePages<T>(to: string, live: boolean): Paged<T> {
  const [asked, setAsked] = useState({ to, pages: 1, times: 0 });
  const wanted = asked.to === to ? asked.pages : 1;
  const load: Loader<List<T>> = async (signal, last) => {
    const isGrowing = last?.next && last.pages < wanted;
    let list = isGrowing ? last : { ...(await page<T>(to, undefined, signal)), pages: 1 };
    while (list.next && list.pages < wanted) {
      const next = await page<T>(to, list.next, signal);
      list = { ...next, items: [...list.items, ...next.items], pages: list.pages + 1 };
    }
    return list;
  };
  const loaded = useLoad(to, load, (list) => live && list.pages <= LIVE_PAGES, asked.times);
  const { next, pages = 0 } = loaded.data ?? {};
  return {
    ...loaded,
    more() {
      if (next && pages >= wanted) setAsked({ to, pages: pages + 1, times: asked.times + 1 });
    },
    isStill: live && pages > LIVE_PAGES,
  };
}
