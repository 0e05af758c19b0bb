"""A program written against a release keeps working in every later one."""

from pathlib import Path

import pytest

from tests.compatibility.surface import facts, signature

RELEASES = sorted(Path(__file__).with_name("releases").glob("*.txt"))
# Each of these has its upgrade step in the changelog. The keys remain, and inherit from `default`.
CHANGED = (
    "config: config.owners.*.weight = 1",
    "config: config.owners.*.max_priority = None",
    "config: config.owners.*.max_pending_rows = None",
    "config: config.owners.*.max_stored_bytes = None",
    "config: config.owners.*.tokens_per_day = None",
)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_name_flag_route_and_key_is_still_there(release):
    now = set(facts())
    # Whatever needs nothing now takes all that it once needed.
    lenient = tuple(fact.removesuffix("[]") for fact in now if fact.endswith(" needs []"))
    now |= {fact.removesuffix(" = None") for fact in now}  # a field that was ignored, and is read
    gone = set(release.read_text().splitlines()) - now
    assert sorted(fact for fact in gone if not fact.startswith(lenient + CHANGED)) == []


@pytest.mark.parametrize(
    ("later", "keeps_working"),
    [
        (lambda rows, wait=True, *, limit=None: None, True),
        (lambda lines, wait=True: None, False),
        (lambda rows, wait=False: None, False),
        (lambda rows, limit=None, wait=True: None, False),
        (lambda rows, wait=True, *, limit: None, False),
    ],
)
def test_only_a_new_optional_argument_leaves_a_signature_whole(later, keeps_working):
    released = set(signature("f", lambda rows, wait=True: None))
    assert (released <= set(signature("f", later))) == keeps_working
