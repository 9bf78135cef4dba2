import { render } from "preact";
import { url } from "./api/client";
import { useGet } from "./api/hooks";
import { key, shareAmongTabs, signOut } from "./api/session";
import type { Overview } from "./api/types";
import { ComparePage } from "./pages/compare";
import { FamiliesPage } from "./pages/families";
import { OverviewPage } from "./pages/overview";
import { SandboxPage } from "./pages/sandbox";
import { SandboxesPage } from "./pages/sandboxes";
import { SignIn } from "./pages/sign-in";
import { SnapshotPage, SnapshotsPage } from "./pages/snapshots";
import { TemplatePage, TemplatesPage } from "./pages/templates";
import { TreePage } from "./pages/tree";
import { followLinks, href, useRoute } from "./router";
import { followShortcuts, SECTIONS, showShortcuts } from "./shortcuts";
import { useStore } from "./store";
import { followTheme, toggleTheme } from "./theme";
import { Overlays } from "./ui/dialog";
import { Icon } from "./ui/icons";
import { Empty } from "./ui/parts";

function page([section = "overview", id, rest]: string[]) {
  switch (section) {
    case "overview":
      return <OverviewPage />;
    case "sandboxes":
      return id ? <SandboxPage id={id} tab={rest} /> : <SandboxesPage />;
    case "trees":
      return id ? <TreePage id={id} /> : <FamiliesPage />;
    case "snapshots":
      return id ? <SnapshotPage id={id} tab={rest} /> : <SnapshotsPage />;
    case "templates":
      return id ? <TemplatePage id={id} /> : <TemplatesPage />;
  }
  if (section === "compare" && id && rest) return <ComparePage left={id} right={rest} />;
  return (
    <Empty title="There is no such page">
      <a href={href(["overview"])}>Go to the overview</a>
    </Empty>
  );
}

function Sidebar({ section = "overview" }: { section?: string }) {
  const team = useGet<Overview>(url(["overview"], { minutes: "1" })).data?.team;
  return (
    <aside class="sidebar">
      <a class="brand" href={href(["overview"])}>
        <img src="/console/assets/icon.svg" alt="" width={22} height={22} />
        <span>ortet</span>
      </a>
      <nav aria-label="Sections">
        {SECTIONS.map(([name, path, icon]) => (
          <a
            key={path}
            href={href([path])}
            title={name}
            aria-current={path === section ? "page" : undefined}
          >
            <Icon name={icon} />
            <span>{name}</span>
          </a>
        ))}
      </nav>
      <footer>
        <span title="The key's team">{team}</span>
        <button type="button" title="Keyboard" onClick={showShortcuts}>
          <Icon name="keyboard" />
        </button>
        <button type="button" title="Light or dark" onClick={toggleTheme}>
          <Icon name="theme" />
        </button>
        <button type="button" title="Sign out" onClick={() => signOut()}>
          <Icon name="leave" />
        </button>
      </footer>
    </aside>
  );
}

function Console() {
  const { segments } = useRoute();
  if (!useStore(key)) return <SignIn />;
  return (
    <div class="console">
      <Sidebar section={segments[0]} />
      <main key={segments.slice(0, 2).join("/")}>{page(segments)}</main>
      <Overlays />
    </div>
  );
}

followTheme();
followLinks();
followShortcuts();
shareAmongTabs();
render(<Console />, document.body.appendChild(document.createElement("div")));
