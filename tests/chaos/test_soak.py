import pytest

from tests.chaos import soak


@pytest.mark.ray
def test_a_plain_owner_keeps_its_share_beside_an_unruly_one(tmp_path):
    report = soak.soak(tmp_path, seconds=30, seed=1)
    assert report["plain_share_of_rows"] >= 0.45, report
    assert report["direct_answers"] > 0  # and one that failed or was wrong has raised
    start, peak, end = (report["megabytes"][when] for when in ("start", "peak", "end"))
    assert all(0 < peak[name] < 3 * start[name] for name in ("api", "proxy")), report
    assert end["api"] <= 1.25 * start["api"] and end["proxy"] <= 1.4 * start["proxy"], report
    met = {name: set(outcomes) for name, outcomes in report["met"].items()}
    assert met["a_pause"] == {"WrongState"} and met["downloads"] == {"429"}
    assert all(met[name] <= {"400", "429"} for name in ("columns", "an_upload")), met
    assert not any(outcome.startswith("5") for each in met.values() for outcome in each), met
