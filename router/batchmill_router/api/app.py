"""The API as an ASGI application. It keeps no state of its own, so any number can run."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request

from batchmill.config import HttpConfig, LiveConfig, ServiceConfig
from batchmill.protocol import QueueUnavailable
from batchmill.store import Connection, fleet, owners
from batchmill.transport import RedisTransport
from batchmill_router.api.dependencies import ApiState, State, takes
from batchmill_router.api.http.errors import ApiError, answer_failures
from batchmill_router.api.http.form_key import KeyInForm
from batchmill_router.api.http.keys import Keys
from batchmill_router.api.http.slots import AllSlots
from batchmill_router.api.http.specification import specification_of
from batchmill_router.api.memory import Trimming
from batchmill_router.api.objects import Object
from batchmill_router.api.pacing import ReplicaEnd
from batchmill_router.api.routes import actions as action_routes
from batchmill_router.api.routes import answers as answer_routes
from batchmill_router.api.routes import batches as batch_routes
from batchmill_router.api.routes import caches as cache_routes
from batchmill_router.api.routes import calls as call_routes
from batchmill_router.api.routes import checks as check_routes
from batchmill_router.api.routes import downloads as download_routes
from batchmill_router.api.routes import files as file_routes
from batchmill_router.api.routes import quality as quality_routes
from batchmill_router.api.routes import queue as queue_routes
from batchmill_router.api.routes import reports as report_routes
from batchmill_router.api.routes import rows as row_routes
from batchmill_router.api.routes import staging as staging_routes
from batchmill_router.api.routes import tokens as token_routes
from batchmill_router.api.routes import uploads as upload_routes
from batchmill_router.console import page_routes
from batchmill_router.intake import Background, Validator

RECONNECT_SECONDS = 10  # for Redis to come back, before a request gets a 503
READY_SECONDS = 2

_STARTED = int(time.time())
probes = APIRouter()
models = APIRouter(prefix="/v1/models")


@probes.get("/health")
async def health(state: State) -> Object:
    if state.validating.done():
        raise ApiError(503, "validation has stopped; the service's log has the cause")
    return {"status": "ok"}


@probes.get("/ready")
async def ready(state: State) -> Object:
    """Batches can be taken whenever Redis answers, even with every model at zero replicas."""
    try:
        async with asyncio.timeout(READY_SECONDS):
            await fleet.read(state.connection)
    except (QueueUnavailable, TimeoutError):
        # The cause has Redis's address, and this route needs no key.
        raise ApiError(503, "Redis does not answer", code="queue_unavailable") from None
    return {"status": "ok"}


@probes.get("/openapi.json", include_in_schema=False)
async def specification(request: Request) -> Object:
    return specification_of(request.app)


@models.get("")
async def list_models(state: State) -> Object:
    return {"object": "list", "data": [_model(name) for name in await state.names()]}


@models.get("/{name:path}")
async def retrieve_model(name: str, state: State) -> Object:
    fleet.check_model(name, await state.names())
    return _model(name)


def _model(name: str) -> Object:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "batchmill"}


def create_app(config: ServiceConfig, redis: str, keys: Keys, is_alone: bool = True) -> FastAPI:
    """Replicas that are not alone share the limits on each owner's open requests."""
    http = config.http or HttpConfig()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        queue = RedisTransport(Connection(redis, RECONNECT_SECONDS))
        background = Background(Connection(redis, RECONNECT_SECONDS))
        validator = Validator(background.connection, background.children, http.max_upload_bytes)
        validating = asyncio.create_task(background.run(validator.run()))
        # Without keys there is one owner, who may have it all.
        keeping = [asyncio.create_task(owners.keep_room(queue.connection))] if keys else []
        slots = AllSlots(None if is_alone else queue.connection)
        keeping.append(asyncio.create_task(slots.keep()))
        app.state.api = ApiState(
            config, http, keys, LiveConfig(config), slots, queue, background, validator, validating
        )
        try:
            yield
        finally:
            for task in (validating, *keeping):
                task.cancel()
            await asyncio.wait([validating, *keeping])
            await background.run(app.state.api.preflight.close())
            await background.close()
            await queue.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(probes)
    for direct in (answer_routes, token_routes):  # these count what is open themselves
        app.include_router(direct.routes)
    of_openai = (file_routes, download_routes, upload_routes, batch_routes)
    further = (action_routes, row_routes, quality_routes, check_routes, report_routes, cache_routes)
    of_client = (staging_routes, call_routes, queue_routes)
    for routes in (models, *(each.routes for each in (*of_openai, *further, *of_client))):
        app.include_router(routes, dependencies=[takes("requests")])
    app.router.routes += page_routes(is_local=not (keys or http.allow_anonymous))
    answer_failures(app)
    app.add_middleware(KeyInForm)  # outside whatever looks at the key or the method
    app.add_middleware(ReplicaEnd)
    app.add_middleware(Trimming)
    return app
