"""`batchmill serve`: the long-running service."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import structlog
import typer
from msgspec.structs import replace
from typer import Option

from batchmill.cli import options, progress
from batchmill.client import without_secrets
from batchmill.config import (
    OWNERS_FILE_VARIABLE,
    REDIS_VARIABLE,
    HttpConfig,
    default_state_dir,
    service_config,
)
from batchmill.local_client import require_servers
from batchmill.protocol import InvalidInput

log = structlog.get_logger()


def serve(
    model: options.LocalModel = None,
    config: options.Config = None,
    engine_args: options.EngineArgs = None,
    endpoint: options.EndpointUrls = None,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="For the log and a private queue.")
    ] = None,
    redis: options.Redis = None,
    port: Annotated[
        int | None,
        Option(min=1, max=65535, help="Serve the HTTP API and the console on this port."),
    ] = None,
    host: Annotated[
        str | None, Option(help="The HTTP API's address; by default, 127.0.0.1.")
    ] = None,
    allow_anonymous: Annotated[
        bool,
        Option("--allow-anonymous", help="Let other machines use the HTTP API with no key."),
    ] = False,
) -> None:
    """Serve models until stopped, on the queue that is named or else on a private one."""
    if model is None and config is None:
        raise typer.BadParameter("give --model or --config")
    settings = service_config(model, config, options.engine_args_from(engine_args), endpoint)
    http = _http_config(settings.http, host=host, port=port, allow_anonymous=allow_anonymous)
    settings = replace(settings, http=http)
    require_servers(settings.models.values())
    from batchmill.private_service import check_exposure, local_service, quick_checks

    check_exposure(settings)
    if config and config.is_file():  # Ray's processes inherit this
        os.environ.setdefault(OWNERS_FILE_VARIABLE, str(config.absolute()))
    if http:
        check_free(http)
    named = redis or os.environ.get(REDIS_VARIABLE) or settings.redis
    service = local_service(settings, state_dir or default_state_dir(), named, may_scale=True)
    with suppress(KeyboardInterrupt), service as (url, ray), ray:
        quick_checks(settings.models, ray.log.parent)
        log.info("service_starting", redis=without_secrets(url), log=str(ray.log))
        progress.wait_for(lambda: ray.wait_until_ready(0.5), ray.doing)
        addresses = {"url": http.url, "console": http.console_url} if http else {}
        log.info("service_ready", models=list(settings.names), **addresses)
        try:
            while True:
                ray.check()
                time.sleep(0.5)
        except KeyboardInterrupt:
            log.info("service_stopping")


def _http_config(configured: HttpConfig | None, **flags: Any) -> HttpConfig | None:
    given = {name: value for name, value in flags.items() if value}
    if configured or "port" in given:
        return replace(configured or HttpConfig(), **given)
    if given:
        raise typer.BadParameter("--host and --allow-anonymous are for the HTTP API; add --port")
    return None


def check_free(http: HttpConfig) -> None:
    """Serve would find this out after the start of Ray, or share the port with another Serve."""
    family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
    try:
        socket.create_server((http.host, http.port), family=family).close()
    except OSError as error:
        raise InvalidInput(
            f"cannot listen on {http.url}: {error.strerror}; choose another --port"
        ) from error
