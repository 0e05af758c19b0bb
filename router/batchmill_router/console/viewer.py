"""The console on one output file: the few routes of the API that reading a batch needs."""

from collections.abc import Callable

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from batchmill.follow import MAX_PAGE_ROWS, PAGE_ROWS, Summary
from batchmill.protocol import FAILED_ROW, SUCCEEDED, InvalidInput, RowFilter
from batchmill_router.console.origins import is_from_elsewhere, names_loopback
from batchmill_router.console.output_index import OutputIndex
from batchmill_router.console.pages import page_routes

BATCH = "file"  # its id


def viewer_app(index: OutputIndex, name: str) -> Starlette:
    def me(request: Request) -> object:
        return {"object": "caller", "viewing": BATCH, "admin": False, "keys": False}

    def summary(request: Request) -> object:
        found = msgspec.structs.asdict(Summary(dict(sorted(index.facets.items())), index.complete))
        return {"object": "batch.summary", "batch": _batch_object(index, name), **found}

    def rows(request: Request) -> object:
        query = request.query_params
        wanted = RowFilter(tuple(query.getlist("where")), query.get("text", ""))
        limit = query.get("limit", str(PAGE_ROWS))
        if limit not in map(str, range(1, MAX_PAGE_ROWS + 1)):
            raise InvalidInput(f"`limit` is from 1 to {MAX_PAGE_ROWS}")
        page, after = index.page(wanted, query.get("after"), int(limit))
        return {"object": "list", "data": page, "after": after}

    def row(request: Request) -> object:
        return index.row(request.path_params["row"])

    batch = f"/v1/batches/{BATCH}"
    answers = {
        "/v1/me": me,
        f"{batch}/summary": summary,
        f"{batch}/rows": rows,
        f"{batch}/rows/{{row}}": row,
        "/v1/{other:path}": lambda request: None,
    }
    routes = [Route(path, _guarded(answer)) for path, answer in answers.items()]
    return Starlette(routes=[*routes, *page_routes(is_local=True)])


def _guarded(answer: Callable[[Request], object]) -> Callable[[Request], Response]:
    def endpoint(request: Request) -> Response:
        if is_from_elsewhere(request.headers) or not names_loopback(request.headers):
            return _failure(403, "only the viewer's own page, at a loopback address, can ask")
        try:
            found = answer(request)
        except InvalidInput as error:
            return _failure(400, str(error))
        if found is None:
            return _failure(404, "the file has no such row or batch")
        return Response(msgspec.json.encode(found), media_type="application/json")

    return endpoint


def _failure(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message}}, status)


def _batch_object(index: OutputIndex, name: str) -> dict[str, object]:
    usage, succeeded, failed = index.usage, index.facets[SUCCEEDED], index.facets[FAILED_ROW]
    return {
        "id": BATCH,
        "object": "batch",
        "status": "completed",
        "metadata": {"name": name},
        "request_counts": {"total": index.rows, "completed": succeeded, "failed": failed},
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        },
        "batchmill": {"state": "completed", "has_rows": True},
    }
