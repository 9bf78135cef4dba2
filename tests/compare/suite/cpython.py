"""Usage: cpython.py PROCESSES NAME...

Runs the named modules or classes of CPython's tests, and prints the outcome of each test. Many of
them mostly sleep, so their classes are dealt out to several processes.
"""

import itertools
import os
import sys
import tempfile
import time
import unittest
from pathlib import Path

from test import support

LEFT_OUT = set(os.environ["LEFT_OUT"].split())


def name(test):
    return test.id().removeprefix("test.")


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


class Result(unittest.TestResult):
    """Notes in the details which tests are slow."""

    def startTest(self, test):
        super().startTest(test)
        self.began = time.monotonic()

    def stopTest(self, test):
        super().stopTest(test)
        if (took := time.monotonic() - self.began) > 0.5:
            print(f"{name(test)} took {took:.1f} s", file=sys.stderr)


def run(tests):
    """Gives a line for each test."""
    result = Result()
    unittest.TestSuite(test for test in tests if name(test) not in LEFT_OUT).run(result)
    outcomes = {name(test): "left out" if name(test) in LEFT_OUT else "ok" for test in tests}
    for test, reason in result.skipped:
        # A reason can quote the name of a temporary file, which has the pid in it.
        outcomes[name(test)] = "skipped: " + reason.replace(f"_{os.getpid()}_", "_PID_")
    for test, trace in result.failures + result.errors:
        # A subtest's failure is its test's.
        outcomes[name(getattr(test, "test_case", test))] = "failed"
        print(test.id(), trace, sep="\n", file=sys.stderr)
    return "".join(f"{test}\t{outcome}\n" for test, outcome in outcomes.items())


def share(names, number, processes):
    """The tests of one process, which imports them itself since some note their pid then."""
    loader = unittest.TestLoader()
    tests = flatten(loader.loadTestsFromNames(f"test.{name}" for name in names))
    classes = [list(group) for _, group in itertools.groupby(tests, type)]
    assert not loader.errors, loader.errors
    return list(itertools.chain(*classes[number::processes]))


def main(processes, *names):
    # No test may use the network, or much time or memory.
    support.use_resources = []
    support.verbose = 0
    # These two only end a test that hangs.
    support.LOOPBACK_TIMEOUT = support.SHORT_TIMEOUT = 120

    folders = [Path(tempfile.mkdtemp()) for _ in range(int(processes))]
    for number, folder in enumerate(folders):
        if os.fork() == 0:
            details = os.open("/tmp/details", os.O_WRONLY | os.O_APPEND)
            os.dup2(details, 1)
            os.dup2(details, 2)
            os.chdir(folder)
            folder.with_suffix(".outcomes").write_text(run(share(names, number, len(folders))))
            os._exit(0)
    statuses = [os.wait()[1] for _ in folders]
    assert not any(statuses), f"the processes ended with {statuses}"
    lines = "".join(folder.with_suffix(".outcomes").read_text() for folder in folders)
    print(*sorted(lines.splitlines()), sep="\n")


main(*sys.argv[1:])
