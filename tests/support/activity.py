"""Child processes that sleep or spin, and a count of the looks that are taken at them."""

import subprocess
from contextlib import contextmanager

import psutil

from batchmill_workers.limits import Stall

SPIN = "while :; do :; done"


@contextmanager
def running(script):
    with psutil.Popen(["sh", "-c", script], stdin=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def count_looks(monkeypatch):
    """A list that grows each time that a stall is extended."""
    looks, extend = [], Stall.extend

    def counted(stall, seconds):
        extend(stall, seconds)
        looks.append(seconds)

    monkeypatch.setattr(Stall, "extend", counted)
    return looks
