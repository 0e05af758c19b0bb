"""The parts of a folder have the schema and the values of a single table."""

import datetime
import struct
from decimal import Decimal
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from batchmill import outputs
from batchmill.processes import ProcessPool
from batchmill.protocol import Completion, Refusal, Row, RowOptions, Usage, Vectors, record_for
from tests.batchmill.outputs.folder.conftest import TOO_LONG, shard
from tests.support.files import reader
from tests.support.folders import cells_of, lines_of, parts_of
from tests.support.queue import write_rows

DAY = datetime.datetime(2024, 3, 14, 1, 2, 3)
LOOSE = ("cached_tokens", "shared_answer")  # a reused answer may differ in these
SHARDS = {
    "csv": ["text\n", "text,n\na,1\n", "Text,more\nb,x\n"],
    "json": [
        [{"text": "a", "n": None, "o": {}, "l": [], "big": 1, "any": {"k": 1}}],
        [{"text": "b", "n": 1, "o": {"x": 1}, "l": [1], "big": 2**60, "any": {"j": [2]}}],
        [{"text": "c", "n": 0.5, "o": {"y": "z"}, "l": ["s"], "big": 0.5, "any": 3, "line": 7}],
    ],
    "parquet": [
        {"text": ["a"], "n": pyarrow.array([1], "int8"), "at": [DAY], "d": [Decimal("1.5")]},
        {"text": ["b"], "n": [2**40], "raw": [b"\xff"], "d": [Decimal("10.25")], "at": [None]},
        {"text": ["c"], "n": ["many"], "s": [{"a": float("inf")}]},
    ],
    "unfit": [
        {"text": ["a"], "at": pyarrow.array([DAY.replace(year=9999)], pyarrow.timestamp("ms"))},
        {"text": ["b"], "at": pyarrow.array([DAY], pyarrow.timestamp("ns"))},
    ],
    "mixed": [{"text": ["a"], "at": [DAY], "n": [1]}, "text,n\nb,007\n", {"text": ["c"], "n": [2]}],
    "spelt": [
        [{"text": "a", "n": 1, "o": {"b": None, "a": [1]}}, {"text": "b", "n": 0.5}],
        [{"text": "c", "o": {"a": [0.5]}}],
        [{"text": "d", "o": {"a": ["x"]}}],
        [{"text": "e", "n": "x", "o": "x"}],
    ],
}
# Those for which earlier shards are read again.
BECOMING_TEXT = {("json", 2), ("unfit", 1), ("mixed", 1), ("spelt", 2), ("spelt", 3)}


def save(number, content):
    Path("in").mkdir(exist_ok=True)
    if isinstance(content, str):
        Path(f"in/{number}.csv").write_text(content)
    elif isinstance(content, list):
        write_rows(Path(f"in/{number}.jsonl"), content)
    else:
        pyarrow.parquet.write_table(pyarrow.table(content), f"in/{number}.parquet")


@pytest.mark.parametrize("kind", SHARDS)
def test_shards_that_come_day_by_day_give_what_one_table_would(run, served, kind):
    for number, content in enumerate(SHARDS[kind]):
        save(number, content)
        run(exits=3 if content == "text\n" else 0)
        assert len(run.read) == 1 or (kind, number) in BECOMING_TEXT
        lines_of()
    served.submit("in/*", prompt="{{ text }}").write("one.parquet")
    one, folder = (pyarrow.parquet.read_table(name) for name in ("one.parquet", "out"))
    assert folder.schema.equals(one.schema)
    assert folder.drop_columns(LOOSE).to_pylist() == one.drop_columns(LOOSE).to_pylist()


def test_a_stop_before_a_widened_part_is_made_again_leaves_it_to_the_next_run(run, monkeypatch):
    save(0, [{"text": "a", "n": 1}, {"text": "b", "n": 0.5}])
    run()
    save(1, [{"text": "c", "n": "x"}])
    with monkeypatch.context() as patch:
        patch.setattr(outputs.OutputFolder, "plan_again", lambda folder: False)
        run()
    run()
    assert (cells_of("n"), run.read) == (["1", "0.5", "x"], ["in/0.jsonl"])


def test_pandas_gets_its_own_types_back(run):
    Path("in").mkdir()
    for name in "ab":
        cells = {"n": pandas.array([1, None], "Int8"), "c": pandas.Categorical([name, name])}
        pandas.DataFrame({"text": name, **cells}).to_parquet(f"in/{name}.parquet")
        run()
    found = pandas.read_parquet("out")
    assert (found["n"].dtype, list(found["c"].cat.categories)) == ("Int8", ["a", "b"])


def test_a_shard_in_which_every_row_failed_has_the_answers_columns(run):
    shard("in/a.csv", TOO_LONG)
    run("in/*", "--choices", "yes,no", exits=3)
    first = parts_of()[0].read_bytes()
    shard("in/b.csv", "yes")
    run("in/*", "--choices", "yes,no", exits=3)
    assert (cells_of("answer"), parts_of()[0].read_bytes()) == ([None, "yes"], first)


def test_the_chosen_columns_stay_the_same_whatever_a_shard_has(run):
    asked = ("in/*", "--choices", "yes,no", "--columns", "id,answer")
    save(1, "id,text\n1,yes\n")
    run(*asked)
    save(0, "text,answer\nno,gold\n")
    run(*asked)
    assert lines_of() == [{"id": None, "answer": "no"}, {"id": "1", "answer": "yes"}]


def test_vectors_get_their_length_after_a_shard_in_which_none_was_made():
    shard("in/a.csv", "a")
    shard("in/b.csv", "b")
    asked, storage = RowOptions(embed="{{ text }}"), outputs.FolderStorage("out/")
    form, source = outputs.form_for(asked), reader(embed=asked.embed)
    shards = outputs.shards_of(["in/*"], source.files(["in/*"]), asked, storage)
    folder = outputs.OutputFolder(storage, shards, outputs.settings_of({}, asked, form), form)
    cutter = outputs.PartCutter(folder, source.read, asked)
    vector = Completion(b"{}", Usage(), vectors=Vectors([struct.pack("<2f", 1, 2)]))
    for item, outcome in zip([*cutter.rows()], (Refusal("no"), vector), strict=True):
        result = record_for(Row(0, item.line, "id", b"", file=item.file), outcome, 1)
        cutter.take([(outputs.part_lines(form, result), None)], ProcessPool(0))
    assert cells_of("embedding") == [None, [1, 2]]
    assert pyarrow.parquet.read_schema(parts_of()[0]).field("embedding").type.list_size == 2
