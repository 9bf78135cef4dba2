// The parts of a page that lists sandboxes, snapshots or templates.

import type { ComponentChildren } from "preact";
import { type Paged, refresh } from "../api/hooks";
import { count, line } from "../format";
import { setParams, useRoute, withParams } from "../router";
import { Icon } from "./icons";
import { Await, MissingNodes } from "./parts";
import { Rows } from "./rows";

interface Props<T> {
  list: Paged<T>;
  /** Names the grid of its columns in the style sheet. */
  kind: string;
  columns: string[];
  empty: ComponentChildren;
  children: (item: T) => ComponentChildren;
}

export function Table<T>({ list, kind, columns, empty, children }: Props<T>) {
  return (
    <Await of={list}>
      {({ items, next, missingNodes }) => (
        <>
          <MissingNodes count={missingNodes} />
          {items.length === 0 ? (
            empty
          ) : (
            <div class={`table ${kind}`}>
              <div class="row heading">
                {columns.map((column) => (
                  <span key={column}>{column}</span>
                ))}
              </div>
              <Rows items={items} height={36} onNearEnd={list.more}>
                {(item) => <div class="row">{children(item)}</div>}
              </Rows>
              <footer class="status">
                {count(items.length)} {next ? "so far. Scroll for more." : "in all"}
                {list.isStill && (
                  <button type="button" class="link" onClick={refresh}>
                    Refresh this long list
                  </button>
                )}
              </footer>
            </div>
          )}
        </>
      )}
    </Await>
  );
}

/** Edits the URL's `label` parameters. Text that is no label goes to `onOther`. */
export function LabelFilter(props: { hint: string; onOther: (text: string) => void }) {
  const labels = useRoute().params.getAll("label");
  const submit = (event: SubmitEvent) => {
    event.preventDefault();
    const form = event.currentTarget as HTMLFormElement;
    const text = String(new FormData(form).get("label")).trim();
    form.reset();
    if (text.includes("=")) setParams({ label: [...new Set([...labels, text])] });
    else if (text) props.onOther(text);
  };
  return (
    <form class="filter" onSubmit={submit}>
      {labels.map((label) => (
        <a
          key={label}
          class="label"
          href={withParams({ label: labels.filter((other) => other !== label) })}
          aria-label={`Remove the filter ${line(label)}`}
        >
          {line(label)} <Icon name="close" />
        </a>
      ))}
      <input
        name="label"
        aria-label="Filter"
        placeholder={props.hint}
        autoComplete="off"
        data-filter
      />
      <kbd>/</kbd>
    </form>
  );
}
