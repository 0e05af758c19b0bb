import json

from batchmill.protocol.requests.rows import parse_row
from tests.support.files import request_in, said

NAN = float("nan")


def test_nan_is_a_gap_but_not_inside_text():
    messages = [said("user", 'say \\"NaN" or Infinity')]
    row = {"custom_id": NAN, "messages": messages, "seed": NAN, "metadata": [NAN, -float("inf")]}
    for given in (row, json.dumps(row)):
        parsed = parse_row(given, {})
        assert (parsed.custom_id, parsed.metadata) == (None, b'[null, "-inf"]')
    assert request_in(row) == {"messages": messages, "seed": None}
