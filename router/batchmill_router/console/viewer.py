"""The console on one output file: the few routes of the API that reading a batch needs."""

from collections.abc import Callable

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from batchmill.follow import MAX_PAGE_ROWS, PAGE_ROWS, Summary
from batchmill.outputs import usage_object
from batchmill.protocol import SUCCEEDED, UNFINISHED, InvalidInput, RowFilter
from batchmill.quality import Scoring, answer_row, relabelling
from batchmill_router.console.origins import is_from_elsewhere, names_loopback
from batchmill_router.console.output_index import OutputIndex
from batchmill_router.console.pages import page_routes

VIEWED = "file"  # the id of its batch
_SCORED = ("gold", "field", "relabel", "against")


def viewer_app(index: OutputIndex, name: str) -> Starlette:
    def me(request: Request) -> object:
        return {"object": "caller", "viewing": VIEWED, "admin": False, "keys": False}

    def summary(request: Request) -> object:
        found = msgspec.structs.asdict(Summary(dict(sorted(index.facets.items())), index.complete))
        return {"object": "batch.summary", "batch": _batch_object(index, name), **found}

    def rows(request: Request) -> object:
        query = request.query_params
        limit = query.get("limit", str(PAGE_ROWS))
        if limit not in map(str, range(1, MAX_PAGE_ROWS + 1)):
            raise InvalidInput(f"`limit` is from 1 to {MAX_PAGE_ROWS}")
        by_confidence = query.get("order") == "confidence"
        page, after = index.page(_filter_in(request), query.get("after"), int(limit), by_confidence)
        return {"object": "list", "data": page, "after": after}

    def counts(request: Request) -> object:
        return index.counts(_filter_in(request), request.query_params.get("after"))

    def score(request: Request) -> object:
        gold, field, relabel, against = map(request.query_params.get, _SCORED)
        scoring = Scoring(gold, field, relabelling(relabel or ""), against)
        for result in index.results():
            scoring.add(answer_row(result))
        return {"object": "batch.score", "score": scoring.score()}

    def row(request: Request) -> object:
        return index.row(request.path_params["row"])

    batch = f"/v1/batches/{VIEWED}"
    answers = {
        "/v1/me": me,
        batch: lambda request: _batch_object(index, name),
        f"{batch}/summary": summary,
        f"{batch}/counts": counts,
        f"{batch}/score": score,
        f"{batch}/rows": rows,
        f"{batch}/rows/{{row}}": row,
        "/v1/{other:path}": lambda request: None,
    }
    routes = [Route(path, _guarded(answer)) for path, answer in answers.items()]
    return Starlette(routes=[*routes, *page_routes(is_local=True)])


def _filter_in(request: Request) -> RowFilter:
    query = request.query_params
    try:
        below = float(query["confidence_below"]) if "confidence_below" in query else None
    except ValueError:
        raise InvalidInput("`confidence_below` is a number, such as 0.8") from None
    return RowFilter(tuple(query.getlist("where")), query.get("text", ""), confidence_below=below)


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
    succeeded, unfinished = index.facets[SUCCEEDED], index.facets[UNFINISHED]
    counts = {"total": index.rows, "completed": succeeded, "failed": index.rows - succeeded}
    return {
        "id": VIEWED,
        "object": "batch",
        "metadata": {"name": name},
        "request_counts": counts,
        "usage": usage_object(index.usage),
        "batchmill": {"state": "completed", "has_rows": True, "unfinished": unfinished},
    }
