import { useLayoutEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { clock } from "../format";
import { useStore } from "../store";
import { color, theme } from "../theme";

const HEIGHT = 150;
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6].flatMap((power) =>
  [1, 2, 5].map((it) => it * 10 ** power),
);
const BINARY_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);

export interface Series {
  name: string;
  /** The name of a colour in the style sheet. */
  color: string;
  values: (number | null)[];
  style?: "area" | "bars" | "points";
}

interface Props {
  title: string;
  /** In Unix seconds. */
  times: number[];
  /** How many seconds the chart spans at least. */
  span: number;
  series: Series[];
  format: (value: number) => string;
  /** What the axis counts in, if not in any fraction. */
  steps?: "whole" | "binary";
  /** The top of the axis, if that is not to follow the values. */
  max?: number;
}

function look({ name, color: shade, style }: Series, format: Props["format"]): uPlot.Series {
  const stroke = color(shade);
  return {
    label: name,
    stroke,
    width: style === "bars" ? 0 : 1.5,
    fill: style === "area" ? `${stroke}22` : style === "bars" ? stroke : undefined,
    paths: style === "bars" ? uPlot.paths.bars?.({ size: [0.7, 12] }) : undefined,
    points: {
      show: (plot) => style === "points" || (style === "area" && plot.data[0].length === 1),
      size: 4,
      fill: stroke,
    },
    // Without a cursor, an area's legend has its last value.
    value: (plot, pointed, index, cursor) => {
      const value =
        cursor === null && style === "area" ? plot.data[index]?.[plot.data[0].length - 1] : pointed;
      return typeof value === "number" ? format(value) : "";
    },
  };
}

/** The margin keeps the last bar whole. */
function spanned({ times, span }: Props): [number, number] {
  const [first = 0, last = 0] = [times[0], times.at(-1)];
  return [Math.min(first, last - span), last + span / 100];
}

function options(latest: { current: Props }, width: number): uPlot.Options {
  const { series, format, steps } = latest.current;
  const axis = { stroke: color("muted"), font: `11px ${color("sans")}`, ticks: { show: false } };
  const top = (most: number | null) => latest.current.max ?? ((most ?? 0) * 1.15 || 1);
  return {
    width,
    height: HEIGHT,
    padding: [8, 24, 0, 0],
    cursor: { y: false, drag: { x: false }, sync: { key: "page" } },
    legend: { markers: { width: 0, fill: (_, index) => color(series[index - 1]?.color ?? "") } },
    scales: {
      x: { range: () => spanned(latest.current) },
      y: { range: (_, __, most) => [0, top(most)] },
    },
    axes: [
      {
        ...axis,
        size: 26,
        space: 80,
        grid: { show: false },
        values: (_, ticks, __, ___, step) =>
          ticks.map((it) => clock(it * 1000).slice(0, step < 60 ? 8 : 5)),
      },
      {
        ...axis,
        size: 62,
        grid: { stroke: color("line"), width: 1 },
        values: (_, ticks) => ticks.map(format),
        ...(steps && { incrs: steps === "whole" ? WHOLE_STEPS : BINARY_STEPS }),
      },
    ],
    series: [
      { label: "", value: (_, time) => (time ? clock(time * 1000) : "") },
      ...series.map((it) => look(it, format)),
    ],
  };
}

export function Chart(props: Props) {
  const box = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot | undefined>(undefined);
  const latest = useRef(props);
  latest.current = props;
  const shade = useStore(theme);

  useLayoutEffect(() => {
    const element = box.current;
    if (!element) return;
    const made = new uPlot(options(latest, element.clientWidth), undefined, element);
    const sizes = new ResizeObserver(() =>
      made.setSize({ width: element.clientWidth, height: HEIGHT }),
    );
    sizes.observe(element);
    plot.current = made;
    return () => {
      sizes.disconnect();
      made.destroy();
    };
  }, [shade]);
  useLayoutEffect(() => {
    plot.current?.setData([props.times, ...props.series.map((series) => series.values)]);
  });
  return (
    <figure class="card chart">
      <figcaption>{props.title}</figcaption>
      <div ref={box} />
    </figure>
  );
}
