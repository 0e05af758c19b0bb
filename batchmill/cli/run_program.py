"""`batchmill run --program`: every row goes through the program, and the cache pays for reruns."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, redirect_stdout
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from batchmill.cli import options, progress
from batchmill.cli.program_file import load_program
from batchmill.cli.reports import rate_text, visible
from batchmill.cli.run_folder import FolderShards, tell_parts
from batchmill.cli.run_job import Job
from batchmill.cli.runners import Runner
from batchmill.client import ProgramLines, SpooledProgram
from batchmill.follow import Status
from batchmill.inputs import InputTypes, columns_in
from batchmill.outputs import (
    OutputFolder,
    PartCutter,
    ResultWriter,
    part_entry,
    program_form,
    settings_of,
)
from batchmill.processes import ProcessPool
from batchmill.programs import Program
from batchmill.protocol import InputRow, InvalidInput, Progress, Refusals, RowError, RowOptions

# How far a folder's input is read ahead, which is what the autoscaler sees of it.
AHEAD_ROWS, AHEAD_BYTES = 200_000, 1 << 30
STEP_SECONDS = 0.1
_NO_ROWS = "the input has no rows"


def program_work(
    named: str,
    input: options.Input,
    job: Job,
    asked: RowOptions,
    output: Path | FolderShards,
    chosen: Sequence[str],
    as_json: bool,
) -> Callable[[Runner], tuple[Status, bool]]:
    """All that needs no queue is done now. The rest gives a status, and that it has not paused."""
    # What a program prints must not end up among the data.
    aside = redirect_stdout(sys.stderr) if as_json or job.output is None else nullcontext()
    with aside:
        program = load_program(named)
    writing: _ProgramToFile | _ProgramToFolder
    if isinstance(output, FolderShards):
        writing = _ProgramToFolder(program, named, output, asked, chosen, bool(job.task))
    else:
        writing = _ProgramToFile(program, input.rows(for_program=True), job, output, chosen)
    return lambda runner: (writing.run(runner, aside), False)


class _ProgramToFile:
    """Making one reads the whole input, so that a bad file starts nothing."""

    def __init__(
        self,
        program: Program,
        rows: Iterator[InputRow],
        job: Job,
        path: Path,
        chosen: Sequence[str],
    ) -> None:
        self._job, self._path, self._chosen = job, path, chosen
        self._types = InputTypes()
        form = ResultWriter(path, columns_in({}), of_program=True).form
        lines = ProgramLines(program, form, _tell_failure)
        self._run = SpooledProgram(lines, self._noting_types(rows))
        with progress.counting("reading") as add:
            while count := self._run.read():
                add(count)
        if not self._run.rows_read:
            self._run.close()
            raise InvalidInput(_NO_ROWS)

    def run(self, runner: Runner, aside: AbstractContextManager[object]) -> Status:
        with closing(self._run) as run, ProcessPool() as pool:
            with aside:
                status = _follow(run, runner, lambda: False)
            runner.stop()
            _tell_failures(run.lines.failures, run.rows_read)
            columns = columns_in(self._types.labels())
            writer = ResultWriter(self._path, columns, chosen=self._chosen, of_program=True)
            writer.write(run.results(), pool, writer=self._job.label(None))
        return status

    def _noting_types(self, rows: Iterator[InputRow]) -> Iterator[InputRow]:
        for row in rows:
            self._types.add(row.types)
            yield row


class _ProgramToFolder:
    """No code is hashed, so nothing shows that a part is up to date, and each is made anew."""

    def __init__(
        self,
        program: Program,
        named: str,
        shards: FolderShards,
        asked: RowOptions,
        chosen: Sequence[str],
        is_task: bool,
    ) -> None:
        self._program, self._named, self._is_task = program, named, is_task
        self._shards, self._asked = shards, asked
        self._form = program_form(chosen=chosen)

    def run(self, runner: Runner, aside: AbstractContextManager[object]) -> Status:
        settings = settings_of({}, self._asked, self._form, program=self._named)
        with self._shards.opened(settings, self._form) as folder, aside:
            status, failures = self._fill_parts(folder, runner)
            if status.state == "completed" and folder.plan_again():
                self._fill_parts(folder, runner)
        _tell_failures(failures, rows := status.program.rows if status.program else 0)
        if self._is_task:  # other tasks may have rows, and the columns
            return status
        if not rows:
            raise InvalidInput(_NO_ROWS)
        if problem := folder.lacking:
            raise InvalidInput(f"{self._shards.name} has a chosen column that is empty: {problem}")
        return status

    def _fill_parts(self, folder: OutputFolder, runner: Runner) -> tuple[Status, Refusals]:
        cutter = PartCutter(folder, self._shards.reader.read, self._asked)
        lines = ProgramLines(self._program, self._form, _tell_failure, part_entry)
        run = SpooledProgram(lines, cutter.rows())

        def read_ahead() -> bool:
            """Says whether there is more to read at once."""
            stop = time.monotonic() + progress.REFRESH_SECONDS
            while not (run.batch and run.batch.stopped) and run.read(AHEAD_ROWS, AHEAD_BYTES):
                if time.monotonic() > stop:
                    return True
            return False

        def write_parts() -> None:
            if cutter.add(((lines, None) for lines in chain.from_iterable(run.results())), pool):
                folder.settle()
                tell_parts(folder)

        def step() -> bool:
            write_parts()
            return read_ahead()

        with closing(cutter), closing(run), ProcessPool() as pool:
            read_ahead()
            status = _follow(run, runner, step)
            write_parts()
            folder.settle()
        return status, run.lines.failures


def _follow(run: SpooledProgram, runner: Runner, step: Callable[[], bool]) -> Status:
    """Run it to its end. `step` does some other work, and says whether it has more."""
    try:
        runner.begin(run)
        batch = run.batch
        assert batch
        with progress.showing() as show:
            shown_at, is_busy = 0.0, False
            while not run.wait(0 if is_busy else STEP_SECONDS):
                is_busy = step()
                runner.start_if_called(batch.id)
                starting = runner.doing()
                if time.monotonic() - shown_at >= progress.REFRESH_SECONDS:
                    shown_at, rows = time.monotonic(), batch.progress
                    done, status = rows.succeeded + rows.failed, runner.status(batch.id)
                    waiting = starting or status.waiting
                    show(done, run.rows_read, waiting, rate_text(status), calls=batch.calls)
    except KeyboardInterrupt:
        progress.tell_of_interrupt()
        raise
    finally:
        run.cancel()
    # The batch has not heard of rows that failed on what they returned.
    succeeded, failed = run.lines.outcomes["succeeded"], run.lines.outcomes["failed"]
    ended = Progress(run.lines.outcomes.total(), succeeded + failed, succeeded, failed)
    return replace(runner.status(batch.id), program=ended, flags=dict(run.lines.flags))


def _tell_failure(error: RowError) -> None:
    text = visible(error.message, keep="\n")
    progress.tell(text, "row_failed", code=error.code, error=error.message)


def _tell_failures(failures: Refusals, rows: int) -> None:
    if failures.count:
        first = failures.first
        more = [f"and {failures.count - len(first):,} more"] * (failures.count > len(first))
        text = "\n  ".join([f"{failures.count:,} of {rows:,} rows failed", *first, *more])
        progress.tell(visible(text, keep="\n"), "rows_failed", rows=failures.count, first=first)
