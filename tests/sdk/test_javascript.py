"""Runs the tests of the stock JavaScript SDK against the same node."""

import re
import subprocess
import sys
from pathlib import Path


def test_the_javascript_sdk(node):
    program = Path(sys.executable).with_name("node")
    ran = subprocess.run(
        [program, "--test", "--test-reporter=tap", "sdk.test.mjs"],
        cwd=Path(__file__).with_name("js"),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout
    assert re.search(r"^# pass [1-9]", ran.stdout, re.MULTILINE), ran.stdout
