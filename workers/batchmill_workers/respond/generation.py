"""Runs a row's choices in the engine, in the way that its controls ask for."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from batchmill.protocol import PackedMatrix, Refusal
from batchmill_workers.engines import Candidates, Engine, Output, unfinished
from batchmill_workers.model import Model, Tokenizer
from batchmill_workers.prompt import Plan
from batchmill_workers.respond.beams import BeamSearch
from batchmill_workers.respond.confidence import ConfidenceMeter
from batchmill_workers.respond.drafting import Drafting
from batchmill_workers.respond.logits import context_logits, generation_logits
from batchmill_workers.respond.stop_checker import StopChecker
from batchmill_workers.respond.tasks import in_seats
from batchmill_workers.respond.thinking import within_budget


class Generation(Struct):
    token_ids: list[int] = []
    ended_by: str = ""  # "stop", "length" or "repetition"
    cached_tokens: int = 0
    logprobs: list[Candidates] = []
    prompt_logprobs: list[Candidates] = []
    accepted: int = 0  # of the draft's tokens
    discarded: int = 0  # tokens that were computed for it, and are in no choice
    logits: PackedMatrix | None = None
    context_logits: PackedMatrix | None = None
    confidence: dict[str, float | None] | None = None


Watcher = Callable[[int, Generation], None]  # is shown a choice each time that it has grown


async def generate(
    engine: Engine,
    model: Model,
    tokenizer: Tokenizer,
    plan: Plan,
    indexes: Sequence[int],
    watch: Watcher | None = None,
    spent: Callable[[int], None] = lambda tokens: None,
) -> dict[int, Generation]:
    """Run the choices that have these indexes. If one fails, the others are aborted.

    A beam search has no choices to `watch` before its end, and tells `spent` its tokens instead.
    """
    request = plan.request

    def choice(index: int) -> Awaitable[Generation]:
        return _generate_choice(engine, model, tokenizer, plan, index, index == indexes[0], watch)

    if request.beam_width > 1:
        found = await _search(engine, plan, StopChecker(model, tokenizer, plan), spent)
    else:
        found = dict(zip(indexes, await in_seats(choice, indexes), strict=True))
    if request.return_context_logits:
        found[indexes[0]].context_logits = await context_logits(engine, plan)
    for each in found.values() if request.return_generation_logits else ():
        written = each.token_ids[: request.token_limit]
        each.logits = await generation_logits(engine, plan, written)
    return found


async def _search(
    engine: Engine, plan: Plan, checker: StopChecker, spent: Callable[[int], None]
) -> dict[int, Generation]:
    await (search := BeamSearch(engine, plan, checker)).run(spent)
    if len(search.ended) < plan.request.n:
        message = f"only {len(search.ended)} beams could be ended without a banned token"
        raise Refusal(message, param="beam_width", code="generation_failed", status=422)
    best = [
        Generation(beam.token_ids, beam.ended_by, search.first.cached_tokens, beam.logprobs)
        for beam in search.ended[: plan.request.n]
    ]
    best[0].prompt_logprobs = search.first.prompt_logprobs
    returned = sum(len(each.token_ids) for each in best)
    best[0].discarded = search.steps * plan.request.beam_width - returned
    return dict(enumerate(best))


async def _generate_choice(
    engine: Engine,
    model: Model,
    tokenizer: Tokenizer,
    plan: Plan,
    index: int,
    scores_prompt: bool,
    watch: Watcher | None,
) -> Generation:
    seed, checker = plan.sampling.seed, StopChecker(model, tokenizer, plan)
    sampling = replace(
        plan.sampling,
        seed=None if seed is None else (seed + index) % 2**63,  # as in vLLM
        prompt_logprobs=plan.sampling.prompt_logprobs if scores_prompt else None,
        stream=checker.needed or watch is not None,
    )
    outputs: AsyncGenerator[Output, None]
    if plan.draft and plan.draft.ids:
        outputs = Drafting(engine, plan.prompt, sampling, plan.draft).generate()
    elif plan.closing:
        outputs = within_budget(engine, model, tokenizer, plan, sampling)
    else:
        outputs = engine.generate(plan.prompt, sampling)
    result, is_first = Generation(), True
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            if is_first:  # later ones may be of a sequence that finds this one's tokens cached
                most = plan.prompt_tokens
                result.cached_tokens, is_first = min(output.cached_tokens, most), False
            result.token_ids += output.token_ids
            result.logprobs += output.logprobs
            result.prompt_logprobs = result.prompt_logprobs or output.prompt_logprobs
            result.accepted += output.drafted
            result.ended_by = output.ended_by or ""
            if checker.needed and (stop_point := checker.stop_point(result.token_ids)):
                count, result.ended_by = stop_point
                del result.token_ids[count:], result.logprobs[count:]
                break
            if watch:
                watch(index, result)
    if not result.ended_by:
        raise unfinished(engine)
    result.discarded = len(plan.draft.ids) - result.accepted if plan.draft else 0
    if plan.closed:
        meter = ConfidenceMeter(engine, tokenizer, plan, result.token_ids, result.logprobs)
        result.confidence = await meter.measure(model)
    return result
