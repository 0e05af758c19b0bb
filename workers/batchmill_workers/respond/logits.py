"""A row's raw logits. The engine gives those after a prompt, so each position is a prompt."""

from batchmill.protocol import PackedMatrix
from batchmill_workers.engines import Engine, Sampling, next_token
from batchmill_workers.prompt import Plan
from batchmill_workers.respond.tasks import in_seats


async def context_logits(engine: Engine, plan: Plan) -> PackedMatrix:
    """Each row is of the token that follows its own."""
    return await _after(engine, plan, plan.prompt, range(1, len(plan.prompt) + 1))


async def generation_logits(engine: Engine, plan: Plan, written: list[int]) -> PackedMatrix:
    """Each row is that from which its token was chosen."""
    start = len(plan.prompt)
    return await _after(engine, plan, plan.prompt + written, range(start, start + len(written)))


async def _after(engine: Engine, plan: Plan, ids: list[int], ends: range) -> PackedMatrix:
    own = plan.sampling
    bare = Sampling(  # with nothing that changes logits before they are read
        max_tokens=1,
        stop_token_ids=[],
        temperature=0,
        adapter=own.adapter,
        media=own.media,
        urgent=own.urgent,
        virtual_tokens=own.virtual_tokens,
        cache_salt=own.cache_salt,
        logits=True,
    )

    async def logits_at(end: int) -> bytes:
        sampling = bare.after(max(end - len(plan.prompt), 0), 1)
        return (await next_token(engine, ids[:end], sampling)).logits

    rows = await in_seats(logits_at, ends)
    return PackedMatrix((len(rows), engine.info.vocab_size), "float32", b"".join(rows))
