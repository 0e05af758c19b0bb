"""Clients of a private queue: that of `batchmill.local`, and that of a run."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import Any

from batchmill.client.sync_batch import Batch
from batchmill.client.sync_client import Client
from batchmill.protocol import BatchSpec, InputRow, InvalidInput, Row
from batchmill.submit import RUN_LABEL, EarlierResults, Submission
from batchmill.transport import RedisTransport


class OwningClient(Client):
    """It stops its service when it closes, and waits for a batch only while `check` passes."""

    def __init__(self, url: str, service: ExitStack, check: Callable[[], None]) -> None:
        super().__init__(url)
        self._inner._waiter.check = check
        self._stop = weakref.finalize(self._thread, service.close)  # at the latest, on exit

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stop()


class ResumingClient(Client):
    """For a queue that has only ever served one model with one set of settings."""

    def resume(
        self,
        rows: Iterable[InputRow],
        engine: dict[str, Any],
        check: Callable[[Row], object],
        is_sample: bool,
        **options: Any,
    ) -> tuple[Batch, int]:
        """As `submit`, but rows keep their results from earlier runs. Also returns how many did.

        `check` is shown each row, and can raise a `Refusal`.
        """
        assert isinstance(self._transport, RedisTransport)
        with closing(EarlierResults(self._transport.connection, engine)) as earlier:
            self._thread.run(earlier.load())
            submission = Submission(
                self._transport.stage,
                BatchSpec.among(options | {"labels": earlier.labels}),
                parallel=True,
                earlier=earlier.take,
                check=check,
                on_refusal=options.get("on_refusal"),
            )
            batch = self.batch(self._publish(submission, rows))
            self._thread.run(earlier.retire(is_sample))
        return batch, earlier.reused

    def last_run(self) -> Batch:
        """The queue may also have batches that were made in the console."""
        for status in self.batches():
            if RUN_LABEL in self._thread.run(self._transport.labels(status.id)):
                return self.batch(status.id)
        raise InvalidInput("the last run's batch has been deleted; run it again")
