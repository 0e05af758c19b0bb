import psutil

from batchmill_router.local.private_redis import private_redis
from batchmill_router.local.processes import is_alive


def test_nothing_of_it_is_left_the_moment_that_it_has_stopped(tmp_path):
    for _ in range(10):
        before = set(psutil.Process().children(recursive=True))
        with private_redis(tmp_path):
            started = set(psutil.Process().children(recursive=True)) - before
        assert len(started) >= 2
        assert [process for process in started if is_alive(process)] == []
