"""Each file is one record, and a bad file costs only its row."""

import gzip
import io
import json
import os
import threading
import zipfile
from pathlib import Path

import fsspec
import pandas
import pytest

import batchmill
from batchmill import InvalidInput
from batchmill.inputs import Interface, documents
from batchmill.protocol import MAX_ROW_CHARACTERS
from tests.support.files import columns, prompts, reader, save, taken
from tests.support.models import RED, encoded, picture


def read(source, prompt="{{ text }}", **options):
    return prompts(source, prompt, documents=True, **options)


def package(mark):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr(mark, "its kind")
        archive.writestr("content.xml", "<p/>")
    return out.getvalue()


@pytest.fixture
def docs():
    for name in ("docs/b.md", "docs/a[1].csv", "docs/deep/c.md", "docs/.git/d.md", "docs/.e.md"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        save(name, f"id,text\nin {name}\n")
    os.mkfifo("docs/pipe.md")
    Path("docs/deep/up").symlink_to("..")


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("docs", ["a[1].csv", "b.md", "deep/c.md"]),
        ("docs/", ["a[1].csv", "b.md", "deep/c.md"]),
        ("docs/*.md", ["b.md"]),
        (Path("docs/a[1].csv"), ["a[1].csv"]),
        (["docs/deep/c.md", "docs/b.md", "docs/deep"], ["deep/c.md", "b.md"]),
    ],
)
def test_each_file_that_is_named_is_one_record(docs, source, names):
    records = [{"path": f"docs/{name}", "text": f"id,text\nin docs/{name}\n"} for name in names]
    assert columns(source, documents=True) == records
    assert read(source, "{{ Path }}: {{ text }}") == ["{path}: {text}".format(**r) for r in records]


def test_paths_can_come_from_a_generator_and_a_limit_counts_files(docs):
    assert read(Path("docs/deep").glob("*.md"), "{{ path }}") == ["docs/deep/c.md"]
    assert read("docs", "{{ path }}", limit=2) == ["docs/a[1].csv", "docs/b.md"]


@pytest.mark.parametrize("end", ["", "/", "/**/*.md"])
def test_a_url_can_be_a_folder_or_a_glob(tmp_path, end):
    folder = f"memory://{tmp_path.name}"
    files = {"a.md": b"one", "deep/b.md": b"two", ".hidden": b"three"}
    fsspec.filesystem("memory").pipe({f"{folder}/{name}": its for name, its in files.items()})
    assert columns(folder + end, documents=True) == [
        {"path": f"{folder}/a.md", "text": "one"},
        {"path": f"{folder}/deep/b.md", "text": "two"},
    ]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (b"\xef\xbb\xbfcaf\xc3\xa9\r\n\r\n", None),
        (gzip.compress("café\n\n".encode(), mtime=0), None),
        ("café\n\n".encode("utf-16"), "utf-16"),
        (b"caf\xe9\r\r", "cp1252"),
    ],
)
def test_a_text_is_the_same_however_it_was_saved(content, encoding):
    assert read(save("a.md", content), encoding=encoding) == ["café\n\n"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the row is empty in 'text'"),
        (b"%PDF-1.4\nall in ASCII", "the file is a PDF"),
        (package("[Content_Types].xml"), "the file is an Office file"),
        (package("mimetype"), "the file is an Office file or an e-book"),
        (encoded(RED), "show it with {{ image(path) }}"),
        (b"a\0b", "the file is binary"),
        (b"caf\xe9", "encoding='cp1252'"),
        (gzip.compress(b"words" * 99)[:-9], "cannot read b.md: Compressed file ended"),
        (gzip.compress(b"a" * (MAX_ROW_CHARACTERS + 1), 1), "too many for one row"),
        (gzip.compress(b"a" * (MAX_ROW_CHARACTERS // 2), 1), "the row is over"),
        (None, "cannot read b.md: No such file"),
    ],
    ids=range(11),
)
def test_a_bad_file_costs_its_row_which_names_it_and_the_cause(content, cause):
    save("a.md", "one")
    save("c.md", "three")
    Path("b.md").symlink_to("gone") if content is None else save("b.md", content)
    first, (row, bad), last = taken("*.md", documents=True)
    assert cause in str(bad.refusal)
    assert row.file == json.loads(row.metadata)["path"] == "b.md"
    assert first[1].refusal is last[1].refusal is None


def test_a_file_with_no_text_fails_only_a_template_that_needs_it():
    save("a.md", "GIF89a is a format.")
    save("b.png", encoded(RED))
    either = "{% if text is defined %}{{ text }}{% else %}{{ image(path) }}{% endif %}"
    assert read("*.*", either) == ["GIF89a is a format.", [picture(RED)]]
    assert read("*.*", "{{ row.path }}") == ["a.md", "b.png"]
    for whole in ("{{ row }}", "{{ row.path }}: {{ row }}"):
        assert "is an image" in read("b.png", whole)[0][1]
    assert "a.md is not a PNG" in read("a.md", "{{ image(path) }}")[0][1]


def test_an_image_is_read_from_the_url_that_was_given(tmp_path):
    fsspec.filesystem("memory").pipe(f"memory://{tmp_path.name}/a.png", encoded(RED))
    assert read(f"memory://{tmp_path.name}/*.png", "{{ image(path) }}") == [[picture(RED)]]


def test_a_file_is_read_only_when_its_row_is_drawn():
    rows = reader("{{ text }}", documents=True).items([save("a", "one"), save("b", "two")])
    next(rows)
    save("b", "changed")
    assert json.loads(next(rows).value)["metadata"]["text"] == "changed"


def test_a_few_urls_are_fetched_at_once_and_keep_their_order(monkeypatch):
    def content_of(file):
        asked.append(file.name)
        together.wait(timeout=30)
        return file.name.encode()

    asked, together = [], threading.Barrier(documents.FETCHES)
    monkeypatch.setattr(documents, "content_of", content_of)
    links = [f"http://127.0.0.1/{number}" for number in range(3 * documents.FETCHES)]
    rows = reader("{{ text }}", documents=True, limit=2 * documents.FETCHES).items(links)
    first = next(rows)
    assert len(asked) == documents.FETCHES
    texts = [json.loads(row.value)["metadata"]["text"] for row in (first, *rows)]
    assert texts == links[: len(asked)] == links[: 2 * documents.FETCHES]


async def test_the_async_client_reads_a_list_of_paths_off_its_loop(url, monkeypatch):
    readers = []
    monkeypatch.setattr(
        documents, "content_of", lambda _: readers.append(threading.current_thread()) or b"a"
    )
    async with batchmill.AsyncClient(url) as client:
        await client.submit([save("a.md", "a")], model="m", prompt="{{ text }}", documents=True)
    assert readers and threading.current_thread() not in readers


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("typo.md", {}, "cannot read typo.md: No such file"),
        ("memory://typo.md", {}, "No such file"),
        ("*.txt", {}, "no file matches"),
        ("empty", {}, "the folder has no files"),
        ("a.md", {"prompt": None}, "`documents` needs a prompt"),
        ("a.md", {"prompt": "{{ body }}"}, "no column `body`; the columns are 'path', 'text'"),
        ("a.md", {"quoted": True}, "`quoted` is for tables"),
        ([{"path": "a.md"}], {}, "needs a path.* not a dict"),
        (pandas.DataFrame({"a.md": [1]}), {}, "needs a path.* not a table"),
    ],
)
def test_a_mistake_in_the_command_stops_it(source, options, cause):
    save("a.md", "one")
    Path("empty").mkdir()
    with pytest.raises(InvalidInput, match=cause):
        read(source, **options)


@pytest.mark.parametrize("source", ["a.md", "."])
def test_without_the_option_the_message_names_it(source):
    save("a.md", "one")
    with pytest.raises(InvalidInput, match=r"--documents$"):
        prompts(source, interface=Interface.COMMAND)


async def test_documents_are_answered_and_shortened(rig, url):
    async def paths():
        yield "a.md"

    save("a.md", "one")
    save("b.md", "long " * 3000)
    save("c.md", b"%PDF-")
    rig.add_replica()
    asked = {"prompt": "{{ text }}", "documents": True, "shorten": "text"}
    async with batchmill.AsyncClient(url) as client:
        short, long, bad = [r async for r in (await client.submit("*.md", **asked)).results()]
        with pytest.raises(InvalidInput, match="not an async iterable"):
            await client.submit(paths(), **asked)
    assert (short.content, short.metadata) == ("one", {"path": "a.md", "text": "one"})
    assert "input_shortened" in long.flags
    assert bad.error.message.startswith("c.md, line 1: the file is a PDF")
