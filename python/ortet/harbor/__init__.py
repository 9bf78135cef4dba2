"""ortet as an environment of Harbor: `harbor run --env ortet.harbor:Environment`.

docs/frameworks.md has its options, and says where it differs from Docker.
"""

from .._frameworks.episode import GuestError
from ._environment import Environment, Options
from ._failures import RuntimeRequestError

__all__ = ["Environment", "GuestError", "Options", "RuntimeRequestError"]
