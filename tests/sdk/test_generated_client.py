"""The routes that only E2B's generated client calls, lists of lifecycle events, and sizes."""

import secrets

import httpx
import pytest
from cluster import TEMPLATE, write_context
from e2b import Sandbox, SandboxException, Template
from e2b.api.client import AuthenticatedClient
from e2b.api.client.api.sandboxes import (
    get_sandboxes_metrics,
    get_sandboxes_sandbox_id,
    get_unstable_sandboxes_sandbox_id_record,
    get_v_2_sandboxes_sandbox_id_logs,
)
from e2b.api.client.api.tags import (
    get_templates_template_id_tags_count,
    get_templates_template_id_tags_exists,
    get_templates_template_id_tags_groups,
    get_templates_template_id_tags_tag_assignments,
)
from e2b.api.client.api.templates import (
    get_default_templates,
    get_templates_template_id,
    get_templates_template_id_builds_build_id_logs,
    patch_templates_template_id,
)
from e2b.api.client.models import (
    GetTemplatesTemplateIDTagsGroupsSort,
    LogLevel,
    LogsDirection,
    TemplateUpdateRequest,
)
from harness import PATIENCE, until
from trainer import api, new_key

WAIT = {"request_timeout": PATIENCE}


@pytest.fixture(params=["node", "gateway"])
def endpoint(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def small(endpoint, tmp_path):
    """The name of a small template with the tags `default`, `v1` and `v2`, and with ceilings."""
    name = f"small-{secrets.token_hex(4)}"
    sizes = ["--memory", "256", "--max-memory", "384", "--max-cpu", "1"]
    endpoint.cli("build", "--name", name, *sizes, write_context(tmp_path))
    Template.assign_tags(name, ["v1", "v2"])
    yield name
    endpoint.cli("template", "rm", name)


def caller(endpoint, key, status):
    client = AuthenticatedClient(endpoint.url, key, prefix="", auth_header_name="X-API-Key")

    def call(route, *args, **options):
        response = route.sync_detailed(*args, client=client, **options)
        assert response.status_code == status, response.content
        return response.parsed

    return call


def test_templates_tags_and_build_logs(endpoint, small):
    call = caller(endpoint, endpoint.key, 200)
    template = call(get_templates_template_id, small)
    [build], id_ = template.builds, template.template_id
    assert (template.max_cpu_count, template.max_memory_mb, build.max_memory_mb) == (1, 384, 384)
    assert call(get_templates_template_id_tags_count, id_).total == 3
    found = [call(get_templates_template_id_tags_exists, id_, tag=it) for it in (" V1", "v3")]
    assert [(it.exists, it.normalized_tag) for it in found] == [(True, "v1"), (False, "v3")]
    [assigned] = call(get_templates_template_id_tags_tag_assignments, id_, "v2").data
    assert assigned.build_id == build.build_id
    how = {"tags_limit": 2, "sort": GetTemplatesTemplateIDTagsGroupsSort.NAME_DESC}
    first = call(get_templates_template_id_tags_groups, id_, **how)
    last = call(get_templates_template_id_tags_groups, id_, tags_cursor=first.next_cursor, **how)
    assert [it.tag for it in first.tags + last.tags] == ["v2", "v1", "default"]
    assert (first.tags[0].assignments, last.next_cursor) == ([assigned], None)
    assert len(call(get_templates_template_id_tags_groups, id_, search="V").tags) == 2

    logs, ids = get_templates_template_id_builds_build_id_logs, (id_, str(build.build_id))
    log = call(logs, *ids).logs
    assert call(logs, *ids, direction=LogsDirection.BACKWARD, limit=2).logs == log[:-3:-1] != []
    assert call(logs, *ids, cursor=int(log[-1].timestamp.timestamp() + 1) * 1000).logs == []

    key = new_key(endpoint, "strangers")["key"]
    refused, stranger = caller(endpoint, key, 404), caller(endpoint, key, 200)
    refused(logs, *ids)
    refused(get_templates_template_id_tags_tag_assignments, id_, "v1")
    refused(get_templates_template_id_tags_exists, id_, tag="v1")
    refused(patch_templates_template_id, id_, body=TemplateUpdateRequest(public=True))
    for route in (
        get_templates_template_id,
        get_templates_template_id_tags_count,
        get_templates_template_id_tags_groups,
    ):
        refused(route, id_)
    assert id_ not in [it.template_id for it in call(get_default_templates)]
    call(patch_templates_template_id, id_, body=TemplateUpdateRequest(public=True))
    assert id_ in [it.template_id for it in stranger(get_default_templates)]


def test_a_sandboxs_size_logs_metrics_record_and_lifecycle_events(endpoint, small):
    call, client = caller(endpoint, endpoint.key, 200), api(endpoint)
    for too_much, words in [({"memory_mb": 512}, "maxMemoryMB is 384"), ({"cpu_count": 2}, "is 1")]:
        with pytest.raises(SandboxException, match=words):
            Sandbox.create(small, **too_much)
    sandbox = Sandbox.create(small, timeout=3600, **WAIT)
    id_ = sandbox.sandbox_id
    assert call(get_sandboxes_sandbox_id, id_).max_memory_mb == 384
    assert call(get_unstable_sandboxes_sandbox_id_record, id_).stopped_at is None
    samples = call(get_sandboxes_metrics, sandbox_ids=[id_, "other"]).sandboxes
    assert {id_: it["cpuCount"] for id_, it in samples.items()} == {id_: 1}

    def connect(**body):
        reply = client.post(f"/v2/sandboxes/{id_}/connect", json=body)
        return reply.status_code, reply.json().get("memoryMB") or reply.json()["message"]

    assert connect(memoryMB=384) == (200, 256)
    sandbox.pause(**WAIT)
    assert "keeps its size: its" in connect(memoryMB=384)[1]
    assert "maxMemoryMB is 384" in connect(memoryMB=512, memory=False)[1]
    assert connect(memoryMB=384, memory=False) == (201, 384)
    assert 256 << 10 < int(sandbox.commands.run("cat /proc/meminfo").stdout.split()[1]) <= 384 << 10
    key = new_key(endpoint, "strangers")["key"]
    assert caller(endpoint, key, 200)(get_sandboxes_metrics, sandbox_ids=[id_]).sandboxes == {}
    sandbox.kill()

    run = call(get_unstable_sandboxes_sandbox_id_record, id_)
    assert (run.alias, run.memory_mb, run.retention_expired) == (small, 384, False)
    assert run.started_at < run.stopped_at
    logs = get_v_2_sandboxes_sandbox_id_logs
    newest = call(logs, id_, direction=LogsDirection.BACKWARD, limit=2).logs
    assert [it.fields["kind"] for it in newest] == ["killed", "resumed"]
    assert len(call(logs, id_, search="paused").logs) == 1
    assert call(logs, id_, level=LogLevel.WARN).logs == []

    def steps(path, **query):
        return [it["type"].rpartition(".")[2] for it in client.get(path, params=query).json()]

    own = f"/events/sandboxes/{id_}"
    assert (
        steps(own) == steps("/events/sandboxes")[:4] == ["killed", "resumed", "paused", "created"]
    )
    assert steps(own, orderAsc=True, offset=1, limit=2) == ["paused", "resumed"]
    two = ["sandbox.lifecycle.created", "sandbox.lifecycle.killed"]
    assert (steps(own, types=two), steps(own, offset=4)) == (["killed", "created"], [])
    assert client.get(own, params={"types": "killed"}).status_code == 400
    for route in (logs, get_unstable_sandboxes_sandbox_id_record):
        caller(endpoint, key, 404)(route, id_)
    assert api(endpoint, key).get(own).status_code == 404
    assert api(endpoint, key).get("/events/sandboxes").json() == []


def test_what_is_missing_is_refused_by_name(node):
    with pytest.raises(Exception, match="MCP gateway"):
        Sandbox.create(mcp={"fetch": {}})
    with pytest.raises(Exception, match="memoryMB is 512, and the template's maxMemoryMB is 256"):
        Template.build(Template().from_template("base"), "x", memory_mb=512, max_memory_mb=256)
    body = {"name": "a", "url": "https://receiver.test", "signatureSecret": "s"}
    assert "network.egress = false" in api(node).post("/events/webhooks", json=body).text
    assert api(node).get("/events/webhooks/a/stats").json()["error_code"] == "not_supported"


def test_a_node_takes_work_as_soon_as_its_drain_is_undone(gateway):
    def scheduler_knows():
        return 'nodes{state="draining"} 1' in httpx.get(f"{gateway.scheduler.url}/metrics").text

    gateway.node.cli("drain")
    try:
        until("the scheduler knows of the drain", scheduler_knows)
    finally:
        gateway.node.cli("drain", "--undo")
    # Not the SDK, which would try again.
    assert api(gateway).post("/v2/sandboxes", json={"templateID": TEMPLATE}).status_code == 201
