import os
import time

import pytest

from batchmill_workers.limits.stalls import Effort, Stall, stalled_share
from tests.support.activity import SPIN, running
from tests.support.queue import until


@pytest.mark.parametrize(
    ("effort", "share"),
    [
        (Effort(), 1),
        (Effort(cpus=0.03, bytes_per_second=5000), 1),  # timers and logs
        (Effort(cpus=0.002, waiting=0.9), 0.1),  # the same, on a busy machine
        (Effort(cpus=1), 0.25),
        (Effort(cpus=8), 0.25),  # each worker spins in a collective
        (Effort(cpus=0.2, waiting=0.8), 0.05),
        (Effort(cpus=0.02, bytes_per_second=50e6), 0.25),  # it is being paged in
        (Effort(waiting=1), 0.01),
    ],
)
def test_sleep_counts_in_full_work_for_a_quarter_and_waiting_for_a_cpu_hardly(effort, share):
    assert stalled_share(effort) == pytest.approx(share)


def counted(looks):
    stall = Stall()
    for _ in range(1 + looks):
        stall.extend(1)
        time.sleep(0.1)
    return stall.seconds / looks


def test_a_child_that_sleeps_is_stalled():
    with running("read _"):
        until(lambda: counted(1) > 0.5)


def test_a_child_that_spins_is_working():
    with running(SPIN):
        assert 0 < counted(10) < 0.5


def test_a_child_that_gets_no_cpu_is_waiting():
    with running(SPIN) as starved, running(SPIN) as hog:
        os.sched_setscheduler(starved.pid, os.SCHED_IDLE, os.sched_param(0))
        for process in (starved, hog):
            process.cpu_affinity([min(os.sched_getaffinity(0))])
        until(lambda: counted(1) == 0.01)
