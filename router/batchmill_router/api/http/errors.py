"""Every failure, in the shape of OpenAI's errors."""

import re
from importlib.metadata import version

import structlog
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from batchmill.protocol import BatchmillError, BatchNotFound, QueueUnavailable, QuotaExceeded
from batchmill.store import FORMAT, needs_a_person

log = structlog.get_logger()

_NO_RETRY = {"x-should-retry": "false"}  # OpenAI's SDKs and our client would otherwise try again
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    409: _NO_RETRY,
    413: {"connection": "close"},  # or the client would send the rest before it looked
    429: {"retry-after": "2"},
}


class ApiError(BatchmillError):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def too_many(limit: str) -> ApiError:
    return ApiError(429, limit, code="too_many_requests")


def no_batch(batch: str) -> ApiError:
    return ApiError(404, f"there is no batch {batch!r}", code="not_found")


def explained(request: Request, error: Exception) -> ApiError:
    match error:
        case BatchNotFound():
            return no_batch(request.path_params.get("id", ""))
        case BatchmillError() if error.status:
            if isinstance(error, QueueUnavailable):
                log.warning("queue_unavailable", cause=str(error))
            return ApiError(error.status, str(error), param=error.param, code=error.code)
        case RequestValidationError():
            name, cause = error.errors()[0]["loc"][-1], error.errors()[0]["msg"]
            return ApiError(400, f"`{name}`: {cause}", param=name)
        case HTTPException() if other := _other_release(request.url.path):
            return other
        case HTTPException():
            return ApiError(
                error.status_code,
                f"there is no {request.method} {request.url.path}; /openapi.json lists the routes",
                code="unknown_url",
            )
        case ClientDisconnect():
            return ApiError(400, "the request was cut short")
    log.error("request_failed", path=request.url.path, exc_info=error)
    return ApiError(500, "the service failed; its log has the cause")


def _other_release(path: str) -> ApiError | None:
    if not (found := re.match(r"/v1/queue/([0-9]{0,6})", path)) or found[1] == str(FORMAT):
        return None
    older = "the service" if int(found[1] or 1) > FORMAT else "this client"
    problem = f"the service runs Batchmill {version('batchmill')}, and this client another release"
    return ApiError(400, f"{problem}; upgrade {older}", code="other_release")


def error_object(error: ApiError) -> dict[str, object]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    about = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": about}


async def _respond(request: Request, raised: Exception) -> JSONResponse:
    error = explained(request, raised)
    is_lasting = needs_a_person(raised) or isinstance(raised, QuotaExceeded)
    headers = _NO_RETRY if is_lasting else _HEADERS.get(error.status)
    return JSONResponse(error_object(error), error.status, headers)


def answer_failures(app: FastAPI) -> None:
    expected = (BatchmillError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, _respond)
