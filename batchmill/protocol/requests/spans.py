"""The parts of a request's texts that may be cut, for its prompt to fit the context."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from batchmill.protocol.errors import Refusal

MAX_SPANS = 256

_Place = Annotated[int, Meta(ge=0)]
# The index of a message or of an input, and where the part starts and ends, in characters.
TextSpan = tuple[_Place, _Place, _Place]
TextSpans = Annotated[list[TextSpan], Meta(max_length=MAX_SPANS)]


def check_spans(spans: Sequence[TextSpan], texts: Sequence[object]) -> None:
    before = (0, 0)
    for index, start, end in spans:
        text = texts[index] if index < len(texts) else None
        if not (isinstance(text, str) and start <= end <= len(text) and (index, start) >= before):
            raise Refusal(
                f"`shorten`: {[index, start, end]} is not a part of one of the row's texts, after"
                " the parts before it",
                param="shorten",
            )
        before = (index, end)
