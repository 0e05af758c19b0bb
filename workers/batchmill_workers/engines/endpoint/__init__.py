"""Servers of vLLM or SGLang that others run. Token ids go out and come back.

Each server has a replica of its own, so the queue keeps a prefix on one server, and shares the work
out, as it does among our own engines.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError
from batchmill_workers.engines.endpoint import survey
from batchmill_workers.engines.endpoint.connection import ServerConnection, ServerError
from batchmill_workers.engines.endpoint.engine import EndpointEngine
from batchmill_workers.engines.endpoint.model_info import info_from_files
from batchmill_workers.engines.engine import Engine
from batchmill_workers.profile import ModelFiles

RETRY_SECONDS = 1.0


async def start(
    config: ModelConfig,
    files: ModelFiles,
    opening: str,
    number: int,
    on_wait: Callable[[str], None],
) -> Engine:
    """Wait for the server with this number, for `stall_seconds` at most, or raise `ServiceError`.

    `opening` is the delimiter that starts the model's reasoning.
    """
    assert config.endpoint
    urls = config.endpoint.roots
    if 1 < len(urls) <= number:  # the next try gets the number that is then free
        raise ServiceError("the replica that it replaces has not stopped yet")
    url = urls[number % len(urls)]
    info = await asyncio.to_thread(info_from_files, config, files)
    deadline = time.monotonic() + config.stall_seconds
    while True:
        try:
            return await EndpointEngine.start(url, config, info, opening)
        except ServerError as error:
            cause = f"the server {url} is away: {error}"
        if time.monotonic() > deadline:
            raise ServiceError(cause)
        on_wait(cause)
        await asyncio.sleep(RETRY_SECONDS)


def check_servers(config: ModelConfig) -> list[str]:
    """Raise `ServiceError` if one has another model, or none answers. Says why any is away."""
    assert config.endpoint
    urls = config.endpoint.roots

    async def why_away(url: str) -> str | None:
        async with aclosing(ServerConnection(url, config)) as connection:
            try:
                await survey.survey(connection, config)
            except ServerError as error:
                return f"the server {url} is away: {error}"
        return None

    async def ask_all() -> list[str | None]:
        return await asyncio.gather(*map(why_away, urls))

    with ThreadPoolExecutor(1) as thread:  # the caller may have a loop of its own, as in a notebook
        away = list(filter(None, thread.submit(asyncio.run, ask_all()).result()))
    if len(away) == len(urls):
        raise ServiceError(f"{away[0]}; check the URL, or wait until it has loaded its model")
    return away
