import { useMemo } from "preact/hooks";
import { atPath, encodedPath, request, save, url } from "../api/client";
import { refresh, useGet } from "../api/hooks";
import type { Change, Diff, DiskState, FileInfo } from "../api/types";
import { bytes, count, line } from "../format";
import { setParams, useParam, withParams } from "../router";
import { Action } from "../ui/dialog";
import { Await, Empty, Facts, Notice } from "../ui/parts";
import { Rows } from "../ui/rows";
import { PatchView } from "./patch";

const MOST_CHANGES = 50_000;
const LETTERS = { added: "A", changed: "M", removed: "D" };

const isFolder = ({ before, after }: Change) =>
  before?.type === "folder" || after?.type === "folder";

/** Writing to a file sets its time, so whoever did this set it back. BusyBox keeps only seconds. */
function hidesItsTime({ differs, before, after }: Change): boolean {
  const [old, now] = [before?.modified, after?.modified];
  return (
    !!differs?.includes("content") && !!old && [old, old.replace(/\.\d+/, "")].includes(now ?? "")
  );
}

/** Without `from`, it shows what has changed since the fork or the create. */
export function DiffView({ from, to }: { from?: string; to: string }) {
  const loaded = useGet<Diff>(url(["diff"], { from, to, limit: `${MOST_CHANGES}` }));
  const [path, text] = [useParam("path"), useParam("text")];
  const changes = loaded.data?.changes;
  const found = useMemo(
    () => changes?.filter((change) => change.path.includes(text ?? "")) ?? [],
    [changes, text],
  );
  const chosen =
    found.find((change) => encodedPath(change) === path) ??
    found.find(hidesItsTime) ??
    found.find((change) => !isFolder(change));
  const download = async () => {
    const patch = await request(url(["diff", "patch"], { from, to }));
    save("changes.patch", [await patch.blob()]);
  };
  return (
    <Await of={loaded}>
      {(diff) => (
        <>
          <div class="toolbar">
            <div class="filter narrow">
              <input
                aria-label="Filter"
                placeholder="Filter paths"
                value={text ?? ""}
                onInput={(event) => setParams({ text: event.currentTarget.value || undefined })}
                data-filter
              />
              <kbd>/</kbd>
            </div>
            <span class="grow">
              {count(diff.added)} added, {count(diff.changed)} changed, {count(diff.removed)}{" "}
              removed
              <span class="muted">
                {from ? ", from left to right" : ` since ${line(diff.from.description)}`}
              </span>
            </span>
            <button type="button" onClick={refresh}>
              Refresh
            </button>
            <Action run={download}>Download patch</Action>
          </div>
          <Unflushed {...diff.from} />
          <Unflushed {...diff.to} />
          {diff.total > diff.changes.length && (
            <Notice>
              These are the first {count(diff.changes.length)} of {count(diff.total)} changes.{" "}
              <code>ortet diff</code> lists all.
            </Notice>
          )}
          {found.length === 0 ? (
            <Empty title={diff.total ? "No path matches" : "No file differs"} />
          ) : (
            <div class="split">
              <Rows items={found} height={26} reveal={chosen && found.indexOf(chosen)}>
                {(change) => <ChangeRow change={change} isChosen={change === chosen} />}
              </Rows>
              <section>
                {chosen && <ChangeFacts {...chosen} />}
                {chosen && !isFolder(chosen) && (
                  <PatchView
                    from={atPath(
                      url(["diff", "patch"], { from, to, binary: "false" }),
                      encodedPath(chosen),
                    )}
                  />
                )}
              </section>
            </div>
          )}
        </>
      )}
    </Await>
  );
}

export function Unflushed({ flushed, description }: DiskState) {
  return flushed ? null : <Notice>Files may be missing: this is {line(description)}.</Notice>;
}

function ChangeRow({ change, isChosen }: { change: Change; isChosen: boolean }) {
  const path = line(change.path);
  const cut = path.lastIndexOf("/") + 1;
  return (
    <a
      class="file"
      href={withParams({ path: encodedPath(change) })}
      title={path}
      aria-current={isChosen || undefined}
      data-row
    >
      <b data-change={change.change}>{LETTERS[change.change]}</b>
      <span class="path">
        <span>{path.slice(0, cut)}</span>
        <span>
          {path.slice(cut)}
          {isFolder(change) && "/"}
        </span>
      </span>
      {hidesItsTime(change) && <span class="tag warn">same time</span>}
    </a>
  );
}

/** Facts about a file. With two, it shows both values wherever they differ. */
export function FileFacts({ files }: { files: FileInfo[] }) {
  const fact = (name: string, of: (file: FileInfo) => string | undefined): [string, string] => [
    name,
    [...new Set(files.flatMap((file) => of(file) ?? []))].map(line).join(" → "),
  ];
  return (
    <Facts
      facts={[
        fact("Type", (file) => file.type),
        fact("Size", (file) => (file.type === "file" ? bytes(file.size) : undefined)),
        fact("Mode", (file) => file.mode.toString(8).padStart(4, "0")),
        fact("Owner", (file) => `${file.uid}:${file.gid}`),
        fact("Target", (file) => file.target),
        fact("Modified", (file) => file.modified && new Date(file.modified).toLocaleString()),
      ]}
    />
  );
}

function ChangeFacts(change: Change) {
  return (
    <>
      <header>
        <h2 class="mono">{line(change.path)}</h2>
        {change.differs && <span class="muted">Differs in {change.differs.join(", ")}</span>}
        <FileFacts files={[change.before, change.after].filter((file) => !!file)} />
      </header>
      {hidesItsTime(change) && <Notice>Its content changed, but its time stamp did not.</Notice>}
    </>
  );
}
