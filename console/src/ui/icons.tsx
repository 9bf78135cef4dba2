const PATHS = {
  overview: "M1.5 8.5h3l2-5.5 3 10 2-4.5h3",
  sandbox: "M8 1.8 13.7 5v6L8 14.2 2.3 11V5zM2.5 5 8 8.1 13.5 5M8 8.1V14",
  tree: "M2 6.5h3v3H2zM11 2h3v3h-3zM11 11h3v3h-3zM5 8h3M11 3.5H8v9h3",
  snapshot: "M2 5h2.8l1.2-2h4l1.2 2H14v8H2zM10 8.7a2 2 0 1 1-4 0 2 2 0 0 1 4 0",
  template: "M8 2l6 3-6 3-6-3zM2 8l6 3 6-3M2 11l6 3 6-3",
  command: "M3 4.5 6.5 8 3 11.5M8.5 12H13",
  terminal: "M2 3h12v10H2zM4.8 6.3 6.8 8l-2 1.7M8.5 10h2.5",
  program: "M4 3v5.5h8M9.5 6 12 8.5 9.5 11",
  file: "M4 2h5l3.5 3.5V14H4zM9 2v3.5h3.5",
  folder: "M2 3.5h4.2L7.7 5.3H14v7.2H2z",
  symlink: "M3 12c0-4 3-6 10-6M10 3l3 3-3 3",
  connection:
    "M14 8A6 6 0 1 1 2 8a6 6 0 0 1 12 0M2 8h12M8 2c3 3.5 3 8.5 0 12M8 2c-3 3.5-3 8.5 0 12",
  event: "M10.5 8a2.5 2.5 0 1 1-5 0 2.5 2.5 0 0 1 5 0M8 1.5v4M8 10.5v4",
  rollback: "M5.5 3 2.5 6l3 3M2.5 6H10a3.5 3.5 0 0 1 0 7H6",
  warning: "M8 2.2 14.3 13H1.7zM8 6.5v3M8 11.2v.1",
  theme: "M14 8A6 6 0 1 1 2 8a6 6 0 0 1 12 0M8 2v12M8 5l4-1.3M8 8l5.7-1.8M8 11l5.7-1.8",
  keyboard: "M1.5 4h13v8h-13zM5 9.7h6M4.2 6.7h.1M6.7 6.7h.1M9.2 6.7h.1M11.7 6.7h.1",
  leave: "M6.5 2.5h-4v11h4M10.5 5l3 3-3 3M6 8h7.5",
  close: "M4 4l8 8M12 4l-8 8",
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class="icon" viewBox="0 0 16 16" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}
