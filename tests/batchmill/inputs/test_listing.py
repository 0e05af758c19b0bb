"""A glob or a folder gives each of its files once, and as they are now."""

import os
import shutil
from pathlib import Path

import fsspec
import pytest

from batchmill import InvalidInput
from batchmill.inputs.listing import documents_of, files_of
from tests.support.files import prompts, save
from tests.support.models import RED, encoded, picture
from tests.support.processes import free_port, program, server

either = pytest.mark.parametrize("listed", [files_of, documents_of])


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        save(name, name)


def names(listed, *addresses):
    return [file.address for file in listed(addresses)]


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("*", ["a.md"]),
        ("**", ["a.md", "in/b.md", "in/deep/c.txt"]),
        ("*/*/?.t[wx]t", ["in/deep/c.txt"]),
        ("**/deep/**/*", ["in/deep/c.txt"]),
        ("./in/../*.md", ["./in/../a.md"]),
        ("**/.*.md", ["in/.d.md"]),
        ("*/b.md", ["in/b.md"]),
        (".git/*", [".git/e.md"]),
    ],
)
def test_a_glob_matches_as_a_shells_does(pattern, matches):
    make("a.md", "in/b.md", "in/deep/c.txt", "in/.d.md", ".git/e.md")
    assert names(files_of, pattern) == matches
    assert names(files_of, f"{Path.cwd()}/{pattern}") == [f"{Path.cwd()}/{m}" for m in matches]


@either
def test_links_to_folders_are_followed_and_give_no_file_twice(listed):
    make("in/v2/a.md", "elsewhere/b.md")
    links = {"latest": "v2", "v2/up": "..", "v2/same": ".", "more": "../elsewhere", "loop": "loop"}
    for link, target in links.items():
        Path("in", link).symlink_to(target)
    assert names(listed, "in/**/*.md") == ["in/more/b.md", "in/v2/a.md"]


@either
def test_a_file_that_is_spelled_in_several_ways_is_one_and_a_link_to_it_another(listed):
    make("in/a.md")
    Path("in/b.md").symlink_to("a.md")
    spellings = ("in/a.md", "./in/a.md", f"{Path.cwd()}/in/*", "in//b.md")
    assert names(listed, *spellings) == ["in/a.md", f"{Path.cwd()}/in/b.md"]


@pytest.mark.parametrize("source", ["in", "in/**/*.md", "in/*/*.md"])
def test_a_folder_that_cannot_be_listed_is_not_passed_over(source, monkeypatch):
    def refusing(path, scandir=os.scandir):  # no mode keeps root out
        if path == "in/locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    make("in/open/a.md", "in/locked/b.md")
    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(InvalidInput, match=r"^cannot read in/locked: Permission denied"):
        documents_of([source])


@pytest.mark.parametrize("source", ["in", "in/**/*.log"])
def test_a_runs_state_folder_is_no_input(source):
    make("in/app.log", "in/out.csv.batchmill/queue-1/service.log")
    assert names(documents_of, source) == ["in/app.log"]


def test_a_match_that_is_called_dash_is_not_standard_input():
    make("-")
    assert prompts("*", documents=True) == ["-"]


def test_a_folder_whose_name_looks_like_a_glob_is_a_folder_first():
    make("in[1]/a.md", "in1/b.md")
    assert names(files_of, "in[1]/*.md") == ["in[1]/a.md"]
    assert names(files_of, "in[12]/*.md") == ["in1/b.md"]


@pytest.mark.parametrize(
    ("source", "texts"),
    [
        ("a[1].md", ["a[1].md"]),
        ("a[12].md", ["a1.md"]),
        ("in[1]", ["in[1]/b.md"]),
        ("in[1]/", ["in[1]/b.md"]),
        ("std::map.md", ["std::map.md"]),
        ("std::*", ["std::map.md"]),
        ("*.md", ["a1.md", "a[1].md", "std::map.md"]),
        (".*.md", ["._a1.md"]),
    ],
)
def test_a_name_at_a_url_is_read_as_one_on_a_disk_is(source, texts):
    make("a[1].md", "a1.md", "._a1.md", "in[1]/b.md", "std::map.md")
    assert prompts(f"file://{Path.cwd()}/{source}", documents=True) == texts


@pytest.mark.parametrize("source", ["zip://::all.zip", "zip://in::all.zip", "zip://**::all.zip"])
def test_a_folder_in_an_archive_gives_its_files(source):
    make("tree/in/a.md")
    shutil.make_archive("all", "zip", "tree")
    assert names(documents_of, source) == ["zip://in/a.md::all.zip"]


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """The URL of a folder on a real server."""
    Path("bucket").mkdir()
    address = f"127.0.0.1:{(port := free_port())}"
    monkeypatch.setitem(
        fsspec.config.conf, "s3", {"endpoint_url": f"http://{address}", "anon": True}
    )
    with server(
        [program("rclone"), "serve", "s3", ".", "--addr", address, "--config", ""], port, tmp_path
    ):
        yield "s3://bucket/in"


@pytest.mark.slow
def test_a_process_that_has_listed_a_bucket_sees_it_change(s3):
    writer = fsspec.filesystem("s3", skip_instance_cache=True)
    writer.pipe({f"{s3}/a.md": b"one", f"{s3}/b.png": encoded(RED)})
    assert prompts(f"{s3}/*.md", documents=True) == ["one"]
    fsspec.filesystem("s3").ls(s3)  # as the user's own program may
    larger = encoded(RED.resize((500, 500)))
    writer.pipe({f"{s3}/a.md": b"one more", f"{s3}/b.png": larger, f"{s3}/c.md": b"new"})
    assert prompts([{"key": "b.png"}], f"{{{{ image('{s3}/' ~ key) }}}}") == [[picture(larger)]]
    assert prompts(f"{s3}/*.md", documents=True) == ["one more", "new"]
