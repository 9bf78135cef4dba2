// What a user can do to a sandbox or a snapshot.

import { call, splitLabel } from "../api/client";
import { refresh } from "../api/hooks";
import type { Sandbox, Snapshot } from "../api/types";
import { counted, line } from "../format";
import { go, href } from "../router";
import { Action, Dialog, open } from "../ui/dialog";
import { Await } from "../ui/parts";
import { snapshotName, useSnapshotsOf } from "./kept-files";

/** How long a sandbox that the console starts or resumes runs, unless the user says otherwise. */
const RUN_MINUTES = 15;

function Opens({ dialog, children }: { dialog: Parameters<typeof open>[0]; children: string }) {
  return (
    <button type="button" onClick={() => open(dialog)}>
      {children}
    </button>
  );
}

export function SandboxActions({ sandbox: { sandboxID: id, state } }: { sandbox: Sandbox }) {
  const ask = (what: string, body: object) => () =>
    call("POST", ["sandboxes", id, what], body).finally(refresh);
  return (
    <>
      <a class="button" href={href(["trees", id])}>
        Fork tree
      </a>
      {state === "running" && <Action run={ask("pause", {})}>Pause</Action>}
      {state === "paused" && (
        <Action run={ask("resume", { timeout: RUN_MINUTES * 60 })}>Resume</Action>
      )}
      {state !== "ended" && (
        <>
          <Opens dialog={<Fork id={id} />}>Fork</Opens>
          <Opens dialog={<TakeSnapshot id={id} />}>Snapshot</Opens>
          <Opens dialog={<RollBack id={id} />}>Roll back</Opens>
          <Delete what="sandbox" id={id}>
            Its processes end, and its files are lost unless a snapshot has them. Its history stays.
          </Delete>
        </>
      )}
    </>
  );
}

const diskOnly = (
  <label class="check">
    <input type="checkbox" name="diskOnly" /> Only its disk, without its processes
  </label>
);

function Fork({ id }: { id: string }) {
  const run = async (field: (name: string) => string) => {
    const results = await call<{ error?: { message: string } }[]>(
      "POST",
      ["sandboxes", id, "fork"],
      {
        count: Number(field("count")),
        timeout: Number(field("minutes")) * 60,
        memory: !field("diskOnly"),
      },
    );
    const errors = results.flatMap((result) => result.error ?? []);
    const started = counted(results.length - errors.length, "child", "children");
    if (errors[0])
      throw new Error(`${started} started, ${errors.length} not: ${errors[0].message}`);
    go(href(["trees", id]));
    return `Started ${started}.`;
  };
  return (
    <Dialog title="Fork the sandbox" verb="Fork" run={run}>
      <label>
        Children
        <input type="number" name="count" min={1} max={100} defaultValue="1" required />
      </label>
      <label>
        Minutes until their deadline
        <input type="number" name="minutes" min={1} defaultValue={`${RUN_MINUTES}`} required />
      </label>
      {diskOnly}
    </Dialog>
  );
}

function TakeSnapshot({ id }: { id: string }) {
  const run = async (field: (name: string) => string) => {
    const body = { name: field("name").trim() || undefined, memory: !field("diskOnly") };
    const snapshot = await call<Snapshot>("POST", ["sandboxes", id, "snapshots"], body);
    return `Took the snapshot ${snapshotName(snapshot)}.`;
  };
  return (
    <Dialog title="Take a snapshot" verb="Take snapshot" run={run}>
      <label>
        Name, if you want one
        <input name="name" autoComplete="off" />
      </label>
      {diskOnly}
    </Dialog>
  );
}

function RollBack({ id }: { id: string }) {
  const snapshots = useSnapshotsOf(id);
  const run = async (field: (name: string) => string) => {
    await call("POST", ["sandboxes", id, "rollback"], { snapshotID: field("snapshot") });
    return "Rolled back.";
  };
  return (
    <Dialog
      title="Roll back"
      verb={snapshots.data?.length ? "Roll back" : undefined}
      danger
      run={run}
    >
      <Await of={snapshots}>
        {(all) =>
          all.length === 0 ? (
            <p>This sandbox has no snapshot to go back to. Take one first.</p>
          ) : (
            <>
              <p>Whatever the sandbox has done since the snapshot is lost. Its history stays.</p>
              <label>
                Snapshot
                <select name="snapshot">
                  {all.map((snapshot) => (
                    <option key={snapshot.snapshotID} value={snapshot.snapshotID}>
                      {snapshotName(snapshot)}
                    </option>
                  ))}
                </select>
              </label>
            </>
          )
        }
      </Await>
    </Dialog>
  );
}

export function Delete(props: { what: "sandbox" | "snapshot"; id: string; children: string }) {
  const { what, id } = props;
  const run = async () => {
    await call("DELETE", [what === "sandbox" ? "sandboxes" : "templates", id]);
    go(href([what === "sandbox" ? "sandboxes" : "snapshots"]));
    return `Deleted ${line(id)}.`;
  };
  const dialog = (
    <Dialog title={`Delete the ${what}?`} verb="Delete" danger run={run}>
      <p class="mono">{line(id)}</p>
      <p>{props.children}</p>
    </Dialog>
  );
  return <Opens dialog={dialog}>Delete</Opens>;
}

export function Start({ from }: { from: string }) {
  const run = async () => {
    const body = { templateID: from, timeout: RUN_MINUTES * 60 };
    const { sandboxID } = await call<Sandbox>("POST", ["v2", "sandboxes"], body);
    go(href(["sandboxes", sandboxID, "terminal"]));
  };
  return <Action run={run}>Start a sandbox</Action>;
}

export function EditLabels({ of }: { of: string[] }) {
  const run = async (field: (name: string) => string) => {
    const [name, value] = splitLabel(field("label").trim());
    await call("PATCH", [...of, "metadata"], { metadata: { [name]: value || null } });
    return `${value ? "Set" : "Removed"} the label ${line(name)}.`;
  };
  const dialog = (
    <Dialog title="Set a label" verb="Set" run={run}>
      <label>
        Label
        <input name="label" placeholder="reward=1" pattern=".+=.*" required autoComplete="off" />
      </label>
      <p class="muted">Leave out the value, as in reward=, to remove a label.</p>
    </Dialog>
  );
  return (
    <button type="button" class="link" onClick={() => open(dialog)}>
      Set a label
    </button>
  );
}
