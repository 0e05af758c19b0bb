import operator
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from batchmill import InvalidInput
from batchmill.processes import pool as process_pool
from batchmill.processes.pool import SIZE_VARIABLE, ProcessPool, pool_size
from tests.support.pool import use_children
from tests.support.queue import until

SCRIPT = """
import os, time
from batchmill.processes import pool as process_pool
print("started", flush=True)
process_pool.START_SECONDS = 0
pool = process_pool.ProcessPool(1)
while (child := pool.submit(os.getpid).result()) == os.getpid():
    time.sleep(0.01)
print(child, flush=True)
input()
"""


@pytest.fixture
def pool(monkeypatch):
    use_children(monkeypatch)
    with ProcessPool() as started:
        started.submit(int)
        yield started


class Mine:
    pass


def runner_of(pool, argument):
    """The process that runs a call with this argument."""
    calls = [os.getpid, *([argument] if argument else [])]
    return pool.submit(next, map(operator.call, calls)).result()


def test_little_work_starts_no_process():
    with ProcessPool(2) as pool:
        assert list(pool.map(abs, [-1, 2])) == [1, 2]
        assert not pool._threads


def test_answers_come_in_order_and_closing_ends_the_children(pool):
    assert list(pool.map(str, range(50))) == list(map(str, range(50)))
    child = runner_of(pool, None)
    assert child != os.getpid()
    pool.close()
    assert not psutil.pid_exists(child)


@pytest.mark.parametrize("argument", [Mine(), lambda: 0, b"x" * (5 << 20)], ids=type)
def test_a_call_that_is_large_or_holds_the_users_objects_runs_here(pool, argument):
    assert runner_of(pool, argument) == os.getpid()


def test_a_childs_exception_or_death_changes_no_outcome(pool):
    os.kill(runner_of(pool, None), signal.SIGKILL)
    with pytest.raises(ValueError, match="invalid literal"):
        pool.submit(int, "x").result()
    assert list(pool.map(int, "123456")) == [1, 2, 3, 4, 5, 6]


def test_children_that_cannot_start_leave_the_work_here(monkeypatch):
    monkeypatch.setattr(process_pool, "START_SECONDS", 0)
    monkeypatch.setattr(sys, "executable", "/no/python")
    with ProcessPool(2) as pool:
        assert list(pool.map(int, "123")) == [1, 2, 3]


def test_a_script_with_no_guard_runs_once_and_its_children_die_with_it():
    Path("script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "script.py"], **pipes) as script:
        assert script.stdout.readline() == "started\n"
        child = psutil.Process(int(script.stdout.readline()))
        script.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_ended)


@pytest.mark.parametrize(
    ("cores", "quota", "size"),
    [(1, "max 1", 0), (4, "max 1", 4), (64, "", 8), (64, "250 100", 3), (64, "50 100", 0)],
)
def test_there_is_a_child_for_each_core_that_may_be_used(monkeypatch, cores, quota, size):
    Path("cpu.max").write_text(quota)
    monkeypatch.delenv(SIZE_VARIABLE, raising=False)
    monkeypatch.setattr(process_pool, "CPU_QUOTA", Path("cpu.max"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
    assert pool_size() == size


def test_the_variable_sets_the_size_unless_the_executable_is_not_python(monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, "many")
    with pytest.raises(InvalidInput, match="BATCHMILL_PROCESSES must be a whole number"):
        pool_size()
    monkeypatch.setenv(SIZE_VARIABLE, "12")
    assert pool_size() == 12
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    assert pool_size() == 0
