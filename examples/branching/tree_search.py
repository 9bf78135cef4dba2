"""A best-first search that repairs a program, in one sandbox that is rolled back between tries."""

import heapq

from e2b import Sandbox

import ortet

BUGGY = """
def median(values):
    ordered = list(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle] + ordered[middle + 1]) / 2
"""

TESTS = """
from stats import median
def passes(values, expected):
    try:
        return median(values) == expected
    except Exception:
        return False
cases = [([1], 1), ([3, 1, 2], 2), ([1, 3], 2), ([4, 1, 3, 2], 2.5)]
print(sum(not passes(*case) for case in cases))
"""

# These stand in for a model's proposals. The first one makes things worse.
EDITS = ["s/% 2/% 1/", "s/list(values)/sorted(values)/", "s/middle + 1/middle - 1/"]


def failures(sandbox: Sandbox) -> int:
    return int(sandbox.commands.run("python3 -B tests.py").stdout)


def search(sandbox: Sandbox) -> list[str]:
    """Gives the edits that make the tests pass, and leaves the sandbox with them applied."""
    frontier: list[tuple[int, list[str], str]] = [
        (failures(sandbox), [], sandbox.create_snapshot().snapshot_id)
    ]
    while frontier:
        _, path, snapshot = heapq.heappop(frontier)
        for edit in (edit for edit in EDITS if edit not in path):
            ortet.rollback(sandbox, snapshot)
            sandbox.commands.run('sed -i "$EDIT" stats.py', envs={"EDIT": edit})
            left = failures(sandbox)
            if left == 0:
                return [*path, edit]
            heapq.heappush(frontier, (left, [*path, edit], sandbox.create_snapshot().snapshot_id))
    raise RuntimeError("no sequence of edits repairs it")


def main() -> None:
    sandbox = Sandbox.create()
    sandbox.files.write("stats.py", BUGGY)
    sandbox.files.write("tests.py", TESTS)
    print("repaired by:", sorted(search(sandbox)))
    for relative in ortet.lineage(sandbox):
        if relative.kind == "snapshot":
            Sandbox.delete_snapshot(relative.id)
    sandbox.kill()


if __name__ == "__main__":
    main()
