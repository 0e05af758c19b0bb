import json
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest

from batchmill import InvalidInput
from batchmill.protocol.requests.limits import MAX_OBJECTS
from tests.support.files import columns, parquet, prompts, save, taken
from tests.support.queue import row


def test_parquets_values_become_json():
    table = {
        "text": [b"bytes", b"\xff\x00"],
        "at": [datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC), None],
        "price": [Decimal("1.10"), Decimal("0.00")],
        "score": pyarrow.array([0.1, float("nan")], "float32"),
        "scores": [[1.5, float("inf")], []],
        "pairs": pyarrow.array([[(1, "a")], None], pyarrow.map_("int8", "string")),
        "big": [2**63 - 1, None],
    }
    first, second = columns(save("in.parquet", parquet(pyarrow.table(table))))
    assert list(first.values()) == [
        "bytes", "2026-01-02T03:04:05+00:00", "1.10", 0.1, [1.5, "inf"], {"1": "a"}, 2**63 - 1
    ]  # fmt: skip
    assert list(second.values()) == ["/wA=", None, "0.00", None, [], None, None]


def test_parquet_with_no_prompt_holds_requests():
    rows = [row("a", max_tokens=4, custom_id="x"), row("b")]
    save("in.parquet", parquet(pyarrow.Table.from_pylist(rows)))
    assert [(r.custom_id, json.loads(r.body)) for r, _ in taken("in.parquet", None)] == [
        ("x", row("a", max_tokens=4)),
        ("line-2", row("b")),
    ]


@pytest.mark.parametrize("written", [lambda value: value, json.dumps], ids=["structs", "text"])
def test_parquet_can_hold_conversations(written):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello."}]
    save("in.parquet", parquet(pyarrow.table({"id": ["a"], "conversations": [written(turns)]})))
    assert prompts("in.parquet", None) == ["Hi"]
    assert columns("in.parquet", None) == [{"reference": "Hello."}]


def test_a_column_of_plain_text_is_no_request_whatever_its_name():
    with pytest.raises(InvalidInput, match="a table needs a prompt"):
        prompts(save("in.parquet", parquet(pyarrow.table({"contents": ["a"]}))), None)


def test_a_row_past_a_limit_costs_only_itself_and_keeps_its_id():
    half = [[]] * (MAX_OBJECTS * 2 // 3)
    table = {"id": list("abcd"), "text": list("abcd"), "more": [half, half, half * 2, [[1]]]}
    rows = taken(save("in.parquet", parquet(pyarrow.table(table))), id_column="id")
    assert [(row.custom_id, entry.refusal and entry.refusal.status) for row, entry in rows] == [
        ("a", None), ("b", None), ("c", 413), ("d", None)
    ]  # fmt: skip


def test_every_row_group_and_kind_of_list_is_read():
    table = {
        "text": pyarrow.array(map(str, range(50))).dictionary_encode(),
        "large": pyarrow.array([["a"]] * 50, pyarrow.large_list(pyarrow.large_string())),
        "fixed": pyarrow.array([[1, 2]] * 50, pyarrow.list_(pyarrow.int8(), 2)),
    }
    pyarrow.parquet.write_table(pyarrow.table(table), "in.parquet", row_group_size=20)
    assert columns("in.parquet") == [
        {"text": str(n), "large": ["a"], "fixed": [1, 2]} for n in range(50)
    ]
