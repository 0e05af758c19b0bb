"""How many seats a replica fills, so that its engine never waits and the queue is seldom called."""

from batchmill.store import MAX_SEATS

# From so many sequences on, a further parcel adds little to how long an urgent row waits.
WIDE_ENGINE = 4 * MAX_SEATS


def commit_size_for(max_num_seqs: int) -> int:
    """The seats whose results are written together. A result keeps its seat until then."""
    return min(max_num_seqs // 4, MAX_SEATS)


def full_load_for(max_num_seqs: int) -> int:
    """Seats to fill so that one is waiting whenever a sequence ends."""
    return max_num_seqs + max_num_seqs // 16 + 1 + commit_size_for(max_num_seqs)


def capacity_for(max_num_seqs: int) -> int:
    """Whole parcels must fit while the engine is still busy. Two cost the router as much as one."""
    return full_load_for(max_num_seqs) + MAX_SEATS * (2 if max_num_seqs >= WIDE_ENGINE else 1)
