"""`batchmill run` into a folder: only the parts that it lacks, a window of rows at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime

import typer

from batchmill.cli import progress
from batchmill.cli.run_job import Job
from batchmill.cli.runners import Runner
from batchmill.client import Batch, run_windows
from batchmill.follow import Status
from batchmill.inputs import Reader
from batchmill.outputs import (
    FolderStorage,
    OutputFolder,
    PartCutter,
    checking_columns,
    form_for,
    settings_of,
    shards_of,
)
from batchmill.protocol import InputRow, RowOptions, Usage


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


class FolderShards:
    """Making one finds the input's files, and neither reads them nor starts anything."""

    def __init__(self, reader: Reader, job: Job, asked: RowOptions) -> None:
        assert job.output
        self.reader = reader
        found = reader.files(job.sources)
        reader.read(found)  # which refuses at once a file that cannot hold rows
        self.storage = FolderStorage(job.output)
        self.shards = shards_of(job.sources, found, asked, self.storage)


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
        self._reader, self._storage, self._shards = input.reader, input.storage, input.shards

    def run(self, runner: Runner) -> tuple[Status, bool]:
        """Returns the whole folder's status, and whether a window had paused."""
        with self._storage.claimed():
            return self._update(runner)

    def _update(self, runner: Runner) -> tuple[Status, bool]:
        asked, form, began = self._asked, self._form, datetime.now(UTC)
        settings = settings_of(runner.identity(), asked, form, self._cache)
        folder = OutputFolder(self._storage, self._shards, settings, form)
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
            cutter = PartCutter(folder, self._reader.read, asked)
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
