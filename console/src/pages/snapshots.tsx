import { labelFilter, url } from "../api/client";
import { useGet, usePages } from "../api/hooks";
import type { Snapshot } from "../api/types";
import { line } from "../format";
import { go, href, useRoute } from "../router";
import { LabelFilter, Table } from "../ui/list";
import { Empty, Header, LabelList, Links } from "../ui/parts";
import { Delete, EditLabels, Start } from "../views/actions";
import { DiffView } from "../views/diff";
import { FilesView } from "../views/files";
import { HistoryView } from "../views/history";

const TABS = ["History", "Diff", "Files"];

export function SnapshotsPage() {
  const labels = useRoute().params.getAll("label");
  const query = { limit: "100", metadata: labelFilter(labels) };
  const list = usePages<Snapshot>(url(["snapshots"], query), true);
  const none = labels.length ? (
    <Empty title="No snapshot matches">
      <a href={href(["snapshots"])}>Clear the filters</a>
    </Empty>
  ) : (
    <Empty title="No snapshots yet">
      <p>A snapshot keeps a sandbox's files and processes, also after the sandbox has ended.</p>
      <pre>ortet snapshot create ID</pre>
    </Empty>
  );
  return (
    <>
      <Header title="Snapshots" />
      <div class="toolbar">
        <LabelFilter
          hint="Filter by a label, such as reward=1, or go to a name"
          onOther={(name) => go(href(["snapshots", name]))}
        />
      </div>
      <Table list={list} kind="snapshots" columns={["Snapshot", "Names", "Labels"]} empty={none}>
        {({ snapshotID, names, metadata }) => (
          <>
            <a class="mono whole-row" href={href(["snapshots", snapshotID])} data-row>
              {line(snapshotID)}
            </a>
            <span>{line(names.join(", "))}</span>
            <LabelList labels={metadata} list="snapshots" />
          </>
        )}
      </Table>
    </>
  );
}

export function SnapshotPage({ id, tab = "history" }: { id: string; tab?: string }) {
  const snapshot = useGet<Snapshot[]>(url(["snapshots"], { name: id })).data?.[0];
  const link = (name: string): [string, string, boolean] => {
    const path = name.toLowerCase();
    return [name, href(["snapshots", id, path]), path === tab];
  };
  return (
    <>
      <Header title={id} mono parent={["Snapshots", href(["snapshots"])]}>
        <Start from={id} />
        <Delete what="snapshot" id={id}>
          Sandboxes that were started from it go on.
        </Delete>
      </Header>
      {snapshot && (
        <div class="summary labelled">
          <LabelList labels={snapshot.metadata} list="snapshots" />
          <EditLabels of={["snapshots", id]} />
        </div>
      )}
      <Links kind="tabs" of={TABS.map(link)} />
      {tab === "history" && <HistoryView of={["snapshots", id]} live={false} />}
      {tab === "diff" && <DiffView to={id} />}
      {tab === "files" && <FilesView of={id} />}
    </>
  );
}
