"""Answers a row with one model: plan, generate or pool, finish."""

import asyncio
import contextlib
import functools
import re
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar, cast

import structlog
from msgspec import Struct, json, structs

from batchmill.config import ModelConfig
from batchmill.protocol import (
    ChatRequest,
    Completion,
    ModelIdentity,
    Refusal,
    Row,
    overlay,
    request_of,
)
from batchmill.store import Opened
from batchmill_workers.engines import Engine, EngineFactory, endpoint, vllm_engine
from batchmill_workers.limits import NotQuick, quickly
from batchmill_workers.model import Model, Tokenizer, fingerprint_of, load_model
from batchmill_workers.profile import revision_of
from batchmill_workers.prompt import (
    Plan,
    Planner,
    PoolingPlan,
    Tokenizing,
    alone,
    is_greedy_by_default,
)
from batchmill_workers.respond.caching import Identities, stamped, still_holds
from batchmill_workers.respond.completion import (
    OtherTokenizer,
    completion_of,
    finished_again,
    opened_for,
    with_earlier_choices,
)
from batchmill_workers.respond.generation import Generation, generate
from batchmill_workers.respond.live import LiveAnswer
from batchmill_workers.respond.planning import Planning, plan_together
from batchmill_workers.respond.pooling import pooled_completion
from batchmill_workers.respond.tasks import in_seats
from batchmill_workers.respond.thread_queue import UNFINISHED, IsLate, ThreadQueue, outcome_of

log = structlog.get_logger()

T = TypeVar("T")

# Rows that share a prefix come side by side, and share the engine's cache only if they stay so.
MAX_HOLD_UP_SECONDS = 1.0  # how long one that is slow to plan may hold up those behind it
# Above these sizes, a row has a thread to itself.
_SMALL_BYTES = 4000
_SMALL_MESSAGES = 16
_SMALL_TOKENS = 1000
_STRUCTURE = re.compile(rb'"(?:response_format|structured_outputs)":')


class _ReadAhead(Struct, frozen=True):
    """What can be read of a model while its weights load."""

    tokenizer: Tokenizer
    revision: str
    identities: Identities


class Responder:
    def __init__(
        self,
        name: str,
        config: ModelConfig,
        model: Model,
        engine: Engine,
        ahead: _ReadAhead | None = None,
    ) -> None:
        """Use `start`. This blocks while it reads what has not been read `ahead`."""
        self._name = name
        self._config = config
        self._model = model
        if ahead and ahead.tokenizer.is_still(engine.info.tokenizer):
            self._tokenizer = ahead.tokenizer
        else:
            self._tokenizer = Tokenizer(model, engine.info.tokenizer)
        self.weights = ahead.revision if ahead else revision_of(model.files.folder)
        self.identities = Identities.read(config, model)
        if ahead and ahead.identities != self.identities:
            log.warning("nothing_cached", model=name, cause="its files changed while it loaded")
            self.identities = Identities()
        self._fingerprint = fingerprint_of(config, model, engine.info, self.weights)
        self._planner = Planner(config, model, self._tokenizer, engine.info)
        together = functools.partial(plan_together, self._tokenizer)
        self._planning = ThreadQueue("planning", together, MAX_HOLD_UP_SECONDS)
        # For finishing, and for the planning that cannot wait its turn.
        self._quick_work = ThreadQueue("quick-work", _each_quickly)
        # However many rows are slow to plan or to finish, they take one thread between them.
        self._slow_rows = ThreadPoolExecutor(1, "slow-rows")
        self._slow_steps = 0
        self.engine = engine
        self.defaults = overlay(engine.info.defaults, config.defaults)  # of a request's fields
        self._config_defaults = json.encode(overlay({}, config.defaults))

    @property
    def steps(self) -> int:
        """Rises while rows get on, in the engine or through the thread for slow ones."""
        return self.engine.steps + self._slow_steps

    @classmethod
    async def start(
        cls,
        name: str,
        config: ModelConfig,
        engine_factory: EngineFactory | None = None,
        *,
        rank: int = 0,
        on_wait: Callable[[str], None] = lambda cause: None,
    ) -> Self:
        """Load the model, or raise `ServiceError`. Without a factory, the config names the engine.

        Of an endpoint's servers, it takes the one at its `rank` among the model's replicas.
        """
        model = await asyncio.to_thread(load_model, config)
        await asyncio.to_thread(model.digest)  # a `tool_parser` that does not fit fails here
        for warning in model.files.warnings:
            log.warning("profile_warning", model=name, warning=warning)
        ahead: _ReadAhead | None = None

        def read_meanwhile(loaded: Any) -> None:
            nonlocal ahead
            revision, identities = revision_of(model.files.folder), Identities.read(config, model)
            ahead = _ReadAhead(Tokenizer(model, loaded), revision, identities)

        if engine_factory:
            engine = await engine_factory(config)
        elif config.endpoint:
            opening = pair.open if (pair := model.profile.reasoning) else ""
            engine = await endpoint.start(config, model.files, opening, rank, on_wait)
        else:
            engine = await vllm_engine.start(config, read_meanwhile)
        try:
            return await asyncio.to_thread(cls, name, config, model, engine, ahead)
        except BaseException:
            await engine.close()
            raise

    async def defaults_for(self, row: Row) -> dict[str, Any]:
        """Those of its fields, for telling whether identical rows can share an answer."""

        def is_greedy() -> bool:
            return is_greedy_by_default(self._model, request_of(row, self._config.defaults))

        fields = (row.body, row.changes, self._config_defaults)
        if any(map(_STRUCTURE.search, fields)) and row.kind == "generation":
            with contextlib.suppress(Refusal, RecursionError):  # planning will say so
                if await self._in_thread(is_greedy):
                    return self.defaults | {"temperature": 0}
        return self.defaults

    async def respond(
        self,
        row: Row,
        urgent: bool = False,
        live: LiveAnswer | None = None,
        owner: str = "",
        room_for: Callable[[list[int], Hashable], Awaitable[None]] | None = None,
    ) -> Completion:
        """Raises `Refusal` for a bad row, and `EngineDead`. Cancelling aborts the generation.

        An `urgent` row goes ahead of those that wait. Each `owner` has its own prefix cache.
        `room_for` is given the prompt and what sets its cache apart, and returns when it may run.
        """
        plan = await self._plan(row, urgent, owner)
        identity = self.identities.of(plan.request.model) if row.cache_key else None
        if not (completion := await self._parsed_again(row, plan, identity, owner)):
            if room_for and isinstance(plan, Plan):
                await room_for(plan.prompt, (plan.sampling.adapter, plan.sampling.cache_salt))
            completion = await self._answer(row, plan, urgent, live, owner)
        return stamped(completion, row, plan, identity) if row.cache_key else completion

    async def close(self) -> None:
        self._planning.close()
        self._quick_work.close()
        self._slow_rows.shutdown(wait=False, cancel_futures=True)
        await self.engine.close()

    async def _parsed_again(
        self, row: Row, plan: Plan | PoolingPlan, identity: ModelIdentity | None, owner: str
    ) -> Completion | None:
        if not (row.cached and identity and still_holds(row.cached, self._model, plan, identity)):
            return None
        if isinstance(plan, PoolingPlan):
            return row.cached
        arguments = (
            self._model,
            self._tokenizer,
            plan,
            row.cached,
            self._fingerprint.rpartition("_")[2],
        )
        with contextlib.suppress(OtherTokenizer):
            return (await self._in_thread(functools.partial(finished_again, *arguments), owner))[0]
        return None

    async def _answer(
        self, row: Row, plan: Plan | PoolingPlan, urgent: bool, live: LiveAnswer | None, owner: str
    ) -> Completion:
        if isinstance(plan, PoolingPlan):
            return await self._pool(plan, urgent)
        opened = opened_for(plan.request, self._fingerprint)
        plan = structs.replace(plan, sampling=structs.replace(plan.sampling, urgent=urgent))
        if live:
            live.begin(self._model, self._tokenizer, plan, opened)
        redo = () if plan.request.beam_width > 1 else row.redo  # beams rank against each other
        indexes = redo or range(plan.request.n)
        arguments = (self.engine, self._model, self._tokenizer, plan, indexes)
        generations = await (
            generate(*arguments, live.grew, live.searched) if live else generate(*arguments)
        )
        completion = await self._finish(plan, generations, opened, owner)
        earlier = row.earlier.completion if redo and row.earlier else None
        return with_earlier_choices(completion, redo, earlier) if earlier else completion

    async def _pool(self, plan: PoolingPlan, urgent: bool) -> Completion:
        pooler = self.engine.info.pooler
        assert pooler
        outputs = await in_seats(lambda given: pooler.run(given, urgent), plan.inputs)
        return pooled_completion(pooler, plan, outputs, self._name, self._fingerprint)

    async def _plan(self, row: Row, urgent: bool, owner: str) -> Plan | PoolingPlan:
        """A large row is decoded in the thread that plans it."""
        planner, size = self._planner, len(row.body) + len(row.changes)
        small = planner.request_of(row) if size <= _SMALL_BYTES else None

        def planning() -> Tokenizing[Plan | PoolingPlan]:
            request = small or planner.request_of(row)
            name = self._name if request.model is None else request.model
            salt = _salt(owner, request.cache_salt)
            own = structs.replace(request, model=name, cache_salt=salt)
            return (yield from planner.planning(own))

        def plan() -> Plan | PoolingPlan:
            return alone(self._tokenizer, planning())

        chat = small if isinstance(small, ChatRequest) else None
        is_large = small is None or (chat and _is_large(chat))
        has_grammar = bool(chat and (chat.tools or chat.structure))  # which may need a trial
        if urgent and (is_large or has_grammar):
            return await self._in_thread(plan)
        with contextlib.suppress(NotQuick):
            if urgent:
                return quickly(plan)
            company = None if is_large else (owner, has_grammar)
            return cast(Plan | PoolingPlan, await self._planning.run(Planning(planning()), company))
        return await self._slowly(plan)

    async def _finish(
        self, plan: Plan, generations: dict[int, Generation], opened: Opened, owner: str
    ) -> Completion:
        arguments = (self._model, self._tokenizer, plan, generations, opened)
        complete = functools.partial(completion_of, *arguments)
        request, scored = plan.request, plan.sampling.prompt_logprobs is not None
        tokens = sum(len(g.token_ids) for g in generations.values()) * (1 + request.top_logprobs)
        scored |= request.return_context_logits or request.return_generation_logits
        if request.echo or scored or tokens > _SMALL_TOKENS:
            return await self._in_thread(complete)
        if request.tools or request.structure:
            return await self._in_thread(complete, None if plan.sampling.urgent else owner)
        return complete()

    async def _in_thread(self, work: Callable[[], T], company: str | None = None) -> T:
        with contextlib.suppress(NotQuick):
            return cast(T, await self._quick_work.run(work, company))
        return await self._slowly(work)

    async def _slowly(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._slow_rows, work)
        finally:
            self._slow_steps += 1


def _salt(owner: str, own: str | None) -> str:
    """Or an owner could confirm a guess at another's prompt, by `cached_tokens` or by the time."""
    return f"{len(owner)} {owner} {own or ''}"


def _each_quickly(works: list[Callable[[], Any]], is_late: IsLate) -> list[Any]:
    return [UNFINISHED if is_late() else outcome_of(quickly, work) for work in works]


def _is_large(request: ChatRequest) -> bool:
    many = max(len(request.messages), len(request.bad_words)) > _SMALL_MESSAGES
    return many or bool(request.images)
