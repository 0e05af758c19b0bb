import asyncio
import select
import sys
from pathlib import Path

import pytest

from batchmill import InvalidInput
from batchmill.cli.program_file import load_program

SOLVE = "async def solve(row, llm):\n    return {}\n"
WITH_CLASSES = """
from __future__ import annotations
import dataclasses, pydantic
from beside import WORD

@dataclasses.dataclass
class Note:
    text: str

class Grade(pydantic.BaseModel):
    note: Note

async def helper(text, llm): ...

async def solve(row, llm):
    return Grade.model_validate({"note": {"text": WORD}}).note.text

if __name__ == "__main__":
    raise SystemExit("it ran as a script")
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in ("solve", "beside", "jobs", "jobs.solve", "batchmill_program"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("named", ["jobs/solve.py:solve", "jobs/solve.py", "jobs/select.py"])
def test_a_file_finds_its_siblings_and_its_classes_and_is_no_script(named):
    Path("jobs").mkdir()
    Path("jobs/beside.py").write_text("WORD = 'mill'")
    Path(named.partition(":")[0]).write_text(WITH_CLASSES)
    assert asyncio.run(load_program(named)({}, None)) == "mill"
    assert sys.modules["select"] is select


def test_a_module_is_found_from_the_working_folder():
    Path("jobs").mkdir()
    Path("jobs/solve.py").write_text(f"from . import __name__ as package\n{SOLVE}")
    assert load_program("jobs.solve:solve") is load_program("jobs.solve")
    with pytest.raises(InvalidInput, match="Name it as a module of its package"):
        load_program("jobs/solve.py")


@pytest.mark.parametrize(
    ("text", "named", "cause"),
    [
        (SOLVE, "other.py:solve", "there is no file other.py"),
        (SOLVE, "no_such.module:solve", "there is no module no_such.module"),
        (SOLVE, "solve.py:sovle", "has no `sovle`.*`solve`"),
        (SOLVE + SOLVE.replace("solve", "judge"), "solve.py", "any of solve, judge; name one"),
        ("", "solve.py", "has no program"),
        ("def solve(row, llm): ...", "solve.py:solve", "is not async"),
        ("import no_such", "solve:solve", "No module named 'no_such'"),
        ("def (", "solve.py", "SyntaxError"),
        ("raise SystemExit", "solve.py", 'under `if __name__ == "__main__"'),
    ],
    ids=range(9),
)
def test_a_program_that_cannot_be_had_says_why(text, named, cause):
    Path("solve.py").write_text(text)
    with pytest.raises(InvalidInput, match=cause):
        load_program(named)


def test_an_error_at_import_shows_only_the_users_own_frames():
    Path("solve.py").write_text("def read():\n    return 1 / 0\nread()\n")
    with pytest.raises(InvalidInput, match=r"(?s)line 3.*line 2, in read.*ZeroDivision") as raised:
        load_program("solve.py")
    assert "program_file" not in str(raised.value)
