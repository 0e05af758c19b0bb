"""The markup that stands around an answer and between the parts of a turn, and is no content."""

from msgspec import Struct

from batchmill_workers.profile.delimiters import DelimiterFinder
from batchmill_workers.profile.probe import ANSWER, FUNCTION, THOUGHT, Probe
from batchmill_workers.text import markers

USUAL_WRAPPER = ("<answer>", "</answer>")  # of models that reason, whose files do not show it


class Wrapping(Struct, frozen=True):
    starts: list[str] = []  # what the template writes before an answer
    end: str = ""  # and after it
    # Pairs that the model may put around its answer by itself. A row can also ask for them.
    wrappers: list[tuple[str, str]] = []
    joints: list[str] = []  # markup that means nothing wherever it stands outside reasoning


def wrapping_of(finder: DelimiterFinder, probe: Probe, thought_end: str | None) -> Wrapping:
    if finder.channels or ANSWER not in probe.answer:
        return Wrapping()

    def after_thought(text: str) -> str:
        return text.split(thought_end, 1)[-1] if thought_end else text

    before, _, after = probe.answer.partition(ANSWER)
    bridge, answered, _ = probe.thought.partition(THOUGHT)[2].partition(ANSWER)
    leads = [after_thought(before), *[after_thought(bridge)] * bool(answered and thought_end)]
    with_call, is_first, _ = probe.call_after_text.partition(FUNCTION)[0].partition(ANSWER)
    leads += [after_thought(with_call)] * bool(is_first)
    # A word keeps its line break, or it would match the start of any answer that begins so.
    starts = [t.strip() if finder.markers.within(t) else t.lstrip() for t in leads if t.strip()]
    end = after.partition(finder.turn_end)[0].strip() if finder.turn_end else after.strip()
    end = end if finder.markers.leading(end) else ""
    if thought_end and markers.opens_answer(thought_end):
        end = end or next(iter(markers.closers_of(thought_end)), "")

    call = after_thought(probe.call.partition(FUNCTION)[0]).strip()
    for start in starts:
        call = call.removeprefix(start)
    joints = [*starts, end]
    for sample, part in ((probe.call_after_text, ANSWER), (probe.reasoned_call, THOUGHT)):
        between, is_call, _ = sample.partition(part)[2].partition(FUNCTION)
        between = (after_thought(between) if part == THOUGHT else between).strip()
        if is_call and between.endswith(call):
            joints.append(between.removesuffix(call).strip())
    special = finder.special
    return Wrapping(
        sorted(set(starts), key=lambda text: (-len(text), text)),
        end,
        _wrappers(finder, thought_end, starts),
        sorted({text for text in joints if special.intersection(finder.markers.within(text))}),
    )


def _wrappers(
    finder: DelimiterFinder, thought_end: str | None, starts: list[str]
) -> list[tuple[str, str]]:
    known = finder.mentioned | finder.added
    openers = sorted(
        t for t in known if markers.opens_answer(t) and t not in (thought_end, *starts)
    )
    pairs = [(text, closer) for text in openers if (closer := markers.closer_among(text, known))]
    return [*pairs, *[USUAL_WRAPPER] * (bool(thought_end) and USUAL_WRAPPER not in pairs)]
