"""A row's answer as deltas, for a caller who reads it while it is written."""

from collections.abc import Callable

from msgspec import Struct

from batchmill.protocol import Delta, Usage
from batchmill.store import Opened, Written
from batchmill_workers.finish import Settled, settled
from batchmill_workers.model import Model, Tokenizer
from batchmill_workers.prompt import Plan
from batchmill_workers.respond.completion import calls_of, prompt_text
from batchmill_workers.respond.generation import Generation
from batchmill_workers.respond.stop_checker import floor_of


class _Source(Struct, frozen=True):
    model: Model
    tokenizer: Tokenizer
    plan: Plan
    opened: Opened


class LiveAnswer:
    """It may lag behind the engine. What it has not given by the end is in the row's result."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._source: _Source | None = None
        self._generations: dict[int, Generation] = {}
        self._unread: set[int] = set()
        self._sent: dict[int, Settled] = {}
        self._searched = 0
        self._has_opened = False

    def begin(self, model: Model, tokenizer: Tokenizer, plan: Plan, opened: Opened) -> None:
        self._source = _Source(model, tokenizer, plan, opened)
        self._changed()  # its prompt counts from here

    def grew(self, index: int, generation: Generation) -> None:
        self._generations[index] = generation
        self._unread.add(index)
        self._changed()

    def searched(self, tokens: int) -> None:
        self._searched = tokens
        self._changed()

    @property
    def used(self) -> Usage:
        assert self._source
        written = sum(len(each.token_ids) for each in self._generations.values())
        read = self._source.plan.prompt_tokens
        return Usage(read, completion_tokens=written + self._searched)

    def unread(self) -> dict[int, list[int]]:
        """A copy of the choices that have grown, for `read`."""
        indexes, self._unread = sorted(self._unread), set()
        return {index: self._generations[index].token_ids.copy() for index in indexes}

    def read(self, choices: dict[int, list[int]]) -> Written:
        """What is newly settled. This blocks."""
        assert self._source
        deltas = [delta for index, ids in choices.items() for delta in self._deltas(index, ids)]
        is_first = bool(deltas) and not self._has_opened
        self._has_opened |= is_first
        return Written(deltas, self._source.opened if is_first else None)

    def _deltas(self, index: int, ids: list[int]) -> list[Delta]:
        assert self._source
        model, tokenizer, plan = self._source.model, self._source.tokenizer, self._source.plan
        request = plan.request
        if request.token_limit == 0:
            return []
        if ids and ids[-1] in plan.sampling.stop_token_ids:
            ids = ids[:-1]
        ids = tokenizer.without_loose_bytes(ids)
        text = tokenizer.decode_escaped(ids, plan.guided)[0]
        now = settled(model, request, text, plan.reasoning_open, floor_of(tokenizer, plan, ids))
        deltas = []
        if index not in self._sent and request.echo:
            deltas.append(Delta(index, content=prompt_text(tokenizer, plan)))
        sent = self._sent.get(index, Settled("", "", []))
        if more := now.reasoning[len(sent.reasoning) :]:
            deltas.append(Delta(index, reasoning=more))
        if more := now.content[len(sent.content) :]:
            deltas.append(Delta(index, content=more))
        calls = calls_of(model, request, now.calls, f"{self._source.opened.id}:{index}")
        deltas += [Delta(index, tool_calls=[call]) for call in calls[len(sent.calls) :]]
        self._sent[index] = Settled(
            max(sent.content, now.content, key=len),
            max(sent.reasoning, now.reasoning, key=len),
            max(sent.calls, now.calls, key=len),
        )
        return deltas
