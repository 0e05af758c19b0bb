"""The API as a Serve deployment."""

from typing import Any

from fastapi import FastAPI
from ray import serve

from batchmill.config import ServiceConfig, configure_logging, redis_url
from batchmill.protocol import ServiceError
from batchmill_router.api import memory
from batchmill_router.api.app import create_app
from batchmill_router.api.http.keys import Keys, check_exposure

MAX_REQUESTS = 4096  # each direct answer is one for as long as it waits or is written


class Api:
    def __init__(self, router: Any, config: ServiceConfig, is_alone: bool) -> None:
        """`router` is never called. Serve deploys only what the ingress is bound to."""
        configure_logging()
        check_exposure(config)
        self._app = create_app(config, redis_url(None), Keys.from_environment(), is_alone)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        if (validating := self._app.state.api.validating).done():
            error = None if validating.cancelled() else validating.exception()
            raise ServiceError(f"validation has stopped: {error!r}") from error


def bind(router: Any, config: ServiceConfig, options: dict[str, Any]) -> Any:
    actor = options["ray_actor_options"] | {"runtime_env": {"env_vars": memory.ENVIRONMENT}}
    options = options | {"max_ongoing_requests": MAX_REQUESTS, "ray_actor_options": actor}
    deployment = serve.deployment(serve.ingress()(Api), name="api", **options)
    return deployment.bind(router, config, options["num_replicas"] == 1)
