// One entry of a history.

import type { ComponentChildren } from "preact";
import type { Command, Entry, Output } from "../api/types";
import { between, bytes, clock, count, counted, line, plain, words } from "../format";
import { Icon, type IconName } from "../ui/icons";
import { Facts } from "../ui/parts";

/** A row shows no more of its text than this, until it is opened. */
const ROW_CHARACTERS = 400;

interface Gist {
  icon: IconName;
  text: string;
  outcome?: string;
  isBad?: boolean;
}

const quoted = (word: string) => (/^[\w@%+=:,./-]+$/.test(word) ? word : JSON.stringify(word));

function outcomeOf({ state, exitCode }: Command): Pick<Gist, "outcome" | "isBad"> {
  if (exitCode === -1) return { outcome: "ended by a signal", isBad: true };
  if (state === "exited") return { outcome: `exit ${exitCode}`, isBad: exitCode !== 0 };
  return { outcome: state, isBad: state === "failed" };
}

/** An entry in a few words. */
export function gist({ kind, command, program, file, connection, event, gap }: Entry): Gist {
  if (command) {
    const icon = kind === "terminal" ? "terminal" : "command";
    return { icon, text: command.text, ...outcomeOf(command) };
  }
  if (program) return { icon: "program", text: program.argv.map(quoted).join(" ") };
  if (file) {
    const text = [file.operation, file.path, file.destination].filter(Boolean).join(" ");
    const size = file.bytes === undefined ? undefined : bytes(file.bytes);
    return { icon: "file", text, outcome: file.error ? "failed" : size, isBad: !!file.error };
  }
  if (connection) {
    const { protocol, name, address, port, outcome, count: times } = connection;
    const to = [name ?? address, port].filter(Boolean).join(":");
    const text = `${protocol} ${to}${times > 1 ? ` ×${count(times)}` : ""}`;
    return { icon: "connection", text, outcome, isBad: outcome === "refused" };
  }
  if (event) {
    const isBad = event.blame !== "client";
    const goesOn = /^(as|from|into|to|with) /.test(event.detail);
    const text = [words(event.kind), event.detail].filter(Boolean).join(goesOn ? " " : ": ");
    return { icon: "event", text, outcome: isBad ? `blame: ${event.blame}` : undefined, isBad };
  }
  if (gap) {
    const what = gap.entries ? counted(gap.entries, "entry", "entries") : "Entries";
    return { icon: "warning", text: `${what} missing: ${gap.reason}`, isBad: true };
  }
  return { icon: "event", text: kind };
}

interface Props {
  entry: Entry;
  isOpen: boolean;
  toggle: () => void;
}

export function EntryRow({ entry, isOpen, toggle }: Props) {
  const { icon, text, outcome, isBad } = gist(entry);
  const { kind, time, endedAt, source, undoneBy } = entry;
  return (
    <div class="entry" data-kind={kind} data-undone={undoneBy && ""}>
      <button type="button" aria-expanded={isOpen} onClick={toggle} data-row>
        <time dateTime={time}>{clock(time)}</time>
        <Icon name={icon} />
        <span class="text">{line(text.slice(0, ROW_CHARACTERS))}</span>
        {source === "guest" && (
          <span
            class="tag"
            title="The guest reported this. Root in the guest can forge or hide it."
          >
            guest's word
          </span>
        )}
        {undoneBy && <span class="tag">rolled back</span>}
        {endedAt && entry.command && <span class="muted">{between(time, endedAt)}</span>}
        {outcome && <span class={isBad ? "outcome error" : "outcome"}>{line(outcome)}</span>}
      </button>
      {isOpen && <Details entry={entry} text={text} />}
    </div>
  );
}

function Details({ entry, text }: { entry: Entry; text: string }) {
  const { command, program, file, connection } = entry;
  const error = command?.error ?? file?.error ?? connection?.reason;
  const mono = (value?: string | number): ComponentChildren =>
    value !== undefined && <span class="mono">{line(String(value))}</span>;
  return (
    <div class="details">
      <pre>{plain(text)}</pre>
      <Facts
        facts={[
          ["Time", new Date(entry.time).toLocaleString()],
          ["User", mono(command?.user ?? program?.uid)],
          ["Folder", mono(command?.cwd ?? program?.cwd)],
          ["Service", mono(command?.service)],
          ["Process", mono(command?.pid ?? program?.pid)],
          ["Its parent", mono(program?.parentPid)],
          ["Address", mono(connection?.address)],
          ["Sandbox", mono(entry.sandboxID)],
        ]}
      />
      {error && <p class="error">{plain(error)}</p>}
      <Printed name="stdout" output={command?.stdout} />
      <Printed name="stderr" output={command?.stderr} />
      {entry.kind === "terminal" && (
        <p class="muted">Keystrokes and their echo are not recorded.</p>
      )}
    </div>
  );
}

function Printed({ name, output }: { name: string; output?: Output }) {
  if (!output?.bytes) return null;
  return (
    <figure>
      <figcaption>
        {name}, {bytes(output.bytes)}
      </figcaption>
      <pre>
        {plain(output.head)}
        {!!output.omittedBytes && <span class="hole">{bytes(output.omittedBytes)} not kept</span>}
        {plain(output.tail ?? "")}
      </pre>
    </figure>
  );
}
