// Small parts that many pages use.

import type { ComponentChildren } from "preact";
import { useEffect } from "preact/hooks";
import { ApiError } from "../api/client";
import { type Loaded, refresh } from "../api/hooks";
import type { Labels } from "../api/types";
import { counted, line, plain, relative } from "../format";
import { href } from "../router";
import { Icon } from "./icons";

type Children = { children?: ComponentChildren };

export function Header(
  props: Children & { title: string; parent?: [string, string]; state?: string; mono?: boolean },
) {
  const { title, parent, state, mono, children } = props;
  useEffect(() => {
    document.title = `${line(title)} · ortet`;
  }, [title]);
  return (
    <header class="header">
      {parent && (
        <a class="crumb" href={parent[1]}>
          {parent[0]}
        </a>
      )}
      <h1 class={mono ? "mono" : undefined}>{line(title)}</h1>
      {state && <State state={state} />}
      <div class="actions">{children}</div>
    </header>
  );
}

export function State({ state }: { state: string }) {
  return (
    <span class="state" data-state={state}>
      {state}
    </span>
  );
}

export function Time({ time }: { time: string }) {
  return (
    <time dateTime={time} title={new Date(time).toLocaleString()}>
      {relative(time)}
    </time>
  );
}

/** Each label links to the list of all that have it. */
export function LabelList({ labels, list = "sandboxes" }: { labels?: Labels; list?: string }) {
  return (
    <span class="labels">
      {Object.entries(labels ?? {})
        .slice(0, 40)
        .map(([name, value]) => (
          <a
            key={name}
            class="label"
            href={href([list], { label: `${name}=${value}` })}
            title={line(`${name}=${value}`)}
          >
            <span>{line(name)}</span> {line(value.slice(0, 200))}
          </a>
        ))}
    </span>
  );
}

export function Facts({ facts }: { facts: [string, ComponentChildren][] }) {
  return (
    <dl class="facts">
      {facts
        .filter(([, value]) => value)
        .map(([name, value]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
    </dl>
  );
}

/** Links of which one is the current: each is a name, a URL, and whether it is that one. */
export function Links(props: { kind: "tabs" | "switch"; of: [string, string, boolean][] }) {
  return (
    <nav class={props.kind}>
      {props.of.map(([name, url, isCurrent]) => (
        <a key={name} href={url} aria-current={isCurrent ? "page" : undefined}>
          {name}
        </a>
      ))}
    </nav>
  );
}

export function Empty({ title, children }: Children & { title: string }) {
  return (
    <div class="empty">
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export function Notice({ children }: Children) {
  return (
    <p class="notice" role="status">
      <Icon name="warning" />
      <span>{children}</span>
    </p>
  );
}

export function MissingNodes({ count }: { count: number }) {
  if (!count) return null;
  return <Notice>This leaves out {counted(count, "node")} that did not answer.</Notice>;
}

/** Shows what has loaded, or else that it is loading or has failed. */
export function Await<T>(props: { of: Loaded<T>; children: (data: T) => ComponentChildren }) {
  const { data, error } = props.of;
  if (data !== undefined) {
    return (
      <>
        {error && <Notice>Not up to date: {plain(error.message)}</Notice>}
        {props.children(data)}
      </>
    );
  }
  if (!error) return <div class="loading" role="status" aria-label="Loading" />;
  const isAbsent = error instanceof ApiError && error.status === 404;
  return (
    <Empty title={isAbsent ? "Not found" : "This could not be loaded"}>
      <p role="alert">{plain(error.message)}</p>
      <button type="button" onClick={refresh}>
        Try again
      </button>
    </Empty>
  );
}
