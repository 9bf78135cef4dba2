// Where each member of a family is drawn.

import { type HierarchyPointNode, hierarchy, tree } from "d3-hierarchy";
import type { Relative } from "../api/types";

const ROW = 26;
const COLUMN = 190;
/** For a tree of more than three generations below its root. */
const NARROW_COLUMN = 140;
/** The room of a leaf on the rim of a radial tree. */
const ARC = 21;

export type Branch = HierarchyPointNode<Relative>;

export interface Placed {
  branch: Branch;
  x: number;
  y: number;
  /** The path of the line from its parent. */
  link?: string;
}

export interface Layout {
  placed: Map<string, Placed>;
  box: { left: number; top: number; width: number; height: number };
  isRadial: boolean;
}

/** `members` has each after its parent, and so begins with the root. */
export function layOut(members: [Relative, ...Relative[]], isRadial: boolean): Layout {
  const children = new Map(members.map((member) => [member.id, [] as Relative[]]));
  for (const member of members.slice(1)) {
    (children.get(member.parent ?? "") ?? children.get(members[0].id))?.push(member);
  }
  const top = hierarchy(members[0], (member) => children.get(member.id));
  const radius = Math.max((top.leaves().length * ARC) / (2 * Math.PI), top.height * 60);
  const root = isRadial
    ? tree<Relative>()
        .size([2 * Math.PI, radius])
        .separation((a, b) => (a.parent === b.parent ? 1 : 2) / a.depth)(top)
    : tree<Relative>()
        .nodeSize([ROW, top.height > 3 ? NARROW_COLUMN : COLUMN])
        .separation((a, b) => (a.children || b.children ? 1.9 : a.parent === b.parent ? 1 : 1.4))(
        top,
      );

  const point = (across: number, down: number): [number, number] =>
    isRadial ? [down * Math.sin(across), -down * Math.cos(across)] : [down, across];
  const text = (across: number, down: number) => point(across, down).map(Math.round).join(",");
  const place = (branch: Branch): Placed => {
    const [x, y] = point(branch.x, branch.y);
    const { parent } = branch;
    if (!parent) return { branch, x, y };
    const middle = (parent.y + branch.y) / 2;
    // The root of a radial tree has no direction of its own.
    const leaving = isRadial && !parent.parent ? branch.x : parent.x;
    const curve = `${text(leaving, middle)} ${text(branch.x, middle)} ${text(branch.x, branch.y)}`;
    return { branch, x, y, link: `M${text(parent.x, parent.y)}C${curve}` };
  };
  const all = root.descendants().map(place);
  const extent = (values: number[]) =>
    [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))] as const;
  const [[left, right], [high, low]] = [
    extent(all.map((it) => it.x)),
    extent(all.map((it) => it.y)),
  ];
  // Captions stand to the right of leaves, and above the others.
  const [before, after] = isRadial ? [0, 0] : [50, 150];
  return {
    placed: new Map(all.map((it) => [it.branch.data.id, it])),
    box: {
      left: left - before,
      top: high,
      width: right - left + before + after,
      height: low - high,
    },
    isRadial,
  };
}

/** The member that an arrow key leads to. Up and down stay in one generation. */
export function neighbour(branch: Branch, key: string): Branch | undefined {
  if (key === "ArrowLeft") return branch.parent ?? undefined;
  if (key === "ArrowRight") return branch.children?.[0];
  const generation = branch
    .ancestors()
    .at(-1)
    ?.descendants()
    .filter((it) => it.depth === branch.depth);
  return generation?.[generation.indexOf(branch) + (key === "ArrowDown" ? 1 : -1)];
}
