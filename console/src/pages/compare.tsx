// Two rollouts side by side, from where they parted.

import { diffArrays } from "diff";
import { useMemo } from "preact/hooks";
import { url } from "../api/client";
import { useGet, usePages } from "../api/hooks";
import type { Entry, Sandbox } from "../api/types";
import { clock, line } from "../format";
import { href, useParam, withParams } from "../router";
import { Await, Empty, Header, LabelList, Links, Notice, State } from "../ui/parts";
import { Rows } from "../ui/rows";
import { DiffView } from "../views/diff";
import { EntryRow, gist } from "../views/entry";
import { PAGE, useOpen } from "../views/history";
import { WithFiles } from "../views/kept-files";
import { useSandbox } from "./sandbox";

interface Row {
  sides: [Entry | undefined, Entry | undefined];
  isSame: boolean;
}

/** Events name ids and times, which always differ. */
const deed = (entry: Entry) => `${entry.kind} ${entry.event?.kind ?? gist(entry).text}`;

/** Puts entries that did the same thing in one row. */
function align(left: Entry[], right: Entry[]): Row[] {
  const whole = [
    { removed: true, added: false, count: left.length },
    { removed: false, added: true, count: right.length },
  ];
  const parts = diffArrays(left.map(deed), right.map(deed), { maxEditLength: 1000 }) ?? whole;
  const rows: Row[] = [];
  let [l, r] = [0, 0];
  parts.forEach(({ removed, added, count }, index) => {
    // What replaces other entries stands beside them.
    const previous = parts[index - 1];
    const beside = added && previous?.removed ? rows.slice(-previous.count) : [];
    for (let at = 0; at < count; at++) {
      const [a, b] = [added ? undefined : left[l++], removed ? undefined : right[r++]];
      const row = beside[at];
      const isSame = !!a && !!b && gist(a).outcome === gist(b).outcome;
      if (row) row.sides[1] = b;
      else rows.push({ sides: [a, b], isSame });
    }
  });
  return rows;
}

export function ComparePage({ left, right }: { left: string; right: string }) {
  const [first, second] = [useSandbox(left), useSandbox(right)];
  const isFiles = useParam("tab") === "files";
  const here = (tab?: string) => href(["compare", left, right], { tab });
  return (
    <>
      <Header title="Compare" parent={["Fork tree", href(["trees", left], { at: right })]}>
        <a
          class="button"
          href={href(["compare", right, left], { tab: isFiles ? "files" : undefined })}
        >
          Swap sides
        </a>
      </Header>
      <Await of={first}>
        {(a) => (
          <Await of={second}>
            {(b) => (
              <>
                <div class="sides summary">
                  <Side {...a} />
                  <Side {...b} />
                </div>
                <Links
                  kind="tabs"
                  of={[
                    ["History", here(), !isFiles],
                    ["Files", here("files"), isFiles],
                  ]}
                />
                {isFiles ? (
                  <WithFiles sandbox={a}>
                    {(from) => (
                      <WithFiles sandbox={b}>{(to) => <DiffView from={from} to={to} />}</WithFiles>
                    )}
                  </WithFiles>
                ) : (
                  <Histories left={a} right={b} />
                )}
              </>
            )}
          </Await>
        )}
      </Await>
    </>
  );
}

function Side({ sandboxID, state, metadata }: Sandbox) {
  return (
    <div>
      <p>
        <a class="mono" href={href(["sandboxes", sandboxID])}>
          {sandboxID}
        </a>
        <State state={state} />
      </p>
      <LabelList labels={metadata} />
    </div>
  );
}

function useApart({ sandboxID, state }: Sandbox, other: Sandbox, kind: string | undefined) {
  const query = { apartFrom: other.sandboxID, limit: PAGE, kind };
  return usePages<Entry>(url(["sandboxes", sandboxID, "history"], query), state === "running");
}

function Histories({ left, right }: { left: Sandbox; right: Sandbox }) {
  const kind = useParam("kind");
  const [a, b] = [useApart(left, right, kind), useApart(right, left, kind)];
  const last = {
    sharedWith: right.sandboxID,
    kind: "command,terminal,file,event",
    order: "desc",
    limit: "1",
  };
  const shared = useGet<Entry[]>(url(["sandboxes", left.sandboxID, "history"], last)).data;
  const rows = useMemo(
    () => a.data && b.data && align(a.data.items, b.data.items),
    [a.data, b.data],
  );
  const [open, toggle] = useOpen();
  const more = () => {
    a.more();
    b.more();
  };
  const cell = (entry: Entry | undefined) =>
    entry ? (
      <EntryRow entry={entry} isOpen={open.includes(entry.id)} toggle={() => toggle(entry.id)} />
    ) : (
      <div />
    );
  return (
    <>
      <div class="toolbar">
        <span class="grow muted">
          {shared?.[0] && `They parted after ${clock(shared[0].time)}: `}
          {shared?.[0] && <span class="mono">{line(gist(shared[0]).text.slice(0, 200))}</span>}
        </span>
        <Links
          kind="switch"
          of={[
            ["All", withParams({ kind: undefined }), !kind],
            ["Commands", withParams({ kind: "command,terminal" }), !!kind],
          ]}
        />
      </div>
      {shared?.length === 0 && (
        <Notice>These two share no history, so all of each is shown.</Notice>
      )}
      <Await of={{ data: rows, error: a.error ?? b.error }}>
        {(all) =>
          all.length === 0 ? (
            <Empty title="Neither has done anything since" />
          ) : (
            <Rows items={all} height={28} onNearEnd={more} class="history">
              {({ sides, isSame }) => (
                <div class={isSame ? "sides" : "sides apart"}>
                  {cell(sides[0])}
                  {cell(sides[1])}
                </div>
              )}
            </Rows>
          )
        }
      </Await>
    </>
  );
}
