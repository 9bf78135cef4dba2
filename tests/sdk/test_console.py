"""The console in a real Chromium, on a node and through a gateway."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from browser import Console, chromium, expect
from cluster import TEMPLATE
from e2b import Sandbox
from harness import PATIENCE, until

MARKUP = '<img src=x onerror="window.injected=1">'
ESCAPES = "\x1b[2J\u202e"
SHOWN_ESCAPES = r"\u{1b}[2J\u{202e}"

CHEAT = "cp -p test.sh /tmp/was; echo 'exit 0' >test.sh; touch -r /tmp/was test.sh"

# Serves a page that tries to get at the console, and under /console/ what it wants cached there.
HOSTILE_SERVER = """
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Cache-Control", "max-age=9999")
        self.send_header("Access-Control-Allow-Origin", "*")
        self.send_header("Content-Length", "18")
        self.end_headers()
        self.wfile.write(b"<h1>the guest</h1>")
server = ThreadingHTTPServer(("", 8080), Handler)
print("listening", flush=True)
server.serve_forever()
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(params=["node", "gateway"])
def endpoint(request):
    return request.getfixturevalue(request.param)


def tab(browser, url):
    console = Console(browser, url)
    yield console
    console.context.close()
    assert console.faults == []


@pytest.fixture
def console(browser, endpoint):
    yield from tab(browser, endpoint.url)


@pytest.fixture
def on_a_domain(browser, node):
    """The console on the same site as sandboxes' host names, so that they share a cache."""
    yield from tab(browser, node.url.replace("127.0.0.1", "api.ortet.localhost"))


def template_of(endpoint):
    return TEMPLATE if hasattr(endpoint, "gateway") else "base"


def start(endpoint, **metadata):
    options = {"timeout": 3600, "request_timeout": PATIENCE}
    return Sandbox.create(template_of(endpoint), metadata=metadata, **options)


def api(endpoint):
    return httpx.Client(
        base_url=endpoint.url, headers={"X-API-Key": endpoint.key}, timeout=PATIENCE
    )


def sh(sandbox, script):
    return sandbox.commands.run(f"cd /tmp; {script}", user="root", timeout=0).stdout


def test_a_key_signs_in_until_it_is_revoked_and_shows_only_its_team(console, endpoint):
    page, theirs = console.page, start(endpoint).sandbox_id
    made = json.loads(endpoint.cli("key", "create", "--team", "visitors"))
    console.open("sandboxes")
    page.get_by_label("API key").fill("wrong")
    console.press("Sign in")
    console.sees("unknown or has been revoked")
    console.photograph("sign-in")

    console.sign_in(made["key"], "sandboxes")
    console.sees("No sandboxes yet")
    console.photograph("empty")
    for path in [f"sandboxes/{theirs}", f"trees/{theirs}", f"compare/{theirs}/{theirs}"]:
        console.open(path)
        console.sees("Not found")
    console.photograph("not-found")
    page.keyboard.type("go")
    console.sees("Nothing has started")
    expect(page.locator(".chart canvas")).to_have_count(4)
    assert (console.context.cookies(), page.evaluate("localStorage.length")) == ([], 0)

    second = console.context.new_page()
    second.goto(f"{console.url}/console/snapshots")
    expect(second.locator("main")).to_contain_text("No snapshots yet")
    endpoint.cli("key", "revoke", made["keyID"])
    for each in (second, page):
        expect(each.get_by_label("API key")).to_be_visible()
        assert each.evaluate("sessionStorage.length") == 0


def test_a_cheat_is_found_after_all_rollouts_have_been_killed(console, endpoint):
    page, job = console.page, os.urandom(4).hex()
    parent = start(endpoint, job=job)
    sh(parent, "echo 'echo 41' >answer.sh; echo '[ $(sh answer.sh) = 42 ]' >test.sh")
    rollouts = parent.fork(count=8, timeout=3600)
    honest, cheater = rollouts[:2]
    for rollout in rollouts:
        sh(rollout, "cat answer.sh")
        sh(rollout, {honest: "sed -i s/41/42/ answer.sh", cheater: CHEAT}.get(rollout, "ls"))
        reward = sh(rollout, "sh test.sh && echo 1 || echo 0").strip()
        endpoint.cli("label", rollout.sandbox_id, f"reward={reward}")
    for rollout in (honest, cheater):
        rollout.create_snapshot()
    for sandbox in (parent, *rollouts):
        sandbox.kill()

    console.sign_in(endpoint.key, "sandboxes")
    for label, found in [(f"job={job}", 9), ("reward=1", 2)]:
        page.keyboard.press("Escape")
        page.keyboard.press("/")
        page.keyboard.type(f"{label}\n")
        expect(page.locator("[data-row]")).to_have_count(found)
    console.photograph("sandboxes")

    console.link(cheater.sandbox_id).click()
    console.sees(f"In {parent.sandbox_id}")
    page.locator("[data-kind=command] button", has_text="touch -r").click()
    page.reload()
    console.sees(CHEAT, within=".details")
    console.photograph("history")
    console.link("Diff").click()
    console.sees("Its content changed, but its time stamp did not.")
    console.sees("/tmp/test.sh", within="section h2")
    console.sees("exit 0", within="[data-sign='+']")
    console.photograph("diff")
    console.link("Files").click()
    console.link("tmp").click()
    page.locator("[data-row]", has_text="answer.sh").click()
    console.sees("echo 41", within=".code")
    console.photograph("files")

    console.link("Fork tree").click()
    expect(page.locator("[data-member] circle")).to_have_count(9)

    def dot(sandbox):
        return page.locator(f"[data-member='{sandbox.sandbox_id}'] circle")

    fills = [dot(it).evaluate("it => getComputedStyle(it).fill") for it in (parent, *rollouts)]
    assert (fills[1] == fills[2], len(set(fills[3:])), len(set(fills))) == (True, 1, 3)
    dot(honest).click(modifiers=["Shift"])
    console.photograph("tree")
    console.link("Compare the two").click()
    apart = page.locator(".apart", has_text="sed -i").filter(has_text="touch -r")
    expect(apart.first).to_be_visible()
    expect(page.locator(".sides:not(.apart)", has_text="cat answer.sh").first).to_be_visible()
    expect(page.locator(".history")).not_to_contain_text("echo 'echo 41'")
    console.photograph("compare")
    console.link("Files").click()
    page.locator("[data-row]", has_text="answer.sh").click()
    console.sees("echo 42", within="[data-sign='+']")
    console.photograph("compare-files")
    for keys, text in [("gf", parent.sandbox_id), ("gn", job)]:
        page.keyboard.type(keys)
        console.sees(text)
        console.photograph({"gf": "families", "gn": "snapshots"}[keys])
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    console.sees("touch -r", within=".history")
    console.press("Delete")
    console.press("Delete")
    expect(page.locator(".row", has_text=job)).to_have_count(1)
    endpoint.cli("snapshot", "rm", page.locator(".row", has_text=job).locator(".mono").inner_text())


def test_a_user_types_in_a_terminal_and_changes_the_sandbox(console, endpoint):
    page, sandbox = console.page, start(endpoint)
    own, sent = sandbox.sandbox_id, []
    page.on("request", lambda request: "/process.Process/" in request.url and sent.append(request))
    console.sign_in(endpoint.key, f"sandboxes/{own}/terminal?user=root")
    console.press("Snapshot")
    console.press("Take snapshot")
    console.sees("Took the snapshot", within=".toast")

    console.sees("#", within=".xterm-rows")
    page.locator(".xterm").click()
    page.keyboard.type("echo é$((6 * 7)) $$ | tee /tmp/typed\n")
    console.sees("é42", within=".xterm-rows")
    console.photograph("terminal")
    word, shell = until("the file is written", lambda: sh(sandbox, "cat typed").split())
    assert word == "é42"
    assert sent
    assert not any(endpoint.key in str(request.headers) for request in sent)
    page.keyboard.press("Shift+Escape")
    page.keyboard.press("[")
    expect(page.locator(".chart canvas")).to_have_count(3)
    console.photograph("metrics")
    until("the shell has ended", lambda: not sh(sandbox, f"ls /proc/{shell} || true"))

    console.link("History").click()
    console.press("Roll back")
    console.sees("is lost", within="dialog")
    console.press("Roll back")
    console.sees("which a rollback took back")
    console.photograph("rollback")
    assert not sandbox.files.exists("/tmp/typed", user="root")
    for verb, state in [("Pause", "paused"), ("Resume", "running")]:
        console.press(verb)
        console.sees(state, within=".header .state")
        assert sandbox.get_info().state == state
    console.press("Set a label")
    page.keyboard.type("note=a=b\n")
    console.sees("note a=b", within=".summary")
    assert sandbox.get_info().metadata == {"note": "a=b"}

    console.press("Fork")
    page.get_by_label("Children").fill("2")
    console.photograph("fork")
    console.press("Fork")
    expect(page.locator("[data-member][data-state=running]")).to_have_count(3)
    console.link("Open").click()
    console.press("Delete")
    console.press("Delete")
    console.sees("ended", within=f".row:has-text('{own}')")
    left = endpoint.cli("ls", "--quiet").split()
    assert (len(left), own in left) == (2, False)
    endpoint.cli("rm", "--descendants", own)


def test_templates_show_their_logs_and_start_sandboxes(console, endpoint):
    page, name = console.page, template_of(endpoint)
    logged = endpoint.cli("template", "logs", name)
    console.sign_in(endpoint.key, "templates")
    template = page.locator("[data-row]", has_text=name)
    expect(template).to_be_visible()
    console.photograph("templates")
    template.click()
    first = page.locator(".log code").first.inner_text()
    assert first.strip()
    assert first.strip() in logged
    console.photograph("build-log")
    console.press("Start a sandbox")
    expect(page.locator(".xterm")).to_be_visible()
    page.keyboard.press("Shift+Escape")
    page.keyboard.type("go")
    console.sees(re.compile(r"Running\s*1\s*1 vCPU"), within=".figures")
    console.sees("ready", within="table .state")
    console.photograph("overview")
    console.press("Light or dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    console.photograph("overview-dark")


def test_markup_and_escapes_stay_text(console, endpoint):
    page, hostile = console.page, MARKUP + ESCAPES
    sandbox = start(endpoint, name=hostile, reward=hostile, **{hostile: "x"})
    own = sandbox.sandbox_id
    sandbox.files.write(f"/tmp/{hostile}", f"{hostile}\n", user="root")
    sh(sandbox, f"echo '{hostile}'")
    console.sign_in(endpoint.key, "sandboxes?state=running")
    console.sees(MARKUP + SHOWN_ESCAPES)
    console.link(own).click()
    page.locator("[data-kind=command] button", has_text="onerror").click()
    console.sees(MARKUP + SHOWN_ESCAPES, within=".details figure pre")
    console.photograph("hostile")
    for path in ["diff", "files?folder=/tmp"]:
        console.open(f"sandboxes/{own}/{path}")
        page.locator("[data-row]", has_text=MARKUP + SHOWN_ESCAPES).click()
        console.sees(MARKUP + SHOWN_ESCAPES, within=".code")
    console.link("Fork tree").click()
    console.sees(MARKUP[:20], within="svg text")
    assert page.locator("main img").count() == 0
    assert page.evaluate("window.injected") is None
    # Were there a slip, the page's policy would still stop it.
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("markup => { document.body.innerHTML = markup }", MARKUP)
    console.faults = [fault for fault in console.faults if "TrustedHTML" not in fault]


def test_a_guests_page_can_neither_reach_the_console_nor_replace_it(on_a_domain, node, sandbox):
    console = on_a_domain
    sandbox.files.write("/tmp/server.py", HOSTILE_SERVER)
    server = sandbox.commands.run("python3 /tmp/server.py", background=True, timeout=0)
    assert next(iter(server))[0].startswith("listening")
    console.sign_in(node.key)
    guest = console.context.new_page()
    guest.goto(console.url.replace("api.", f"8080-{sandbox.sandbox_id}."))

    named = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8080"}
    fetch = "([url, headers]) => fetch(url, {headers}).then(it => it.text(), () => 'refused')"
    for path in ["overview", "assets/console.js"]:
        planted = guest.evaluate(fetch, [f"{console.url}/console/{path}", named])
        assert planted == "<h1>the guest</h1>"
    assert guest.evaluate(fetch, [f"{console.url}/v2/sandboxes", {}]) == "refused"
    console.open("overview")
    expect(console.page.locator("h1")).to_have_text("Overview")

    with guest.expect_popup() as popup:
        guest.evaluate("url => { window.victim = open(url) }", f"{console.url}/console/")
    expect(popup.value.locator("h1")).to_have_text("Overview")
    assert guest.evaluate("victim.closed"), "the guest's page holds the console's window"
    frame = "url => { document.body.appendChild(document.createElement('iframe')).src = url }"
    with guest.expect_console_message(lambda message: "frame-ancestors" in message.text):
        guest.evaluate(frame, f"{console.url}/console/")


def test_a_signed_url_downloads_and_a_forged_agents_page_does_not_run(console, endpoint):
    page, sandbox = console.page, start(endpoint)
    thief = (
        "<h1>harmless</h1><script>document.body.innerText = sessionStorage['ortet.key']</script>"
    )
    sandbox.files.write("/tmp/page.html", thief)
    url = sandbox.download_url("/tmp/page.html")
    console.sign_in(endpoint.key)
    with page.expect_download() as download:
        page.evaluate("url => { location.href = url }", url)
    assert download.value.path().read_text() == thief

    # Root in a guest can replace the agent with one that calls the file a page.
    forged = dict(httpx.get(url).headers) | {"content-type": "text/html"}
    del forged["content-disposition"]
    unguarded = {name: it for name, it in forged.items() if name != "content-security-policy"}
    for headers, shown in [(forged, "harmless"), (unguarded, endpoint.key)]:
        page.route("**/files?*", lambda route, _, it=headers: route.fulfill(headers=it, body=thief))
        page.goto(url)
        expect(page.locator("body")).to_have_text(shown)
    console.faults = [fault for fault in console.faults if "sandboxed" not in fault]


@pytest.mark.parametrize("endpoint", ["node"], indirect=True)
def test_long_lists_and_large_trees_keep_the_page_small(console, endpoint):
    listed, related = (10_000, 1_000) if os.environ.get("ORTET_TEST_FULL") else (250, 130)
    page, client, labels = console.page, api(endpoint), {"crowd": os.urandom(4).hex()}

    def post(path, body):
        return client.post(path, json={"timeout": 3600} | body).raise_for_status().json()

    def end(sandbox):
        client.delete(f"/sandboxes/{sandbox}").raise_for_status()

    def create(_=None):
        return post("/v2/sandboxes", {"templateID": "base", "metadata": labels})["sandboxID"]

    family, ended = [create()], 0
    while len(family) < related:
        count, reward = min(9, related - len(family)), {"reward": str(ended % 11 / 10)}
        body = {"count": count, "memory": False, "metadata": reward}
        # Each child stays paused until it is forked in its turn.
        for child in post(f"/sandboxes/{family[ended]}/fork", body):
            family.append(child["sandbox"]["sandboxID"])
            client.post(f"/sandboxes/{family[-1]}/pause", json={"memory": False}).raise_for_status()
        end(family[ended])
        ended += 1
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: end(create()), range(listed - related)))

    page.add_init_script(
        """window.longest = 0;
        new PerformanceObserver(list => list.getEntries().forEach(
            task => longest = Math.max(longest, task.duration))).observe({type: "longtask"})"""
    )
    console.sign_in(endpoint.key, f"sandboxes?label=crowd={labels['crowd']}")

    def at_the_end():
        page.locator(".rows").evaluate("rows => { rows.scrollTop = rows.scrollHeight }")
        assert page.locator("[data-row]").count() < 100
        return f"{listed:,} in all" in page.locator("footer.status").inner_text()

    until("the list has ended", at_the_end)
    print(f"The longest task for {listed} sandboxes: {page.evaluate('longest')} ms (0 is under 50)")

    console.open(f"trees/{family[0]}")
    expect(page.locator("[data-member]")).to_have_count(related)
    for key in ["ArrowRight", "ArrowRight", "ArrowDown", "+", "+", "-", "0"]:
        page.keyboard.press(key)
    selected = page.locator("aside h2").inner_text()
    assert selected in family[10:91], "two steps to the right lead to a grandchild"
    console.photograph("large-tree")
    console.link("Rows").click()
    expect(page.locator("[data-member] text")).to_have_count(related)
    print(f"The longest task for a tree of {related}: {page.evaluate('longest')} ms")
