import { get, url } from "../api/client";
import { useLoad } from "../api/hooks";
import type { Relative } from "../api/types";
import { bytes, count } from "../format";
import { href } from "../router";
import { Table } from "../ui/list";
import { Empty, Header, LabelList, State, Time } from "../ui/parts";
import { stateOf } from "./tree";

const COLUMNS = ["Root", "State", "Labels", "Sandboxes", "Snapshots", "Storage", "Last grew"];

interface Family {
  root: Relative;
  /** A tree is found by any of its sandboxes. */
  sandboxes: string[];
  snapshots: number;
  storedBytes: number;
  newest: string;
}

/** Those with more than one member, the one that grew last first. */
function families(members: Relative[]): Family[] {
  const byMember = new Map<string | null, Family>();
  for (const member of members) {
    const empty = { root: member, sandboxes: [], snapshots: 0, storedBytes: 0, newest: "" };
    const family: Family = byMember.get(member.parent) ?? empty;
    byMember.set(member.id, family);
    if (member.kind === "sandbox") family.sandboxes.push(member.id);
    else family.snapshots += 1;
    family.storedBytes += member.storedBytes;
    if (member.startedAt && member.startedAt > family.newest) family.newest = member.startedAt;
  }
  return [...new Set(byMember.values())]
    .filter(({ sandboxes, snapshots }) => sandboxes.length > 0 && sandboxes.length + snapshots > 1)
    .sort((a, b) => b.newest.localeCompare(a.newest));
}

export function FamiliesPage() {
  const loaded = useLoad("families", async (signal) => {
    const items = families(await get<Relative[]>(url(["lineage"], { ended: "true" }), signal));
    return { items, pages: 1, missingNodes: 0 };
  });
  const none = (
    <Empty title="Nothing has been forked yet">
      <p>Fork a sandbox, and give each child a reward to see the tree in colour:</p>
      <pre>{"ortet fork ID --count 8\nortet label CHILD reward=1"}</pre>
    </Empty>
  );
  return (
    <>
      <Header title="Fork trees" />
      <Table
        list={{ ...loaded, more() {}, isStill: false }}
        kind="families"
        columns={COLUMNS}
        empty={none}
      >
        {({ root, sandboxes, snapshots, storedBytes, newest }) => (
          <>
            <a class="mono whole-row" href={href(["trees", ...sandboxes.slice(0, 1)])} data-row>
              {root.id}
            </a>
            <State state={stateOf(root)} />
            <LabelList labels={root.metadata} />
            <span>{count(sandboxes.length)}</span>
            <span>{count(snapshots)}</span>
            <span class="muted">{bytes(storedBytes)}</span>
            <span class="muted">{newest && <Time time={newest} />}</span>
          </>
        )}
      </Table>
    </>
  );
}
