"""Kills commands part of the way through migrating a sample of format 1, and then finishes it.

python -m tests.chaos.migration SEED
"""

import random
import sys

import redis

from tests.chaos.dying import kill_after
from tests.compatibility.expected import SAMPLES, departures
from tests.compatibility.stored_data import finish, opened

KILLS = 4
MOST_CALLS = 20  # that each gets; the sample needs more than they have between them


def run(seed):
    chance, sample = random.Random(seed), SAMPLES / "71d24f1"
    with opened(sample) as url, redis.Redis.from_url(url) as raw:
        for _ in range(KILLS):
            kill_after("migrate", chance.randint(1, MOST_CALLS), "list", "--redis", url)
            assert raw.get("batchmill:format") == b"1.5"
        found = departures(sample, finish(url))
        assert found == [], found


if __name__ == "__main__":
    run(int(sys.argv[1]))
