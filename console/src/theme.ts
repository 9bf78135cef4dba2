import { Store } from "./store";

const SAVED = "ortet.theme";
const system = matchMedia("(prefers-color-scheme: dark)");

const ofSystem = () => (system.matches ? "dark" : "light");
const chosen = () => localStorage.getItem(SAVED) ?? ofSystem();

export const theme = new Store(chosen());

function apply() {
  document.documentElement.dataset.theme = chosen();
  theme.set(chosen());
}

export function followTheme() {
  system.addEventListener("change", apply);
  apply();
}

/** Switching back to the system's theme follows the system again. */
export function toggleTheme() {
  const other = theme.value === "dark" ? "light" : "dark";
  if (other === ofSystem()) localStorage.removeItem(SAVED);
  else localStorage.setItem(SAVED, other);
  apply();
}

/** A colour of the style sheet, for what is drawn on a canvas. */
export function color(name: string): string {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}
