// Draws a family, which the user can pan, zoom and walk.

import { select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity, zoomTransform } from "d3-zoom";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Relative } from "../api/types";
import type { Scale } from "./colors";
import { type Layout, neighbour, type Placed } from "./tree-layout";

const MARGIN = 44;
/** Text is hidden at a smaller scale than this, where it could not be read. */
const LEAST_READABLE = 0.55;

interface Props {
  layout: Layout;
  colors: Scale;
  /** A member's name, and the value of the label that colours it. */
  caption: (member: Relative) => [string, string | undefined];
  selected: string;
  /** The sandbox that the next one is to be compared with. */
  marked?: string;
  onSelect: (id: string, compare: boolean) => void;
  onOpen: (id: string) => void;
  onMark: () => void;
}

function Member({
  at,
  ...props
}: { at: Placed; isRadial: boolean } & Pick<Props, "colors" | "caption">) {
  const { data: member, children } = at.branch;
  const color = props.colors.of(member);
  const look = { class: color ? "dot" : "dot blank", style: { color } };
  const [name, value] = props.caption(member);
  return (
    <g transform={`translate(${at.x},${at.y})`} data-member={member.id} data-state={member.state}>
      <title>{[name, value].filter(Boolean).join(": ")}</title>
      {member.kind === "snapshot" ? (
        <rect x={-5.5} y={-5.5} width={11} height={11} rx={2} {...look} />
      ) : (
        <circle r={7} {...look} />
      )}
      {!props.isRadial && (
        <text
          x={children ? 0 : 14}
          y={children ? -16 : 4}
          text-anchor={children ? "middle" : "start"}
        >
          {value && <tspan class="value">{value} </tspan>}
          {name}
        </text>
      )}
    </g>
  );
}

export function TreeDrawing({ layout, colors, caption, selected, marked, ...on }: Props) {
  const svg = useRef<SVGSVGElement>(null);
  const scene = useRef<SVGGElement>(null);
  const isMoved = useRef(false);
  const [zooming] = useState(() =>
    zoom<SVGSVGElement, unknown>()
      .scaleExtent([0.01, 4])
      .on("zoom", ({ transform, sourceEvent }: D3ZoomEvent<SVGSVGElement, unknown>) => {
        isMoved.current ||= !!sourceEvent;
        scene.current?.setAttribute("transform", transform.toString());
        scene.current?.classList.toggle("far", transform.k < LEAST_READABLE);
      }),
  );
  const view = () => select(svg.current as SVGSVGElement);
  const fit = () => {
    const { clientWidth = 0, clientHeight = 0 } = svg.current ?? {};
    const { left, top, width, height } = layout.box;
    const size = Math.min(
      1.2,
      (clientWidth - MARGIN) / width,
      (clientHeight - 2 * MARGIN) / height,
    );
    const centred = zoomIdentity
      .translate(clientWidth / 2, clientHeight / 2)
      .scale(Math.max(size, 0.01));
    zooming.transform(view(), centred.translate(-left - width / 2, -top - height / 2));
    isMoved.current = false;
  };
  const zoomBy = (factor: number) => {
    zooming.scaleBy(view(), factor);
    isMoved.current = true;
  };
  useLayoutEffect(() => {
    if (!svg.current) return;
    select(svg.current).call(zooming).on("dblclick.zoom", null);
    svg.current.focus({ preventScroll: true });
  }, [zooming]);
  // A tree that grows stays in view, until the user moves it.
  useLayoutEffect(() => void (isMoved.current || fit()), [layout]);

  const at = layout.placed.get(selected);
  const walk = (key: string) => {
    const next = at && layout.placed.get(neighbour(at.branch, key)?.data.id ?? "");
    if (!next || !svg.current) return;
    const [x, y] = zoomTransform(svg.current).apply([next.x, next.y]);
    const isInView = x > 0 && y > 0 && x < svg.current.clientWidth && y < svg.current.clientHeight;
    if (!isInView) zooming.translateTo(view(), next.x, next.y);
    on.onSelect(next.branch.data.id, false);
  };
  const keys: Record<string, () => void> = {
    Enter: () => on.onOpen(selected),
    c: on.onMark,
    "+": () => zoomBy(1.4),
    "=": () => zoomBy(1.4),
    "-": () => zoomBy(1 / 1.4),
    "0": fit,
  };
  const press = (event: KeyboardEvent) => {
    const action = event.key.startsWith("Arrow") ? () => walk(event.key) : keys[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  };
  const memberAt = (event: MouseEvent, then: (id: string) => void) => {
    const id = (event.target as Element).closest("[data-member]")?.getAttribute("data-member");
    if (id) then(id);
  };

  // Moving the selection draws none of these again.
  const [links, members] = useMemo(() => {
    const all = [...layout.placed.values()];
    const look = { colors, caption, isRadial: layout.isRadial };
    const dots = all.map((it) => <Member key={it.branch.data.id} at={it} {...look} />);
    return [all.map((it) => it.link ?? "").join(""), <g key="members">{dots}</g>];
  }, [layout, colors, caption]);
  const lineTo = (id?: string) => {
    const line = layout.placed.get(id ?? "")?.branch.ancestors() ?? [];
    return line.map((it) => layout.placed.get(it.data.id)?.link ?? "").join("");
  };
  const other = layout.placed.get(marked ?? "");
  return (
    <div class="drawing">
      <svg
        ref={svg}
        role="application"
        aria-label="The fork tree. Use the arrow keys to move in it."
        tabindex={0}
        onKeyDown={press}
        onClick={(event) => memberAt(event, (id) => on.onSelect(id, event.shiftKey))}
        onDblClick={(event) => memberAt(event, on.onOpen)}
      >
        <g ref={scene}>
          <path class="links" d={links} />
          <path class="links chosen" d={lineTo(selected) + lineTo(marked)} />
          {members}
          {at && <circle class="ring" cx={at.x} cy={at.y} r={10.5} />}
          {other && <circle class="ring marked" cx={other.x} cy={other.y} r={10.5} />}
        </g>
      </svg>
      <div class="zoom">
        <button type="button" title="Zoom in" onClick={keys["+"]}>
          +
        </button>
        <button type="button" title="Zoom out" onClick={keys["-"]}>
          −
        </button>
        <button type="button" onClick={fit}>
          Fit
        </button>
      </div>
    </div>
  );
}
