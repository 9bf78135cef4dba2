const HIDDEN = /(?![\n\t])[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;

const escaped = (character: string) => `\\u{${character.charCodeAt(0).toString(16)}}`;

/** Text from a guest or a user, with its controls and direction marks made visible. */
export function plain(text: string): string {
  return text.replaceAll("\r\n", "\n").replace(HIDDEN, escaped);
}

/** The same, on one line. */
export const line = (text: string) => plain(text).replaceAll("\n", "\\n");

export const count = (number: number) => number.toLocaleString("en");

export function counted(number: number, one: string, many = `${one}s`): string {
  return `${count(number)} ${number === 1 ? one : many}`;
}

export const short = (number: number) => String(Number(number.toPrecision(3)));

export function bytes(size: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  const amount = size / 1024 ** power;
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${amount < 100 ? short(amount) : Math.round(amount)} ${unit}`;
}

export const mebibytes = (size: number) => bytes(size * 2 ** 20);

export function duration(millis: number): string {
  if (millis < 1000) return `${short(millis)} ms`;
  if (millis < 120e3) return `${short(millis / 1e3)} s`;
  if (millis < 7200e3) return `${Math.round(millis / 60e3)} min`;
  if (millis < 172800e3) return `${Math.round(millis / 3600e3)} h`;
  return `${Math.round(millis / 86400e3)} days`;
}

export const between = (from: string, to: string) =>
  duration(Math.max(0, Date.parse(to) - Date.parse(from)));

export function relative(time: string): string {
  const ahead = Math.trunc((Date.parse(time) - Date.now()) / 1000) * 1000;
  if (ahead === 0) return "now";
  return ahead > 0 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
}

const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
export const clock = (time: string | number) => CLOCK.format(new Date(time));

export const words = (name: string) => name.replaceAll("_", " ");

export const message = (error: unknown) => (error instanceof Error ? error.message : String(error));
