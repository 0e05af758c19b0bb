import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from batchmill import InvalidInput
from tests.support.files import parquet, prompts, reader, save, taken

CUT = "cut \ud83d"


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"custom_id": "a", "messages": [{"role": "user", "content": CUT}]}, {"prompt": None}),
        ({"custom_id": "a", "body": {"prompt": CUT}}, {"prompt": None}),
        ({"id": "a", "text": CUT}, {"id_column": "id"}),
    ],
)
def test_text_cut_inside_an_emoji_costs_its_row_and_keeps_its_id(row, options, in_file):
    source = save("in.jsonl", json.dumps(row)) if in_file else [row]
    ((read, entry),) = taken(source, **options)
    assert read.custom_id == "a"
    assert r"lone surrogate \ud83d" in str(entry.refusal)
    assert entry.refusal.code != "invalid_json_line"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.json", '{"text":{"0":"first","1":"second"}}'),
        ("in.jsonl", '{"text":{"0":"first","1":"second"}}\n\n'),
        ("in.json", '{\n"id": [1, 2],\n"text": ["a", "b"]\n}'),
    ],
)
def test_an_object_of_whole_columns_is_not_one_row(name, text):
    with pytest.raises(InvalidInput, match='orient="records"'):
        prompts(save(name, text))


def test_one_record_may_hold_a_list():
    assert prompts(save("in.json", '[{"text": ["a"]}]')) == ['["a"]']
    assert prompts(save("in.jsonl", '{"text": ["a"]}')) == ['["a"]']


def test_a_parquet_column_of_prompts_is_told_both_ways_to_run():
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"]}), "in.parquet")
    with pytest.raises(InvalidInput, match=r"prompt='\{\{ prompt \}\}'.*`body`"):
        prompts("in.parquet", None)
    assert prompts("in.parquet", "{{ prompt }}") == ["a"]
    pyarrow.parquet.write_table(pyarrow.table({"body": [{"prompt": "a"}]}), "in.parquet")
    assert [entry.url for _, entry in taken("in.parquet", None)] == ["/v1/completions"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in.json", "in.csv", "in.parquet"])
def test_memory_does_not_grow_with_the_input(name):
    texts = [f"{n} {'x' * 4000}" for n in range(4000)]
    content = {
        "in.json": lambda: json.dumps([{"text": text} for text in texts]),
        "in.csv": lambda: "\n".join(["text", *texts]),
        "in.parquet": lambda: parquet(pyarrow.table({"text": texts})),
    }
    items = reader("{{ text }}").items(save(name, content[name]()))
    next(items)
    tracemalloc.start()
    arrow = max(pyarrow.total_allocated_bytes() for _ in items)
    python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert python + arrow < 4000 * 4000 * 0.75


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "in.parquet"])
def test_a_reader_holds_few_large_rows_at_a_time(name):
    texts = [f"{n} {'x' * 1_000_000}" for n in range(100)]
    if name == "in.parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), name, write_batch_size=1)
    elif name == "in.csv":
        save(name, "\n".join(["text", *texts]))
    else:  # rows wait until the column has been seen
        save(name, "\n".join(map(json.dumps, [*({"a": text} for text in texts), {"text": "a"}])))
    tracemalloc.start()
    arrow = [pyarrow.total_allocated_bytes() for _ in reader("{{ text }}").items(name)]
    python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(arrow) >= 100
    assert python + max(arrow) < 100 * 1_000_000 / 2


def test_a_column_that_no_large_record_has_is_still_a_mistake():
    with pytest.raises(InvalidInput, match=r"no column `text`; the columns are 'a'$"):
        prompts([{"a": "x" * 3_000_000}] * 3)
