// The terminal's library is most of the console's weight, so it is a bundle of its own.

export { FitAddon } from "@xterm/addon-fit";
export { Terminal } from "@xterm/xterm";
