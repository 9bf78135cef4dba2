import {
  elementScroll,
  observeElementOffset,
  observeElementRect,
  Virtualizer,
} from "@tanstack/virtual-core";
import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";

/** How near the end the view comes before more is asked for. */
const ROWS_AHEAD = 40;

interface Props<T> {
  items: T[];
  /** The height of a usual row, in pixels. */
  height: number;
  children: (item: T, index: number) => ComponentChildren;
  onNearEnd?: () => void;
  /** The index of a row to bring into view. */
  reveal?: number;
  class?: string;
}

/** A list of any length, of which only the rows in view are in the page. */
export function Rows<T>({ items, height, children, onNearEnd, reveal, ...rest }: Props<T>) {
  const scroller = useRef<HTMLDivElement>(null);
  const [, redraw] = useState({});
  const options = {
    count: items.length,
    overscan: 12,
    estimateSize: () => height,
    getScrollElement: () => scroller.current,
    onChange: () => redraw({}),
    observeElementRect,
    observeElementOffset,
    scrollToFn: elementScroll,
  };
  const [list] = useState(() => new Virtualizer<HTMLDivElement, HTMLDivElement>(options));
  list.setOptions(options);
  useLayoutEffect(() => list._didMount(), [list]);
  useLayoutEffect(() => list._willUpdate());
  useEffect(() => {
    if (reveal !== undefined && reveal >= 0) list.scrollToIndex(reveal);
  }, [list, reveal]);

  const shown = list.getVirtualItems();
  const isNearEnd = (shown.at(-1)?.index ?? 0) >= items.length - ROWS_AHEAD;
  useEffect(() => {
    if (isNearEnd) onNearEnd?.();
  });
  const top = shown[0]?.start ?? 0;
  return (
    <div ref={scroller} class={`rows ${rest.class ?? ""}`}>
      <div style={{ height: `${list.getTotalSize()}px`, paddingTop: `${top}px` }}>
        {shown.map(({ index }) => (
          <div key={index} data-index={index} ref={list.measureElement}>
            {children(items[index] as T, index)}
          </div>
        ))}
      </div>
    </div>
  );
}
