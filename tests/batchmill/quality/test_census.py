import random

import pytest

from batchmill.inputs import Reader
from batchmill.protocol import ReadOptions, parse_row
from batchmill.quality.census import Census
from batchmill.quality.ranges import total_of
from tests.support.queue import ROOT, passage, row

CASES = sorted((ROOT / "tests/support/input_cases").glob("*.jsonl"))
INPUTS = [
    *((str(file), {}) for file in CASES),
    ([{"text": "a mill"}], {"embed": "{{ text }}"}),
    ([{"text": "a mill"}], {"prompt": "Cut {{ text }}", "shorten": "text"}),
    ([{"url": "/v1/rerank", "body": {"query": "q", "documents": ["a", "b"]}}], {}),
]


@pytest.mark.parametrize(("source", "options"), INPUTS)
def test_a_sample_has_the_very_requests_of_the_full_run(source, options):
    items = list(Reader(ReadOptions(**options)).items(source))
    whole = {(p.body, p.kind) for item in items if not (p := parse_row(item, {})).refusal}
    census = Census(items, {})
    lines = census.lines(census.draw(1000, random.Random(0)))
    assert {(p.body, p.kind) for p in (parse_row(line, {}) for line in lines)} == whole


def test_a_prefix_is_counted_once_however_the_rows_are_shuffled():
    rows = [row(passage(f"text {n % 10}", 20) + str(n)) for n in range(100)]
    _, size, *_, unshared = Census(rows, {}).sums(once=False, cap=0)
    assert 0.1 < unshared / size < 0.2


def test_every_row_is_as_likely_and_none_is_drawn_twice():
    census, chance = Census([row(str(n % 5)) for n in range(21)], {}), random.Random(0)
    assert sorted(each.place for _ in range(4) for each in census.draw(6, chance)) == [*range(21)]


@pytest.mark.parametrize("noise", [0.1, 2])
def test_a_range_has_the_total_about_nineteen_times_in_twenty(noise):
    draw = random.Random(0)
    sizes = sorted(draw.lognormvariate(0, 0.5) for _ in range(2000))
    values = [size * (1 + noise * draw.random()) for size in sizes]
    inside = 0
    for _ in range(200):
        places = [2 * pair + n for pair in draw.sample(range(1000), 50) for n in (0, 1)]
        known = [([sizes[at] for at in places], sum(sizes))]
        found = total_of([values[at] for at in places], [at // 2 for at in places], 2000, known)
        inside += found.low <= sum(values) <= found.high
    assert 180 <= inside <= 198
