"""`run` into a folder on this machine, and `--columns` for one file. The engine is simulated."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchmill import InvalidInput
from batchmill_router.local import service
from tests.support.files import read_csv, save
from tests.support.folders import cells_of, manifest_of
from tests.support.queue import MODEL, RigService

pytestmark = pytest.mark.slow


@pytest.fixture
def run(cli, monkeypatch):
    def run(*arguments):
        done = cli("run", "--model", MODEL, "--prompt", "{{ text }}", *arguments)
        assert done.exit_code == 0, done.output

    run.starts = []
    monkeypatch.setattr(service, "LocalRay", partial(RigService, run.starts))
    return run


def test_a_model_starts_only_for_rows_that_it_has_not_answered(run):
    save("in.csv", "text\na\n")
    run("in.csv", "-o", "out/")
    first = manifest_of()
    run("in.csv", "-o", "out/", "--columns", "content")
    assert (cells_of("content"), len(run.starts)) == (["a"], 1)
    run("in.csv", "-o", "out/", "--engine-args", '{"dtype": "float32"}')
    assert (manifest_of()["model"] != first["model"], len(run.starts)) == (True, 2)
    assert sorted(map(str, Path().iterdir())) == ["in.csv", "out", "out.batchmill"]


def test_standard_input_replaces_its_part_each_time(run, monkeypatch):
    for texts in (["a", "b"], ["c"]):
        save("piped", "\n".join(["text", *texts]))
        with Path("piped").open() as file:
            # The runner of commands replaces the real one with an object that has no descriptor.
            monkeypatch.setattr("batchmill.inputs.files.sys", SimpleNamespace(stdin=file))
            run("-", "-o", "out/")
        assert cells_of("content") == texts


@pytest.mark.parametrize("output", ["out/", "out.csv"])
def test_a_misspelt_column_starts_no_model(run, output):
    save("in.csv", "id,text\n1,a\n")
    with pytest.raises(InvalidInput, match="no column `ids`"):
        run("in.csv", "-o", output, "--columns", "ids,content")
    assert run.starts == []


def test_one_file_has_the_chosen_columns(run):
    save("in.csv", "id,text\n1,a\n")
    run("in.csv", "-o", "out.csv", "--columns", "content,id")
    assert read_csv("out.csv") == [{"content": "a", "id": "1"}]
