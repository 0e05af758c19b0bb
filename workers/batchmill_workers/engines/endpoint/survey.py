"""Meeting a server: which program it is, whether it has the config's model, and what it can do."""

import asyncio
import os
from collections.abc import Awaitable
from pathlib import PurePosixPath
from typing import Any, TypeVar

from msgspec import Struct

from batchmill.config import ENDPOINT_KEY_VARIABLE, ModelConfig
from batchmill.protocol import ServiceError, excerpt
from batchmill_workers.engines import tags
from batchmill_workers.engines.endpoint.connection import ServerConnection, ServerError
from batchmill_workers.engines.endpoint.model_info import given_context
from batchmill_workers.engines.endpoint.server import (
    EngineServer,
    ModelCard,
    ModelCards,
    ServerFacts,
)
from batchmill_workers.engines.endpoint.sglang_server import SglangServer
from batchmill_workers.engines.endpoint.vllm_server import VllmServer
from batchmill_workers.engines.engine import Sampling

T = TypeVar("T")

LIST_SECONDS = 20
_PROGRAMS: dict[str, type[VllmServer | SglangServer]] = {"vllm": VllmServer, "sglang": SglangServer}
_SAMPLE = " The mill's 2 wheels\n\n\tturn: 1234567, naïve 水車 мельница 🌾 x_y=={a}."
_SAMPLED_TOKENS = 24  # of the added ones, from each end
_FORCED = "weir 7 mill"


class Survey(Struct, frozen=True):
    server: EngineServer
    facts: ServerFacts


async def listed(connection: ServerConnection) -> list[ModelCard]:
    """Raises `ServerError` if the server is away, and `ServiceError` if waiting would not help."""
    try:
        async with asyncio.timeout(LIST_SECONDS):
            return (await _firmly(connection, connection.ask("/v1/models", ModelCards))).data
    except TimeoutError:
        raise ServerError(0, f"it has not listed its models in {LIST_SECONDS} s") from None


async def survey(connection: ServerConnection, config: ModelConfig) -> Survey:
    """It raises as `listed` does, and has the server compute nothing."""
    assert config.endpoint
    url, named, cards = connection.url, config.endpoint.model, await listed(connection)
    bases = [card for card in cards if not card.parent and card.owned_by in _PROGRAMS]
    if not bases:
        raise ServiceError(f"{url} lists no model of vLLM or SGLang; give one of their servers")
    for card in bases:
        server = _PROGRAMS[card.owned_by](connection, card)
        facts = await _firmly(connection, server.facts())
        if card.id == named if named else is_named_alike(facts.loaded, config.source):
            break
    else:
        raise ServiceError(
            f"{url} serves {excerpt(facts.loaded)} as {excerpt(card.id)}, and not "
            f"{named or config.source}; name the model that it has, or if that is the same model, "
            f"set `endpoint.model` in a config to {excerpt(card.id)}"
        )
    for name in sorted(config.adapters.keys() - {card.id for card in cards if card.parent}):
        raise ServiceError(f"{url} has no adapter {name}; load it there under that name")
    if (wanted := given_context(config) or 1) > facts.context:
        raise ServiceError(f"{url} has a context of {facts.context:,} tokens, and not {wanted:,}")
    return Survey(server, facts)


def is_named_alike(one: str, other: str) -> bool:
    """Each is a hub name, a folder in the hub's cache, or any other folder."""
    (its_owner, its_name), (owner, name) = _owner_and_name(one), _owner_and_name(other)
    return its_name == name and (its_owner == owner or not (its_owner and owner))


async def check_tokenizer(
    connection: ServerConnection, server: EngineServer, tokenizer: Any
) -> None:
    added = [str(token) for _, token in sorted(tokenizer.added_tokens_decoder.items())]
    text = "".join(dict.fromkeys(added[:_SAMPLED_TOKENS] + added[-_SAMPLED_TOKENS:])) + _SAMPLE
    if await _firmly(connection, server.tokenize(text)) != _encoded(tokenizer, text):
        raise ServiceError(
            f"{connection.url} has another tokenizer than the model's `source`, so it would "
            "misread every prompt; name the model, and the revision, that it has loaded"
        )


async def why_no_grammars(server: EngineServer, tokenizer: Any, opening: str) -> str | None:
    """vLLM's reasoning parser holds a grammar back, though ours allow for reasoning themselves.

    `opening` is the delimiter that starts the model's reasoning.
    """
    structure = tags.structural_tag(tags.text(_FORCED))
    stops = [id for id in [tokenizer.eos_token_id] if id is not None]
    sampling = Sampling(len(_FORCED) + 1, stops, temperature=0, structure=structure)
    prompt, why = _encoded(tokenizer, f"Hello{opening}"), None
    for _ in range(2):  # a server that fails for a moment, or for good, must cost no row
        try:
            ids = [id async for output in server.run(prompt, sampling) for id in output.token_ids]
        except ServerError as error:
            if error.status not in (400, 422, 500):
                raise
            why = f"it refuses xgrammar's structural tags ({error}); start it with that back end"
        else:
            if tokenizer.decode(ids).strip().startswith(_FORCED):
                return None
            why = "it does not hold an answer to a grammar; start it without --reasoning-parser"
        await write_one_token(server)
    return why


async def write_one_token(server: EngineServer) -> None:
    """Raises `ServerError` unless its engine runs."""
    if not [each async for each in server.run([0], Sampling(1, [])) if each.ended_by]:
        raise ServerError(0, "it ends no sequence")


async def _firmly(connection: ServerConnection, asking: Awaitable[T]) -> T:
    try:
        return await asking
    except ServerError as error:
        if error.status in (401, 403):
            raise ServiceError(
                f"{connection.url} wants another key ({error}); put it into the variable that "
                f"`endpoint.key_variable` names, or for --endpoint into {ENDPOINT_KEY_VARIABLE}"
            ) from None
        if 300 <= error.status < 429 or error.status == 501:
            raise ServiceError(
                f"{connection.url} answers {error.status} ({error}); give the URL of a server of "
                "vLLM or SGLang itself, with a model that generates text"
            ) from None
        raise


def _encoded(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))


def _owner_and_name(source: str) -> tuple[str, str]:
    parts = PurePosixPath(source.lower()).parts or ("",)
    for part in parts:
        if part.startswith("models--"):
            owner, _, name = part.removeprefix("models--").rpartition("--")
            return owner, name
    is_hub_name = len(parts) == 2 and source[0].isalnum() and not os.path.isdir(source)  # noqa: PTH112
    return parts[0] if is_hub_name else "", parts[-1]
