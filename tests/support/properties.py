"""Property tests draw the same examples on every run, and keep no database."""

import os

from hypothesis import HealthCheck, settings

MORE = int(os.environ.get("BATCHMILL_TEST_EXAMPLES", "1"))  # times as many, for a longer search


def seeded(examples):
    return settings(
        max_examples=examples * MORE,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
