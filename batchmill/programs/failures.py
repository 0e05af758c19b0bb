"""The error of a row whose program has raised."""

import asyncio
import os
import traceback
from pathlib import Path

from msgspec.structs import replace

from batchmill.programs.rows import ProgramRow
from batchmill.protocol import RowError, RowFailed, excerpt, place

CAUSE_CHARACTERS = 1000
TRACEBACK_CHARACTERS = 4000
_NOT_THE_USERS = tuple(
    f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(asyncio.__file__).parent)
)


def failure(row: ProgramRow, cause: str) -> RowError:
    return RowError("program_failed", f"{place(row.file, row.line)}: {cause}", status_code=500)


def error_of(row: ProgramRow, raised: BaseException) -> RowError:
    """The cause, and under it the traceback. A failed call keeps its own code and status."""
    first = raised
    while isinstance(first, BaseExceptionGroup):  # as from a `TaskGroup`
        first = first.exceptions[0]
    own = first.result.error if isinstance(first, RowFailed) else None
    error = own or failure(row, cause_in(first))
    if error.status_code is None:
        return error
    return replace(error, message=f"{error.message}\n{_traceback_of(raised)}".rstrip())


def cause_in(error: BaseException) -> str:
    try:
        said = str(error)
    except Exception:
        said = ""
    return excerpt(type(error).__name__ + f": {said}" * bool(said), CAUSE_CHARACTERS)


def _traceback_of(raised: BaseException) -> str:
    whole = traceback.TracebackException.from_exception(raised, lookup_lines=False)
    chained = [whole]
    for each in chained:
        each.stack[:] = [f for f in each.stack if not f.filename.startswith(_NOT_THE_USERS)]
        chained += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
    if not any(each.stack for each in chained):
        return ""
    text = "".join(excerpt(part.rstrip(), CAUSE_CHARACTERS) + "\n" for part in whole.format())
    if len(text) <= TRACEBACK_CHARACTERS:
        return text
    return "…\n" + text[-TRACEBACK_CHARACTERS:].partition("\n")[2]
