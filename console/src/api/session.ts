// The key lives in the tab's session storage, so it is gone when the last tab closes. It is in no
// cookie, so no other page can have the browser send it.

import { Store } from "../store";

const SAVED = "ortet.key";

export const key = new Store(sessionStorage.getItem(SAVED));
/** Why the console has signed out by itself. */
export const refusal = new Store<string | undefined>(undefined);

/** Reaches the console's other tabs, and no other origin. */
const tabs = new BroadcastChannel("ortet");

function keep(value: string | null) {
  if (value) sessionStorage.setItem(SAVED, value);
  else sessionStorage.removeItem(SAVED);
  key.set(value);
}

export function signIn(value: string) {
  refusal.set(undefined);
  keep(value);
}

export function signOut(why?: string) {
  tabs.postMessage({ signedOut: key.value });
  refusal.set(why);
  keep(null);
}

/** A link that is opened in a new tab gets the key from a tab that has it. */
export function shareAmongTabs() {
  let waiting = !key.value;
  tabs.onmessage = ({ data }: MessageEvent<{ ask?: true; key?: string; signedOut?: string }>) => {
    if (data.ask && key.value) tabs.postMessage({ key: key.value });
    if (data.key && waiting && !key.value) keep(data.key);
    if (data.signedOut === key.value) keep(null);
    waiting &&= !data.key;
  };
  if (waiting) tabs.postMessage({ ask: true });
}
