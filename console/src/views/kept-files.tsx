import { url } from "../api/client";
import { type Loaded, useGet } from "../api/hooks";
import type { Snapshot } from "../api/types";
import { line } from "../format";

/** Newest first. */
export function useSnapshotsOf(sandboxID: string | undefined): Loaded<Snapshot[]> {
  return useGet<Snapshot[]>(sandboxID && url(["snapshots"], { sandboxID }));
}

export const snapshotName = (snapshot: Snapshot) => line(snapshot.names[0] ?? snapshot.snapshotID);
