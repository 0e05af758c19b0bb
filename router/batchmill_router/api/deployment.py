"""The API as a Serve deployment."""

from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from ray import serve

from batchmill.errors import QueueUnavailable
from batchmill.settings import ServiceConfig, redis_url
from batchmill.store import fleet
from batchmill.store.connection import Connection
from batchmill_router.api.keys import check_exposure


class Api:
    def __init__(self, router: Any, config: ServiceConfig, redis: str | None) -> None:
        check_exposure(config)
        self._connection = Connection(redis_url(redis), patience=0)

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = FastAPI(openapi_url=None)

        @app.get("/health")
        async def health() -> JSONResponse:
            return JSONResponse({"status": "ok"})

        @app.get("/ready")
        async def ready() -> JSONResponse:
            try:
                await fleet.look(self._connection)
            except QueueUnavailable:
                return JSONResponse({"status": "unavailable"}, 503)
            return JSONResponse({"status": "ok"})

        return app


def bind(router: Any, config: ServiceConfig, redis: str | None, options: dict[str, Any]) -> Any:
    deployment = serve.deployment(serve.ingress()(Api), **{"name": "api", **options})
    return deployment.bind(router, config, redis)
