import { useCallback, useMemo } from "preact/hooks";
import { request, url } from "../api/client";
import { useLoad } from "../api/hooks";
import type { Relative } from "../api/types";
import { between, bytes, counted, line } from "../format";
import { go, href, setParams, useParam, withParams } from "../router";
import { Await, Facts, Header, LabelList, Links, State, Time } from "../ui/parts";
import { labelNames, labelOf, scale } from "../views/colors";
import { TreeDrawing } from "../views/tree-drawing";
import { layOut } from "../views/tree-layout";

/** A larger family does not fit a screen as rows. */
const MOST_IN_ROWS = 120;
const CAPTION_CHARACTERS = 22;

type Family = [Relative, ...Relative[]];

export const stateOf = ({ state, kind }: Relative) =>
  state === "deleted" && kind === "sandbox" ? "ended" : state;

const pageOf = ({ kind, id }: Relative) =>
  href([kind === "sandbox" ? "sandboxes" : "snapshots", id]);

/** A member that was deleted long ago, or a deleted snapshot, is only a name. */
const hasPage = (member: Relative) =>
  member.state !== "deleted" || (member.kind === "sandbox" && !!member.startedAt);

export function TreePage({ id }: { id: string }) {
  const from = url(["sandboxes", id, "lineage"], { ended: "true" });
  const loaded = useLoad<{ text: string; members: Family }>(
    from,
    async (signal, last) => {
      const text = await (await request(from, { signal })).text();
      // A family that has not changed is not laid out again.
      return text === last?.text ? last : { text, members: JSON.parse(text) };
    },
    () => true,
  );
  return (
    <>
      <Header title={id} mono parent={["Fork trees", href(["trees"])]} />
      <Await of={loaded}>{({ members }) => <Tree id={id} members={members} />}</Await>
    </>
  );
}

function Choice(props: {
  name: string;
  param: string;
  none: string;
  of: string[];
  value?: string;
}) {
  return (
    <label class="choice">
      {props.name}
      <select
        value={props.value ?? ""}
        onChange={(event) => setParams({ [props.param]: event.currentTarget.value })}
      >
        <option value="">{props.none}</option>
        {props.of.map((name) => (
          <option key={name} value={name}>
            {line(name.slice(0, 40))}
          </option>
        ))}
      </select>
    </label>
  );
}

function Tree({ id, members }: { id: string; members: Family }) {
  const names = useMemo(() => labelNames(members).slice(0, 200), [members]);
  const usual = (name: string) => (names.includes(name) ? name : undefined);
  const colorBy = (useParam("color") ?? usual("reward")) || undefined;
  const nameBy = (useParam("name") ?? usual("name")) || undefined;
  const shape = useParam("layout") ?? (members.length > MOST_IN_ROWS ? "radial" : "rows");
  const layout = useMemo(() => layOut(members, shape === "radial"), [members, shape]);
  const colors = useMemo(() => scale(members, colorBy), [members, colorBy]);
  const caption = useCallback(
    (member: Relative): [string, string | undefined] => {
      const cut = (text: string) =>
        line(text.length > CAPTION_CHARACTERS ? `${text.slice(0, CAPTION_CHARACTERS)}…` : text);
      const [name, value] = [labelOf(member, nameBy), labelOf(member, colorBy)];
      if (member.kind === "snapshot") return ["snapshot", value && cut(value)];
      return [name ? cut(name) : member.id.slice(0, 8), value && cut(value)];
    },
    [nameBy, colorBy],
  );

  const find = (wanted?: string) => layout.placed.get(wanted ?? "")?.branch.data;
  const selected = find(useParam("at")) ?? find(id) ?? members[0];
  const marked = find(useParam("with"));
  const isComparable = (member: Relative) => member.kind === "sandbox" && hasPage(member);
  const mark = () =>
    setParams({ with: marked || !isComparable(selected) ? undefined : selected.id });
  const pair = marked && marked !== selected && isComparable(selected) && [marked.id, selected.id];
  const sandboxes = members.filter((member) => member.kind === "sandbox").length;
  return (
    <>
      <div class="toolbar">
        <Choice name="Colour by" param="color" none="(state)" of={names} value={colorBy} />
        <ul class="legend grow">
          {colors.legend.map(({ name, background, isRamp }) => (
            <li key={name}>
              <i class={isRamp ? "ramp" : undefined} style={{ background }} />
              {name}
            </li>
          ))}
        </ul>
        <Choice name="Name by" param="name" none="(id)" of={names} value={nameBy} />
        <Links
          kind="switch"
          of={[
            ["Rows", withParams({ layout: "rows" }), shape !== "radial"],
            ["Radial", withParams({ layout: "radial" }), shape === "radial"],
          ]}
        />
      </div>
      <div class="tree">
        <TreeDrawing
          key={shape}
          {...{ layout, colors, caption }}
          selected={selected.id}
          marked={marked?.id}
          onSelect={(at, compare) =>
            setParams(compare && isComparable(selected) ? { at, with: selected.id } : { at })
          }
          onOpen={(wanted) => {
            const member = find(wanted);
            if (pair) go(href(["compare", ...pair]));
            else if (member && hasPage(member)) go(pageOf(member));
          }}
          onMark={mark}
        />
        <aside aria-live="polite">
          <About member={selected} />
          <div class="actions">
            {pair && (
              <a class="button primary" href={href(["compare", ...pair])}>
                Compare the two
              </a>
            )}
            {hasPage(selected) && (
              <a class="button" href={pageOf(selected)}>
                Open
              </a>
            )}
            {(marked || isComparable(selected)) && (
              <button type="button" onClick={mark}>
                {marked ? "Cancel" : "Compare with…"}
              </button>
            )}
          </div>
          {marked && !pair && <p class="muted">Now choose the other sandbox.</p>}
          <footer class="muted">
            ● {counted(sandboxes, "sandbox", "sandboxes")}
            <br />■ {counted(members.length - sandboxes, "snapshot")}
          </footer>
        </aside>
      </div>
    </>
  );
}

function About({ member }: { member: Relative }) {
  const { id, kind, startedAt, endedAt, storedBytes, metadata } = member;
  return (
    <>
      <h2 class="mono">{line(id)}</h2>
      <Facts
        facts={[
          [kind === "sandbox" ? "Sandbox" : "Snapshot", <State state={stateOf(member)} />],
          [kind === "sandbox" ? "Started" : "Taken", startedAt && <Time time={startedAt} />],
          ["Lived", startedAt && endedAt && between(startedAt, endedAt)],
          ["Own storage", storedBytes > 0 && bytes(storedBytes)],
        ]}
      />
      <LabelList labels={metadata} list={kind === "sandbox" ? "sandboxes" : "snapshots"} />
    </>
  );
}
