"""An eval with two services. It is written for Docker, and `--sandbox ortet` runs it unchanged."""

from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

QUESTION = "Which word is at http://vault:8000/word?"


@scorer(metrics=[accuracy()])
def fetched() -> Scorer:
    """A right answer counts only if the vault's own log shows the request."""

    async def score(state: TaskState, target: Target) -> Score:
        log = await sandbox("vault").read_file("/var/log/vault.log")
        is_right = target.text in state.output.completion and "GET /word" in log
        return Score(value=CORRECT if is_right else INCORRECT, explanation=log)

    return score


@task
def two_services() -> Task:
    return Task(
        dataset=[Sample(QUESTION, target="gneiss", metadata={"word": "gneiss"})],
        solver=[use_tools(bash(timeout=60)), generate()],
        scorer=fetched(),
        sandbox=("docker", str(Path(__file__).with_name("compose.yaml"))),
    )
