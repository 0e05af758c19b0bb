"""Data stored by a release opens, whole, in every later one."""

import pytest

from tests.compatibility.expected import SAMPLES, departures
from tests.compatibility.stored_data import finish, opened


@pytest.mark.parametrize("sample", sorted(SAMPLES.iterdir()), ids=lambda path: path.name)
def test_half_done_work_ends_as_it_did_in_the_release_that_stored_it(sample):
    with opened(sample) as url:
        found = finish(url)
    assert departures(sample, found) == []
    assert not all(batch["status"]["pending"] == 0 for batch in found["before"].values())
    assert all(batch["status"]["pending"] == 0 for batch in found["after"].values())
