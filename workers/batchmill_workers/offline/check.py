"""Checks rows against a model's real template, tokenizer and context, with no engine."""

import logging
import warnings
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.config import ModelConfig
from batchmill.processes import scratch_database
from batchmill.protocol import Refusal, Row, request_of
from batchmill.submit import RowBuilder, shared_blocks
from batchmill_workers.engines import endpoint, vllm_engine
from batchmill_workers.model import Tokenizer, load_model
from batchmill_workers.prompt import Plan, Planner, PoolingPlan, template_of

BLOCK_TOKENS = 16  # the prefix cache shares only whole blocks
_TOKEN = "I"
_BLOCK_BYTES = BLOCK_TOKENS * array(_TOKEN).itemsize

SCHEMA = "CREATE TABLE prompts (ids, whole); CREATE TABLE problems (problem);"


class Preflight(Planner):
    """A replica's planner, made with no weights."""

    def __init__(self, config: ModelConfig) -> None:
        model = load_model(config)
        logging.disable(logging.WARNING)  # vLLM's chatter would land on the user's terminal
        try:
            model.digest()  # a `tool_parser` that does not fit fails here, as in a replica
            with warnings.catch_warnings(action="ignore"):
                if config.endpoint:
                    info = endpoint.info_from_files(config, model.files)
                else:
                    info = vllm_engine.load("limits").info_without_weights(config)
        finally:
            logging.disable(logging.NOTSET)
        if info.why_no_vision:
            model.files.warn(info.why_no_vision)
        super().__init__(config, model, Tokenizer(model, info.tokenizer), info)


def quick_check(config: ModelConfig) -> Callable[[Row], None]:
    """Refuses a model, and then its rows, as far as that takes no vLLM and no time for a row."""
    model = load_model(config)
    may_pool = model.files.is_for_pooling or config.engine.keys() & {"runner", "convert"}

    def check(row: Row) -> None:
        is_doubtful = model.template is None and row.kind == "generation" and not may_pool
        if is_doubtful and request_of(row, config.defaults).messages:
            template_of(model)

    return check


class BadRow(Struct, frozen=True):
    file: str | None
    line: int
    custom_id: str
    code: str
    message: str


class CheckReport(Struct):
    """The token counts are those of the rows that can run."""

    context: int
    warnings: list[str]
    rows: int = 0
    bad_rows: int = 0
    prompt_tokens: int = 0
    longest_prompt: int = 0
    reusable_tokens: int = 0
    reusable_share: float = 0
    most_output_tokens: int = 0
    limited_by_context: int = 0  # rows
    shortened_rows: int = 0
    first_prompt: str | None = None
    known_rows: int | None = None  # to a cache, if one was named
    cache_note: str | None = None


class InputCheck:
    """Plans each row of an input, and keeps what grows with it on scratch disk."""

    def __init__(self, config: ModelConfig, overrides: dict[str, Any]) -> None:
        self._preflight = Preflight(config)
        self._rows = RowBuilder(overrides)
        self._scratch = scratch_database(SCHEMA)
        self._report = CheckReport(
            self._preflight.info.max_model_len, list(self._preflight.model.describe()["warnings"])
        )

    def add(self, item: object) -> None:
        if (taken := self._rows.take(item)) is None:
            return
        row, parsed = taken
        self._report.rows += 1
        try:
            if parsed.refusal:
                raise parsed.refusal
            plan = self._preflight.plan(row)
            if self._report.first_prompt is None:
                self._report.first_prompt = self._preflight.prompt_of(plan)[0]
            self._report.shortened_rows += plan.shortened
            if isinstance(plan, Plan):
                self._count(plan)
            else:
                self._count_pooled(plan)
        except Refusal as refusal:
            self._report.bad_rows += 1
            problem = BadRow(row.file or None, row.line, row.custom_id, refusal.code, str(refusal))
            self._scratch.execute(
                "INSERT INTO problems VALUES (?)", (msgspec.msgpack.encode(problem),)
            )

    def report(self) -> CheckReport:
        found = self._report
        prompts = self._scratch.execute("SELECT ids, whole FROM prompts ORDER BY ids, whole DESC")
        found.reusable_tokens = reusable_tokens(prompts)
        found.reusable_share = round(found.reusable_tokens / max(found.prompt_tokens, 1), 4)
        return found

    def problems(self) -> Iterator[BadRow]:
        for (problem,) in self._scratch.execute("SELECT problem FROM problems ORDER BY rowid"):
            yield msgspec.msgpack.decode(problem, type=BadRow)

    def close(self) -> None:
        self._rows.close()
        self._scratch.close()

    def _count_pooled(self, plan: PoolingPlan) -> None:
        found, sizes = self._report, [len(given.ids) for given in plan.inputs]
        found.prompt_tokens += sum(sizes)
        found.longest_prompt = max(found.longest_prompt, *sizes)

    def _count(self, plan: Plan) -> None:
        found, size = self._report, plan.prompt_tokens
        found.prompt_tokens += size
        found.longest_prompt = max(found.longest_prompt, size)
        sequences = max(plan.request.n, plan.request.beam_width)
        found.most_output_tokens += sequences * plan.sampling.max_tokens
        found.limited_by_context += plan.limited_by_context
        if plan.sampling.prompt_logprobs is None:  # a prompt that is scored is computed whole
            blocks = blocks_of(plan.prompt, plan.images + _apart(plan))
            self._scratch.execute("INSERT INTO prompts VALUES (?, ?)", blocks)


def _apart(plan: Plan) -> list[tuple[int, str]]:
    """What keeps a whole prompt from sharing the cache with the same tokens, as if an image."""
    virtual, salt = plan.sampling.virtual_tokens, plan.sampling.cache_salt
    if virtual is None and salt is None:
        return []
    return [(0, f"{plan.prompt[0]} {salt} {virtual is None or zlib.crc32(virtual.tobytes())}")]


def blocks_of(prompt: list[int], images: list[tuple[int, str]]) -> tuple[bytes, bool]:
    """A prompt's whole blocks, and whether those are all of it."""
    ids = array(_TOKEN, prompt)
    for start, digest in images:  # every image has the same tokens, but not the same cache
        ids[start] = zlib.crc32(digest.encode()) | 1 << 31
    rest = len(ids) % BLOCK_TOKENS
    return ids[: len(ids) - rest].tobytes(), rest == 0


def reusable_tokens(prompts: Iterable[tuple[bytes, bool]]) -> int:
    """Sum what each prompt, in sorted order, shares with the one before.

    A block that ends a prompt is computed anyway, because the answer's first token comes from it.
    """
    shared, before = 0, b""
    for ids, whole in prompts:
        shared += shared_blocks(before, ids[: len(ids) - whole * _BLOCK_BYTES], _BLOCK_BYTES)
        before = ids
    return shared * BLOCK_TOKENS
