"""Looking at the start of an uploaded file before it becomes a batch."""

from collections import defaultdict
from contextlib import aclosing, closing
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict

from batchmill.inputs import AS_RECORDS
from batchmill.protocol import ParsedRow, Refusal, Row, ServiceError
from batchmill.store import NoSuchFile, TableOptions, files, fleet
from batchmill.submit import RowBuilder
from batchmill_router.api import tables
from batchmill_router.api.batch_routes import RowsBody
from batchmill_router.api.bodies import json_body
from batchmill_router.api.dependencies import OWN_ORIGIN, ApiState, Owner, State
from batchmill_router.api.objects import Object
from batchmill_router.api.preflight import RenderedRow, error_of
from batchmill_router.api.replies import json_reply
from batchmill_router.api.specification import takes_json

SAMPLE_ROWS, SAMPLE_BYTES = 100, 4 << 20
RECORDS_SHOWN = 10

routes = APIRouter(prefix="/v1", dependencies=[OWN_ORIGIN])

Sample = list[tuple[Row, ParsedRow]]


@routes.get("/files/{id}/records")
async def records(id: str, state: State, owner: Owner, encoding: str | None = None) -> Response:
    """An upload's columns, and its first records."""
    options = TableOptions(await _name_of(state, owner, id), AS_RECORDS, encoding=encoding)
    sample = await state.background.run(_sample(state, owner, id, options, {}))
    found = [msgspec.json.decode(row.metadata) or {} for row, _ in sample]
    columns = list(dict.fromkeys(name for record in found for name in record))
    return json_reply({"object": "list", "columns": columns, "data": found[:RECORDS_SHOWN]})


@routes.post("/batches/check", openapi_extra=takes_json(RowsBody))
async def check(request: Request, state: State, owner: Owner) -> Response:
    """The first rows that this would create: each prompt with its tokens, or why it fails."""
    asked = await json_body(request, RowsBody)
    overrides = asked.all_overrides() | ({"model": asked.model} if asked.model else {})
    options = asked.table_options(await _name_of(state, owner, asked.input_file_id))
    names = state.config.names | (await fleet.read(state.connection)).names

    async def reply() -> Response:
        async with state.background.turns.for_preflight(owner):
            sample = await _sample(state, owner, asked.input_file_id, options, overrides)
            return json_reply(await _checked(state, sample, names))

    return await state.background.run(reply())


async def _name_of(state: ApiState, owner: str, id: str) -> str:
    if file := (await files.describe(state.connection, owner, [id])).get(id):
        return file.filename
    raise NoSuchFile(id)


async def _sample(
    state: ApiState, owner: str, id: str, options: TableOptions, overrides: dict[str, Any]
) -> Sample:
    background = state.background
    content = files.content(background.connection, id)
    sample, size = Sample(), 0
    async with (
        background.turns.with_child(owner, is_brief=True),
        aclosing(tables.rows_of(content, options, tables.MAX_CHILD_BYTES, SAMPLE_ROWS)) as chunks,
    ):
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
