"""What the engine needs of a server, whichever program it is."""

from collections.abc import AsyncGenerator, Iterable
from hashlib import sha256
from typing import Any, Protocol

from msgspec import Struct

from batchmill.protocol import SAMPLING_FIELDS, Refusal
from batchmill_workers.engines.engine import Candidates, Output, Sampling

# Every sequence is streamed, since its first token shows that it has left the server's queue, and
# a proxy drops a silent connection. If nobody reads along, so many tokens share an event.
QUIET_EVENT_TOKENS = 128


class ModelCard(Struct, frozen=True):
    """An entry of `/v1/models`."""

    id: str
    owned_by: str = ""
    root: str | None = None  # what was loaded
    parent: str | None = None  # of an adapter
    max_model_len: int | None = None


class ModelCards(Struct, frozen=True):
    data: list[ModelCard]


class ServerFacts(Struct, frozen=True):
    program: str  # with its version, if it tells
    loaded: str  # a hub name or a folder
    context: int
    cache_tokens: int = 0


class EngineServer(Protocol):
    """All raise `ServerError`."""

    async def facts(self) -> ServerFacts: ...

    async def tokenize(self, text: str) -> list[int]: ...

    def admit(self, sampling: Sampling) -> None:
        """Raise `Refusal` for what it would not honour."""

    def run(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output, None]:
        """It may also stop at a token that only the server takes for an end."""


def shared_fields(sampling: Sampling) -> dict[str, Any]:
    """Those that both programs name alike. All are given, so that no server's default applies."""
    fields = {name: getattr(sampling, name) for name in SAMPLING_FIELDS}
    fields |= {"top_p": max(sampling.top_p, 1e-6), "top_k": max(sampling.top_k, 0) or -1}
    fields["stop_token_ids"] = sampling.stop_token_ids
    fields["stream_interval"] = 1 if sampling.stream else QUIET_EVENT_TOKENS
    if sampling.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    return fields


def salt_of(sampling: Sampling) -> dict[str, str]:
    """A digest, since it has an owner's name."""
    salt = sampling.cache_salt
    return {"cache_salt": sha256(salt.encode()).hexdigest()} if salt else {}


def candidates_of(token: int, logprob: float, others: Iterable[tuple[int, float]]) -> Candidates:
    """Neither program gives ranks, so a token that is not among the others comes next."""
    ordered = sorted((dict(others) | {token: logprob}).items(), key=lambda each: -each[1])
    ranked = [(id, its, rank) for rank, (id, its) in enumerate(ordered, start=1)]
    return sorted(ranked, key=lambda each: each[0] != token)


def cannot(param: str, why: str) -> Refusal:
    message = f"`{param}` cannot go to this model's server: {why}"
    return Refusal(message, param=param, code="unsupported_parameter")
