import { url } from "../api/client";
import { useGet } from "../api/hooks";
import type { NodeInfo, Overview, Period } from "../api/types";
import { bytes, count, counted, duration, mebibytes, plain, short, words } from "../format";
import { href, useParam, withParams } from "../router";
import { Chart, type Series } from "../ui/chart";
import { Await, Header, Links, MissingNodes, State, Time } from "../ui/parts";

const SPANS = { "5": "5 min", "15": "15 min", "60": "1 hour" };

const sum = (numbers: number[]) => numbers.reduce((all, number) => all + number, 0);
const startsIn = (period: Period) => sum(period.starts.map((start) => start.count));

/** The milliseconds within which `percent` of the starts in `periods` were done. */
function percentile(periods: Period[], percent: number): number | null {
  const starts = periods.flatMap((period) => period.starts).sort((a, b) => a.micros - b.micros);
  let left = Math.ceil((sum(periods.map(startsIn)) * percent) / 100);
  for (const start of starts) {
    left -= start.count;
    if (left <= 0) return start.micros / 1000;
  }
  return null;
}

export function OverviewPage() {
  const minutes = useParam("minutes") ?? "15";
  const loaded = useGet<Overview>(url(["overview"], { minutes }), true);
  const spans = Object.entries(SPANS);
  return (
    <>
      <Header title="Overview">
        <Links
          kind="switch"
          of={spans.map(([span, name]) => [name, withParams({ minutes: span }), span === minutes])}
        />
      </Header>
      <Await of={loaded}>
        {(overview) => (
          <div class="scroll">
            <MissingNodes count={overview.missingNodes} />
            <Figures {...overview} />
            <Charts {...overview} span={Number(minutes) * 60} />
            <Failures {...overview} />
            {overview.admin && <Nodes />}
          </div>
        )}
      </Await>
    </>
  );
}

function Figure(props: { name: string; value: string; note: string; to?: string; bad?: boolean }) {
  return (
    <a class="card figure" href={props.to}>
      <span>{props.name}</span>
      <strong class={props.bad ? "error" : undefined}>{props.value}</strong>
      <span>{props.note}</span>
    </a>
  );
}

function Figures({ load, periods }: Overview) {
  const [median, slow] = [percentile(periods, 50), percentile(periods, 99)];
  const failures = sum(periods.map((period) => period.failures));
  return (
    <div class="figures">
      <Figure
        name="Running"
        value={count(load.running)}
        note={`${counted(load.cpuCount, "vCPU")}, ${mebibytes(load.memoryMB)}`}
        to={href(["sandboxes"], { state: "running" })}
      />
      <Figure
        name="Paused"
        value={count(load.paused)}
        note="Ready to resume"
        to={href(["sandboxes"], { state: "paused" })}
      />
      <Figure
        name="Starts"
        value={count(sum(periods.map(startsIn)))}
        note={`${count(sum(periods.map((period) => period.refusals)))} refused`}
      />
      <Figure
        name="Median start"
        value={median === null ? "–" : duration(median)}
        note={slow === null ? "Nothing has started" : `99% within ${duration(slow)}`}
      />
      <Figure
        name="Platform failures"
        value={count(failures)}
        note="Not the agents' doing"
        bad={failures > 0}
      />
    </div>
  );
}

function Charts({ periods, periodSeconds, admin, span }: Overview & { span: number }) {
  const times = periods.map((period) => Date.parse(period.time) / 1000);
  const series = (
    name: string,
    color: string,
    style: Series["style"],
    value: (period: Period) => number | null | undefined,
  ): Series => ({ name, color, style, values: periods.map((period) => value(period) ?? null) });
  const counts = { times, span, format: count, steps: "whole" } as const;
  const host = periods.at(-1)?.host;
  return (
    <div class="charts">
      <Chart
        {...counts}
        title="Running sandboxes"
        series={[series("Running", "green", "area", (it) => it.load.running)]}
      />
      <Chart
        title="Start time"
        times={times}
        span={span}
        format={duration}
        series={[
          series("99th percentile", "violet", "points", (it) => percentile([it], 99)),
          series("Median", "blue", "points", (it) => percentile([it], 50)),
        ]}
      />
      <Chart
        {...counts}
        title={`Starts in ${periodSeconds} s`}
        series={[series("Creates, resumes and forked children", "blue", "bars", startsIn)]}
      />
      <Chart
        {...counts}
        title={`Failures and refusals in ${periodSeconds} s`}
        series={[
          series("Platform failures", "red", "bars", (it) => it.failures),
          series("Refused for a quota or for room", "amber", "points", (it) => it.refusals || null),
        ]}
      />
      {admin && (
        <>
          <Chart
            title="Hosts' CPUs"
            times={times}
            span={span}
            format={short}
            max={host?.cpuCount || undefined}
            series={[series("Busy", "blue", "area", (it) => it.host?.busyCpus)]}
          />
          <Chart
            title="Hosts' memory"
            times={times}
            span={span}
            format={bytes}
            steps="binary"
            max={(host?.memoryMB ?? 0) * 2 ** 20 || undefined}
            series={[
              series("Used", "violet", "area", ({ host }) => host && host.usedMemoryMB * 2 ** 20),
            ]}
          />
        </>
      )}
    </div>
  );
}

function Failures({ failures }: Overview) {
  return (
    <section class="card">
      <h2>Platform failures</h2>
      {failures.length === 0 && <p class="muted">None in this time.</p>}
      <table>
        <tbody>
          {failures.map(({ time, sandboxID, nodeID, kind, detail }) => (
            <tr key={`${time} ${sandboxID}`}>
              <td class="muted">
                <Time time={time} />
              </td>
              <td class="mono" title={`On node ${nodeID}`}>
                {sandboxID && (
                  <a href={href(["sandboxes", sandboxID])} data-row>
                    {sandboxID}
                  </a>
                )}
              </td>
              <td class="error">{words(kind)}</td>
              <td class="wide">{plain(detail)}</td>
            </tr>
          ))}
        </tbody>
      </table>
    </section>
  );
}

function Nodes() {
  const columns = ["Node", "State", "Running", "Paused", "CPUs", "Free memory", "VMM", "Version"];
  return (
    <section class="card">
      <h2>Nodes, with the sandboxes of all teams</h2>
      <Await of={useGet<NodeInfo[]>(url(["nodes"]), true)}>
        {(nodes) => (
          <table>
            <thead>
              <tr>
                {columns.map((column) => (
                  <th key={column}>{column}</th>
                ))}
              </tr>
            </thead>
            <tbody>
              {nodes.map(({ capacity, ...node }) => (
                <tr key={node.nodeID}>
                  <td class="mono">{node.nodeID}</td>
                  <td>
                    <State state={node.draining ? "drained" : "ready"} />
                  </td>
                  <td>{count(node.used.sandboxes)}</td>
                  <td>{count(node.pausedSandboxes)}</td>
                  <td>{capacity.cpuCount}</td>
                  <td>
                    {mebibytes(capacity.availableMemoryMB)} of {mebibytes(capacity.memoryMB)}
                  </td>
                  <td>{node.vmm === "none" ? "None" : `${node.vmm} (${node.accelerator})`}</td>
                  <td>{node.version}</td>
                </tr>
              ))}
            </tbody>
          </table>
        )}
      </Await>
    </section>
  );
}
