"""Which of a service's two routers works. For a moment both may, which leases make safe."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import structlog

from batchmill.protocol import QueueUnavailable
from batchmill.store import Connection, QueueRefused, fleet

LEAD_SECONDS = 3.0
ASK_SECONDS = 0.25

log = structlog.get_logger()


async def while_leading(
    connection: Connection, service: str, work: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    """Until cancelled, run `work` whenever the other router does not. Its failure is raised."""
    me = secrets.token_hex(8)

    async def until_leading_is(wanted: bool) -> None:
        while True:
            try:
                if await fleet.lead(connection, service, me, LEAD_SECONDS) == wanted:
                    return
            except QueueRefused:
                raise
            except QueueUnavailable:
                pass  # neither can take over meanwhile
            await asyncio.sleep(ASK_SECONDS)

    try:
        while True:
            await until_leading_is(True)
            log.info("router_leading")
            async with asyncio.TaskGroup() as tasks:
                working = tasks.create_task(work())
                await until_leading_is(False)
                working.cancel()
            log.warning("router_standing_by")
    finally:
        with suppress(QueueUnavailable, TimeoutError):
            async with asyncio.timeout(2):
                await fleet.lead(connection, service, me, 0)
