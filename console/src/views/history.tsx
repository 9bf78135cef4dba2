import { useMemo } from "preact/hooks";
import { page, save, url } from "../api/client";
import { refresh, usePages } from "../api/hooks";
import type { Entry } from "../api/types";
import { counted } from "../format";
import { href, setParams, useRoute, withParams } from "../router";
import { Action } from "../ui/dialog";
import { Icon } from "../ui/icons";
import { Await, Empty, Links, MissingNodes } from "../ui/parts";
import { Rows } from "../ui/rows";
import { EntryRow, gist } from "./entry";

export const PAGE = "1000";

const KINDS = {
  All: undefined,
  Commands: "command,terminal",
  Programs: "program",
  Files: "file",
  Network: "connection",
  Events: "event",
};

/** An entry; the start of what another sandbox did; or the start of what a rollback took back. */
type Row = { entry: Entry } | { sandbox: string } | { branch: string; size: number };

/** The ids in the URL's `open` parameters, and a function that adds or removes one. */
export function useOpen(): [string[], (id: string) => void] {
  const open = useRoute().params.getAll("open");
  const toggled = (id: string) =>
    open.includes(id) ? open.filter((it) => it !== id) : [...open, id];
  return [open, (id) => setParams({ open: toggled(id).slice(-50) })];
}

function layOut(entries: Entry[], isUnfolded: (branch: string) => boolean): Row[] {
  const rows: Row[] = [];
  const isMixed = entries.some((entry) => entry.sandboxID !== entries[0]?.sandboxID);
  let branch: { branch: string; size: number } | undefined;
  entries.forEach((entry, index) => {
    const { sandboxID, undoneBy } = entry;
    if (isMixed && sandboxID !== entries[index - 1]?.sandboxID) rows.push({ sandbox: sandboxID });
    if (undoneBy !== branch?.branch) {
      branch = undoneBy ? { branch: undoneBy, size: 0 } : undefined;
      if (branch) rows.push(branch);
    }
    if (branch) branch.size += 1;
    if (!undoneBy || isUnfolded(undoneBy)) rows.push({ entry });
  });
  return rows;
}

async function exportAll(of: string[]) {
  const lines: string[] = [];
  let token: string | undefined;
  do {
    const { items, next } = await page<Entry>(url([...of, "history"], { limit: PAGE }), token);
    lines.push(...items.map((entry) => `${JSON.stringify(entry)}\n`));
    token = next;
  } while (token);
  save(`${of[1]}.jsonl`, lines);
}

export function HistoryView({ of, own, live }: { of: string[]; own?: string; live: boolean }) {
  const { params } = useRoute();
  const [kind, order, text] = ["kind", "order", "text"].map((it) => params.get(it) ?? undefined);
  const list = usePages<Entry>(url([...of, "history"], { limit: PAGE, kind, order }), live);
  const [open, toggle] = useOpen();
  const items = list.data?.items;
  const found = useMemo(() => {
    const has = ({ command: it, ...entry }: Entry) =>
      [gist({ ...entry, command: it }).text, it?.stdout?.head, it?.stdout?.tail]
        .concat(it?.stderr?.head, it?.stderr?.tail)
        .some((part) => part?.toLowerCase().includes(text?.toLowerCase() ?? ""));
    return (text ? items?.filter(has) : items) ?? [];
  }, [items, text]);
  const rows = layOut(found, (branch) => !!text || open.includes(`branch:${branch}`));

  const draw = (row: Row) => {
    if ("entry" in row) {
      const { id } = row.entry;
      return <EntryRow entry={row.entry} isOpen={open.includes(id)} toggle={() => toggle(id)} />;
    }
    if ("sandbox" in row) {
      return (
        <div class="divider">
          {row.sandbox === own ? "In this sandbox" : "In "}
          {row.sandbox !== own && (
            <a class="mono" href={href(["sandboxes", row.sandbox])}>
              {row.sandbox}
            </a>
          )}
        </div>
      );
    }
    const id = `branch:${row.branch}`;
    return (
      <div class="entry" data-undone>
        <button type="button" aria-expanded={open.includes(id)} onClick={() => toggle(id)} data-row>
          <time />
          <Icon name="rollback" />
          <span class="muted">
            A branch of {counted(row.size, "entry", "entries")}, which a rollback took back
          </span>
        </button>
      </div>
    );
  };
  return (
    <>
      <div class="toolbar">
        <Links
          kind="switch"
          of={Object.entries(KINDS).map(([name, it]) => [
            name,
            withParams({ kind: it }),
            it === kind,
          ])}
        />
        <div class="filter">
          <input
            aria-label="Search"
            placeholder="Search commands and output"
            value={text ?? ""}
            onInput={(event) => setParams({ text: event.currentTarget.value || undefined })}
            data-filter
          />
          <kbd>/</kbd>
        </div>
        <a class="button" href={withParams({ order: order ? undefined : "desc" })}>
          {order ? "Newest first" : "Oldest first"}
        </a>
        <Action run={() => exportAll(of)}>Export</Action>
      </div>
      <Await of={list}>
        {({ next, missingNodes }) => (
          <>
            <MissingNodes count={missingNodes} />
            {rows.length === 0 && !next ? (
              <Empty title={kind || text ? "No entry matches" : "Nothing has happened yet"} />
            ) : (
              <Rows items={rows} height={28} onNearEnd={list.more} class="history">
                {draw}
              </Rows>
            )}
            {list.isStill && (
              <footer class="status">
                <button type="button" class="link" onClick={refresh}>
                  Refresh this long history
                </button>
              </footer>
            )}
          </>
        )}
      </Await>
    </>
  );
}
