import { url } from "../api/client";
import { useGet } from "../api/hooks";
import type { Metric } from "../api/types";
import { bytes, short } from "../format";
import { Chart } from "../ui/chart";
import { Await, Empty } from "../ui/parts";

const LEAST_SPAN = 120;

export function MetricsView({ id }: { id: string }) {
  return (
    <Await of={useGet<Metric[]>(url(["sandboxes", id, "metrics"]), true)}>
      {(samples) => {
        const last = samples.at(-1);
        if (!last) return <Empty title="Waiting for the first sample" />;
        const times = samples.map((sample) => sample.timestampUnix);
        const used = (color: string, field: keyof Metric) => [
          { name: "Used", color, style: "area" as const, values: samples.map((it) => it[field]) },
        ];
        const sizes = { times, span: LEAST_SPAN, format: bytes, steps: "binary" } as const;
        return (
          <div class="scroll">
            <div class="charts">
              <Chart
                title="CPU"
                times={times}
                span={LEAST_SPAN}
                format={(percent) => `${short(percent)}%`}
                max={100}
                series={used("blue", "cpuUsedPct")}
              />
              <Chart
                {...sizes}
                title="Memory"
                max={last.memTotal}
                series={used("violet", "memUsed")}
              />
              <Chart
                {...sizes}
                title="Disk"
                max={last.diskTotal}
                series={used("green", "diskUsed")}
              />
            </div>
          </div>
        );
      }}
    </Await>
  );
}
