"""Where the batches of `run` go: to a service, or to a private one on this machine."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from batchmill.cli import progress
from batchmill.cli.run_job import Job, on_its_service
from batchmill.cli.used_controls import UsedControls
from batchmill.client import Batch, CacheCheck, RunClient, RunName, SpooledProgram
from batchmill.config import HttpConfig, ModelConfig, ServiceConfig
from batchmill.follow import Status
from batchmill.protocol import (
    LISTED_CONTROLS,
    BatchmillError,
    BatchNotFound,
    InputRow,
    Refusals,
    Row,
    overlay,
)
from batchmill.quality import Estimate, Estimator

if TYPE_CHECKING:
    from batchmill.private_service import RunQueue

OTHER_OUTPUTS = 4  # whose last batches a state folder keeps, for `--retry` and `reparse`
STREAMS_KEPT = timedelta(days=1)  # on a service, the batches of runs that wrote to a stream


class Runner:
    """One on a service."""

    advice = "see the service's log"

    def __init__(self, client: RunClient, job: Job, run: RunName, cache: str | None) -> None:
        self._run = run
        self._client = client
        self._job = job
        self._cache = cache
        self._replaced: list[str] = []
        self._own: list[Batch] = []

    def submit(
        self,
        rows: Iterable[InputRow],
        taken: Iterable[list[bytes]] = (),
        on_key: Callable[[int, bytes], object] | None = None,
    ) -> Batch:
        """Only the rows that the cache does not know are queued to run.

        If the rows are only some of the input, the others' cache keys are `taken`. `on_key` is
        given the index and the key of each row that is not refused.
        """
        refusals = Refusals()
        self._before_submit()
        batch = self._client.submit_for(
            self._run,
            progress.counted(rows, "reading"),
            self._job.options(self._cache),
            check=self._checker(),
            on_refusal=refusals.add,
            taken=taken,
            on_key=on_key,
        )
        self._own.append(batch)
        self._after_submit()
        progress.tell_refusals(refusals, batch)
        return batch

    def retry(self, flags: list[str]) -> Batch:
        """Reopen the last batch. If it was interrupted, its unfinished rows run as well."""
        self._own.append(batch := self._client.last_run(self._run))
        batch.retry(flags=flags, overrides=self._job.overrides)
        self._replaced.clear()
        return batch

    def estimate(self, estimator: Estimator) -> Estimate:
        options = self._job.options(self._cache)
        for lines in estimator.samples():
            batch = self._client.submit_for(self._run, lines, options, check=self._checker())
            self._own.append(batch)
            self._replaced.append(batch.id)
            if not batch.status().done:
                self.start(batch)
            estimator.begin(progress.watch(batch, self.doing))
            for result in batch.results():
                estimator.add(result)
        return estimator.estimate(self._client.replicas_of(estimator.model))

    def escalate(self, batch: Batch, model: str, agree: float) -> None:
        """Begin the next step."""
        batch.escalate(model, agree=agree, wait=False)

    def models(self) -> list[str]:
        return self._client.models()

    def begin(self, program: SpooledProgram) -> None:
        """Open a batch for its calls. Only those that the cache does not know are queued to run."""
        self._before_submit()
        options = self._job.options(self._cache)
        self._client.start_program(self._run, program, options, self._call_checker())
        self._after_submit()

    def status(self, batch: str) -> Status:
        return self._client.batch(batch).status()

    def start_if_called(self, batch: str) -> None:
        """As `start`, once a program has made a call that must run."""

    def start(self, batch: Batch | None = None) -> None:
        """See to it that a model is on its way. The console is to show `batch`."""

    def stop(self) -> None:
        """No more rows are to run."""

    def doing(self) -> str:
        """What a start is busy with. Raises if it has failed."""
        return ""

    def identity(self) -> dict[str, str]:
        """The model's name, and a digest of each thing that makes its answers what they are."""
        names = [self._job.model] if self._job.model else sorted(self._client.models())
        found = [msgspec.structs.asdict(self._client.identity(name)) for name in names]
        parts = {part: " ".join(each[part] for each in found) for part in next(iter(found), {})}
        return {"model": " ".join(names), **parts}

    def max_pending_rows(self) -> int | None:
        return self._client.max_pending_rows()

    def take_over(self) -> None:
        """Stop what an earlier run of this output left running. Its answers stay in the cache."""
        long_ago = datetime.now(UTC) - STREAMS_KEPT
        for run, status in self._client.runs():
            # Any number of runs can write to their own streams at once.
            is_over = self._job.output or (status.finished_at and status.finished_at < long_ago)
            if run == self._run and is_over:
                self._client.batch(status.id).cancel()
                self._replaced.append(status.id)

    def delete_replaced(self) -> None:
        while self._replaced:
            with suppress(BatchNotFound):
                self._client.batch(self._replaced.pop()).delete()

    def cancel(self) -> None:
        for batch in self._own:
            with suppress(BatchNotFound):
                batch.cancel()

    def _before_submit(self) -> None:
        self.delete_replaced()  # or its owner would need room for both batches

    def _after_submit(self) -> None:
        pass

    def _checker(self) -> Callable[[Row], object]:
        return lambda row: None

    def _call_checker(self) -> Callable[[Row], object]:
        return self._checker()


class LocalRunner(Runner):
    def __init__(
        self,
        client: RunClient,
        job: Job,
        run: RunName,
        queue: "RunQueue",
        larger: dict[str, ModelConfig],
    ) -> None:
        """The `larger` model takes the place of the first, so that one GPU is enough."""
        from batchmill.private_service import RUN_CACHE

        super().__init__(client, job, run, RUN_CACHE)
        self.advice = f"log: {queue.ray.log}"
        self._queue = queue
        self._models = dict(queue.config.models)  # only a program has several
        self._larger = larger
        self._controls = UsedControls(queue.folder, run.output)
        self._judge: Callable[[Row], object] | None = None
        self._running = ExitStack()
        self._started_with: list[str] | None = None  # the controls
        self._is_called = False
        self._changing = threading.RLock()  # a program's calls are checked on the client's thread

    def begin(self, program: SpooledProgram) -> None:
        with self._queue.announced():  # a call may name any model, and none is running yet
            super().begin(program)

    def escalate(self, batch: Batch, model: str, agree: float) -> None:
        if self._models != self._larger:
            self.stop()
            self._models = self._larger
            self._queue.config.models.clear()
            self._queue.config.models.update(self._larger)
        with self._queue.announced():
            super().escalate(batch, model, agree)

    def start_if_called(self, batch: str) -> None:
        if self._is_called and self._started_with is None:
            self.start(self._client.batch(batch))

    def start(self, batch: Batch | None = None) -> None:
        from batchmill.private_service import quick_checks

        queue, used = self._queue, self._controls
        with self._changing:
            for model in self._models.values():
                used.see(msgspec.json.encode(overlay(model.defaults, self._job.overrides)))
            if self._started_with == used.listed:
                return
            self.stop()  # later rows need a control that the engine was started without
            self._started_with = [*(listed := used.listed)]
            for name, model in self._models.items():
                queue.config.models[name] = replace(model, controls=[*model.controls, *listed])
            self._running.enter_context(queue.ray)
        quick_checks(queue.config.models, queue.folder)
        if http := queue.config.http:
            page = f"{http.console_url}#/batches" + (f"/{batch.id}" if batch else "")
            progress.tell(f"console  {page} (once Ray has started)", "console", url=page)

    def stop(self) -> None:
        with self._changing:
            self._started_with = None
            self._running.close()

    def doing(self) -> str:
        with self._changing:
            return "" if self._started_with is None else self._queue.ray.doing()

    def take_over(self) -> None:
        """Any other run's rows would be taken for this model's."""
        others: list[str] = []
        for run, status in self._client.runs():
            self._client.batch(status.id).cancel()
            (self._replaced if run.output == self._run.output else others).append(status.id)
        self._replaced += others[OTHER_OUTPUTS:]

    def _before_submit(self) -> None:
        """The last run can still be retried if this one's input turns out to be bad."""

    def _after_submit(self) -> None:
        from batchmill.private_service import LastRun, RunState

        folder = self._queue.folder
        RunState(folder.parent).note(LastRun(self._run.job, folder.name, self._run.output))
        self.delete_replaced()

    def _checker(self) -> Callable[[Row], object]:
        from batchmill_workers.offline import Preflight, quick_check

        if self._judge is None:
            self._controls.forget()
            judges = [
                Preflight(replace(each, controls=[*LISTED_CONTROLS])).plan
                if self._job.strict
                else quick_check(each)
                for each in self._models.values()
            ]
            # A row does not say which of several models it is for, so its replica judges it.
            self._judge = judges[0] if len(judges) == 1 else super()._checker()
        judge = self._judge

        def check(row: Row) -> None:
            self._controls.see(row.body)
            judge(row)

        return check

    def _call_checker(self) -> Callable[[Row], object]:
        check_row, used = self._checker(), self._controls

        def check(row: Row) -> None:
            before = used.unseen
            check_row(row)
            if used.unseen < before:  # an engine without the control must not get this call
                self.stop()
            self._is_called = True

        return check


def tell_of_wait() -> None:
    text = "waiting for another run, which is using the queue that has the last run's batch"
    progress.tell(text, "queue_in_use")


@contextmanager
def on_service(
    job: Job, url: str, cache: str | None, keeps_answers: bool = True
) -> Iterator[Runner]:
    with RunClient(url) as client:
        run, cache = on_its_service(job, cache)
        runner = Runner(client, job, run, cache if keeps_answers else None)
        runner.take_over()
        try:
            yield runner
        except BaseException:
            with suppress(BatchmillError):  # then the next run does it
                runner.cancel()
            raise
        runner.delete_replaced()


@contextmanager
def on_this_machine(
    job: Job,
    models: dict[str, ModelConfig],
    root: Path,
    http: HttpConfig | None,
    is_retry: bool,
    inherited: Sequence[Path] = (),
    larger: dict[str, ModelConfig] | None = None,
) -> Iterator[Runner]:
    """`job.model` is the first of the `models`, or an alias or an adapter of it, if it is given.

    It takes over the answers of the `inherited` state folders.
    """
    from batchmill.private_service import RunState, job_name
    from batchmill_workers.profile import identity_in

    state, config = RunState(job.own_folder(root)), ServiceConfig(models | (larger or {}))
    identities = {name: identity_in(config, name) for name in config.names}
    name = job.model or next(iter(models))
    id = job_name(job.source(root), name, models[config.names[name]])
    if is_retry:
        run = (last := state.last_run(id)).name
        opening = state.reopened(last, models, http, tell_of_wait)
    else:
        for folder in inherited:
            state.take_queues_of(RunState(folder))
        run = RunName(job.label(root), id)
        opening = state.started(id, run.output, identities[name], models, http)
    with opening as queue, RunClient(queue.url, identities) as client:
        runner = LocalRunner(client, job, run, queue, larger or {})
        runner.take_over()
        try:
            yield runner
        finally:
            runner.stop()
        runner.delete_replaced()


def known_on_this_machine(
    job: Job, name: str, model: ModelConfig, root: Path, rows: Iterable[InputRow]
) -> CacheCheck | None:
    """What `run` would find, or None if there is no state folder yet."""
    from batchmill.private_service import RUN_CACHE, RunState, job_name
    from batchmill_workers.profile import identity_in

    if not root.exists():
        return None
    assert job.model
    identity = identity_in(ServiceConfig(models := {name: model}), job.model)
    id = job_name(job.source(root), job.model, model)
    with (
        RunState(root).started(id, None, identity, models) as queue,
        RunClient(queue.url, {job.model: identity}) as client,
    ):
        run = RunName(job.label(root), id)
        LocalRunner(client, job, run, queue, {}).take_over()
        return client.known(rows, job.options(RUN_CACHE), run)
