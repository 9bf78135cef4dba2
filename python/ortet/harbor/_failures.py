"""Keeping a failure of the platform from becoming a score."""

from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID
from weakref import WeakValueDictionary

from .._wire import PlatformError


class RuntimeRequestError(PlatformError):
    """A failure of the platform.

    Harbor looks up what to do by the name of an exception's class. It retries a trial with this
    name, and neither grades it nor counts the rewards of its earlier steps. Under a name that it
    does not know, it would do all three.
    """


class Trial:
    """What the agent's environment and a separate verifier's have in common.

    Harbor only logs an artifact that could not be downloaded. The verifier would then score the
    missing file, so it must learn of the failure from here.
    """

    def __init__(self) -> None:
        self._failure: PlatformError | None = None

    def check(self) -> None:
        if self._failure:
            raise RuntimeRequestError(str(self._failure)) from self._failure

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Once the platform has failed inside this, it fails on every entry."""
        self.check()
        try:
            yield
        except PlatformError as error:
            self._failure = self._failure or error
            self.check()


_trials: WeakValueDictionary[UUID, Trial] = WeakValueDictionary()


def trial_of(context_id: UUID | None) -> Trial:
    return _trials.setdefault(context_id, Trial()) if context_id else Trial()
