"""schemathesis sends the API what its OpenAPI document allows, and what it does not."""

import ctypes
import os
import subprocess
import sys
import uuid
from collections import defaultdict
from pathlib import Path

import httpx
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
        f'parameters."path.sandboxID" = "{sandbox.sandbox_id}"\n'
        # Without this, a short timeout would delete it.
        'parameters."body.autoPause" = true\n'
    )
    # None of these names an image. Those left out would end the sandbox, or start hundreds of VMs.
    left_out = "fork|snapshots|download"
    chosen = ["--include-path-regex", "sandboxID", "--exclude-method", "DELETE"]
    fuzz(node, tmp_path, *chosen, "--exclude-path-regex", left_out, "--phases", "fuzzing")
    assert sandbox.connect(request_timeout=PATIENCE).commands.run("echo alive").stdout == "alive\n"


def fields_of(operation, schemas):
    """Each field of its query and of its body, with its place and its types."""
    query = (it for it in operation.get("parameters", []) if it["in"] == "query")
    yield from (("params", it["name"], it["schema"].get("type", "")) for it in query)
    body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
    parts = [body.get("schema", {})]
    while parts:
        part = parts.pop()
        parts += part.get("allOf", []) + part.get("oneOf", [])
        parts += [schemas[part["$ref"].rsplit("/")[-1]]] if "$ref" in part else []
        for name, field in part.get("properties", {}).items():
            yield "json", name, field.get("type", "")


def test_a_wrong_type_is_refused_by_name_and_no_huge_number_gets_a_500(node, sandbox):
    client = httpx.Client(base_url=node.url, headers={"X-API-Key": node.key}, timeout=PATIENCE)
    document, faults, tried = client.get("/openapi.json").json(), [], 0
    ids = defaultdict(lambda: uuid.UUID(int=0), sandboxID=sandbox.sandbox_id, templateID="base")
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if "security" in operation or "hash" in path:
                continue
            url = path.format_map(ids)
            for place, name, types in fields_of(operation, document["components"]["schemas"]):
                if "integer" in types or "boolean" in types or (place == "json" and types):
                    reply = client.request(method, url, **{place: {name: 0.5}})
                    tried += 1
                    if reply.status_code != 400 or name not in reply.json()["message"]:
                        faults.append((method, path, name, reply.text))
                for number in (2**31, 2**32 - 1, 2**63 - 1, 2**64 - 1) * ("integer" in types):
                    fields = {"templateID": "base"} if path.endswith("/sandboxes") else {}
                    reply = client.request(method, url, **{place: fields | {name: number}})
                    if reply.status_code >= 500:
                        faults.append((method, path, name, number, reply.text))
                    elif reply.status_code == 201 and fields:
                        client.delete(f"/sandboxes/{reply.json()['sandboxID']}")
    assert tried > 100
    assert faults == []
