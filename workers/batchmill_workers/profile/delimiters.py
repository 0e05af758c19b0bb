"""Derives the delimiters of tool calls and reasoning, and the tokens that end a turn."""

import re
from typing import Literal

from msgspec import Struct

from batchmill_workers.profile.model_files import ModelFiles
from batchmill_workers.profile.probe import (
    ANSWER,
    FUNCTION,
    QUESTION,
    THOUGHT,
    VALUE,
    Probe,
    unshared,
)
from batchmill_workers.text import markers

Evidence = Literal["template", "system prompt", "vocabulary", "genai_config.json", "the config"]


class FoundDelimiters(Struct, frozen=True):
    open: str
    close: str | None
    evidence: Evidence
    label: str = ""  # words that follow `open` and are markup too


class DelimiterFinder:
    """What one template shows, read against one vocabulary."""

    def __init__(self, files: ModelFiles, source: str, probe: Probe) -> None:
        self._files = files
        self._source = source
        self._probe = probe
        self.markers = markers.Markers(files.added, files.special)
        self.added, self.special = files.added, files.special
        self.mentioned = set(self.markers.within(source))
        self.channels = markers.CHANNEL in probe.answer and markers.MESSAGE in probe.answer
        self.turn_end = self._turn_end()
        self.call_end = self._call_end()

    def reasoning(self) -> FoundDelimiters | None:
        if self.channels:
            return FoundDelimiters(markers.ANALYSIS, markers.END, "template")
        if shown := self._shown_reasoning():
            return shown
        mentioned = self.mentioned
        for text in sorted(mentioned):
            if markers.opens_answer(text) and "final" in text.lower():
                return FoundDelimiters("", text, "template")  # all that comes before is reasoning
        # A template that only cuts old reasoning out of the history names only the closer.
        unnamed = {text.replace("/", "", 1) for text in mentioned}
        for text in markers.thought_openers(mentioned | unnamed | self._files.added):
            closer = markers.closer_among(text, mentioned)
            if closer is None and text in mentioned:
                closer = markers.closer_among(text, self._files.added)
            if closer is None and self._probe.prompt.rstrip().endswith(text):
                closer = next(iter(markers.closers_of(text)), None)
            if closer:
                return FoundDelimiters(text, closer, "template")
        return None

    def _shown_reasoning(self) -> FoundDelimiters | None:
        probe, within = self._probe, self.markers.within
        before, shown, after = probe.thought.partition(THOUGHT)
        bridge = re.split(f"{ANSWER}|{FUNCTION}", after)[0].strip()
        closer = self.markers.leading(bridge) or bridge.partition("\n")[0]
        if not shown or not closer or closer == self.turn_end:
            return None
        unused, written = unshared(probe.prompt.rpartition(QUESTION)[2], before)
        # What also comes right before an answer does not mark reasoning on its own.
        answering = [within(text.partition(ANSWER)[0])[-1:] for text in (probe.answer, probe.chat)]
        if (last := within(before)[-1:]) and last not in answering:
            lead, label = written.rpartition(last[0])[0], before.rpartition(last[0])[2]
            return FoundDelimiters(lead.lstrip() + last[0], closer, "template", label.strip())
        opener = written.strip() or unused.strip()
        if not opener and len(found := within(before)) > 1:  # then the prompt ends with it
            opener = before[before.rindex(found[-2], 0, before.rindex(found[-1])) :].strip()
            opener *= bridge.startswith(tuple(markers.closers_of(opener)))
        if not opener:
            return None
        closer = next(
            (text for text in markers.closers_of(opener) if bridge.startswith(text)), closer
        )
        return FoundDelimiters(opener, closer, "template")

    def tool_call(self, reasoning: FoundDelimiters | None) -> FoundDelimiters | None:
        probe = self._probe
        if self.channels and probe.call:
            return FoundDelimiters(markers.RECIPIENT, self.call_end, "template")
        sample = self.bare_call(
            probe.two_calls or probe.call, reasoning.close if reasoning else None
        )
        before, _, after = sample.partition(FUNCTION)
        plain = self.markers.within(probe.answer + probe.chat.partition(QUESTION)[2])
        if openers := [text for text in self.markers.within(before) if text not in plain]:
            if not probe.dialect.tools_in and self._lacks_token(openers[0]):
                return None  # the template was written for another model's vocabulary
            later = self.markers.within(after)
            closer = markers.closer_among(openers[0], later)
            if closer is None and later and after.rstrip().endswith(later[-1]):
                closer = later[-1]
            return FoundDelimiters(openers[0], closer, "template")
        if not probe.dialect.tools_in or sample[:1] not in ("", "{", "["):
            return None
        described = [] if probe.call else self.markers.within(probe.tools_prompt)
        for text in markers.call_openers(described):
            return FoundDelimiters(text, markers.closer_among(text, described), "system prompt")
        for text in markers.call_openers(self._files.added):
            if not probe.call and text in self._source:
                return None  # the template has a form for calls, and would not show it
            return FoundDelimiters(
                text, markers.closer_among(text, self._files.added), "vocabulary"
            )
        return None

    def bare_call(self, sample: str, thought_end: str | None) -> str:
        """A sample call as the model would write it, between its reasoning and its turn's end."""
        if thought_end and thought_end in sample.partition(FUNCTION)[0] and not self.channels:
            sample = sample.split(thought_end, 1)[-1]
        head, value, tail = sample.rpartition(VALUE if VALUE in sample else FUNCTION)
        for end in filter(None, (self.call_end, self.turn_end)):
            tail = tail.partition(end)[0]
        return (head + value + tail).strip()

    def _lacks_token(self, text: str) -> bool:
        """False also if the folder's vocabulary is too incomplete to tell."""
        roles = self.markers.within(self._probe.prompt.rpartition(QUESTION)[2])
        return text not in self._files.added and not self._files.added.isdisjoint(roles)

    def _turn_end(self) -> str | None:
        before, _, after = self._probe.answer.partition(ANSWER)
        if not self.markers.leading(after):
            return None
        files, later = self._files, self.markers.within(after)
        declared = {*files.eos_spellings}
        declared |= {files.spelling_of(i) or "" for i, _ in files.declared("eos_token_id")}
        # Stopping at a token that also ends the reasoning would cut every answer off.
        bridge, answered, _ = self._probe.thought.partition(THOUGHT)[2].partition(ANSWER)
        inner = self.markers.within(bridge) if answered else []
        inner += self.markers.within(self._probe.call.partition(FUNCTION)[0])  # or every call
        wrappers = [
            closer for text in self.markers.within(before) for closer in markers.closers_of(text)
        ]
        for marker in later:
            if marker in declared:
                return marker
            if marker not in inner and (marker not in wrappers or marker == later[-1]):
                return marker
        return None

    def _call_end(self) -> str | None:
        before, _, after = self._probe.call.rpartition(VALUE)
        opened = self.markers.within(before)
        inside = {*opened, *(closer for text in opened for closer in markers.closers_of(text))}
        between_calls = self._probe.two_calls.rpartition(VALUE)[0].partition(VALUE)[2]
        for marker in self.markers.within(after):
            if marker == self.turn_end:
                return marker
            # A token that follows every call would end the turn after the first.
            last = marker not in between_calls or self.channels
            if last and marker in self._files.special and marker not in inside:
                return marker
        return None
