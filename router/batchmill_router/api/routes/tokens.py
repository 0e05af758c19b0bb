"""/tokenize and /detokenize, as vLLM's server has them. They wake no model."""

import asyncio
from functools import partial

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Struct

from batchmill.protocol import ChatRequest, Refusal, RowError
from batchmill.store import fleet
from batchmill_router.api.dependencies import ApiState, State
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.replies import while_connected
from batchmill_router.api.http.specification import takes_json
from batchmill_router.api.routes.answers import Admitted, OpenRequest
from batchmill_router.intake import tokens

routes = APIRouter()


class _ForModel(Struct, frozen=True):
    model: str | None = None


@routes.post("/tokenize", openapi_extra=takes_json(ChatRequest, tokens.TokenStrings))
async def tokenize(request: Request, state: State, asked: Admitted) -> Response:
    """The tokens that the model would read for a `prompt` or for `messages`."""
    return await _reply(request, state, asked, tokens.tokenize)


@routes.post("/detokenize", openapi_extra=takes_json(tokens.DetokenizeRequest))
async def detokenize(request: Request, state: State, asked: Admitted) -> Response:
    """The text of tokens."""
    return await _reply(request, state, asked, tokens.detokenize)


async def _reply(
    request: Request, state: ApiState, asked: OpenRequest, work: tokens.TokenWork
) -> Response:
    model = await asyncio.to_thread(_model_in, asked.text, state.config.names)
    job = partial(tokens.reply_to, work, asked.text)
    in_child = state.preflight.run(asked.owner, model, state.config.models[model], job)
    reply = await while_connected(request.receive, state.background.run(in_child))
    if isinstance(reply, RowError):
        raise ApiError(reply.status_code or 400, reply.message, param=reply.param, code=reply.code)
    await asked.hold(size=len(reply))
    return Response(reply, media_type="application/json")


def _model_in(text: str, names: dict[str, str]) -> str:
    """Only this service's own, since it has no other's files."""
    try:
        name = fleet.model_for(msgspec.json.decode(text, type=_ForModel).model, names)
    except (msgspec.DecodeError, RecursionError) as error:
        problem = f"the body must be a JSON request: {error}".replace("`$.", "`")
        raise ApiError(400, problem) from None
    if isinstance(name, Refusal):
        raise ApiError(name.status, str(name), param=name.param, code=name.code)
    return names[name]
