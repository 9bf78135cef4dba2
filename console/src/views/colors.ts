// Colours the members of a family by one of their labels.

import type { Relative } from "../api/types";
import { line, short } from "../format";

/** From low to high. People who confuse red and green can tell these apart, in both themes. */
const RAMP = ["#d9622b", "#e3b23c", "#3fb5a0", "#2670d9"];
const KINDS = ["#2670d9", "#d9622b", "#3fb5a0", "#a463d8", "#e3b23c", "#d8578f", "#7c9a2d"];
const OTHER = "var(--muted)";
const STATES = new Map([
  ["running", "var(--green)"],
  ["paused", "var(--amber)"],
  ["stored", "var(--blue)"],
]);

export interface Scale {
  /** A member without the label has no colour. */
  of(member: Relative): string | undefined;
  legend: { name: string; background: string; isRamp?: boolean }[];
}

export function labelOf(member: Relative, name: string | undefined): string | undefined {
  const { metadata = {} } = member;
  return name !== undefined && Object.hasOwn(metadata, name) ? metadata[name] : undefined;
}

export const isNumber = (text: string) => text.trim() !== "" && Number.isFinite(Number(text));

/** The members' label names, the most common first. */
export function labelNames(members: Relative[]): string[] {
  return byFrequency(members.flatMap((member) => Object.keys(member.metadata ?? {})));
}

function byFrequency(values: string[]): string[] {
  const counts = new Map<string, number>();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]).map(([value]) => value);
}

function along(fraction: number): string {
  const place = fraction * (RAMP.length - 1);
  const lower = Math.min(Math.floor(place), RAMP.length - 2);
  const percent = Math.round((place - lower) * 100);
  return `color-mix(in oklab, ${RAMP[lower]}, ${RAMP[lower + 1]} ${percent}%)`;
}

/** Numbers get a ramp, and other values a colour each. Without a label, the state is shown. */
export function scale(members: Relative[], label: string | undefined): Scale {
  if (label === undefined) {
    const legend = [...STATES].map(([name, background]) => ({ name, background }));
    return { of: (member) => STATES.get(member.state), legend };
  }
  const values = byFrequency(members.flatMap((member) => labelOf(member, label) ?? []));
  const numbers = values.filter(isNumber).map(Number);
  const coloured = (pick: (value: string) => string) => (member: Relative) => {
    const value = labelOf(member, label);
    return value === undefined ? undefined : pick(value);
  };
  if (numbers.length > values.length / 2) {
    numbers.sort((a, b) => a - b);
    const [least = 0, most = 0] = [numbers[0], numbers.at(-1)];
    // Rewards that are all 0 must not look like rewards that are all 1.
    const [low, high] = least < most ? [least, most] : [Math.min(least, 0), Math.max(most, 1)];
    const background = `linear-gradient(to right in oklab, ${RAMP.join(", ")})`;
    const others =
      numbers.length < values.length ? [{ name: "not a number", background: OTHER }] : [];
    return {
      of: coloured((it) => (isNumber(it) ? along((Number(it) - low) / (high - low)) : OTHER)),
      legend: [{ name: `${short(low)} to ${short(high)}`, background, isRamp: true }, ...others],
    };
  }
  const common = values.slice(0, KINDS.length).sort();
  const colorOf = (value: string) => KINDS[common.indexOf(value)] ?? OTHER;
  const legend = common.map((it) => ({ name: line(it.slice(0, 24)), background: colorOf(it) }));
  if (values.length > common.length) legend.push({ name: "other", background: OTHER });
  return { of: coloured(colorOf), legend };
}
