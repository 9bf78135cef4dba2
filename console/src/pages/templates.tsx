import { get, url } from "../api/client";
import { useGet, useLoad, usePages } from "../api/hooks";
import type { Build, BuildStatus, Template } from "../api/types";
import { between, bytes, clock, count, line, mebibytes, plain } from "../format";
import { href, useParam, withParams } from "../router";
import { Table } from "../ui/list";
import { Await, Empty, Header, Notice, State, Time } from "../ui/parts";
import { Rows } from "../ui/rows";
import { Start } from "../views/actions";
import { shortened } from "../views/patch";

const COLUMNS = ["Template", "Build", "Size", "Disk", "Sandboxes", "Updated"];
const LOG_PAGE = 1000;

export function TemplatesPage() {
  const list = usePages<Template>(url(["v2", "templates"], { limit: "100" }), true);
  const none = (
    <Empty title="No templates yet">
      <p>Make one from an image or a Dockerfile:</p>
      <pre>{"ortet pull IMAGE --name NAME\nortet build --name NAME FOLDER"}</pre>
    </Empty>
  );
  return (
    <>
      <Header title="Templates" />
      <Table list={list} kind="templates" columns={COLUMNS} empty={none}>
        {({ templateID, names, ...template }) => (
          <>
            <a class="whole-row" href={href(["templates", templateID])} data-row>
              {line(names[0] ?? templateID)} {template.public && <span class="tag">public</span>}
            </a>
            <State state={template.buildStatus} />
            <span class="muted">
              {template.cpuCount} vCPU, {mebibytes(template.memoryMB)}
            </span>
            <span class="muted">{template.diskSizeMB > 0 && mebibytes(template.diskSizeMB)}</span>
            <span>{count(template.spawnCount)}</span>
            <span class="muted">
              <Time time={template.updatedAt} />
            </span>
          </>
        )}
      </Table>
    </>
  );
}

export function TemplatePage({ id }: { id: string }) {
  const template = useGet<Template>(url(["v2", "templates", id]), true);
  const builds = usePages<Build>(url(["templates", id, "builds"], { limit: "100" }), true);
  const chosen = useParam("build") ?? builds.data?.items[0]?.buildID;
  const { names, buildStatus, templateID = id } = template.data ?? {};
  return (
    <>
      <Header
        title={names?.[0] ?? id}
        parent={["Templates", href(["templates"])]}
        state={buildStatus}
      >
        <a class="button" href={href(["sandboxes"], { template: id })}>
          Its sandboxes
        </a>
        {buildStatus === "ready" && <Start from={id} />}
      </Header>
      <Await of={builds}>
        {({ items }) => (
          <div class="split">
            <Rows items={items} height={52} onNearEnd={builds.more}>
              {({ buildID, status, createdAt, finishedAt, tags }) => (
                <a
                  class="build"
                  href={withParams({ build: buildID })}
                  aria-current={buildID === chosen || undefined}
                  data-row
                >
                  <span class="mono">
                    {buildID.slice(0, 8)} <span class="muted">{line(tags.join(", "))}</span>
                  </span>
                  <State state={status} />
                  <span class="muted">
                    <Time time={createdAt} />
                    {finishedAt && `, took ${between(createdAt, finishedAt)}`}
                  </span>
                </a>
              )}
            </Rows>
            <section>{chosen && <BuildLog template={templateID} build={chosen} />}</section>
          </div>
        )}
      </Await>
    </>
  );
}

function BuildLog({ template, build }: { template: string; build: string }) {
  const load = async (signal: AbortSignal, last?: BuildStatus) => {
    let logEntries = last?.logEntries ?? [];
    for (;;) {
      const query = { logsOffset: `${logEntries.length}`, limit: `${LOG_PAGE}` };
      const to = url(["templates", template, "builds", build, "status"], query);
      const more = await get<BuildStatus>(to, signal);
      logEntries = [...logEntries, ...more.logEntries];
      if (more.logEntries.length < LOG_PAGE) return { ...more, logEntries };
    }
  };
  const isUnderWay = ({ status }: BuildStatus) => status === "waiting" || status === "building";
  return (
    <Await of={useLoad(`${template} ${build}`, load, isUnderWay)}>
      {({ logEntries, reason, progress, status }) => (
        <>
          {reason && (
            <Notice>
              {plain(reason.message)} (blame: {reason.blame})
            </Notice>
          )}
          {logEntries.length === 0 ? (
            <Empty title="This build has logged nothing" />
          ) : (
            <Rows
              key={build}
              items={logEntries}
              height={20}
              class="code log"
              reveal={status === "ready" ? undefined : logEntries.length - 1}
            >
              {({ timestamp, level, message }) => (
                <div class="line" data-level={level}>
                  <span>{clock(timestamp)}</span>
                  <code>{plain(shortened(message))}</code>
                </div>
              )}
            </Rows>
          )}
          {progress && (
            <footer class="status">
              {line(progress.what)}: {bytes(progress.done)}
              {progress.total !== undefined && ` of ${bytes(progress.total)}`}
            </footer>
          )}
        </>
      )}
    </Await>
  );
}
