import pytest

from batchmill.store import leases
from batchmill_workers.replica import committer
from batchmill_workers.replica.stock import capacity_for, commit_size_for, full_load_for
from tests.support.queue import numbered, row


@pytest.fixture(autouse=True)
def no_timer(monkeypatch):
    """So a result that waited for the timer would hang its test."""
    monkeypatch.setattr(committer, "GATHER_SECONDS", 3600)


@pytest.mark.parametrize("seats", [1, 3, 16, 64, 255, 256, 1024])
def test_unwritten_results_leave_an_engine_a_row_for_each_seat_and_more(seats):
    assert full_load_for(seats) - commit_size_for(seats) > seats
    assert capacity_for(seats) - full_load_for(seats) == (128 if seats >= 256 else 64)


def test_a_wide_engine_commits_about_a_parcel_at_a_time(rig, client, monkeypatch):
    sizes, commit = [], leases.commit

    async def counted(connection, model, results, full_load):
        sizes.append(len(results))
        return await commit(connection, model, results, full_load)

    monkeypatch.setattr(leases, "commit", counted)
    rig.add_replica(max_num_seqs=256, seconds=0.05)
    assert client.submit(numbered(4096)).wait().succeeded == sum(sizes) == 4096
    assert len(sizes) < 4096 / 16


def test_a_large_parcel_that_ends_a_batch_is_written_at_once(rig, client):
    rig.add_replica(max_num_seqs=256)
    assert client.submit([row("same", temperature=0)] * 60).wait().succeeded == 60
