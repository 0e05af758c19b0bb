"""`batchmill run` into a folder: only the parts that it lacks, a window of rows at a time."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import typer

from batchmill.cli import progress
from batchmill.cli.run_job import Job
from batchmill.cli.runners import Runner
from batchmill.client import Batch, run_windows
from batchmill.follow import Status
from batchmill.inputs import Reader
from batchmill.outputs import (
    ArrayTask,
    FolderStorage,
    OutputFolder,
    PartCutter,
    Settings,
    TableForm,
    checking_columns,
    form_for,
    join_tasks,
    settings_of,
    shards_of,
    unended_shards,
)
from batchmill.protocol import InputRow, InvalidInput, RowOptions, Usage


def check_options(retry: Sequence[str] | None, strict: bool) -> None:
    if retry:
        raise typer.BadParameter(
            "a folder keeps no batch to reopen. Without --retry, the same command reruns the rows "
            "that were cancelled or that the service failed; for flagged rows, write one file",
            param_hint="--retry",
        )
    if strict:
        raise typer.BadParameter(
            "a folder's first rows run before its last are read; run `batchmill check` first",
            param_hint="--strict",
        )


def task_from(text: str, is_one_file: bool, limit: int | None) -> ArrayTask:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found:
        cause = "give this task's number and the number of tasks, such as 0/16"
    elif (task := ArrayTask(int(found[1]), int(found[2]))).index >= task.count:
        cause = "tasks are counted from 0, so the first of 16 is 0/16 and the last is 15/16"
    elif is_one_file:
        cause = "tasks write one folder of parts, so end the output with `/`"
    elif limit:
        cause = "try a sample with --limit alone"
    else:
        return task
    raise typer.BadParameter(cause, param_hint="--shard")


class FolderShards:
    """Making one finds the input's files, and neither reads them nor starts anything."""

    def __init__(self, reader: Reader, job: Job, asked: RowOptions) -> None:
        assert job.output
        self.reader = reader
        found = reader.files(job.sources)
        reader.read(found)  # which refuses at once a file that cannot hold rows
        self._storage, self._task = FolderStorage(job.output), job.task
        self._shards = shards_of(job.sources, found, asked, self._storage)
        self.name, self.count = self._storage.name, len(self._shards)

    def inherited(self, earlier: Mapping[ArrayTask, Path]) -> list[Path]:
        """Of the state folders of tasks, those whose answers this run is to take over.

        Each goes to one task, or equal rows of two would get the same sample. That is the task
        which now has the shard at which the earlier one stopped.
        """

        def is_heir(other: ArrayTask, own: ArrayTask) -> bool:
            its = (at for at in self._unended if at % other.count == other.index)
            return next(its, other.index % self.count) % own.count == own.index

        own = self._task
        return [
            folder
            for other, folder in earlier.items()
            if own is None or (other.count != own.count and is_heir(other, own))
        ]

    @cached_property
    def _unended(self) -> list[int]:
        return unended_shards(self._storage, self._shards)

    @contextmanager
    def opened(self, settings: Settings, form: TableForm) -> Iterator[OutputFolder]:
        with self._storage.claimed(self._task):
            yield OutputFolder(self._storage, self._shards, settings, form, self._task)
        if self._task:
            self._join(self._task, settings, form)

    def _join(self, task: ArrayTask, settings: Settings, form: TableForm) -> None:
        if not (joined := join_tasks(self._storage, self._shards, settings, form)):
            claims = filter(None, map(ArrayTask.ending, self._storage.writers()))
            if left := sorted(other.index for other in claims):
                text = f"folder   waits for the tasks {_listed(left)}, which run or were killed"
                progress.tell(text, "tasks_unended", tasks_left=left)
            return
        left = sorted({at % task.count for at in joined.lacking})
        state = f"and lacks those of the tasks {_listed(left)}" if left else "in all"
        text = f"folder   has {joined.rows:,} rows {state}"
        progress.tell(text, "tasks_joined", rows=joined.rows, tasks_left=left)
        if not joined.is_exact:
            raise InvalidInput(
                f"{self.name} has a column that one task wrote as text and another as numbers, "
                "times or nested values, whose spelling is thus lost; run the command once "
                "without --shard, which makes those parts again from the tasks' answers"
            )


def _listed(numbers: list[int]) -> str:
    """As `sbatch --array` takes them."""
    return ",".join(map(str, numbers))


class FolderRun:
    def __init__(
        self,
        input: FolderShards,
        asked: RowOptions,
        raw: bool,
        columns: Sequence[str],
        cache: str | None,
    ) -> None:
        self._asked, self._form = asked, form_for(asked, raw, columns)
        self._cache = cache
        self._input = input

    def run(self, runner: Runner) -> tuple[Status, bool]:
        """Returns the status of all its parts, and whether a window had paused."""
        settings = settings_of(runner.identity(), self._asked, self._form, self._cache)
        with self._input.opened(settings, self._form) as folder:
            return self._update(folder, runner)

    def _update(self, folder: OutputFolder, runner: Runner) -> tuple[Status, bool]:
        asked, form, began = self._asked, self._form, datetime.now(UTC)
        self._tell_plan(folder)
        # Parts of these same options show that the columns exist.
        unchecked = () if any(part.rows for part in folder.parts.values()) else form.chosen
        paused = is_told = False

        def submit(
            rows: Iterator[InputRow],
            taken: Iterable[list[bytes]],
            on_key: Callable[[int, bytes], None],
        ) -> Batch:
            nonlocal unchecked, is_told
            batch = runner.submit(checking_columns(rows, asked, form.raw, unchecked), taken, on_key)
            unchecked = ()
            if not (status := batch.status()).done:
                if not (is_told or folder.plan.staying):
                    progress.tell_reuse(status)
                is_told = True
                runner.start()
            return batch

        def wait(batch: Batch) -> Status:
            nonlocal paused
            paused = progress.follow(batch, runner.doing)
            return batch.status()

        def fill_parts() -> Iterator[Status]:
            cutter = PartCutter(folder, self._input.reader.read, asked)
            with closing(run_windows(cutter, submit, wait, runner.max_pending_rows())) as ended:
                for status in ended:
                    yield status
                    tell_parts(folder)

        windows = [*fill_parts()]
        if not any(window.cancelled for window in windows) and folder.plan_again():
            windows += fill_parts()
        return _status_of(folder, windows, began), paused

    def _tell_plan(self, folder: OutputFolder) -> None:
        plan = folder.plan
        counts = {"kept": len(plan.staying), "stale": len(plan.stale), "shards": len(plan.to_read)}
        text = "parts    {kept:,} are up to date and {stale:,} are stale; {shards:,} shards to read"
        progress.tell(text.format_map(counts), "folder_opened", **counts)


def tell_parts(folder: OutputFolder) -> None:
    parts, rows = len(folder.parts), sum(part.rows for part in folder.parts.values())
    text = f"parts    {parts:,} so far, with {rows:,} rows"
    progress.tell(text, "window_ended", parts=parts, rows=rows)


def _status_of(folder: OutputFolder, windows: Sequence[Status], began: datetime) -> Status:
    """The rows and flags of every part, with the tokens of this run. It is no one batch's."""
    parts, now = folder.parts.values(), datetime.now(UTC)
    failed = sum(part.failed for part in parts)
    succeeded = sum(part.rows - part.failed - part.cancelled for part in parts)
    # A cancelled window can end within a part, which is then not written.
    cancelled = max(sum(part.cancelled for part in parts), sum(w.cancelled for w in windows))
    computed = sum(w.succeeded - w.reused for w in windows)
    return Status(
        id="",
        state="cancelled" if cancelled else "completed",
        owner=next((w.owner for w in windows), ""),
        priority=0,
        key=None,
        total=succeeded + failed + cancelled,
        succeeded=succeeded,
        failed=failed,
        cancelled=cancelled,
        pending=0,
        usage=sum((w.usage for w in windows), Usage()),
        replaced_usage=Usage(),
        flags=dict(sum((Counter(part.flags) for part in parts), Counter[str]())),
        fingerprints=dict(sum((Counter(w.fingerprints) for w in windows), Counter[str]())),
        created_at=began,
        started_at=next((w.started_at for w in windows if w.started_at), None),
        finished_at=now,
        rows_per_second=None,
        seconds_left=None,
        waiting=None,
        shared=sum(w.shared for w in windows),
        shared_usage=sum((w.shared_usage for w in windows), Usage()),
        cache=next((w.cache for w in windows), None),
        reused=max(succeeded - computed, 0),
    )
