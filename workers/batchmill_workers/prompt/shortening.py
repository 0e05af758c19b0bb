"""Cutting a row's text until its prompt fits. The template's markup is never cut."""

import bisect
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from batchmill.protocol import ChatRequest, Message, Refusal, TextSpan

# A message is cut below this many characters only once the earlier turns have been dropped.
SHORT_MESSAGE = 400
GAP = "\n…\n"

# A request's prompt tokens, or None if they are far too many to count.
Measure = Callable[[ChatRequest], int | None]


def most_that_fits(tokens_with: Callable[[int], int | None], most: int, room: int) -> int | None:
    """How many characters of a text can stay, or None if not even one can."""
    if (size := tokens_with(low := 1)) is None or size > room:
        return None
    high, halves = most + 1, False
    characters_per_token = 4.0
    # Each try tokenizes the prompt, so a long one is left a few tokens short of full.
    while high - low > 1 and room - size >= room // 256:
        guess = low + max(int((room - size) * characters_per_token), 1)
        tried = (low + high) // 2 if halves or guess >= high else guess
        if (found := tokens_with(tried)) and found > size:
            characters_per_token = (tried - low) / (found - size)
        if found is None or found > room:
            high, halves = tried, found is None or not halves
        else:
            low, size, halves = tried, found, found == size
    return low


def with_spans_cut(text: str, spans: Sequence[TextSpan], index: int, kept: int) -> str:
    """Each span that is in this text, which has the `index`, keeps only its start."""
    pieces, at = [], 0
    for _, start, end in (span for span in spans if span[0] == index):
        pieces.append(text[at : min(start + kept, end)])
        at = end
    return "".join([*pieces, text[at:]])


def most_of_spans(
    tokens_with: Callable[[int], int | None], spans: Sequence[TextSpan], room: int
) -> int:
    """How many characters of each span can stay. Raises `Refusal` if not even one can."""
    longest = max((end - start for _, start, end in spans), default=0)
    if (kept := most_that_fits(tokens_with, longest, room)) is not None:
        return kept
    cause = (
        f"even without the column to `shorten`, it has over the {room} tokens that fit"
        if spans
        else "the column to `shorten` is no text here, or the template does not print it whole"
    )
    raise Refusal(
        f"the prompt is too long, and {cause}", param="shorten", code="context_length_exceeded"
    )


def shortened(request: ChatRequest, room: int, measure: Measure) -> ChatRequest:
    """The spans that `shorten` marks lose their ends."""
    spans = request.shorten or []

    def keeping(kept: int) -> ChatRequest:
        messages = list(request.messages)
        for index in {span[0] for span in spans}:
            content = with_spans_cut(messages[index].text, spans, index, kept)
            messages[index] = replace(messages[index], content=content)
        return replace(request, messages=messages)

    return keeping(most_of_spans(lambda kept: measure(keeping(kept)), spans, room))


def truncated(request: ChatRequest, room: int, measure: Measure) -> ChatRequest | None:
    """The longest messages lose their middles, since an instruction may be at either end.

    If that is not enough, the oldest turns go. System messages are cut last.
    """
    messages = request.messages
    starts = [0, *[at for at, message in enumerate(messages) if message.role == "user"][1:]]

    def keeping(spares_system: bool, start: int, kept: int) -> ChatRequest:
        cut = [
            message if spares_system and _instructs(message) else _without_middle(message, kept)
            for at, message in enumerate(messages)
            if at >= start or _instructs(message)
        ]
        return replace(request, messages=cut)

    def tokens(spares_system: bool, start: int, kept: int = SHORT_MESSAGE) -> int | None:
        return measure(keeping(spares_system, start, kept))

    def fits(spares_system: bool, start: int, kept: int = SHORT_MESSAGE) -> bool:
        return (tokens(spares_system, start, kept) or room + 1) <= room

    spares = fits(True, starts[-1])
    start = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=partial(fits, spares))]
    longest = max(len(message.text) for message in messages)
    kept = most_that_fits(partial(tokens, spares, start), longest, room)
    return None if kept is None else keeping(spares, start, kept)


def _instructs(message: Message) -> bool:
    return message.role in ("system", "developer")


def _without_middle(message: Message, kept: int) -> Message:
    if len(text := message.text) <= kept + len(GAP):
        return message
    return replace(message, content=text[: kept - kept // 2] + GAP + text[len(text) - kept // 2 :])
