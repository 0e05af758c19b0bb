"""Loads a model as `run` does, on a private queue, and gives it rows whose outcome is known."""

import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from batchmill.client import Batch, Client
from batchmill.config import ModelConfig, ServiceConfig
from batchmill.doctor import Finding, failure_of
from batchmill.follow import Status
from batchmill.protocol import BatchmillError
from batchmill_router.doctor.trial_rows import (
    POOLING_ROWS,
    judge_pooling,
    judge_rows,
    judge_speed,
    speed_rows,
    trial_rows,
)
from batchmill_router.local import local_service
from batchmill_workers.model import load_model

# A CPU is full with the first, and a fast GPU needs the last.
SPEED_ROUNDS = (64, 512, 4096)
LONG_ENOUGH_SECONDS = 5

Watch = Callable[[Batch, Callable[[], str]], Status]


def run_trial(name: str, model: ModelConfig, watch: Watch) -> Iterator[Finding]:
    """`watch` waits for a batch, given what the start is busy with. A failure keeps the log."""
    folder, failed = Path(tempfile.mkdtemp(prefix="batchmill-doctor-")), False
    try:
        # Defaults such as a `response_format` are meant for other rows than these.
        with closing(_trial(name, replace(model, defaults={}), folder, watch)) as findings:
            for finding in findings:
                if finding.status == "failed":
                    failed, log = True, folder / "service.log"
                    if log.exists() and str(log) not in str(finding):
                        finding = replace(finding, message=f"{finding.message} (log: {log})")
                yield finding
    finally:
        if not failed:
            shutil.rmtree(folder)


def _trial(
    name: str, model: ModelConfig, folder: Path, watch: Watch
) -> Generator[Finding, None, None]:
    check = "load"
    try:
        loaded = load_model(model)
        pools = loaded.files.is_for_pooling or model.engine.get("runner") == "pooling"
        rows = POOLING_ROWS if pools else trial_rows(is_chat=loaded.template is not None)
        service = local_service(ServiceConfig({name: model}), folder)
        with service as (url, ray), Client(url) as client, ray:
            batch = client.submit(rows, model=name)
            status = watch(batch, ray.doing)
            seconds = ((status.started_at or status.created_at) - status.created_at).total_seconds()
            message = f"Ray and {name} started in {seconds:,.0f} s"
            yield Finding(check, "ok", message, None, {"seconds": seconds})
            if pools:
                yield judge_pooling(*batch.results())
                return
            yield from judge_rows({result.custom_id: result for result in batch.results()})
            check = "speed"
            yield _measure(client, name, lambda batch: watch(batch, ray.doing))
    except BatchmillError as error:
        yield failure_of(check, error, "read the log, and docs/troubleshooting.md")


def _measure(client: Client, name: str, wait: Callable[[Batch], Status]) -> Finding:
    """Larger and larger batches, until one takes long enough to time."""
    for count in SPEED_ROUNDS:
        batch = client.submit(speed_rows(count), model=name)
        status = wait(batch)
        assert status.finished_at
        seconds = (status.finished_at - (status.started_at or status.created_at)).total_seconds()
        if status.failed or seconds >= LONG_ENOUGH_SECONDS:
            break
    ready = sum(model.ready for model in client.fleet())
    return judge_speed(list(batch.results()), max(seconds, 0.001), ready)
