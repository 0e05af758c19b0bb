import json
from pathlib import Path

import pytest

from batchmill.client import windows
from batchmill.inputs import reader
from batchmill.submit import chunks

TOO_LONG = "word " * 3000


def shard(name, *texts):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(f"{text}\n" for text in ("text", *texts)))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def run(served, cli, url, monkeypatch):
    """Gives the status that it printed. `run.read` has the files that it opened."""

    def run(*arguments, output="out/", prompt="{{ text }}", exits=0):
        run.read.clear()
        asked = ("--url", url, "--model", "m", "--json", *(("--prompt", prompt) if prompt else ()))
        done = cli("run", *(arguments or ["in/*"]), "-o", output, *asked)
        assert done.exit_code == exits, done.output
        assert list(served.batches()) == []
        printed = [line for line in done.stdout.splitlines() if line.startswith("{")]  # not the log
        return json.loads(printed[0]) if printed else done.output

    opened, run.read = reader.opened, []
    monkeypatch.setattr(reader, "opened", lambda file: run.read.append(file.name) or opened(file))
    return run


@pytest.fixture
def small_windows(monkeypatch):
    """Of 2, 4 and then 8 rows."""
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 1)
    monkeypatch.setattr(windows, "GROWTH", 2)
    monkeypatch.setattr(windows, "MAX_CHUNKS", 8)
