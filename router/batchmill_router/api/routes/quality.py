"""Scoring and escalating a batch, for the console. The client does both by itself."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import AsyncExitStack
from functools import partial

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from batchmill.follow import results_by_reading
from batchmill.protocol import Result, WrongState
from batchmill.quality import (
    DEFAULT_AGREE,
    Score,
    Scoring,
    answer_row,
    check_escalation,
    is_escalated,
    next_step,
    relabelling,
)
from batchmill.store import BatchState, RetryOrder, batches, fleet
from batchmill.transport import wire
from batchmill_router.api.dependencies import OWN_ORIGIN, ApiState, State, Visible, Who, takes
from batchmill_router.api.http.bodies import json_body
from batchmill_router.api.http.replies import json_reply
from batchmill_router.api.http.specification import takes_json
from batchmill_router.api.objects import Object
from batchmill_router.api.routes.actions import for_a_while
from batchmill_router.api.routes.batches import object_of

SAMPLE_SECONDS = 3600  # that the second step waits for the first; after that, it takes a call
POLL_SECONDS = 0.5

routes = APIRouter(prefix="/v1/batches", dependencies=[OWN_ORIGIN])


class EscalateBody(Struct, frozen=True, forbid_unknown_fields=True):
    model: wire.Short
    agree: float = DEFAULT_AGREE


@routes.get("/{id}/score", dependencies=[takes("reads")])
async def score(
    batch: Visible,
    state: State,
    who: Who,
    gold: str | None = None,
    field: str | None = None,
    relabel: str = "",
    against: str | None = None,
) -> Response:
    """An ended batch's answers against a column of its input. Ask again while `score` is null."""
    if batch.with_rows().is_active:
        raise WrongState(f"{batch.id} has not ended; wait for its end, or cancel it first")
    scoring = Scoring(gold, field, relabelling(relabel), against)

    async def scored() -> Score:
        async for result in _results(state, batch, who.name):
            scoring.add(answer_row(result))
        return scoring.score()

    key = (batch.id, batch.finished, gold, field, relabel, against)
    found = await state.background.shared(who.name, key, scored)
    return json_reply({"object": "batch.score", "score": found})


@routes.post("/{id}/escalate", openapi_extra=takes_json(EscalateBody))
async def escalate(batch: Visible, request: Request, state: State, who: Who) -> Object:
    """Give a completed batch's sample to a larger model, and then its doubtful rows."""
    asked, queue = await json_body(request, EscalateBody), state.background.queue
    check_escalation(asked.model, asked.agree)
    fleet.check_model(asked.model, await state.names())
    if batch.with_rows().state != "completed":
        raise WrongState(f"{batch.id} has not completed; wait for that, or rerun what is left")

    async def step() -> bool:
        """Whether another is to follow."""
        status = await queue.status(batch.id)
        if status.state != "completed" or is_escalated(status, asked.model, asked.agree):
            return False
        found = await next_step(status, _results(state, batch, who.name), asked.model, asked.agree)
        await queue.retry(batch.id, RetryOrder.escalating(found), as_admin=False)
        return found.agreed is None

    async def steps() -> None:
        if await step():
            sampling.set_result(None)
            give_up = time.monotonic() + SAMPLE_SECONDS
            while await queue.running([batch.id]):
                if time.monotonic() > give_up:
                    return
                await asyncio.sleep(POLL_SECONDS)
            await step()

    sampling = Future[None]()
    async with AsyncExitStack() as slot:
        await slot.enter_async_context(state.slots.one(who.name, "escalations"))
        await for_a_while(state, steps(), slot.pop_all(), asyncio.wrap_future(sampling))
    return await object_of(state, await batches.describe_one(state.connection, batch.id))


def _results(state: ApiState, batch: BatchState, owner: str) -> AsyncIterator[Result]:
    turn = partial(state.background.turns.of, owner)
    return results_by_reading(state.background.connection, batch.id, turn)
