"""A process pool that does not wait for a large batch."""

from batchmill.processes import pool as process_pool
from batchmill.processes.pool import ProcessPool
from tests.support.queue import until


def use_children(monkeypatch):
    """Every call after a pool's first finds a child ready. Returns the answers that they gave."""
    monkeypatch.setenv(process_pool.SIZE_VARIABLE, "2")
    monkeypatch.setattr(process_pool, "START_SECONDS", 0)
    submit, receive, answers = ProcessPool.submit, process_pool.Connection.recv_bytes, []

    def when_ready(pool, *call):
        until(lambda: pool.ahead or not pool._threads)
        return submit(pool, *call)

    def noted(link):
        if (answer := receive(link)) != b"ready":
            answers.append(answer)
        return answer

    monkeypatch.setattr(ProcessPool, "submit", when_ready)
    monkeypatch.setattr(process_pool.Connection, "recv_bytes", noted)
    return answers
