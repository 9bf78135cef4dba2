// Browses the disk of a sandbox or a snapshot, which the host reads without the guest's help.

import { atPath, encodedPath, request, save, url } from "../api/client";
import { useGet, useLoad } from "../api/hooks";
import type { Folder, FolderEntry } from "../api/types";
import { bytes, count, line, plain } from "../format";
import { useParam, withParams } from "../router";
import { Action } from "../ui/dialog";
import { Icon } from "../ui/icons";
import { Await, Empty, Notice } from "../ui/parts";
import { Rows } from "../ui/rows";
import { FileFacts, Unflushed } from "./diff";
import { shortened } from "./patch";

const MOST_ENTRIES = 50_000;
const PREVIEW_BYTES = 1 << 20;
/** A download passes through the browser's memory. */
const DOWNLOAD_BYTES = 1 << 30;

const inFolder = (folder: string) => withParams({ folder, file: undefined });

export function FilesView({ of }: { of: string }) {
  const [folder = "/", file] = [useParam("folder"), useParam("file")];
  const listing = url(["disk", "entries"], { of, limit: `${MOST_ENTRIES}` });
  const loaded = useGet<Folder>(atPath(listing, folder));
  const [steps, names] = [folder, loaded.data?.entry.path ?? folder].map((path) =>
    path.split("/").filter(Boolean),
  ) as [string[], string[]];
  const chosen = loaded.data?.entries.find((entry) => encodedPath(entry) === file);
  return (
    <>
      <nav class="toolbar crumbs mono" aria-label="Folder">
        <a href={inFolder("/")}>/</a>
        {names.map((name, depth) => {
          const path = `/${steps.slice(0, depth + 1).join("/")}`;
          return (
            <a key={path} href={inFolder(path)}>
              {line(name)}/
            </a>
          );
        })}
      </nav>
      <Await of={loaded}>
        {({ entries, total, of: state }) => (
          <>
            <Unflushed {...state} />
            {total > entries.length && (
              <Notice>
                These are the first {count(entries.length)} of {count(total)} entries.
              </Notice>
            )}
            {entries.length === 0 ? (
              <Empty title="This folder is empty" />
            ) : (
              <div class="split">
                <Rows key={folder} items={entries} height={26}>
                  {(entry) => <FileRow entry={entry} isChosen={entry === chosen} />}
                </Rows>
                <section>
                  {chosen ? <Preview of={of} file={chosen} /> : <Empty title="Choose a file" />}
                </section>
              </div>
            )}
          </>
        )}
      </Await>
    </>
  );
}

function FileRow({ entry, isChosen }: { entry: FolderEntry; isChosen: boolean }) {
  const { type, name, size } = entry;
  const path = encodedPath(entry);
  return (
    <a
      class="file"
      href={type === "folder" ? inFolder(path) : withParams({ file: path })}
      aria-current={isChosen || undefined}
      data-row
    >
      <Icon name={type === "folder" || type === "symlink" ? type : "file"} />
      <span class="path">
        <span>{line(name)}</span>
      </span>
      {type === "file" && <span class="muted">{bytes(size)}</span>}
    </a>
  );
}

function Preview({ of, file }: { of: string; file: FolderEntry }) {
  const content = (limit?: string) =>
    atPath(url(["disk", "content"], { of, limit }), encodedPath(file));
  const start = file.type === "file" ? content(`${PREVIEW_BYTES}`) : undefined;
  const loaded = useLoad(start, async (signal) => {
    const text = await (await request(start ?? "", { signal })).text();
    return text.includes("\0") ? null : text.replace(/\n$/, "").split("\n");
  });
  const download = async () => {
    if (file.size > DOWNLOAD_BYTES)
      throw new Error("Use ortet files cat for a file of over 1 GiB.");
    save(file.name, [await (await request(content())).blob()]);
  };
  return (
    <>
      <header>
        <h2 class="mono">{line(file.path)}</h2>
        {start && <Action run={download}>Download</Action>}
        <FileFacts files={[file]} />
      </header>
      {loaded.data && file.size > PREVIEW_BYTES && <Notice>This is only its first MiB.</Notice>}
      {start && (
        <Await of={loaded}>
          {(lines) =>
            lines ? (
              <Rows key={start} items={lines} height={20} class="code">
                {(text, index) => (
                  <div class="line">
                    <span>{index + 1}</span>
                    <code>{plain(shortened(text))}</code>
                  </div>
                )}
              </Rows>
            ) : (
              <Empty title="A binary file" />
            )
          }
        </Await>
      )}
    </>
  );
}
