"""A group of rollouts, forked from one prepared sandbox.

The slow part, here a server that loads its data, happens once. Every rollout gets that server
already running, and changes only its own copy.
"""

import asyncio

from e2b import AsyncSandbox

import ortet.aio

GAME = """
import os
secret, guesses = 5, 0
for pipe in ("guess", "hint"):
    os.mkfifo(pipe)
while True:
    guess, guesses = int(open("guess").read()), guesses + 1
    with open("hint", "w") as hint:
        print("right" if guess == secret else "wrong", guesses, file=hint)
"""


async def rollout(sandbox: AsyncSandbox, guesses: range) -> float | None:
    """Stands in for a model. The reward is None if the episode must be discarded."""
    reward = 0.0
    try:
        for guess in guesses:
            hint, tries = (
                await sandbox.commands.run(f"echo {guess} >guess; cat hint")
            ).stdout.split()
            if hint == "right":
                reward = 1 / int(tries)
                break
    except Exception as error:
        print(f"the episode broke off: {error}")
    await sandbox.kill()
    return None if await ortet.aio.platform_failed(sandbox) else reward


async def main() -> None:
    prepared = await AsyncSandbox.create()
    await prepared.files.write("game.py", GAME)
    await prepared.commands.run("python3 game.py", background=True, timeout=0)
    await prepared.commands.run("until [ -p hint ]; do sleep 0.1; done")

    policies = [range(5, 7), range(4, 6), range(1, 3)]
    group = await ortet.aio.fork(prepared, len(policies), metadata={"job": "rollouts"})
    print("rewards:", await asyncio.gather(*map(rollout, group, policies)))
    await prepared.kill()


if __name__ == "__main__":
    asyncio.run(main())
