"""One step of an escalation: which rows a retry gives to the larger model."""

import hashlib
from typing import Annotated

from msgspec import Meta, Struct

from batchmill.protocol.results.labels import labels_of
from batchmill.protocol.results.result import Result
from batchmill.protocol.stored import FirstAnswer

Share = Annotated[float, Meta(ge=0, le=1)]
RowCount = Annotated[int, Meta(ge=0, lt=1 << 40)]


class Escalation(Struct, frozen=True):
    """This is stored, so a new field needs a default."""

    model: Annotated[str, Meta(min_length=1, max_length=4096)]
    agree: Share
    sample: Share  # it has the labelled rows whose first lot is at most this
    sampled: RowCount
    # The second step has these. It also takes the rows with no label, and those up to the cut.
    agreed: RowCount | None = None  # of the sample
    cut: tuple[Share, Share] | None = None  # a confidence, and a second lot for rows that have it
    agreement: Share = 0

    def takes(self, result: Result) -> bool:
        if result.first:
            return False
        if (confidence := first_answer(result, self.model).confidence) is None:
            return self.agreed is not None
        lot, tie = lots_of(result)
        return lot <= self.sample or bool(self.cut and (confidence, tie) <= self.cut)


def lots_of(result: Result) -> tuple[float, float]:
    """Two independent, uniform numbers. They stay the same, so a rerun has the same sample."""
    digest = hashlib.sha256(result.custom_id.encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48, int.from_bytes(digest[6:12]) / 2**48


def first_answer(result: Result, model: str) -> FirstAnswer:
    """Its present one, as it would be kept. Only the fields that have a confidence count."""
    labels, shares = labels_of(result), result.confidence
    if not (labels and shares):
        return FirstAnswer(model, {}, None)
    confidence = min(1.0, *(share or 0.0 for share in shares.values()))
    return FirstAnswer(model, {name: labels.get(name, "") for name in shares}, confidence)
