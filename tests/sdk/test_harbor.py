"""Harbor, unmodified, on the tasks in examples/harbor."""

import json
import os
import shutil
import subprocess

import pytest
from harness import ROOT

# `all` runs every task, which takes several minutes where VMs are emulated.
TASKS = os.environ.get("ORTET_TEST_HARBOR_TASKS", "copy-and-path,non-root-user")


@pytest.fixture
def harbor():
    program = shutil.which("harbor")
    if not program:
        assert not os.environ.get("CI"), "CI must run Harbor; see scripts/install-harbor"
        pytest.skip("HARBOR WAS NOT RUN: it needs Python 3.12 or newer, or micromamba to get one")
    return program


def test_two_harbors_starting_cold_share_each_build_and_score_as_under_docker(
    node, harbor, tmp_path
):
    examples = ROOT / "examples/harbor/tasks"
    names = os.listdir(examples) if TASKS == "all" else TASKS.split(",")
    for name in names:
        shutil.copytree(examples / name, tmp_path / "tasks" / name)
    quiet = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(tmp_path)}
    command = [harbor, "run", "--path", "tasks", "--env", "e2b", "--n-concurrent", "8", "--yes"]
    seen = len(node.log())
    runs = [
        subprocess.Popen(
            [*command, "--agent", agent, "--jobs-dir", agent, "--timeout-multiplier", "3"],
            cwd=tmp_path,
            env=os.environ | quiet,
            stdin=subprocess.DEVNULL,
        )
        for agent in ("oracle", "nop")
    ]
    try:
        assert [run.wait() for run in runs] == [0, 0]
    finally:
        for run in runs:
            run.kill()

    for agent, score in (("oracle", 1), ("nop", 0)):
        results = [
            json.loads(path.read_text()) for path in tmp_path.glob(f"{agent}/*/*/result.json")
        ]
        scores = {
            result["task_name"]: result["exception_info"] or result["verifier_result"]["rewards"]
            for result in results
        }
        assert scores == {name: {"reward": score} for name in names}
    assert node.log()[seen:].count("a build began") == len(names)
    assert node.cli("ls", "--quiet").split() == []
