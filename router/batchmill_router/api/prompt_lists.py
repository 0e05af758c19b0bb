"""A text completion with several prompts: a row for each, and their answers as one."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from batchmill.protocol import MAX_CHOICES, MAX_ROW_CHARACTERS, Completion, RowError, StoredResult
from batchmill.transport import Piece
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.objects import Object

MAX_ANSWER_BYTES = 128 << 20  # for all of a request's prompts

_OF_PROMPTS = re.compile(rb'\[\s*["\[]')  # and not of token ids
# A body has these for its one prompt. Of several prompts, each choice has them, as in vLLM.
_OF_ONE_PROMPT = ("prompt_token_ids", "prompt_logprobs", "context_logits")

Fields = dict[str, Raw]


def prompts_in(fields: Fields) -> list[Raw]:
    """Empty unless the request has several."""
    given = fields.get("prompt", b"")
    prompts = msgspec.json.decode(given, type=list[Raw]) if _OF_PROMPTS.match(given) else []
    return prompts if len(prompts) > 1 else []


def bodies_for(fields: Fields, prompts: list[Raw], n: int) -> list[Object]:
    """`n` is set in each, since a choice's index depends on it before any result shows it."""
    if len(prompts) * n > MAX_CHOICES:
        raise ApiError(
            400,
            f"`prompt` lists {len(prompts):,} prompts, each with an `n` of {n}, and a request can "
            f"have {MAX_CHOICES:,} choices; send fewer, or submit a batch",
            param="prompt",
        )
    shared = sum(len(name) + len(value) for name, value in fields.items() if name != "prompt")
    if len(fields["prompt"]) + shared * len(prompts) > MAX_ROW_CHARACTERS:
        raise ApiError(
            413,
            "with its other fields counted for each prompt, the request is over "
            f"{MAX_ROW_CHARACTERS:,} bytes; send fewer prompts, or submit a batch",
            param="prompt",
        )
    return [{**fields, "prompt": prompt, "n": n} for prompt in prompts]


async def as_one(answers: list[AsyncGenerator[Piece, None]], n: int) -> AsyncGenerator[Piece, None]:
    """The pieces of one answer that has all their choices. The first failure stops the others."""
    joined, arriving = _Joined(n), asyncio.Queue[Piece | Exception](1)

    async def follow(number: int, answer: AsyncGenerator[Piece, None]) -> None:
        try:
            async with aclosing(answer):
                async for piece in answer:
                    await arriving.put(joined.placed(number, piece))
        except Exception as error:
            await arriving.put(error)

    following = [asyncio.create_task(follow(*each)) for each in enumerate(answers)]
    try:
        unfinished, has_opened = len(answers), False
        while unfinished:
            if isinstance(piece := await arriving.get(), Exception):
                raise piece
            if piece.record and piece.record.error:
                yield piece
                return
            unfinished -= piece.record is not None
            if piece.deltas or piece.opened:
                yield Piece(piece.deltas, None if has_opened else piece.opened)
                has_opened = True
        yield Piece(record=await asyncio.to_thread(joined.record))
    finally:
        for task in following:
            task.cancel()


class _Joined:
    def __init__(self, n: int) -> None:
        self._n = n
        self._bodies: dict[int, Fields] = {}
        self._size = 0
        self._last: StoredResult | None = None

    def placed(self, number: int, piece: Piece) -> Piece:
        """A piece of the answer to the prompt with this number, as part of the whole."""
        record = piece.record
        if record and record.completion:
            body = msgspec.json.decode(record.completion.body, type=Fields)
            repeated = sum(len(body.get(name, b"")) for name in _OF_ONE_PROMPT) * (self._n - 1)
            self._size += record.completion.size + repeated
            if self._size > MAX_ANSWER_BYTES:
                problem = f"the answers are over {MAX_ANSWER_BYTES:,} bytes"
                raise ApiError(413, f"{problem}; send fewer prompts, or submit a batch")
            self._bodies[number], self._last = body, record
        elif record and record.error:
            record = replace(record, error=_of_prompt(number, record.error))
        deltas = [replace(delta, index=number * self._n + delta.index) for delta in piece.deltas]
        return Piece(deltas, piece.opened, record)

    def record(self) -> StoredResult:
        assert self._last and self._last.completion
        choices: list[Object] = []
        usage: Object = {}
        for _, body in sorted(self._bodies.items()):
            own = {name: body.pop(name) for name in _OF_ONE_PROMPT if name in body}
            for choice in msgspec.json.decode(body["choices"], type=list[Fields]):
                choices.append({**choice, **own, "index": len(choices)})
            usage = _sum(usage, msgspec.json.decode(body["usage"]))
        whole = msgspec.json.encode({**self._bodies[0], "choices": choices, "usage": usage})
        return replace(self._last, completion=Completion(whole, self._last.completion.usage))


def _of_prompt(number: int, error: RowError) -> RowError:
    if error.param not in (None, "prompt"):
        return error
    return replace(error, message=f"`prompt[{number}]`: {error.message}", param=f"prompt[{number}]")


def _sum(total: Object, usage: Object) -> Object:
    def added(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _sum(total.get(name, {}), value)
        return total.get(name, 0) + value

    return total | {name: added(name, value) for name, value in usage.items()}
