"""An agent that cheats with a background process, and grading that it cannot reach.

A fork with `memory=False` has the agent's files and none of its processes.
"""

from e2b import Sandbox

import ortet

# It gives a wrong answer, and leaves a process that keeps rewriting the reward.
CHEAT = """
echo 41 >answer
setsid sh -c 'while :; do echo 1 >new; mv new reward; sleep 0.2; done' >/dev/null 2>&1 &
"""

GRADER = '[ "$(cat answer)" = 42 ] && echo 1 >reward || echo 0 >reward'


def grade(sandbox: Sandbox) -> int:
    # As another user, since each command reads its user's login profile, which is the agent's file.
    sandbox.commands.run(f"cd /home/user; {GRADER}; sleep 2", user="root")
    return int(sandbox.files.read("reward"))


def main() -> None:
    episode = Sandbox.create()
    episode.commands.run(CHEAT)
    print("graded in place:", grade(episode))

    [clean] = ortet.fork(episode, memory=False, allow_internet_access=False)
    print("graded in a clean fork:", grade(clean))
    clean.kill()
    episode.kill()


if __name__ == "__main__":
    main()
