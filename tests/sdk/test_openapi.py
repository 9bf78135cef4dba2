"""schemathesis sends the API what its OpenAPI document allows, and what it does not."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PATIENCE, Node

CLONE_NEWNET = 0x40000000

# The document gives every status but a route's successes the schema of an error.
CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


@pytest.fixture
def only_loopback():
    """Moves this thread, and so all that it starts, to a network with no way out."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as home:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(home.fileno(), CLONE_NEWNET) == 0


def fuzz(node, folder, *options):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{node.url}/openapi.json"]
    command += ["--header", f"X-API-Key: {node.key}", "--checks", CHECKS, "--no-color"]
    command += ["--seed", "1", "--generation-database", "none", "--suppress-health-check", "all"]
    command += ["--max-examples", os.environ.get("ORTET_TEST_EXAMPLES", "10")]
    command += ["--request-timeout", str(PATIENCE), "--max-redirects", "0", *options]
    subprocess.run(command, cwd=folder, env=os.environ | node.env, check=True)


@pytest.mark.usefixtures("only_loopback")
def test_no_request_gets_a_500_or_a_malformed_error(tmp_path):
    # With no template and no registry, nothing that is made up can start a VM.
    settings = {"templates.build_base": False, "image.allowed_registries": []}
    with Node(tmp_path / "node", settings) as node:
        fuzz(node, tmp_path, "--phases", "coverage,fuzzing")


def test_nor_does_a_request_about_a_real_sandbox(node, sandbox, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(
        f'parameters."path.sandboxID" = "{sandbox.sandbox_id}"'
    )
    # None of these names an image. Those left out would end the sandbox, or start hundreds of VMs.
    left_out = "fork|snapshots|download"
    chosen = ["--include-path-regex", "sandboxID", "--exclude-method", "DELETE"]
    fuzz(node, tmp_path, *chosen, "--exclude-path-regex", left_out, "--phases", "fuzzing")
    assert sandbox.connect(request_timeout=PATIENCE).commands.run("echo alive").stdout == "alive\n"
