"""`run --shard`: tasks that write one folder. The engine is simulated."""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from batchmill import InvalidInput
from batchmill.cli import progress
from batchmill.outputs import ArrayTask, FolderStorage
from batchmill.outputs.folder import joining
from batchmill_router.local import service
from tests.batchmill.outputs.folder.conftest import contents, shard
from tests.support.folders import cells_of, lines_of, manifest_of, parts_of
from tests.support.queue import MODEL, RigService, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def task(cli, monkeypatch):
    """`task.computed()` counts the rows that any engine has run."""

    def task(which, *more, input="in/*", exits=0):
        how = more if "--program" in more else ("--prompt", "{{ text }}", *more)
        place = ("--shard", which) if which else ()
        done = cli("run", input, "-o", "out/", "--model", MODEL, *how, *place)
        assert done.exit_code == exits, done.output
        return done.output

    def stop(service, *exception):
        engines.extend(service.rig.engines.values())
        real(service, *exception)

    engines, real = [], RigService.__exit__
    task.computed = lambda: sum(engine.sequences for engine in engines)
    monkeypatch.setattr(service, "LocalRay", partial(RigService, []))
    monkeypatch.setattr(RigService, "__exit__", stop)
    return task


def meanwhile(monkeypatch, action):
    """Do this once, when the next run's first window has ended."""

    def follow(*arguments):
        monkeypatch.setattr(progress, "follow", real)
        paused = real(*arguments)
        action()
        return paused

    real = progress.follow
    monkeypatch.setattr(progress, "follow", follow)


def interrupt():
    raise KeyboardInterrupt


def test_tasks_at_once_write_each_row_once_and_the_last_gives_them_one_schema(task, monkeypatch):
    Path("in").mkdir()
    write_rows(Path("in/a.jsonl"), [{"text": "a", "n": 1}])
    write_rows(Path("in/b.jsonl"), [{"text": "b", "n": 0.5, "more": True}])
    write_rows(Path("in/c.jsonl"), [{"text": "c"}])

    def other():
        assert re.search(r"tasks_unended +tasks_left=\[0\]", task("1/2"))
        assert (cells_of("content"), Path("out/_manifest.json").exists()) == (["b"], False)

    meanwhile(monkeypatch, other)
    task("0/2")
    found = [(line["content"], line["n"], line["more"]) for line in lines_of()]
    assert found == [("a", 1, None), ("b", 0.5, True), ("c", None, None)]
    assert [part["name"] for part in manifest_of()["parts"]] == [part.name for part in parts_of()]
    assert len(contents("out")) == 3 + 3 + 1


def test_another_number_of_tasks_redoes_no_part_and_keeps_a_stopped_tasks_work(task, monkeypatch):
    for name in "abcd":
        shard(f"in/{name}.csv", f"{name}1", f"{name}2")
    assert re.search(r"tasks_left\W+1, ?2\]", task("0/3"))
    meanwhile(monkeypatch, interrupt)
    task("2/3", exits=130)
    assert (cells_of("content"), task.computed()) == (["a1", "a2", "d1", "d2"], 6)
    task("1/2")
    task("0/2")
    assert (len(set(cells_of("content"))), len(lines_of()), task.computed()) == (8, 8, 8)


def test_no_two_tasks_get_the_samples_that_one_had_drawn(task, monkeypatch):
    for name in "ab":
        shard(f"in/{name}.csv", "same", "same")
    meanwhile(monkeypatch, interrupt)
    task("0/1", "--set", "temperature=1", exits=130)
    task("0/2", "--set", "temperature=1")
    task("1/2", "--set", "temperature=1")
    assert (len(lines_of()), task.computed()) == (4, 4 + 2)


def test_a_task_leaves_the_stale_parts_of_another_and_the_first_drops_a_lost_shard(task):
    for name in "abc":
        shard(f"in/{name}.csv", name)
    task(None)
    shard("in/a.csv", "new a")
    shard("in/b.csv", "new b")
    Path("in/c.csv").unlink()
    task("1/2")
    assert cells_of("content") == ["a", "new b", "c"]
    assert [part["input"] for part in manifest_of()["parts"]] == ["../in/b.csv"]
    task("0/2")
    assert (cells_of("content"), len(contents("out"))) == (["new a", "new b"], 5)


def test_every_task_refuses_an_input_that_leaves_out_a_shard(task):
    for name in "abc":
        shard(f"in/{name}.csv", name)
    task(None)
    before = contents("out")
    with pytest.raises(InvalidInput, match="still exists and is not in this input"):
        task("1/2", input="in/[ab].csv")
    assert contents("out") == before


def test_a_spelling_that_joining_has_lost_is_told_and_mended_with_no_model(task):
    Path("in").mkdir()
    write_rows(Path("in/a.jsonl"), [{"text": "a", "n": 1}, {"text": "b", "n": 0.5}])
    write_rows(Path("in/b.jsonl"), [{"text": "c", "n": "many"}])
    task("0/2")
    with pytest.raises(InvalidInput, match="once without --shard"):
        task("1/2")
    task(None)
    assert (cells_of("n"), task.computed()) == (["1", "0.5", "many"], 3)


def test_tasks_run_a_program_and_one_with_no_rows_is_no_error(task):
    Path("p.py").write_text(
        "async def p(row, llm):\n    return {row['text']: (await llm.chat(row['text'])).content}"
    )
    shard("in/a.csv", "a")
    shard("in/b.csv", "b")
    shard("in/c.csv")
    for index in range(3):
        task(f"{index}/3", "--program", "p.py")
    assert [(line["a"], line["b"]) for line in lines_of()] == [("a", None), (None, "b")]


def test_a_task_beyond_the_shards_starts_nothing(task):
    shard("in/a.csv", "a")
    assert "task_idle" in task("1/2")
    assert [path.name for path in Path().glob("out*")] == []


@pytest.mark.parametrize(("first", "second"), [(None, (0, 2)), ((0, 2), None), ((1, 2), (1, 3))])
def test_a_run_with_another_number_of_tasks_takes_the_folder_over(first, second):
    earlier, later = FolderStorage("out"), FolderStorage("out")
    with ExitStack() as stack:
        stack.enter_context(earlier.claimed(first and ArrayTask(*first)))
        stack.enter_context(later.claimed(second and ArrayTask(*second)))
        with pytest.raises(InvalidInput, match="taken it over"):
            earlier.remove([])
        later.remove([])


def test_a_task_that_starts_during_the_joining_goes_on_and_joins_itself(task, monkeypatch):
    def listed(*arguments):
        monkeypatch.setattr(joining, "parts_in", real)
        found = real(*arguments)
        task("1/2")
        return found

    shard("in/a.csv", "a")
    shard("in/b.csv", "b")
    real = joining.parts_in
    monkeypatch.setattr(joining, "parts_in", listed)
    task("0/2")
    assert (cells_of("content"), len(manifest_of()["parts"])) == (["a", "b"], 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o out/ --shard /16", "such as 0/16"),
        ("-o out/ --shard 16/16", "counted from 0"),
        ("-o out/ --shard 0/0", "counted from 0"),
        ("-o out.csv --shard 0/2", "end the output with"),
        ("-o out/ --shard 0/2 --limit 5", "--limit alone"),
        ("-o out/ --shard 0/2 --url redis://127.0.0.1:1", "without --url"),
    ],
)
def test_a_wrong_shard_is_refused(cli, arguments, cause):
    shard("in/a.csv", "a")
    done = cli("run", "in/*", "--model", MODEL, "--prompt", "{{ text }}", *arguments.split())
    assert done.exit_code == 2
    assert cause in " ".join(done.output.replace("│", "").split())
