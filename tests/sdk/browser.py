"""Drives the console in the Chromium on PATH, which can reach nothing but this machine."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import PATIENCE

ABSENT = "THE CONSOLE WAS NOT TESTED: it needs Chromium and Playwright; run `make test-console`"
playwright = pytest.importorskip("playwright.sync_api", reason=ABSENT)
expect = playwright.expect
expect.set_options(timeout=PATIENCE * 1000)

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    program = shutil.which("chromium") or pytest.skip(ABSENT)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


class Console:
    """One tab of a fresh profile. `faults` has each script error and each breach of the policy."""

    def __init__(self, browser, url):
        self.url, self.faults = url, []
        self.context = browser.new_context(viewport={"width": 1360, "height": 800})
        self.context.set_default_timeout(PATIENCE * 1000)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", self._logged)

    def _logged(self, message):
        # A refused request is logged too, and tests ask for some.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def open(self, path):
        self.page.goto(f"{self.url}/console/{path}")

    def sign_in(self, key, path=""):
        self.open(path)
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")
        expect(self.link("Fork trees").first).to_be_visible()

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def press(self, name):
        """Clicks a button: of the dialog, if one is open."""
        dialog = self.page.get_by_role("dialog")
        scope = dialog if dialog.count() else self.page
        scope.get_by_role("button", name=name, exact=True).click()

    def sees(self, text, within="main"):
        expect(self.page.locator(within)).to_contain_text(text)

    def photograph(self, name):
        """Saves a screenshot in the folder that ORTET_TEST_SCREENSHOTS names, if it is set."""
        if folder := os.environ.get("ORTET_TEST_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))
