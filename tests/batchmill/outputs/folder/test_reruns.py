"""What a second run into a folder skips, replaces and leaves alone."""

import shutil
import threading
from itertools import count
from pathlib import Path

import pyarrow.parquet
import pytest

from batchmill import InvalidInput
from batchmill.cli import progress
from batchmill.client import windows
from batchmill.inputs.files import InputFile
from batchmill.outputs.folder import cutting, shards, storage
from batchmill.protocol import RowOptions
from batchmill.submit import chunks, lookup
from tests.batchmill.outputs.folder.conftest import TOO_LONG, contents, shard
from tests.support.folders import cells_of, lines_of, manifest_of, parts_of
from tests.support.queue import command, limit, row, until, write_rows


def sequences(rig):
    return sum(engine.sequences for engine in rig.engines.values())


def test_only_new_and_changed_shards_are_read_and_no_stale_row_is_left(run, rig):
    for name in "abc":
        shard(f"in/{name}.csv", f"{name}1", f"{name}2")
    run()
    assert (run()["succeeded"], run.read) == (6, [])
    shard("in/b.csv", "b2", "b3")
    shard("in/d.csv", "d1")
    Path("in/c.csv").unlink()
    assert (run()["total"], run.read) == (5, ["in/b.csv", "in/d.csv"])
    assert (cells_of("content"), sequences(rig)) == (["a1", "a2", "b2", "b3", "d1"], 8)
    listed = [(part["name"], part["input"], part["rows"]) for part in manifest_of()["parts"]]
    inputs = ["../in/a.csv", "../in/b.csv", "../in/d.csv"]
    assert listed == [*zip([part.name for part in parts_of()], inputs, [2, 2, 1], strict=True)]
    assert len(list(Path("out/_batchmill").iterdir())) == 3


def test_neither_another_spelling_nor_a_lost_manifest_redoes_a_part(run):
    shard("in/a.csv", "a")
    run()
    before = manifest_of()
    Path("out/_manifest.json").unlink()
    run(Path("in/a.csv").absolute(), "./in/a.csv", output="./out/")
    assert (run.read, manifest_of()) == ([], before)


@pytest.mark.parametrize("other", [("--set", "max_tokens=9"), ("--raw",), ("--system", "Hm")])
def test_other_options_redo_every_part(run, other):
    shard("in/a.csv", "a")
    shard("in/b.csv", "b")
    run()
    run("in/*", *other)
    assert (len(run.read), cells_of("content")) == (2, ["a", "b"])


def test_the_manifest_has_the_model_and_the_options_and_no_secret(run):
    shard("in/a.csv", "a")
    run("in/*", "--set", "cache_salt=hunter2", "--set", "max_tokens=9", "--columns", "content")
    manifest = manifest_of()
    assert "m" in manifest["model"].values()
    assert manifest["options"] | {"set": manifest["options"]["set"]["max_tokens"]} == {
        "columns": ["content"],
        "prompt": "{{ text }}",
        "set": 9,
    }
    assert not any(b"hunter2" in content for content in contents("out").values())


def test_the_manifest_has_no_secret_of_a_url_in_a_template(run):
    shard("in/a.csv", "a")
    prompt = "{{ text if text else image('https://%s@host/' ~ text ~ '?%s') }}"
    run(prompt=prompt % ("me:hunter2", "v=1&sig=hunter2"))
    assert manifest_of()["options"]["prompt"] == prompt % ("…", "…")


def test_a_fault_leaves_its_part_unfinished_and_a_refusal_does_not(run):
    shard("in/a.csv", "a", TOO_LONG)
    shard("in/b.csv", "b", "raise")
    run(exits=3)
    assert (run(exits=3)["failed"], run.read) == (2, ["in/b.csv"])
    assert cells_of("error_code") == [None, "context_length_exceeded", None, "internal_error"]


def test_a_row_whose_id_another_shard_had_runs_once_that_shard_has_gone(run):
    shard("in/a.csv", "same")
    shard("in/b.csv", "same")
    run("in/*", "--id-column", "text", exits=3)
    Path("in/a.csv").unlink()
    run("in/*", "--id-column", "text")
    assert cells_of("content") == ["same"]


def test_another_cache_answers_every_row_afresh(run, rig):
    shard("in/a.csv", "a")
    for cache in ("one", "one", "other"):
        run("in/*", "--cache", cache)
    assert sequences(rig) == 2


def test_a_flag_in_a_skipped_part_still_fails_the_run(run):
    shard("in/a.csv", "one two three")
    for _ in range(2):
        status = run("in/*", "--set", "max_tokens=1", "--fail-on", "truncated", exits=3)
        assert status["flags"] == {"truncated": 1}


def test_a_cancelled_window_ends_the_run_and_the_next_finishes(run, served, rig, small_windows):
    def cancel():
        until(lambda: parts_of() and len(list(served.batches())) == 2)
        oldest = min(served.batches(), key=lambda status: status.created_at)
        served.batch(oldest.id).cancel()

    shard("in/a.csv", "a1", "a2")
    shard("in/b.csv", f"hold {Path('go').absolute()}", "b2")
    shard("in/c.csv", *range(30))
    (canceller := threading.Thread(target=cancel)).start()
    run(exits=3)
    canceller.join()
    assert [part["finished"] for part in manifest_of()["parts"]] == [True, False]
    Path("go").touch()
    assert (run()["succeeded"], run.read) == (34, ["in/b.csv", "in/c.csv"])


def test_a_large_shard_has_several_parts_whatever_the_windows(run, monkeypatch, small_windows):
    monkeypatch.setattr(cutting, "PART_ROWS", 5)
    shard("in/a.csv", *range(15))
    run()
    first, second, third = parts_of()
    kept = [first.stat().st_ino, third.stat().st_ino]
    second.unlink()
    run()
    assert [first.stat().st_ino, third.stat().st_ino] == kept
    assert cells_of("content") == [*map(str, range(15))]
    shard("in/a.csv", *range(6))
    run()
    assert (len(parts_of()), len(lines_of())) == (2, 6)


def test_equal_sampled_rows_of_different_shards_each_get_an_answer(run, rig, small_windows):
    for name in "bcd":
        shard(f"in/{name}.csv", *["same"] * 5)
    run()
    shard("in/a.csv", "same", "same")
    shard("in/c.csv", *["same"] * 4)
    run()
    assert (len(lines_of()), sequences(rig)) == (16, 16)


def test_a_line_with_only_a_byte_order_mark_moves_no_row_to_another_part(run):
    Path("in").mkdir()
    write_rows(Path("in/a.jsonl"), [row("a"), "\ufeff"])
    write_rows(Path("in/b.jsonl"), [row("b")])
    run(prompt=None)
    assert [part["rows"] for part in manifest_of()["parts"]] == [1, 1]


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_run_that_stops_before_any_one_change_shows_no_row_twice(run, monkeypatch):
    """Rows move between shards, a shard goes, and a new column widens the part that stays."""

    def stopping(method):
        def call(*arguments):
            if next(steps) == 0:
                raise Killed
            return method(*arguments)

        return call

    steps = count(1)
    for name in ("writing", "remove"):
        method = getattr(storage.FolderStorage, name)
        monkeypatch.setattr(storage.FolderStorage, name, stopping(method))
    shard("in/a.csv", "a")
    shard("in/b.csv", "b")
    shard("in/c.csv", "c")
    shard("in/d.csv", "d", "gone")
    run()
    shutil.copytree("out", "before")
    Path("in/b.csv").write_text("text,more\nc,1\nd,2\n")
    shard("in/c.csv", "b")
    Path("in/d.csv").unlink()
    for step in count():
        shutil.rmtree("out")
        shutil.copytree("before", "out")
        steps = count(-step)
        try:
            run()
            break
        except Killed:
            tables = map(pyarrow.parquet.read_table, parts_of())
            shown = [text for table in tables for text in table["content"].to_pylist()]
            assert len(shown) == len(set(shown))
        run()
        assert cells_of("content") == ["a", "c", "d", "b"]
        assert len(contents("out")) == 3 + 3 + 1
    assert step > 8


def test_an_input_that_leaves_out_a_shard_that_exists_changes_nothing(run):
    shard("in/a.csv", "a")
    shard("in/b.csv", "b")
    run()
    before = contents("out")
    with pytest.raises(InvalidInput, match=r"rows of \.\./in/b\.csv, which still exists"):
        run("in/a*")
    with pytest.raises(InvalidInput, match="parts of a whole run"):
        run("in/*", "--limit", 1)
    with pytest.raises(InvalidInput, match="no column `txet`"):
        run(prompt="{{ txet }}")
    with pytest.raises(InvalidInput, match="no column `contnet`"):
        run("in/*", "--columns", "contnet")
    assert contents("out") == before


def test_a_trial_is_replaced_by_the_whole_run(run, rig):
    for name in "abc":
        shard(f"in/{name}.csv", f"{name}1", f"{name}2")
    run("in/*", "--limit", 3)
    assert cells_of("content") == ["a1", "a2", "b1"]
    run()
    assert (len(lines_of()), sequences(rig)) == (6, 6)


def test_a_trial_gives_way_to_any_input_and_never_replaces_a_whole_run(run, monkeypatch):
    monkeypatch.setattr(shards, "version_in", lambda info: None)  # as for a pipe
    shard("in/a.csv", "a")
    shard("in/b.csv", "b1", "b2")
    run("in/a.csv", "--limit", 1)
    run("in/b.csv")
    with pytest.raises(InvalidInput, match="parts of a whole run"):
        run("in/b.csv", "--limit", 1)
    assert cells_of("content") == ["b1", "b2"]


@pytest.mark.parametrize("option", [("--retry", "truncated"), ("--strict",)])
def test_an_option_that_needs_one_batch_is_refused(run, option):
    shard("in/a.csv", "a")
    assert option[0] in run("in/*", *option, exits=2)


def test_the_files_of_others_are_neither_deleted_nor_overwritten(run):
    shard("in/a.csv", "a")
    run()
    (part,) = parts_of()
    Path("out/README.md").write_text("mine")
    Path("out/_batchmill/notes.txt").write_text("mine")
    shard("in/a.csv", "b")
    run()
    assert {Path("out/README.md"), Path("out/_batchmill/notes.txt")} < contents("out").keys()
    for path in (part, Path("out/_manifest.json")):
        path.write_text("{}")
        with pytest.raises(InvalidInput, match=f"its {path.name} is damaged, or"):
            run()
        assert path.read_text() == "{}"


def test_a_folder_that_has_other_parquet_files_is_refused(run):
    Path("out").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"]}), "out/a.parquet")
    with pytest.raises(InvalidInput, match=r"its a\.parquet is not a part"):
        run("out/a.parquet")
    assert list(Path("out").iterdir()) == [Path("out/a.parquet")]


@pytest.mark.parametrize(
    "source", [["**/*.parquet", "in/a.csv"], ["in/**/*"], ["in", "--documents"]], ids=str
)
def test_an_output_that_its_input_would_take_in_is_refused(run, source):
    shard("in/a.csv", "a")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["b"]}), "in/b.parquet")
    with pytest.raises(InvalidInput, match="would take its files for an input"):
        run(*source, output="in/out/")
    assert not Path("in/out").exists()


def test_documents_share_parts_and_a_new_one_redoes_one(run, monkeypatch):
    monkeypatch.setattr(shards, "DOCUMENTS_PER_SHARD", 8)
    Path("docs").mkdir()
    for number in range(40):
        Path(f"docs/{number:02}.md").write_text(f"text {number}")
    run("docs", "--documents")
    before = contents("out")
    Path("docs/20a.md").write_text("new")
    run("docs", "--documents")
    assert 2 < len(parts_of()) < 12
    assert sum(before.get(part) != part.read_bytes() for part in parts_of()) == 1
    assert sorted(cells_of("path")) == sorted(map(str, Path("docs").iterdir()))
    with pytest.raises(InvalidInput, match=r"20a\.md, which still exists"):
        run("docs/??.md", "--documents")


def test_a_shard_whose_rows_name_images_is_always_read(run):
    shard("in/a.csv", "missing.png")
    for _ in range(2):
        run(prompt="{{ image(text) }}", exits=3)
        assert run.read == ["in/a.csv"]


def test_a_document_is_read_again_if_its_prompt_shows_another_file():
    shard("in/a.md", "a")
    for shown, is_read in (("path", False), ("path ~ '.png'", True)):
        asked = RowOptions(documents=True, prompt=f"{{{{ image({shown}) }}}}")
        (found,) = shards.shards_of([], [InputFile("in/a.md")], asked, storage.FolderStorage("o/"))
        assert found.names_images == is_read


def test_a_window_is_so_small_that_its_lookup_keeps_only_its_own_keys():
    assert windows.MAX_CHUNKS * chunks.CHUNK_ROWS <= lookup.FEW_ROWS


@pytest.mark.parametrize("quota", [1, 7])
def test_windows_fit_the_owners_pending_rows(run, url, quota):
    limit(url, default={"max_pending_rows": quota})
    shard("in/a.csv", *range(3 * quota))
    assert run()["succeeded"] == 3 * quota
    assert cells_of("content") == [str(n) for n in range(3 * quota)]


@pytest.mark.parametrize("cache", ["mine", "other"])
def test_a_run_changes_nothing_once_a_later_one_has_taken_its_folder(run, url, monkeypatch, cache):
    def follow(*arguments):
        monkeypatch.setattr(progress, "follow", real)
        later = ["run", "in/*", "-o", "out/", "--prompt", "new {{ text }}", "--cache", cache]
        assert command(*later, "--url", url, "--model", "m").returncode == 0
        return real(*arguments)

    shard("in/a.csv", "a")
    real = progress.follow
    monkeypatch.setattr(progress, "follow", follow)
    with pytest.raises(InvalidInput, match="a later run has taken it over"):
        run("in/*", "--cache", "mine")
    assert (cells_of("content"), len(contents("out"))) == (["new a"], 3)
