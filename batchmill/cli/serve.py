"""`batchmill serve`: the long-running service."""

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import structlog
import typer

from batchmill.cli import options, progress
from batchmill.client import Client
from batchmill.private_service import require_servers
from batchmill.settings import REDIS_VARIABLE, default_state_dir, service_config
from batchmill.store import fleet
from batchmill.store.connection import without_secrets

log = structlog.get_logger()


def serve(
    model: Annotated[
        str | None, typer.Option(help="A hub name or a folder; with --config, one of its models.")
    ] = None,
    config: options.Config = None,
    engine_args: options.EngineArgs = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the log and a private queue."),
    ] = None,
    redis: options.Redis = None,
) -> None:
    """Serve models until stopped, on the queue that is named or else on a private one."""
    if model is None and config is None:
        raise typer.BadParameter("give --model or --config")
    settings = service_config(model, config, options.engine_args_from(engine_args))
    require_servers()
    from batchmill_router.launcher import LocalService
    from batchmill_router.private_redis import private_redis
    from batchmill_router.state_dir import locked, prepared

    folder = state_dir or default_state_dir()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        url = redis or os.environ.get(REDIS_VARIABLE) or settings.redis
        if url:
            folder = prepared(folder)
        else:
            folder = stack.enter_context(locked(folder))
            url = stack.enter_context(private_redis(folder))
        with Client(url) as client:  # an unusable queue should not cost the start of Ray
            others = client._thread.run(fleet.look(client._connection)).services
            for warning in client._thread.run(client._connection.warnings()):
                log.warning("redis_can_lose_rows", advice=warning)
            service = LocalService(settings, url, folder)
            if settings.storage or not others:  # else the services that are running decide
                before = client._use_storage(settings.storage)
                if before and not settings.storage:
                    log.warning("storage_turned_off", was=without_secrets(before))
        stack.enter_context(service)
        log.info("service_starting", redis=without_secrets(url), log=str(service.log))
        progress.wait_for(lambda: service.wait_until_ready(0.5), service.doing)
        log.info("service_ready", models=list(settings.names))
        try:
            while True:
                service.check()
                time.sleep(0.5)
        except KeyboardInterrupt:
            log.info("service_stopping")
