// Where a sandbox's files are: in the sandbox, or once it has ended, in its newest snapshot.

import type { ComponentChildren } from "preact";
import { url } from "../api/client";
import { type Loaded, useGet } from "../api/hooks";
import type { Sandbox, Snapshot } from "../api/types";
import { line } from "../format";
import { href } from "../router";
import { Await, Empty } from "../ui/parts";

/** Newest first. */
export function useSnapshotsOf(sandboxID: string | undefined): Loaded<Snapshot[]> {
  return useGet<Snapshot[]>(sandboxID && url(["snapshots"], { sandboxID }));
}

export const snapshotName = (snapshot: Snapshot) => line(snapshot.names[0] ?? snapshot.snapshotID);

export function WithFiles(props: {
  sandbox: Sandbox;
  children: (state: string) => ComponentChildren;
}) {
  const { sandboxID: id, state } = props.sandbox;
  const snapshots = useSnapshotsOf(state === "ended" ? id : undefined);
  if (state !== "ended") return <>{props.children(id)}</>;
  return (
    <Await of={snapshots}>
      {([newest]) =>
        newest ? (
          <>
            <p class="aside">
              <span class="mono">{id}</span> has ended, so these files are from its last snapshot,{" "}
              <a href={href(["snapshots", newest.snapshotID])}>{snapshotName(newest)}</a>.
            </p>
            {props.children(newest.snapshotID)}
          </>
        ) : (
          <Empty title="Its files are gone">
            <p>
              <span class="mono">{id}</span> has ended without a snapshot. To keep a rollout's
              files, take a snapshot before you kill it.
            </p>
          </Empty>
        )
      }
    </Await>
  );
}
