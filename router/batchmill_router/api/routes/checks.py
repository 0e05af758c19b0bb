"""Looking at the start of an uploaded file before it becomes a batch."""

from collections import defaultdict
from contextlib import aclosing, closing
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict, replace

from batchmill.inputs import FIRST_LOOK
from batchmill.protocol import ParsedRow, ReadOptions, Refusal, Row, ServiceError
from batchmill.store import NoSuchFile, files, fleet
from batchmill.submit import RowBuilder, overrides_of
from batchmill_router.api.dependencies import OWN_ORIGIN, ApiState, Owner, State
from batchmill_router.api.http.bodies import json_body
from batchmill_router.api.http.replies import json_reply
from batchmill_router.api.http.specification import takes_json
from batchmill_router.api.objects import Object
from batchmill_router.api.routes.batches import RowsBody
from batchmill_router.intake import FEW_ROWS, MAX_CHILD_BYTES, RenderedRow, error_of, rows_of

SAMPLE_BYTES = 4 << 20
RECORDS_SHOWN = 10

routes = APIRouter(prefix="/v1", dependencies=[OWN_ORIGIN])

Sample = list[tuple[Row, ParsedRow]]


@routes.get("/files/{id}/records")
async def records(id: str, state: State, owner: Owner, encoding: str | None = None) -> Response:
    """An upload's columns, and its first records."""
    options = ReadOptions(prompt=FIRST_LOOK, encoding=encoding)
    sample = await state.background.run(_sample(state, owner, id, options, {}))
    found = [msgspec.json.decode(row.metadata) or {} for row, _ in sample]
    columns = list(dict.fromkeys(name for record in found for name in record))
    return json_reply({"object": "list", "columns": columns, "data": found[:RECORDS_SHOWN]})


@routes.post("/batches/check", openapi_extra=takes_json(RowsBody))
async def check(request: Request, state: State, owner: Owner) -> Response:
    """The first rows that this would create: each prompt with its tokens, or why it fails."""
    asked = await json_body(request, RowsBody)
    overrides = overrides_of(asked)
    names = await state.names()

    async def reply() -> Response:
        async with state.background.turns.for_preflight(owner):
            sample = await _sample(state, owner, asked.input_file_id, asked, overrides)
            return json_reply(await _checked(state, sample, names))

    return await state.background.run(reply())


async def _sample(
    state: ApiState, owner: str, id: str, options: ReadOptions, overrides: dict[str, Any]
) -> Sample:
    background, sample, size = state.background, Sample(), 0
    if not (file := (await files.describe(background.connection, owner, [id])).get(id)):
        raise NoSuchFile(id)
    few = replace(options, limit=min(options.limit or FEW_ROWS, FEW_ROWS))
    source = (background.connection, background.turns, owner, id, file.filename)
    async with aclosing(rows_of(*source, few, MAX_CHILD_BYTES)) as chunks:
        with closing(RowBuilder(overrides)) as rows:
            async for items in chunks:
                for row, parsed in filter(None, map(rows.take, items)):
                    sample.append((row, parsed))
                    if (size := size + len(row.body) + len(row.metadata)) > SAMPLE_BYTES:
                        return sample
    return sample


async def _checked(state: ApiState, sample: Sample, names: dict[str, str]) -> Object:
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
            found = await state.preflight.render(model, state.config.models[model], rows)
        except ServiceError as error:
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
