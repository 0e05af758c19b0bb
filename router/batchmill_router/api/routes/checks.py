"""Looking at the start of an uploaded file before it becomes a batch."""

from collections import defaultdict

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict

from batchmill.inputs import FIRST_LOOK
from batchmill.protocol import InvalidInput, Refusal, Row, RowOptions, ServiceError
from batchmill.store import NoSuchFile, files, fleet
from batchmill.submit import overrides_of
from batchmill_router.api.dependencies import OWN_ORIGIN, ApiState, Owner, State, takes
from batchmill_router.api.http.bodies import json_body
from batchmill_router.api.http.replies import json_reply, while_connected
from batchmill_router.api.http.specification import takes_json
from batchmill_router.api.objects import Object
from batchmill_router.api.routes.batches import RowsBody
from batchmill_router.intake import Reading, RenderedRow, Sample, error_of, read

RECORDS_SHOWN = 10

routes = APIRouter(prefix="/v1", dependencies=[OWN_ORIGIN, takes("jobs")])


@routes.get("/files/{id}/records")
async def records(id: str, state: State, owner: Owner, encoding: str | None = None) -> Response:
    """An upload's columns, and its first records."""
    options = RowOptions(prompt=FIRST_LOOK, encoding=encoding)
    sample = await state.background.run(_sample(state, owner, id, options))
    found = [msgspec.json.decode(row.metadata) or {} for row, _ in sample]
    columns = list(dict.fromkeys(name for record in found for name in record))
    return json_reply({"object": "list", "columns": columns, "data": found[:RECORDS_SHOWN]})


@routes.post("/batches/check", openapi_extra=takes_json(RowsBody))
async def check(request: Request, state: State, owner: Owner) -> Response:
    """The first rows that this would create: each prompt with its tokens, or why it fails."""
    asked = await json_body(request, RowsBody)
    overrides_of(asked)  # a bad one is refused before a child starts
    names = await state.names()

    async def reply() -> Response:
        sample = await _sample(state, owner, asked.input_file_id, RowOptions.among(asdict(asked)))
        return json_reply(await _checked(state, owner, sample, names))

    return await while_connected(request.receive, state.background.run(reply()))


async def _sample(state: ApiState, owner: str, id: str, options: RowOptions) -> Sample:
    connection, children = state.background.connection, state.background.children
    if not (file := (await files.describe(connection, owner, [id])).get(id)):
        raise NoSuchFile(id)
    reading = Reading(file.filename, options, files.usual_limit(None) + file.bytes)
    (sample,) = [each async for each in read(connection, children, owner, id, reading)]
    return Sample(sample)


async def _checked(state: ApiState, owner: str, sample: Sample, names: dict[str, str]) -> Object:
    rendered: dict[int, RenderedRow] = {}
    by_model: defaultdict[str, list[Row]] = defaultdict(list)
    for row, parsed in sample:
        name = parsed.refusal or fleet.model_for(parsed.model, names)
        if isinstance(name, Refusal):
            rendered[row.index] = RenderedRow(error=error_of(name))
        else:
            by_model[names[name]].append(row)
    contexts, warnings = {}, []
    for model, rows in by_model.items():
        try:
            if model not in state.config.models:
                raise ServiceError("another service on this queue has it")
            found = await state.preflight.render(owner, model, state.config.models[model], rows)
        except (ServiceError, InvalidInput) as error:
            warnings.append(f"the rows for {model} were not rendered or counted: {error}")
        else:
            contexts[model] = found.context
            warnings += found.warnings
            rendered |= {row.index: each for row, each in zip(rows, found.rows, strict=True)}
    data = [
        {"line": row.line, "custom_id": row.custom_id, "url": parsed.url}
        | {"request": msgspec.Raw(row.body or b"null")}
        | asdict(rendered.get(row.index, RenderedRow()))
        for row, parsed in sample
    ]
    return {"object": "list", "data": data, "contexts": contexts, "warnings": warnings}
