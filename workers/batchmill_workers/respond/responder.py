"""Answers a row with one model: plan, generate or pool, finish."""

import asyncio
import contextlib
import functools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import structlog
from msgspec import json, structs

from batchmill.config import ModelConfig
from batchmill.protocol import ChatRequest, Completion, Refusal, Row, overlay, request_of
from batchmill.store import Opened
from batchmill_workers.engines import Engine, EngineFactory, vllm_engine
from batchmill_workers.limits import NotQuick, quickly
from batchmill_workers.model import Model, Tokenizer, fingerprint_of, load_model
from batchmill_workers.profile import revision_of
from batchmill_workers.prompt import Plan, Planner, PoolingPlan, is_greedy_by_default
from batchmill_workers.respond.completion import completion_of, opened_for, with_earlier_choices
from batchmill_workers.respond.generation import Generation, generate
from batchmill_workers.respond.live import LiveAnswer
from batchmill_workers.respond.planning_queue import PlanningQueue
from batchmill_workers.respond.pooling import pooled_completion
from batchmill_workers.respond.tasks import in_seats

log = structlog.get_logger()

T = TypeVar("T")

# Below these sizes, the trip to a thread costs more than the work.
_INLINE_BYTES = 4000
_INLINE_MESSAGES = 16
_INLINE_TOKENS = 1000
_FINISHING_THREADS = 4
_STRUCTURE = re.compile(rb'"(?:response_format|structured_outputs)":')


class Responder:
    def __init__(self, name: str, config: ModelConfig, model: Model, engine: Engine) -> None:
        """Use `start`. This blocks while it reads the tokenizer."""
        self._name = name
        self._config = config
        self._model = model
        self._tokenizer = Tokenizer(model, engine.info.tokenizer)
        self.weights = revision_of(model.files.folder)
        self._fingerprint = fingerprint_of(config, model, engine.info, self.weights)
        self._planner = Planner(config, model, self._tokenizer, engine.info)
        self._planning = PlanningQueue()
        self._finishing = ThreadPoolExecutor(_FINISHING_THREADS, "finishing")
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
        cls, name: str, config: ModelConfig, engine_factory: EngineFactory | None = None
    ) -> Self:
        """Load the model, or raise `ServiceError`. Without a factory, vLLM runs it."""
        model = await asyncio.to_thread(load_model, config)
        await asyncio.to_thread(model.digest)  # a `tool_parser` that does not fit fails here
        for warning in model.files.warnings:
            log.warning("profile_warning", model=name, warning=warning)
        engine = await (engine_factory or vllm_engine.start)(config)
        try:
            return await asyncio.to_thread(cls, name, config, model, engine)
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
                if await self._in_turn(is_greedy, in_thread=True, urgent=True):
                    return self.defaults | {"temperature": 0}
        return self.defaults

    async def respond(
        self, row: Row, urgent: bool = False, live: LiveAnswer | None = None, owner: str = ""
    ) -> Completion:
        """Raises `Refusal` for a bad row, and `EngineDead`. Cancelling aborts the generation.

        An `urgent` row goes ahead of those that wait. Each `owner` has its own prefix cache.
        """
        plan = await self._plan(row, urgent, owner)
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
        completion = await self._finish(plan, generations, opened)
        earlier = row.earlier.completion if redo and row.earlier else None
        return with_earlier_choices(completion, redo, earlier) if earlier else completion

    async def close(self) -> None:
        self._planning.close()
        for threads in (self._finishing, self._slow_rows):
            threads.shutdown(wait=False, cancel_futures=True)
        await self.engine.close()

    async def _pool(self, plan: PoolingPlan, urgent: bool) -> Completion:
        pooler = self.engine.info.pooler
        assert pooler
        outputs = await in_seats(lambda given: pooler.run(given, urgent), plan.inputs)
        return pooled_completion(pooler, plan, outputs, self._name, self._fingerprint)

    async def _plan(self, row: Row, urgent: bool, owner: str) -> Plan | PoolingPlan:
        """A large row is decoded in the thread that plans it."""
        planner, size = self._planner, len(row.body) + len(row.changes)
        small = planner.request_of(row) if size <= _INLINE_BYTES else None

        def plan() -> Plan | PoolingPlan:
            request = small or planner.request_of(row)
            name = self._name if request.model is None else request.model
            salt = _salt(owner, request.cache_salt)
            return planner.plan_request(structs.replace(request, model=name, cache_salt=salt))

        is_slow = small is None or (isinstance(small, ChatRequest) and _is_slow_to_plan(small))
        return await self._in_turn(plan, is_slow, urgent)

    async def _in_turn(self, plan: Callable[[], T], in_thread: bool, urgent: bool) -> T:
        with contextlib.suppress(NotQuick):
            if urgent:
                quick = functools.partial(quickly, plan)
                return await _run_in(self._finishing, quick) if in_thread else quick()
            return await self._planning.run(lambda: quickly(plan), in_thread=in_thread)
        return await self._slowly(plan)

    async def _finish(
        self, plan: Plan, generations: dict[int, Generation], opened: Opened
    ) -> Completion:
        arguments = (self._model, self._tokenizer, plan, generations, opened)
        complete = functools.partial(completion_of, *arguments)
        request, scored = plan.request, plan.sampling.prompt_logprobs is not None
        tokens = sum(len(g.token_ids) for g in generations.values()) * (1 + request.top_logprobs)
        scored |= request.return_context_logits or request.return_generation_logits
        if request.tools or request.structure or request.echo or scored or tokens > _INLINE_TOKENS:
            with contextlib.suppress(NotQuick):
                return await _run_in(self._finishing, lambda: quickly(complete))
            return await self._slowly(complete)
        return complete()

    async def _slowly(self, work: Callable[[], T]) -> T:
        try:
            return await _run_in(self._slow_rows, work)
        finally:
            self._slow_steps += 1


def _salt(owner: str, own: str | None) -> str:
    """Or an owner could confirm a guess at another's prompt, by `cached_tokens` or by the time."""
    return f"{len(owner)} {owner} {own or ''}"


async def _run_in(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, work)


def _is_slow_to_plan(request: ChatRequest) -> bool:
    many = max(len(request.messages), len(request.bad_words)) > _INLINE_MESSAGES
    return bool(many or request.tools or request.structure or request.images)
