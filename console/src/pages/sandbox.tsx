import { url } from "../api/client";
import { useGet } from "../api/hooks";
import type { Sandbox } from "../api/types";
import { between, line, mebibytes, plain } from "../format";
import { href } from "../router";
import { Await, Empty, Facts, Header, LabelList, Links, Notice, Time } from "../ui/parts";
import { EditLabels, SandboxActions } from "../views/actions";
import { DiffView } from "../views/diff";
import { FilesView } from "../views/files";
import { HistoryView } from "../views/history";
import { WithFiles } from "../views/kept-files";
import { MetricsView } from "../views/metrics";
import { TerminalView } from "../views/terminal";

const TABS = ["History", "Diff", "Files", "Metrics", "Terminal"];

export const useSandbox = (id: string) => useGet<Sandbox>(url(["sandboxes", id, "summary"]), true);

export function SandboxPage({ id, tab = "history" }: { id: string; tab?: string }) {
  const loaded = useSandbox(id);
  const parent: [string, string] = ["Sandboxes", href(["sandboxes"])];
  const link = (name: string): [string, string, boolean] => {
    const path = name.toLowerCase();
    return [name, href(["sandboxes", id, path]), path === tab];
  };
  return (
    <>
      <Header title={id} mono parent={parent} state={loaded.data?.state}>
        {loaded.data && <SandboxActions sandbox={loaded.data} />}
      </Header>
      <Await of={loaded}>
        {(sandbox) => (
          <>
            {sandbox.unavailable && <Notice>{plain(sandbox.unavailable)}</Notice>}
            <Summary sandbox={sandbox} />
            <Links kind="tabs" of={TABS.map(link)} />
            <Tab sandbox={sandbox} tab={tab} />
          </>
        )}
      </Await>
    </>
  );
}

function Summary({ sandbox }: { sandbox: Sandbox }) {
  const { sandboxID, state, startedAt, endAt, expiresAt, templateID, metadata } = sandbox;
  const end = { running: "Deadline", paused: "Paused", ended: "Ended" }[state];
  const from = href(["sandboxes"], { template: templateID });
  return (
    <div class="summary">
      <Facts
        facts={[
          ["Template", <a href={from}>{line(sandbox.alias ?? templateID)}</a>],
          ["Runtime", sandbox.runtime],
          ["Size", `${sandbox.cpuCount} vCPU, ${mebibytes(sandbox.memoryMB)}`],
          ["Started", <Time time={startedAt} />],
          [end, <Time time={endAt} />],
          ["Lived", state === "ended" && between(startedAt, endAt)],
          [
            state === "ended" ? "History expires" : "Expires",
            expiresAt && <Time time={expiresAt} />,
          ],
          ["Node", <span class="mono">{sandbox.clientID}</span>],
        ]}
      />
      <div class="labelled">
        <LabelList labels={metadata} />
        <EditLabels of={["sandboxes", sandboxID]} />
      </div>
    </div>
  );
}

function Tab({ sandbox, tab }: { sandbox: Sandbox; tab: string }) {
  const { sandboxID: id, state } = sandbox;
  switch (tab) {
    case "history":
      return <HistoryView of={["sandboxes", id]} own={id} live={state === "running"} />;
    case "diff":
      return <WithFiles sandbox={sandbox}>{(to) => <DiffView to={to} />}</WithFiles>;
    case "files":
      return <WithFiles sandbox={sandbox}>{(of) => <FilesView of={of} />}</WithFiles>;
    case "metrics":
      return state === "running" ? <MetricsView id={id} /> : notRunning(state, "metrics");
    case "terminal":
      return state === "running" ? <TerminalView id={id} /> : notRunning(state, "a terminal");
    default:
      return <Empty title="There is no such tab" />;
  }
}

const notRunning = (state: string, what: string) => (
  <Empty title={state === "paused" ? "The sandbox is paused" : "The sandbox has ended"}>
    <p>Only a running sandbox has {what}.</p>
  </Empty>
);
