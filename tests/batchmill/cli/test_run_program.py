"""`run --program`. The engine is simulated, and repeats what it is told."""

import json
import sys
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path
from textwrap import dedent

import pyarrow
import pyarrow.parquet
import pytest

from batchmill import InvalidInput
from batchmill.cli import run_program
from batchmill.outputs.folder import OutputFolder
from batchmill_router.local import service
from tests.support.files import read_csv, save
from tests.support.frames import SOURCE
from tests.support.http import running_api
from tests.support.queue import MODEL, RigService, json_lines

REPEAT = 'return {"said": (await llm.chat(row["text"])).content}'
DRAW = "import random\ndef draw(): return random.random()"


def program(body, head=""):
    lines = "".join(f"    {line}\n" for line in dedent(body).strip().splitlines())
    Path("solve.py").write_text(f"{dedent(head)}\nasync def solve(row, llm):\n{lines}")


def written(path="out.jsonl"):
    return json_lines(Path(path).read_text())


def parts(*columns):
    tables = [*map(pyarrow.parquet.read_table, sorted(Path("out").glob("*.parquet")))]
    return pyarrow.concat_tables(tables).select(columns).to_pydict()


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(run_program, "STEP_SECONDS", 0.02)
    yield
    sys.modules.pop("solve", None)


@pytest.fixture
def run(cli, url):
    """On a service."""

    def run(*words, code=0):
        done = cli("run", "--program", "solve.py", "--url", url, *words)
        assert done.exit_code == code, done.output
        return done

    return run


@pytest.fixture
def local(cli, monkeypatch):
    class Counting(RigService):
        def __enter__(self):
            local.controls.append([model.controls for model in self.config.models.values()])
            return super().__enter__()

        def __exit__(self, *exception):
            super().__exit__(*exception)
            local.computed += sum(engine.sequences for engine in self.rig.engines.values())

    def local(*words, code=0, models=("--model", MODEL)):
        done = cli("run", "--program", "solve.py:solve", *models, *words)
        assert done.exit_code == code, done.output
        return done

    local.controls, local.computed = [], 0
    monkeypatch.setattr(service, "LocalRay", partial(Counting, []))
    return local


def test_json_lines_are_flat_records_and_the_summary_counts_rows_and_calls(run, served):
    save("in.jsonl", '{"text": "a", "price": 1.10}\n\n{broken\n{"text": "b", "price": 2.5}\n')
    program(f"""
        assert type(row["price"]) is float
        print("not among the data")
        await llm.chat("first")
        {REPEAT}""")
    printed = run("in.jsonl", "-o", "out.jsonl", "--json", code=3).stdout
    assert "not among the data" not in printed
    status = json.loads(printed.splitlines()[-1])
    assert status["program"] == {"rows": 3, "begun": 3, "succeeded": 2, "failed": 1}
    assert status["total"] == 4
    start = '{"line":1,"custom_id":"line-1","text":"a","price":1.10,"said":"a","flags":"","error":'
    assert Path("out.jsonl").read_text().startswith(start)
    found = [(line["line"], line["said"], line["error_code"]) for line in written()]
    assert found == [(1, "a", None), (3, None, "invalid_json_line"), (4, "b", None)]


def test_a_program_writes_a_file_for_fine_tuning_over_http(cli, url, served, monkeypatch):
    save("in.csv", "id;text\n7;a\n8;drop\n9;c\n10;d\n")
    program("""
        reply = await llm.chat(row["text"])
        return None if reply.content == "drop" else {"messages": reply.history}""")
    options = ("--columns", "custom_id,messages", "--id-column", "id", "--limit", 3)
    monkeypatch.setenv("BATCHMILL_API_KEY", "secret")
    with running_api(url, "default:secret") as address:
        given = ("in.csv", "--program", "solve.py", "-o", "out.jsonl", "--url", address)
        assert cli("run", *given, *options).exit_code == 0
    turns = [[{"role": role, "content": text} for role in ("user", "assistant")] for text in "ac"]
    assert [line["messages"] for line in written()] == turns
    assert [[*line.values()][:-1] for line in written()] == [["7"], ["9"]]


def test_parquet_gives_the_program_its_types_and_keeps_them(run):
    given = SOURCE.append_column("raw", pyarrow.array([b"\xff", b"a", None, b""]))
    pyarrow.parquet.write_table(given, "in.parquet")
    program('return [{**row, "seen": repr(row), "sum": Decimal(1)}] * 2', "from decimal import *")
    run("in.parquet", "-o", "out.parquet")
    found = pyarrow.parquet.read_table("out.parquet")
    expected = pyarrow.parquet.read_table("in.parquet")
    assert found.select(given.column_names).equals(expected.take([0, 0, 1, 1, 2, 2, 3, 3]))
    assert found["seen"].to_pylist()[::2] == [*map(repr, expected.to_pylist())]
    assert found["sum"][0].as_py() == Decimal(1)


def test_a_key_that_clashes_loses_neither_column_of_a_csv(run):
    save("in.csv", "text,error\na,mine\n")
    program(
        'return {"text": "=b", "raw": b"x", "on": [date(2024, 1, 2)]}', "from datetime import *"
    )
    run("in.csv", "-o", "out.csv")
    (line,) = read_csv(Path("out.csv"))
    wanted = {"input_text": "a", "input_error": "mine", "answer_text": "'=b", "error": ""}
    assert line.items() >= (wanted | {"raw": "x", "on": '["2024-01-02"]'}).items()


def test_a_document_with_no_text_still_has_its_path(run):
    Path("docs").mkdir()
    save("docs/a.md", "# Mill")
    Path("docs/b.pdf").write_bytes(b"%PDF-1.7")
    Path("docs/c.pdf").write_bytes(b"%PDF-1.7")
    program('return {"size": 0 if "b.pdf" in row["path"] else len(row["text"])}')
    done = run("docs", "--documents", "-o", "out.jsonl", code=3)
    assert [line["size"] for line in written()] == [6, 0, None]
    assert "it has no `text`: the file is a PDF" in written()[2]["error"]
    assert "KeyError" in done.output


def test_set_gives_defaults_and_a_call_that_the_program_makes_good_fails_nothing(run, served):
    save("in.csv", "text\nmill race\n")
    program(
        f"""
        with suppress(RowFailed):
            await llm.chat("raise")
        {REPEAT}""",
        "from contextlib import suppress\nfrom batchmill import RowFailed",
    )
    run("in.csv", "-o", "out.jsonl", "--set", "max_tokens=1")
    assert [(line["said"], line["flags"]) for line in written()] == [("mill", "truncated")]
    run("in.csv", "-o", "out.jsonl", "--set", "max_tokens=1", "--fail-on", "truncated", code=3)


def test_a_misspelt_column_is_an_error_unless_every_row_has_failed(run):
    save("in.csv", "text\na\n")
    program('return {"said": 1}')
    for output in ("out.jsonl", "out/"):
        with pytest.raises(InvalidInput, match=r"no column `sad`.*'said'"):
            run("in.csv", "-o", output, "--columns", "sad")
    program("1 / 0")
    run("in.csv", "-o", "out.jsonl", "--columns", "said", code=3)
    assert written() == [{"said": None}]


@pytest.mark.parametrize(
    "option",
    [("--prompt", "x"), ("--schema", "s.json"), ("--retry", "failed"), ("--strict",), ("--raw",)],
    ids=lambda option: option[0],
)
def test_an_option_of_prompts_is_refused_by_name(cli, option):
    done = cli("run", "in.csv", "-o", "o.csv", "--program", "solve.py", "--model", MODEL, *option)
    assert done.exit_code == 2 and f"{option[0]} cannot go with a program" in done.output


def test_a_bad_file_starts_nothing(local):
    program(REPEAT)
    Path("in.csv").write_bytes(b"text\n" + b"a\n" * 3000 + b"\xff\n")
    with pytest.raises(InvalidInput, match="line 3002"):
        local("in.csv", "-o", "out.csv")
    save("in.jsonl", '{"text": "a"}')
    with pytest.raises(InvalidInput, match="no column `id`"):
        local("in.jsonl", "-o", "out.csv", "--id-column", "id")
    with pytest.raises(InvalidInput, match="it is the input"):
        local("in.jsonl", "-o", "solve.py")
    assert not Path("out.csv.batchmill").exists()


@pytest.mark.slow
def test_only_an_edited_step_runs_and_no_model_starts_for_known_calls(local):
    save("in.csv", "text\na\nb\n")
    steps = """
        first = await llm.chat(row["text"])
        second = await llm.chat(f"{first.content} then")
        return {"said": (await llm.chat(f"{second.content} LAST")).content}"""
    for last, computed, starts in (("one", 6, 1), ("two", 8, 2), ("one", 8, 2)):
        program(steps.replace("LAST", last))
        local("in.csv", "-o", "out.jsonl")
        assert [line["said"] for line in written()] == [f"a then {last}", f"b then {last}"]
        assert (local.computed, len(local.controls)) == (computed, starts)


@pytest.mark.slow
def test_an_interrupted_run_resumes(local):
    save("in.csv", "text\na\n")
    program(
        f"""
        await llm.chat("first")
        await llm.step(note)
        if not Path("again").exists():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        {REPEAT}""",
        """
        import asyncio, signal, threading
        from pathlib import Path
        def note():
            Path("noted").touch(exist_ok=False)""",
    )
    local("in.csv", "-o", "out.jsonl", code=130)
    assert not Path("out.jsonl").exists()
    Path("again").touch()
    local("in.csv", "-o", "out.jsonl")
    assert ([line["said"] for line in written()], local.computed) == (["a"], 2)


@pytest.mark.slow
def test_a_program_uses_several_models_of_a_config_and_any_control(local):
    save("in.csv", "text\nmill race\njugde\n")
    judge = f"{{source: {MODEL}, defaults: {{max_tokens: 1}}}}"
    save("two.yaml", f"models: {{judge: {judge}, writer: {{source: {MODEL}}}}}")
    program("""
        draft = await llm.chat(row["text"], model="jugde" if row["text"] == "jugde" else None)
        grade = await llm.chat(draft.content, model="judge", no_repeat_ngram_size=2)
        return {"draft": draft.content, "grade": grade.content}""")
    for _ in range(2):
        local(
            "in.csv",
            "-o",
            "out.jsonl",
            code=3,
            models=("--config", "two.yaml", "--model", "writer"),
        )
        first, second = written()
        assert (first["draft"], first["grade"]) == ("mill race", "mill")
        assert "no model 'jugde'; it knows 'judge', 'writer'" in second["error"]
        assert local.controls == [[[], []], [["no_repeat_ngram_size"]] * 2]


def test_an_edited_program_gives_a_folder_new_parts_from_the_cache(run, rig):
    engine = rig.engines[rig.add_replica()]
    save("a.csv", "text\na\nb\n")
    save("b.csv", "text\nc\n")
    save("c.csv", "text\n")
    program(REPEAT)
    run("*.csv", "-o", "out/")
    assert parts("file", "said") == {"file": ["a.csv", "a.csv", "b.csv"], "said": [*"abc"]}
    program(REPEAT.replace("said", "told"))
    run("*.csv", "-o", "out/")
    assert (parts("told"), engine.sequences) == ({"told": [*"abc"]}, 3)
    assert all("said" not in pyarrow.parquet.read_schema(p).names for p in Path("out").glob("*t"))
    with pytest.raises(InvalidInput, match=r"b\.csv, which still exists"):
        run("a.csv", "-o", "out/")


def test_the_parts_of_a_program_come_to_one_schema_with_the_values_of_one_file(run):
    save("a.csv", "text\nfirst\n")
    save("b.csv", "text\nsecond\n")
    program(
        """
        if row["text"] == "first":
            return {**row, "n": 1, "any": 1.0, "o": {"raw": b"\\xff"}, "on": None}
        return {"text": "2nd", "n": 2.5, "any": "x", "o": {"k": 1}, "on": date(2024, 1, 2)}""",
        "from datetime import date",
    )
    run("*.csv", "-o", "out/")
    assert parts("answer_text", "n", "any", "o", "on") == {
        "answer_text": ["first", "2nd"],
        "n": [1.0, 2.5],
        "any": ["1.0", "x"],
        "o": [{"raw": b"\xff", "k": None}, {"raw": None, "k": 1}],
        "on": [None, date(2024, 1, 2)],
    }


def test_a_part_appears_once_it_is_whole_and_never_beside_an_older_programs(run, monkeypatch):
    save("a.csv", "text\na\n")
    save("b.csv", "text\nb\n")
    program('return {"version": 1}')
    run("*.csv", "-o", "out/")
    body = 'if row["text"] == "b":\n    await asyncio.Event().wait()\nreturn {"version": 2}'
    program(body, "import asyncio")

    def interrupt(folder):
        raise KeyboardInterrupt

    monkeypatch.setattr(OutputFolder, "settle", interrupt)
    run("*.csv", "-o", "out/", code=130)
    assert parts("text", "version") == {"text": ["a"], "version": [2]}


def test_the_rows_that_a_cancel_leaves_unfinished_are_written_with_its_error(run, url, rig):
    save("in.csv", "text\na\n")
    program(
        f"""
        async with batchmill.AsyncClient({url!r}) as client:
            await client.batch((await anext(client.batches())).id).cancel()
        await llm.chat("nobody answers")""",
        "import batchmill",
    )
    status = json.loads(run("in.csv", "-o", "out.jsonl", "--json", code=3).stdout.splitlines()[-1])
    assert (status["state"], written()[0]["error_code"]) == ("cancelled", "batch_cancelled")


def test_shards_that_have_moved_keep_their_recorded_steps(run):
    Path("old").mkdir()
    save("old/a.csv", "text\nx\n")
    save("old/b.csv", "text\nx\n")
    program('return {"drawn": await llm.step(draw)}', DRAW)
    run("old/*.csv", "-o", "out.jsonl")
    before = [line["drawn"] for line in written()]
    Path("old").rename("new")
    run("./new/*.csv", "-o", "out.jsonl")
    assert [line["drawn"] for line in written()] == before and len({*before}) == 2


def test_equal_rows_of_two_shards_keep_their_own_samples_when_a_part_is_made_again(run):
    save("a.csv", "text\nsame\n")
    save("b.csv", "text\nsame\nfloat\n")
    save("c.csv", "text\ntext\n")
    body = """
        mixed = {"float": 1.0, "text": "x"}.get(row["text"])
        return {"drawn": await llm.step(draw), "any": mixed}"""
    program(body, DRAW)
    run("*.csv", "-o", "out/")
    found = parts("drawn", "any")
    assert (len({*found["drawn"]}), found["any"]) == (4, [None, None, "1.0", "x"])


def test_a_number_beyond_a_floats_range_is_infinite_to_the_program(run):
    save("in.jsonl", '{"n": 1e999}\n{"n": 0.5}\n')
    program('return {"seen": repr(row["n"])}')
    run("in.jsonl", "-o", "out.csv")
    assert [line["seen"] for line in read_csv(Path("out.csv"))] == ["inf", "0.5"]


def test_the_first_failure_of_each_code_is_told_whole_and_at_once(run, monkeypatch):
    save("in.jsonl", '{broken\n{"n": 1}\n{"n": 2}\n')
    program('return row["m"]')
    told = []
    monkeypatch.setattr(run_program.progress, "tell", lambda text, event, **_: told.append(text))
    run("in.jsonl", "-o", "out.jsonl", code=3)
    unread, raised, counted, _ = told
    assert unread.startswith("line 1: ") and 'return row["m"]' in raised
    assert counted.splitlines()[::3] == ["3 of 3 rows failed", "  line 3: KeyError: 'm'"]


def test_an_input_with_no_rows_is_refused_and_the_output_stays(run):
    program(REPEAT)
    Path("in.jsonl").write_text("")
    Path("out.jsonl").write_text('{"said": "yesterday"}\n')
    for output in ("out.jsonl", "out/"):
        with pytest.raises(InvalidInput, match="the input has no rows"):
            run("in.jsonl", "-o", output)
    assert written() == [{"said": "yesterday"}]
