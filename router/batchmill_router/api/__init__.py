"""The HTTP API, as the Serve application's ingress. Importing this loads no web framework."""

from typing import Any

from batchmill.config import ServiceConfig
from batchmill_router.api.http.keys import check_exposure

# For each node that runs Serve's proxy. Without it, Serve holds whole files in memory.
PROXY_ENVIRONMENT = {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.pacing.proxy_middleware"
}


def serve_options(config: ServiceConfig) -> dict[str, Any]:
    """The arguments of `serve.start` for a service on this machine."""
    if config.http is None:
        return {"proxy_location": "Disabled"}
    return {"http_options": {"host": config.http.host, "port": config.http.port}}


def in_front_of(router: Any, config: ServiceConfig, **options: Any) -> Any:
    """The API's deployment, with `router` as its child."""
    from batchmill_router.api.deployment import bind

    return bind(router, config, options)
