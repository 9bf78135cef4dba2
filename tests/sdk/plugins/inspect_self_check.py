"""Runs Inspect's own conformance suite on a Dockerfile or compose file, and prints the outcome."""

import asyncio
import json
import sys
import traceback

from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv


async def main():
    provider, outcome = registry_find_sandboxenv("ortet"), {"passed": [], "failed": []}
    environments = await provider.sample_init("self-check", sys.argv[1], {})
    try:
        for name in self_check.__all__:
            try:
                await getattr(self_check, name)(environments["default"])
            except Exception:
                traceback.print_exc()
                outcome["failed"].append(name)
            else:
                outcome["passed"].append(name)
    finally:
        await provider.sample_cleanup("self-check", sys.argv[1], environments, False)
    print(json.dumps(outcome))


asyncio.run(main())
