import { useEffect, useRef, useState } from "preact/hooks";
import { send, url } from "../api/client";
import { refusal, signIn } from "../api/session";
import { message } from "../format";
import { useStore } from "../store";

export function SignIn() {
  const error = useStore(refusal);
  const [isBusy, setBusy] = useState(false);
  const field = useRef<HTMLInputElement>(null);
  useEffect(() => {
    document.title = "Sign in · ortet";
    field.current?.focus();
  }, []);
  const submit = async (event: SubmitEvent) => {
    event.preventDefault();
    const key = field.current?.value.trim() ?? "";
    if (!/^[ -~]+$/.test(key)) return refusal.set("A key has only ASCII characters.");
    setBusy(true);
    await send(url(["overview"], { minutes: "1" }), { headers: { "X-API-Key": key } }).then(
      () => signIn(key),
      (failure) => refusal.set(message(failure)),
    );
    setBusy(false);
  };
  return (
    <main class="sign-in">
      <form class="card" onSubmit={submit}>
        <img src="/console/assets/icon.svg" alt="" width={36} height={36} />
        <h1>Sign in to ortet</h1>
        <label>
          API key
          {/* A password manager would also offer a password to a sandbox's page on this domain. */}
          <input ref={field} class="masked" required autoComplete="off" spellcheck={false} />
        </label>
        {error && (
          <p class="error" role="alert">
            {error}
          </p>
        )}
        <button type="submit" class="primary" aria-busy={isBusy}>
          Sign in
        </button>
        <p class="muted">
          <code>ortet console --show-key</code> prints your key. The browser forgets it when you
          close the console's last tab.
        </p>
      </form>
    </main>
  );
}
