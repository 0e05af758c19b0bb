"""Pausing, resuming, reordering and deleting a batch, which OpenAI's API lacks."""

from fastapi import APIRouter, Request
from msgspec import Struct

from batchmill_router.api.batch_routes import find_batch, retrieve
from batchmill_router.api.bodies import json_body
from batchmill_router.api.dependencies import OWN_ORIGIN, State, Who
from batchmill_router.api.objects import Object
from batchmill_router.api.specification import takes_json

routes = APIRouter(prefix="/v1/batches", dependencies=[OWN_ORIGIN])


class PriorityBody(Struct, frozen=True, forbid_unknown_fields=True):
    priority: int


@routes.post("/{id}/pause")
async def pause(id: str, state: State, who: Who) -> Object:
    await find_batch(state, who, id)
    await state.queue.pause(id, True)
    return await retrieve(id, state, who)


@routes.post("/{id}/resume")
async def resume(id: str, state: State, who: Who) -> Object:
    await find_batch(state, who, id)
    await state.queue.pause(id, False)
    return await retrieve(id, state, who)


@routes.post("/{id}/priority", openapi_extra=takes_json(PriorityBody))
async def prioritize(id: str, request: Request, state: State, who: Who) -> Object:
    await find_batch(state, who, id)
    asked = await json_body(request, PriorityBody)
    await state.queue.prioritize(id, asked.priority, limited=not who.is_admin)
    return await retrieve(id, state, who)


@routes.delete("/{id}")
async def delete(id: str, state: State, who: Who) -> Object:
    """Remove the batch with its rows and results. Its tokens stay in the usage."""
    await find_batch(state, who, id)
    await state.queue.delete(id)
    return {"id": id, "object": "batch", "deleted": True}
