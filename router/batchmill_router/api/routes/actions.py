"""What can be done to a batch. OpenAI's API has only `cancel`. The client and console use all."""

import asyncio
from asyncio import FIRST_COMPLETED
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from typing import Any

from fastapi import APIRouter, Request
from msgspec import Struct

from batchmill.protocol import Escalation, Priority, RowFilter, WrongState
from batchmill.store import RetryOrder, batches
from batchmill.transport import wire
from batchmill_router.api.dependencies import OWN_ORIGIN, ApiState, Caller, State, Visible, Who
from batchmill_router.api.http.bodies import json_body
from batchmill_router.api.http.specification import takes_json
from batchmill_router.api.objects import Object
from batchmill_router.api.routes.batches import object_of

PATIENCE_SECONDS = 30  # proxies close a connection that is silent for a minute

routes = APIRouter(prefix="/v1/batches")


class PriorityBody(Struct, frozen=True, forbid_unknown_fields=True):
    priority: Priority


class RetryBody(Struct, frozen=True, forbid_unknown_fields=True):
    where: list[str] | None = None
    text: str | None = None
    flags: list[str] = []
    confidence_below: float | None = None
    overrides: dict[str, Any] = {}
    model: str | None = None
    escalation: Escalation | None = None  # a step that the client has worked out
    id: wire.Short | None = None  # of several calls with the same one, only one takes effect


@routes.post("/{id}/cancel")
async def cancel(batch: Visible, state: State) -> Object:
    await state.queue.cancel(batch.id)
    now = await _object(state, batch.id)
    if now["status"] != "cancelled":
        raise WrongState(f"{batch.id} cannot be cancelled: its status is {now['status']}")
    return now


@routes.post("/{id}/retry", openapi_extra=takes_json(RetryBody))
async def retry(batch: Visible, request: Request, state: State, who: Who) -> Object:
    async with AsyncExitStack() as slot:
        await slot.enter_async_context(state.slots.one(who.name, "jobs"))
        asked = await json_body(request, RetryBody)
        wanted = RowFilter.of(asked.where, asked.text, asked.confidence_below, asked.flags)
        changes = asked.overrides | ({"model": asked.model} if asked.model else {})
        order, as_admin = RetryOrder(wanted, changes), _as_admin(state, who)
        order = RetryOrder.escalating(asked.escalation) if asked.escalation else order
        retrying = state.background.queue.retry(batch.id, order, asked.id, as_admin)
        await for_a_while(state, retrying, slot.pop_all())
    return await _object(state, batch.id)


@routes.post("/{id}/pause", dependencies=[OWN_ORIGIN])
async def pause(batch: Visible, state: State, who: Who) -> Object:
    await state.queue.pause(batch.id, True, _as_admin(state, who))
    return await _object(state, batch.id)


@routes.post("/{id}/resume", dependencies=[OWN_ORIGIN])
async def resume(batch: Visible, state: State, who: Who) -> Object:
    await state.queue.pause(batch.id, False, _as_admin(state, who))
    return await _object(state, batch.id)


@routes.post("/{id}/priority", dependencies=[OWN_ORIGIN], openapi_extra=takes_json(PriorityBody))
async def prioritize(batch: Visible, request: Request, state: State, who: Who) -> Object:
    asked = await json_body(request, PriorityBody)
    await state.queue.prioritize(batch.id, asked.priority, _as_admin(state, who))
    return await _object(state, batch.id)


@routes.delete("/{id}", dependencies=[OWN_ORIGIN])
async def delete(batch: Visible, state: State) -> Object:
    """Remove the batch with its rows and results. Its tokens stay in the usage."""
    await for_a_while(state, state.background.queue.delete(batch.id), nullcontext())
    return {"id": batch.id, "object": "batch", "deleted": True}


async def _object(state: ApiState, id: str) -> Object:
    return await object_of(state, await batches.describe_one(state.connection, id))


def _as_admin(state: ApiState, who: Caller) -> bool:
    """Without keys, whoever reaches the service runs it."""
    return who.is_admin or not state.keys


async def for_a_while(
    state: ApiState,
    work: Awaitable[None],
    holding: AbstractAsyncContextManager[Any],
    *enough: "asyncio.Future[None]",
) -> None:
    """The work goes on without its caller, who also leaves once one of `enough` is done."""

    async def held() -> None:
        async with holding:
            await state.background.run(work)

    working = asyncio.ensure_future(held())
    working.add_done_callback(lambda task: task.cancelled() or task.exception())  # no log
    await asyncio.wait([working, *enough], timeout=PATIENCE_SECONDS, return_when=FIRST_COMPLETED)
    if working.done():
        working.result()
