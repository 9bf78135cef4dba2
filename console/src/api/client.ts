import { type Params, search } from "../router";
import { key, signOut } from "./session";
import type { Named } from "./types";

export class ApiError extends Error {
  constructor(
    message: string,
    readonly status?: number,
  ) {
    super(message);
  }
}

export function url(segments: string[], params: Params = {}): string {
  return `/${segments.map(encodeURIComponent).join("/")}${search(params)}`;
}

/** A file's path as a query takes it. The console's own URLs hold it in this form too. */
export const encodedPath = (file: Named) =>
  file.rawPath ?? encodeURIComponent(file.path).replaceAll("%2F", "/");

/** Adds a path from `encodedPath`, which may have come through the address bar. */
export const atPath = (to: string, encoded: string) =>
  `${to}&path=${encoded.replace(/[^\w%/.~-]/gu, encodeURIComponent)}`;

/** The `metadata` filter of a list. Each half is encoded twice, as E2B's SDKs do. */
export function labelFilter(labels: string[]): string | undefined {
  const twice = (text: string) => encodeURIComponent(encodeURIComponent(text));
  const pairs = labels.map((label) => splitLabel(label).map(twice).join("="));
  return pairs.join("&") || undefined;
}

export function splitLabel(label: string): [string, string] {
  const [name = "", ...value] = label.split("=");
  return [name, value.join("=")];
}

/** Never follows a redirect, since a guest writes some replies. Any status but a success throws. */
export async function send(to: string, init: RequestInit): Promise<Response> {
  const careful = { redirect: "error", cache: "no-store", credentials: "same-origin" } as const;
  const response = await fetch(to, { ...init, ...careful }).catch(() => {
    throw new ApiError("The server does not answer.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => undefined);
  const said = typeof body?.message === "string" ? body.message : undefined;
  throw new ApiError(said ?? `The server answered ${response.status}.`, response.status);
}

export async function request(to: string, init: RequestInit = {}): Promise<Response> {
  const used = key.value ?? "";
  const headers = { "X-API-Key": used, ...(init.body && { "Content-Type": "application/json" }) };
  try {
    return await send(to, { ...init, headers });
  } catch (error) {
    if (error instanceof ApiError && error.status === 401 && used === key.value) {
      signOut(error.message);
    }
    throw error;
  }
}

export async function get<T>(to: string, signal?: AbortSignal): Promise<T> {
  return (await request(to, { signal })).json();
}

export async function call<T>(method: string, segments: string[], body?: object): Promise<T> {
  const response = await request(url(segments), { method, body: body && JSON.stringify(body) });
  return JSON.parse((await response.text()) || "null");
}

export interface Page<T> {
  items: T[];
  next?: string;
  /** How many of a cluster's nodes did not answer. */
  missingNodes: number;
}

/** `to` has a query already. */
export async function page<T>(to: string, token?: string, signal?: AbortSignal): Promise<Page<T>> {
  const after = token ? `&nextToken=${encodeURIComponent(token)}` : "";
  const response = await request(to + after, { signal });
  return {
    items: await response.json(),
    next: response.headers.get("X-Next-Token") ?? undefined,
    missingNodes: Number(response.headers.get("X-Ortet-Missing-Nodes")),
  };
}

/** A blob has the console's origin, so it never gets a type that a browser would run. */
export function save(name: string, parts: BlobPart[]) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  link.download = name;
  link.click();
  URL.revokeObjectURL(link.href);
}
