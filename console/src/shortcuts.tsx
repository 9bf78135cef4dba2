import { refresh } from "./api/hooks";
import { go, href } from "./router";
import { Dialog, open } from "./ui/dialog";
import type { IconName } from "./ui/icons";

/** Each has its name, its path, its icon and the key that follows `g`. */
export const SECTIONS: [string, string, IconName, string][] = [
  ["Overview", "overview", "overview", "o"],
  ["Sandboxes", "sandboxes", "sandbox", "s"],
  ["Fork trees", "trees", "tree", "f"],
  ["Snapshots", "snapshots", "snapshot", "n"],
  ["Templates", "templates", "template", "t"],
];

const HELP: [string, string][] = [
  ...SECTIONS.map(([name, , , key]): [string, string] => [`g ${key}`, name]),
  ["/", "Filter"],
  ["j k", "Next and previous row"],
  ["Enter", "Open the row"],
  ["[ ]", "Previous and next tab"],
  ["r", "Refresh"],
  ["← ↑ ↓ →", "Move in a tree"],
  ["c", "In a tree: compare this sandbox with another"],
  ["+ - 0", "In a tree: zoom in, zoom out, fit"],
  ["Shift+Esc", "Leave the terminal"],
];

export function showShortcuts() {
  open(
    <Dialog title="Keyboard">
      <dl class="shortcuts">
        {HELP.map(([keys, what]) => (
          <div key={keys}>
            <dt>{what}</dt>
            <dd>
              {keys.split(" ").map((key) => (
                <kbd key={key}>{key}</kbd>
              ))}
            </dd>
          </div>
        ))}
      </dl>
    </Dialog>,
  );
}

const all = (selector: string) => [...document.querySelectorAll<HTMLElement>(selector)];

function moveRow(by: number) {
  const rows = all("[data-row]");
  const now = rows.indexOf(document.activeElement as HTMLElement);
  const row = rows[now < 0 ? 0 : now + by];
  row?.focus({ preventScroll: true });
  row?.scrollIntoView({ block: "nearest" });
}

function moveTab(by: number) {
  const tabs = all(".tabs a");
  tabs[tabs.findIndex((tab) => tab.hasAttribute("aria-current")) + by]?.click();
}

const ACTIONS: Record<string, () => void> = {
  "/": () => all("[data-filter]")[0]?.focus(),
  "?": showShortcuts,
  j: () => moveRow(1),
  k: () => moveRow(-1),
  "]": () => moveTab(1),
  "[": () => moveTab(-1),
  r: refresh,
};

export function followShortcuts() {
  let previous = "";
  addEventListener("keydown", (event) => {
    const target = event.target as HTMLElement;
    if (event.key === "Escape" && target.matches("[data-filter]")) target.blur();
    const isTyping = target.closest("input:not([type=checkbox]), textarea, select, dialog");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
    const section = previous === "g" && SECTIONS.find(([, , , key]) => key === event.key);
    const action = section ? () => go(href([section[1]])) : ACTIONS[event.key];
    previous = event.key;
    if (action) event.preventDefault();
    action?.();
  });
}
