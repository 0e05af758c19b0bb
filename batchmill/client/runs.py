"""The client of `run`, which finds the batches of an output again by their label."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from msgspec import Struct

from batchmill.client.spooled_program import SpooledProgram
from batchmill.client.sync_batch import Batch
from batchmill.client.sync_client import Client
from batchmill.follow import Status
from batchmill.protocol import BatchSpec, InputRow, InvalidInput, ModelIdentity, QueueOptions, Row
from batchmill.submit import (
    FORMAT_1_RUN_LABEL,
    JOB_LABEL,
    RUN_LABEL,
    CacheCheck,
    Submission,
    chunks_of,
)
from batchmill.transport import RedisTransport


class RunName(Struct, frozen=True):
    """Digests that the batches of a run have as labels. Those of format 1 have neither."""

    output: str
    job: str = ""  # in a state folder: its input and its model

    @property
    def labels(self) -> dict[str, str]:
        return {RUN_LABEL: self.output} | ({JOB_LABEL: self.job} if self.job else {})


class RunClient(Client):
    def __init__(
        self, url: str | None, identities: Mapping[str, ModelIdentity] | None = None
    ) -> None:
        """`identities` are those of a private queue's models, whose service may never start."""
        super().__init__(url)
        self._is_private = identities is not None
        if identities and isinstance(self._transport, RedisTransport):
            self._transport.identities.update(identities)

    def submit_for(
        self, run: RunName, rows: Iterable[InputRow | str], options: Mapping[str, Any], **how: Any
    ) -> Batch:
        """As `submit`. `how` is as for a `Submission`."""
        spec = BatchSpec.among({**options, "labels": run.labels})
        submission = Submission(self._transport.stage, spec, parallel=True, **how)
        return self.batch(self._publish(submission, rows))

    def start_program(
        self,
        run: RunName,
        program: SpooledProgram,
        options: Mapping[str, Any],
        check: Callable[[Row], object],
    ) -> None:
        """`check` is shown each call that the cache does not know, on the client's thread."""
        spec = BatchSpec.among({**options, "labels": run.labels})
        program.start(self._thread, partial(self._inner._open_batch, spec, check))

    def known(
        self, rows: Iterable[InputRow], options: Mapping[str, Any], run: RunName | None
    ) -> CacheCheck:
        """How many rows the cache of these options knows. Nothing is queued."""
        spec = BatchSpec.among({**options, "labels": run.labels if run else {}})
        with self._thread.enter(submission := Submission(self._transport.stage, spec)):
            for chunk in chunks_of(rows):
                self._thread.run(submission.add(chunk))
            return self._thread.run(submission.look_up())

    def identity(self, name: str) -> ModelIdentity:
        return self._thread.run(self._transport.identity(name))

    def replicas_of(self, model: str) -> int:
        return self._thread.run(self._inner._replicas_of(model))

    def max_pending_rows(self) -> int | None:
        """The caller's quota. Raises `QuotaExceeded` if it can submit nothing."""
        return self._thread.run(self._transport.stage(QueueOptions()).open()).max_rows

    def runs(self) -> Iterator[tuple[RunName, Status]]:
        """The caller's batches of `run`, newest first."""
        for status in self.batches(owner=self._thread.run(self._transport.caller())):
            if not (status.cache or self._is_private):
                continue
            labels = self._thread.run(self._transport.labels(status.id))
            if RUN_LABEL in labels or FORMAT_1_RUN_LABEL in labels:
                yield RunName(labels.get(RUN_LABEL, ""), labels.get(JOB_LABEL, "")), status

    def last_run(self, run: RunName) -> Batch:
        for its_run, status in self.runs():
            if its_run == run:
                return self.batch(status.id)
        raise InvalidInput(
            "the last run's batch has been deleted; run it again, which reuses its answers"
        )
