// The parts of openapi.json that the console reads.

export type Labels = Record<string, string>;

export interface Load {
  running: number;
  paused: number;
  cpuCount: number;
  memoryMB: number;
}

export interface Period {
  time: string;
  load: Load;
  starts: { micros: number; count: number }[];
  refusals: number;
  failures: number;
  host?: { cpuCount: number; busyCpus: number; memoryMB: number; usedMemoryMB: number };
}

export interface Overview {
  team: string;
  admin: boolean;
  load: Load;
  periodSeconds: number;
  periods: Period[];
  failures: { time: string; sandboxID?: string; nodeID: string; kind: string; detail: string }[];
  missingNodes: number;
}

export interface NodeInfo {
  nodeID: string;
  version: string;
  vmm: string;
  accelerator: string;
  capacity: { cpuCount: number; memoryMB: number; availableMemoryMB: number };
  used: { sandboxes: number };
  pausedSandboxes: number;
  draining: boolean;
}

export interface Sandbox {
  sandboxID: string;
  templateID: string;
  alias?: string;
  clientID: string;
  state: "running" | "paused" | "ended";
  runtime: string;
  startedAt: string;
  endAt: string;
  expiresAt: string | null;
  cpuCount: number;
  memoryMB: number;
  metadata?: Labels;
  unavailable?: string;
}

export interface Metric {
  timestampUnix: number;
  cpuUsedPct: number;
  memUsed: number;
  memTotal: number;
  diskUsed: number;
  diskTotal: number;
}

export interface Snapshot {
  snapshotID: string;
  names: string[];
  metadata?: Labels;
}

export interface Relative {
  id: string;
  parent: string | null;
  kind: "sandbox" | "snapshot";
  state: "running" | "paused" | "stored" | "deleted";
  storedBytes: number;
  metadata?: Labels;
  startedAt?: string;
  endedAt?: string;
}

export interface Output {
  bytes: number;
  head: string;
  omittedBytes?: number;
  tail?: string;
}

export interface Command {
  text: string;
  user?: string;
  cwd?: string;
  pid?: number;
  service?: string;
  state: "running" | "exited" | "failed" | "detached";
  exitCode?: number;
  error?: string;
  stdout?: Output;
  stderr?: Output;
}

export interface Entry {
  id: string;
  sandboxID: string;
  time: string;
  endedAt?: string;
  kind: string;
  source: "host" | "guest";
  undoneBy?: string;
  event?: { kind: string; blame: string; detail: string };
  command?: Command;
  file?: { operation: string; path: string; destination?: string; bytes?: number; error?: string };
  program?: { argv: string[]; pid?: number; parentPid?: number; uid?: number; cwd?: string };
  connection?: {
    protocol: string;
    address?: string;
    port?: number;
    name?: string;
    outcome: string;
    reason?: string;
    count: number;
  };
  gap?: { reason: string; entries?: number };
}

export interface FileInfo {
  type: string;
  size: number;
  mode: number;
  uid: number;
  gid: number;
  modified?: string;
  target?: string;
}

/** `rawPath` is there if the path is not UTF-8, and is percent-encoded already. */
export interface Named {
  path: string;
  rawPath?: string;
}

export interface Change extends Named {
  change: "added" | "changed" | "removed";
  differs?: string[];
  before?: FileInfo;
  after?: FileInfo;
}

/** A disk that was read. If it was not flushed, files that its guest had not synced are missing. */
export interface DiskState {
  description: string;
  flushed: boolean;
}

export interface Diff {
  from: DiskState;
  to: DiskState;
  total: number;
  added: number;
  changed: number;
  removed: number;
  changes: Change[];
}

export type FolderEntry = FileInfo & Named & { name: string };

export interface Folder {
  of: DiskState;
  entry: FolderEntry;
  total: number;
  entries: FolderEntry[];
}

export interface Template {
  templateID: string;
  names: string[];
  public: boolean;
  cpuCount: number;
  memoryMB: number;
  diskSizeMB: number;
  updatedAt: string;
  spawnCount: number;
  buildStatus: string;
}

export interface Build {
  buildID: string;
  status: string;
  createdAt: string;
  finishedAt?: string;
  tags: string[];
}

export interface BuildStatus {
  status: string;
  logEntries: { timestamp: string; level: string; message: string; step?: string }[];
  reason?: { message: string; blame: string };
  progress?: { what: string; done: number; total?: number };
}
