"""Reads the manual's pages. "The manual's examples" in docs/testing.md describes their marks."""

import re
from dataclasses import dataclass

from harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/README.md")])

# Blocks in these languages hold nothing to run. src/config.rs checks the TOML.
NOT_COMMANDS = {"json", "rust", "text", "toml", "yaml"}

_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?( *)```(\w*)\n(.*?)^\2```$", re.M | re.S)


@dataclass
class Block:
    """A fenced block. `line` is that of its first line of code, and `mark` the comment above it."""

    language: str
    mark: str
    line: int
    code: str

    @property
    def is_example(self):
        return self.language in ("sh", "python")

    @property
    def runs(self):
        return self.is_example and not self.mark.startswith("not run: ")


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    text = page.read_text()
    return [
        Block(found[3], found[1] or "", text.count("\n", 0, found.start(4)) + 1, found[4])
        for found in _BLOCK.finditer(text)
    ]


def prose(page):
    """The page without its fenced blocks."""
    return _BLOCK.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def script(examples):
    """One Bash script that runs these blocks in order. Each line has its number on the page."""
    text = "set -euo pipefail"
    for block in examples:
        text += "\n" * (block.line - 2 - text.count("\n"))
        if block.language == "python":
            # On the lines of the two fences.
            text += f"python - <<'END_OF_PYTHON'\n{block.code}END_OF_PYTHON"
        else:
            text += f"\n{block.code}"
    return text


def promised_output(examples):
    """The lines that the blocks' comments say they print."""
    return [line for block in examples for line in re.findall(r"# prints: (.*)", block.code)]
