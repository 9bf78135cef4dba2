// Dialogs, and the short messages that say how an action went.

import type { ComponentChildren, VNode } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { refresh } from "../api/hooks";
import { message, plain } from "../format";
import { Store, useStore } from "../store";

const TOAST_MILLIS = 6000;

const opened = new Store<VNode | undefined>(undefined);
const toast = new Store<{ text: string; isError: boolean } | undefined>(undefined);

export const open = (dialog: VNode) => opened.set(dialog);
const close = () => opened.set(undefined);

/** An error stays until it is dismissed. */
export function tell(text: string, isError = false) {
  const shown = { text, isError };
  toast.set(shown);
  if (!isError) setTimeout(() => toast.value === shown && toast.set(undefined), TOAST_MILLIS);
}

/** A button for an action that needs no dialog. `run` may give a message for the user. */
export function Action(props: { run: () => Promise<unknown>; children: ComponentChildren }) {
  const [isBusy, setBusy] = useState(false);
  const click = async () => {
    if (isBusy) return;
    setBusy(true);
    await props.run().catch((error) => tell(message(error), true));
    setBusy(false);
  };
  return (
    <button type="button" aria-busy={isBusy} onClick={click}>
      {props.children}
    </button>
  );
}

interface Props {
  title: string;
  /** The main button's text. Without one, the dialog only informs. */
  verb?: string;
  danger?: boolean;
  /** Gives what to tell the user. If it fails, the dialog stays and shows why. */
  run?: (field: (name: string) => string) => Promise<string>;
  children: ComponentChildren;
}

export function Dialog({ title, verb, danger, run, children }: Props) {
  const element = useRef<HTMLDialogElement>(null);
  const [state, setState] = useState<{ isBusy?: boolean; error?: string }>({});
  useLayoutEffect(() => element.current?.showModal(), []);
  const submit = async (event: SubmitEvent) => {
    event.preventDefault();
    if (state.isBusy || !run) return;
    const fields = new FormData(event.currentTarget as HTMLFormElement);
    setState({ isBusy: true });
    try {
      tell(await run((name) => String(fields.get(name) ?? "")));
      element.current?.close();
    } catch (error) {
      if (element.current?.open) setState({ error: message(error) });
      else tell(message(error), true);
    }
    refresh();
  };
  return (
    <dialog ref={element} onClose={close} aria-label={title}>
      <form onSubmit={submit}>
        <h2>{title}</h2>
        {children}
        {state.error && (
          <p class="error" role="alert">
            {plain(state.error)}
          </p>
        )}
        <div class="actions">
          <button type="button" onClick={() => element.current?.close()}>
            {verb ? "Cancel" : "Close"}
          </button>
          {verb && (
            <button type="submit" class={danger ? "danger" : "primary"} aria-busy={state.isBusy}>
              {verb}
            </button>
          )}
        </div>
      </form>
    </dialog>
  );
}

export function Overlays() {
  const dialog = useStore(opened);
  const shown = useStore(toast);
  return (
    <>
      {dialog}
      <div aria-live="polite">
        {shown && (
          <button
            type="button"
            class={shown.isError ? "toast error" : "toast"}
            title="Dismiss"
            onClick={() => toast.set(undefined)}
          >
            {plain(shown.text)}
          </button>
        )}
      </div>
    </>
  );
}
