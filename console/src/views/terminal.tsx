import { useEffect, useRef, useState } from "preact/hooks";
import { get, url } from "../api/client";
import { binary, Shell } from "../api/shell";
import { message, plain } from "../format";
import { useParam, withParams } from "../router";
import { color } from "../theme";
import { Links } from "../ui/parts";

const LIBRARY: string = "/console/assets/xterm.js";

/** Runs a shell in `element` until it ends or `signal` aborts, and gives how it ended. */
async function attach(
  element: HTMLElement,
  id: string,
  user: string | undefined,
  signal: AbortSignal,
) {
  const [{ Terminal, FitAddon }, sandbox] = await Promise.all([
    import(LIBRARY) as Promise<typeof import("../xterm")>,
    get<{ envdAccessToken?: string }>(url(["sandboxes", id]), signal),
  ]);
  signal.throwIfAborted();
  const terminal = new Terminal({
    fontFamily: color("mono"),
    fontSize: 13,
    lineHeight: 1.2,
    scrollback: 5000,
    minimumContrastRatio: 4.5,
    theme: { background: color("terminal"), foreground: "#dfe3e8" },
    // The guest chooses where a link in its output leads.
    linkHandler: { activate() {} },
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(element);
  fit.fit();
  terminal.focus();

  const shell = new Shell(id, sandbox.envdAccessToken, user);
  terminal.onData((text) => shell.type(binary(text)));
  terminal.onBinary((bytes) => shell.type(bytes));
  terminal.onResize((size) => shell.resize(size));
  // Tab belongs to the shell, so the keyboard needs another way out.
  terminal.attachCustomKeyEventHandler(({ key, shiftKey }) => {
    const leaves = key === "Escape" && shiftKey;
    if (leaves) document.querySelector<HTMLElement>(".tabs [aria-current]")?.focus();
    return !leaves;
  });
  const sizes = new ResizeObserver(() => fit.fit());
  sizes.observe(element);
  addEventListener("pagehide", () => shell.close(), { signal });
  signal.addEventListener("abort", () => {
    shell.close();
    sizes.disconnect();
    terminal.dispose();
  });
  const size = { cols: terminal.cols, rows: terminal.rows };
  return shell.run(size, (bytes) => new Promise((done) => terminal.write(bytes, done)));
}

export function TerminalView({ id }: { id: string }) {
  const box = useRef<HTMLDivElement>(null);
  const user = useParam("user") === "root" ? "root" : undefined;
  // Any page can open a link to this one, and that alone must start nothing.
  const [session, setSession] = useState(navigator.userActivation.hasBeenActive ? 1 : 0);
  const [ended, setEnded] = useState(session ? undefined : "No shell has been started yet.");

  useEffect(() => {
    if (!box.current || session === 0) return;
    const stop = new AbortController();
    setEnded(undefined);
    void attach(box.current, id, user, stop.signal)
      .then((status) => `The shell ended: ${status}.`, message)
      .then((why) => stop.signal.aborted || setEnded(why));
    return () => stop.abort();
  }, [id, user, session]);
  return (
    <>
      <div class="toolbar">
        <Links
          kind="switch"
          of={[
            ["Default user", withParams({ user: undefined }), !user],
            ["root", withParams({ user: "root" }), !!user],
          ]}
        />
        <span class={ended ? "grow" : "grow muted"} role="status">
          {ended
            ? plain(ended)
            : "The shell ends when you leave this tab. Shift+Esc moves the focus out."}
        </span>
        <button type="button" onClick={() => setSession(session + 1)}>
          New shell
        </button>
      </div>
      <div class="screen">
        <div ref={box} />
      </div>
    </>
  );
}
