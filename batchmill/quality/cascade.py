"""The two steps of an escalation. Each is worked out from the results alone, so any can resume."""

import asyncio
import heapq
from collections import Counter
from collections.abc import AsyncIterable, Collection, Mapping
from typing import Any

from batchmill.follow import Status
from batchmill.inputs import cells, columns_in, labels_for
from batchmill.protocol import Escalation, InvalidInput, Result, UnknownModel, first_answer, lots_of
from batchmill.quality.certificate import Rank, certify, rounded, sample_size

DEFAULT_AGREE = 0.95
MAX_SAMPLE = 100_000  # rows, which are held in memory
_ONE_ANSWER = "a row must have one answer to be escalated; leave `n` out"


def check_escalation(model: object, agree: object) -> None:
    if not (isinstance(model, str) and model):
        raise InvalidInput("name the larger model to escalate to")
    if not (isinstance(agree, float) and 0 < agree < 1):
        raise InvalidInput(f"`agree` is above 0 and below 1, such as 0.95, and not {agree!r}")


def check_labelled(overrides: Mapping[str, Any]) -> None:
    """Before the first model is paid for."""
    if overrides.get("n") not in (None, 1):
        raise InvalidInput(_ONE_ANSWER)
    if not columns_in(labels_for(overrides)).measured:
        raise InvalidInput(
            "only labels can be escalated; give `choices`, or a `schema` with an enum"
        )


def check_served(model: str, first: str | None, served: Collection[str]) -> None:
    if model == first:
        raise InvalidInput(f"{model} is the first model; escalate to a larger one")
    if served and model not in served:
        raise UnknownModel(f"the service has no model {model!r}; it knows {cells.listed(served)}")


def is_escalated(status: Status, model: str, agree: float) -> bool:
    its = status.escalation
    return bool(its and its.done and (its.model, its.agree) == (model, agree))


async def next_step(
    status: Status, results: AsyncIterable[Result], model: str, agree: float
) -> Escalation:
    """For a batch that has completed: its sample, or once that has run, the doubtful rows."""
    if status.escalation and status.escalation.void:  # the sample's answers are of other requests
        raise InvalidInput(
            f"a retry has changed answers of {status.id} since it was escalated; submit its rows "
            "again, and escalate that batch"
        )
    has_other = False
    confidences: Counter[float] = Counter()
    lowest: list[tuple[float, Rank, bool]] = []  # by their lots, negated
    async for result in results:
        if len(result.choices) > 1:
            raise InvalidInput(_ONE_ANSWER)
        now = first_answer(result, model)
        if (first := result.first or now).model != model:
            raise InvalidInput(f"{status.id} has been escalated to {first.model} already")
        if first.confidence is not None:
            has_other |= bool(result.first or (result.body or {})["model"] != model)
            confidences[rounded(first.confidence)] += 1
            (lot, tie), agrees = lots_of(result), bool(result.first) and now.labels == first.labels
            push = heapq.heappush if len(lowest) < MAX_SAMPLE else heapq.heappushpop
            push(lowest, (-lot, (first.confidence, tie), agrees))
    if not confidences:
        raise InvalidInput(
            f"no result of {status.id} has a label with a confidence; submit it with `choices`, "
            "or with `confidence` and a schema"
        )
    if not has_other:
        raise InvalidInput(f"{status.id} has run on {model} already; name a larger model")
    sample = heapq.nlargest(await asyncio.to_thread(sample_size, confidences, agree), lowest)
    drawn = (model, float(agree), -sample[-1][0], len(sample))
    if not ((begun := status.escalation) and (begun.model, begun.agree) == (model, agree)):
        return Escalation(*drawn)
    found = certify(confidences.total(), [(rank, agrees) for _, rank, agrees in sample], agree)
    return Escalation(*drawn, sum(agrees for *_, agrees in sample), found.cut, found.agreement)
