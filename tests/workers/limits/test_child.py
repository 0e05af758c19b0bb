import ctypes
import operator
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from batchmill.protocol import ServiceError
from batchmill_workers.limits import Budget, Child, OverBudget, quickly
from batchmill_workers.limits.child import MAX_CHILD_BYTES, ChildRaised


@pytest.fixture(scope="module")
def child():
    started = Child(operator.getitem, lambda: ([operator.call], 0))
    yield started
    started.close()


@pytest.mark.parametrize(
    ("seconds", "call", "how"),
    [
        (0.1, (re.match, "^(a+)+$", "a" * 99 + "!"), "takes too long"),
        (60, (bytearray, 2 * MAX_CHILD_BYTES), "needs more than 1 GiB of memory"),
        (60, (os.abort,), "crashes"),
        (60, (ctypes.string_at, 0), "crashes"),
    ],
)
def test_a_call_that_loops_fills_the_memory_or_crashes_costs_only_itself(child, seconds, call, how):
    with pytest.raises(OverBudget, match=how):
        child.call(Budget(seconds), *call)
    assert child.call(Budget(60), max, 1, 2) == 2


def test_an_exception_comes_back_with_only_the_start_of_its_text(child):
    with pytest.raises(ChildRaised, match=r"^ValueError: could not convert .{,100}…$"):
        child.call(Budget(60), float, "x" * 5000)


def test_a_child_that_was_killed_is_replaced(child):
    first = child.call(Budget(60), os.getpid)
    psutil.Process(first).kill()
    assert child.call(Budget(60), os.getpid) not in (first, os.getpid())


def test_a_child_that_is_frozen_is_replaced(child, monkeypatch):
    first = child.call(Budget(60), os.getpid)
    psutil.Process(first).suspend()
    monkeypatch.setattr("batchmill_workers.limits.child._LOOK_SECONDS", 0.1)
    monkeypatch.setattr("batchmill_workers.limits.child._FROZEN_SECONDS", 1)
    assert child.call(Budget(60), os.getpid) != first


def test_a_child_that_cannot_start_blames_no_row():
    with pytest.raises(ServiceError, match="the process that checks schemas"):
        Child(operator.getitem).call(Budget(60))


def test_calls_in_a_hurry_go_on_in_the_process_that_a_slow_call_has_warmed(child):
    def pid():
        return child.call(Budget(60), os.getpid)

    cold, warm = quickly(pid), pid()
    assert quickly(pid) == warm != cold


def test_a_child_ends_when_its_parent_is_killed():
    script = """
import operator, os, signal
from batchmill_workers.limits import Budget, Child
child = Child(operator.getitem, lambda: ([operator.call], 0))
child.call(Budget(60), exec, "import os; os.open('held', os.O_WRONLY)")
os.kill(os.getpid(), signal.SIGKILL)
"""
    os.mkfifo("held")
    # The pipe ends once the fork has, and standard error once the child's main process has.
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as parent:
        with Path("held").open() as held:
            assert held.read() == ""
        assert parent.communicate()[1] == b""
    assert parent.returncode == -signal.SIGKILL
