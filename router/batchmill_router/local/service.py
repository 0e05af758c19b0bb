"""Sets up a service on this machine, for `run`, `serve` and `batchmill.local` alike."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from batchmill.client import LoopThread
from batchmill.config import ServiceConfig
from batchmill.store import Connection, adopt_storage, fleet, owners
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.private_redis import private_redis
from batchmill_router.local.state_dir import locked, prepared


@contextmanager
def local_service(
    config: ServiceConfig,
    folder: Path,
    redis: str | None = None,
    *,
    storage_id: str | None = None,
    may_scale: bool = False,
) -> Iterator[tuple[str, LocalRay]]:
    """Yield the URL of a queue that is ready for batches, and the Ray to enter to run them.

    Without `redis`, the queue is a private one in `folder`. `storage_id` is for a storage that
    can move; see `choose_storage`.
    """
    with ExitStack() as stack:
        folder = prepared(folder) if redis else stack.enter_context(locked(folder))
        url = redis or stack.enter_context(private_redis(folder))
        with closing(LoopThread()) as thread:
            queue = Connection(url)
            try:
                # An unusable queue or a misspelt model should not cost the start of Ray.
                others = thread.run(fleet.read(queue)).services if redis else []
                thread.run(queue.warn_of_unsafe_settings())
                ray = LocalRay(config, url, folder, may_scale=may_scale)
                thread.run(adopt_storage(queue, config.storage, storage_id, alone=not others))
                thread.run(owners.adopt_limits(queue, config.owners, alone=not others))
            finally:
                thread.run(queue.close())
        yield url, ray
