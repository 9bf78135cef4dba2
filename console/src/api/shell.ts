// A shell on a terminal in a sandbox, by E2B's protocol for processes. These requests go to the
// guest, so they carry the sandbox's own token and never the key.

import { send } from "./client";

/** Images need not have bash. Without a locale, it drops every key that is not ASCII. */
const LOGIN =
  '[ "$LANG" ] || export LANG=C.UTF-8; [ -x /bin/bash ] && exec /bin/bash -l; exec /bin/sh -l';
const HEADER_BYTES = 5;
const MAX_MESSAGE_BYTES = 16 << 20;
const INPUT_BYTES = 64 << 10;

export interface Size {
  cols: number;
  rows: number;
}

interface Message {
  event?: { start?: { pid: number }; data?: { pty?: string }; end?: { status?: string } };
  error?: { message?: string };
}

/** A string with one character for each byte, as `btoa` takes it. */
export const binary = (text: string) =>
  Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");

function framed(message: object): Uint8Array<ArrayBuffer> {
  const json = new TextEncoder().encode(JSON.stringify(message));
  const frame = new Uint8Array(HEADER_BYTES + json.length);
  new DataView(frame.buffer).setUint32(1, json.length);
  frame.set(json, HEADER_BYTES);
  return frame;
}

async function* messages(body: ReadableStream<Uint8Array>): AsyncGenerator<Message> {
  const reader = body.getReader();
  let held = new Uint8Array();
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const joined = new Uint8Array(held.length + read.value.length);
    joined.set(held);
    joined.set(read.value, held.length);
    held = joined;
    while (held.length >= HEADER_BYTES) {
      const end = HEADER_BYTES + new DataView(held.buffer, held.byteOffset).getUint32(1);
      if (end > MAX_MESSAGE_BYTES) throw new Error("The sandbox sent a message of over 16 MiB.");
      if (held.length < end) break;
      yield JSON.parse(new TextDecoder().decode(held.subarray(HEADER_BYTES, end)));
      held = held.subarray(end);
    }
  }
}

export class Shell {
  private readonly headers: Record<string, string>;
  private readonly stop = new AbortController();
  private pid?: number;
  private isClosed = false;
  private unsent = "";
  private isSending = false;

  constructor(sandbox: string, token: string | undefined, user: string | undefined) {
    this.headers = {
      "E2b-Sandbox-Id": sandbox,
      "E2b-Sandbox-Port": "49983",
      ...(token && { "X-Access-Token": token }),
      ...(user && { Authorization: `Basic ${btoa(binary(`${user}:`))}` }),
    };
  }

  /** Gives how the shell ended. It reads no more output until `show` has finished. */
  async run(size: Size, show: (bytes: Uint8Array) => Promise<void>): Promise<string> {
    const process = { cmd: "/bin/sh", args: ["-c", LOGIN], envs: { TERM: "xterm-256color" } };
    const { body } = await send("/process.Process/Start", {
      method: "POST",
      headers: {
        ...this.headers,
        "Content-Type": "application/connect+json",
        "Keepalive-Ping-Interval": "30",
      },
      body: framed({ process, pty: { size } }),
      signal: this.stop.signal,
    });
    for await (const { event, error } of body ? messages(body) : []) {
      if (error) throw new Error(String(error.message));
      if (event?.start) {
        this.pid = event.start.pid;
        if (this.isClosed) this.close();
        else void this.flush();
      }
      if (event?.data?.pty) {
        await show(Uint8Array.from(atob(event.data.pty), (byte) => byte.charCodeAt(0)));
      }
      if (event?.end) {
        this.pid = undefined;
        return String(event.end.status);
      }
    }
    throw new Error("The connection ended before the shell did.");
  }

  /** Takes what `binary` gives. */
  type(bytes: string) {
    this.unsent += bytes;
    void this.flush();
  }

  resize(size: Size) {
    void this.tell("Update", { pty: { size } });
  }

  /** Kills the shell, at once or as soon as it has started. */
  close() {
    this.isClosed = true;
    if (this.pid === undefined) return;
    void this.tell("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true });
    this.stop.abort();
  }

  /** One request at a time, so that keys arrive in their order. */
  private async flush() {
    if (this.isSending || this.pid === undefined) return;
    this.isSending = true;
    while (this.unsent) {
      const pty = btoa(this.unsent.slice(0, INPUT_BYTES));
      this.unsent = this.unsent.slice(INPUT_BYTES);
      await this.tell("SendInput", { input: { pty } });
    }
    this.isSending = false;
  }

  private async tell(method: string, message: object, init: RequestInit = {}) {
    if (this.pid === undefined) return;
    const headers = { ...this.headers, "Content-Type": "application/json" };
    const body = JSON.stringify({ process: { pid: this.pid }, ...message });
    // If the sandbox has gone, the stream of output says so.
    await send(`/process.Process/${method}`, { ...init, method: "POST", headers, body }).catch(
      () => {},
    );
  }
}
