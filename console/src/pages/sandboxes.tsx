import { labelFilter, url } from "../api/client";
import { usePages } from "../api/hooks";
import type { Sandbox } from "../api/types";
import { line, mebibytes } from "../format";
import { go, href, setParams, useRoute, withParams } from "../router";
import { Icon } from "../ui/icons";
import { LabelFilter, Table } from "../ui/list";
import { Empty, Header, LabelList, Links, State, Time } from "../ui/parts";

const STATES = { All: undefined, Running: "running", Paused: "paused", Ended: "ended" };
const COLUMNS = ["", "Sandbox", "State", "Template", "Labels", "Size", "Started"];

export function SandboxesPage() {
  const { params } = useRoute();
  const [labels, picked] = [params.getAll("label"), params.getAll("pick")];
  const [state, template] = ["state", "template"].map((name) => params.get(name) ?? undefined);
  const query = { state: state ?? "running,paused,ended", metadata: labelFilter(labels), template };
  const list = usePages<Sandbox>(url(["v2", "sandboxes"], query), true);
  const pick = (id: string) =>
    setParams({
      pick: picked.includes(id) ? picked.filter((it) => it !== id) : [...picked, id].slice(-2),
    });
  const isFiltered = labels.length > 0 || state || template;
  return (
    <>
      <Header title="Sandboxes">
        {picked.length === 1 && <span class="muted">Pick another to compare</span>}
        {picked.length === 2 && (
          <a class="button primary" href={href(["compare", ...picked])}>
            Compare
          </a>
        )}
      </Header>
      <div class="toolbar">
        <Links
          kind="switch"
          of={Object.entries(STATES).map(([name, it]) => [
            name,
            withParams({ state: it }),
            it === state,
          ])}
        />
        {template && (
          <a class="label" href={withParams({ template: undefined })}>
            template {line(template)} <Icon name="close" />
          </a>
        )}
        <LabelFilter
          hint="Filter by a label, such as reward=1, or go to an id"
          onOther={(id) => go(href(["sandboxes", id]))}
        />
      </div>
      <Table list={list} kind="sandboxes" columns={COLUMNS} empty={isFiltered ? noMatch : none}>
        {({ sandboxID: id, ...sandbox }) => (
          <>
            <input
              type="checkbox"
              aria-label={`Pick ${id} to compare`}
              checked={picked.includes(id)}
              onChange={() => pick(id)}
            />
            <a class="mono whole-row" href={href(["sandboxes", id])} data-row>
              {id}
            </a>
            <State state={sandbox.state} />
            <span>{line(sandbox.alias ?? sandbox.templateID)}</span>
            <LabelList labels={sandbox.metadata} />
            <span class="muted">
              {sandbox.cpuCount} vCPU, {mebibytes(sandbox.memoryMB)}
            </span>
            <span class="muted">
              <Time time={sandbox.startedAt} />
            </span>
          </>
        )}
      </Table>
    </>
  );
}

const noMatch = (
  <Empty title="No sandbox matches">
    <p>A label's name and value must both match exactly.</p>
    <a href={href(["sandboxes"])}>Clear the filters</a>
  </Empty>
);

const none = (
  <Empty title="No sandboxes yet">
    <p>
      Start one from <a href={href(["templates"])}>a template</a>, with an E2B SDK, or in a shell:
    </p>
    <pre>ortet start base</pre>
  </Empty>
);
