"""ortet as a sandbox provider of Inspect: `inspect eval --sandbox ortet`.

Inspect imports this through an entry point. docs/frameworks.md says where it differs from Docker.
"""

from ._environment import OrtetSandboxEnvironment

__all__ = ["OrtetSandboxEnvironment"]
