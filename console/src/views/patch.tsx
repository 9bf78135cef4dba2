// The lines that changed in one file.

import { diffWordsWithSpace, parsePatch } from "diff";
import { request } from "../api/client";
import { useLoad } from "../api/hooks";
import { plain } from "../format";
import { Await, Empty } from "../ui/parts";
import { Rows } from "../ui/rows";

/** A line is cut here, and says so. */
export const LINE_CHARACTERS = 5000;

interface Line {
  sign: string;
  text: string;
  before?: number;
  after?: number;
  /** The line that it replaces, or that replaces it. */
  other?: string;
}

export function shortened(text: string): string {
  const rest = text.length - LINE_CHARACTERS;
  return rest > 0 ? `${text.slice(0, LINE_CHARACTERS)}… (${rest} more characters)` : text;
}

/** Pairs each run of removed lines with the added ones after it, if there are as many of each. */
function pair(lines: Line[]) {
  const signs = lines.map((line) => line.sign[0]).join("");
  for (const { 1: removed = "", 2: added = "", index } of signs.matchAll(/(-+)(\+*)/g)) {
    if (removed.length !== added.length) continue;
    for (let at = index; at < index + removed.length; at++) {
      const [old, replacement] = [lines[at], lines[at + removed.length]];
      if (old && replacement) [old.other, replacement.other] = [replacement.text, old.text];
    }
  }
}

function linesOf(patch: string): Line[] {
  const lines: Line[] = [];
  for (const hunk of parsePatch(patch).flatMap((file) => file.hunks)) {
    let [before, after] = [hunk.oldStart, hunk.newStart];
    if (lines.length > 0 || before > 1) lines.push({ sign: "@", text: "" });
    for (const raw of hunk.lines) {
      const sign = raw[0] ?? " ";
      lines.push({
        sign,
        text: shortened(raw.slice(1)),
        before: " -".includes(sign) ? before++ : undefined,
        after: " +".includes(sign) ? after++ : undefined,
      });
    }
  }
  pair(lines);
  return lines;
}

function marked({ sign, text, other }: Line) {
  const parts = other !== undefined && diffWordsWithSpace(other, text, { maxEditLength: 60 });
  if (!parts || !"+-".includes(sign)) return plain(text);
  const own = parts.filter((part) => !part.removed);
  return own.map(({ added, value }) => (added ? <mark>{plain(value)}</mark> : plain(value)));
}

export function PatchView({ from }: { from: string }) {
  const loaded = useLoad(from, async (signal) => {
    const patch = await (await request(from, { signal })).text();
    return { lines: linesOf(patch), isBinary: /^Binary files /m.test(patch) };
  });
  return (
    <Await of={loaded}>
      {({ lines, isBinary }) =>
        lines.length === 0 ? (
          <Empty title={isBinary ? "A binary file, or one of over 8 MiB" : "No lines changed"} />
        ) : (
          <Rows key={from} items={lines} height={20} class="code">
            {(line) => (
              <div class="line" data-sign={line.sign}>
                <span>{line.before}</span>
                <span>{line.after}</span>
                <span>{line.sign === "@" ? "⋯" : line.sign}</span>
                <code>{marked(line)}</code>
              </div>
            )}
          </Rows>
        )
      }
    </Await>
  );
}
