"""All that is known of a model without its weights."""

import hashlib
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from batchmill.config import ProfileConfig
from batchmill.protocol import ChatRequest, ServiceError
from batchmill_workers.engines import vllm_engine
from batchmill_workers.profile import (
    QUESTION,
    THINK,
    CallSamples,
    ChatTemplate,
    DelimiterFinder,
    Dialect,
    JinjaTemplate,
    ModelFiles,
    Probe,
    derive_profile,
    opens_reasoning,
    read_pooling,
    read_text,
)
from batchmill_workers.text import (
    CHANNEL,
    CONSTRAIN,
    END,
    MARKER,
    MESSAGE,
    START,
    Spellings,
    is_html,
)
from batchmill_workers.toolcalls import BARE_ARGUMENTS, ToolFormat, find_tool_format


class Model:
    def __init__(
        self,
        folder: Path,
        config: ProfileConfig | None = None,
        tokenizer_folder: Path | None = None,
    ) -> None:
        """Raises `ServiceError` for a malformed file, or a correction that cannot apply."""
        self._config = config = config or ProfileConfig()
        self.files = files = ModelFiles(folder, tokenizer_folder)
        self.template = template = _template(files, config)
        self._probe = probe = Probe(template) if template else None
        self._finder = finder = (
            DelimiterFinder(files, template.source, probe) if template and probe else None
        )
        self.dialect = probe.dialect if probe else Dialect()
        self.profile = profile = derive_profile(files, probe, finder, config)
        self.pooling = read_pooling(folder, config)
        self.token_ids = files.token_ids()
        if probe and not probe.prompt:
            files.warn("the chat template fails on a single user message")

        pairs = [pair for pair in (profile.reasoning, profile.tool_call) if pair]
        delimiters = {text for pair in pairs for text in (pair.open, pair.close) if text}
        roles: set[str] = set()
        calls: set[str] = set()
        turns: set[str] = set()
        between: set[str] = set()
        self.call_markers = Spellings(())
        # The tokens that the template writes for an image, and how many of each.
        self.image_tokens: Counter[str] = Counter()
        if probe and finder:
            pictured, plain = map(finder.markers.within, (probe.pictured, probe.prompt))
            self.image_tokens = Counter(filter(files.added.__contains__, pictured)) - Counter(plain)
            calls = set(finder.markers.within(self._sample(probe.two_calls or probe.call)))
            turns = set(finder.markers.within(probe.roles + probe.answer))
            # A system prompt may show a call in every chat.
            turns -= calls.difference(finder.markers.within(probe.chat.partition(QUESTION)[2]))
            delimiters |= {part for text in delimiters for part in finder.markers.within(text)}
            roles = (turns | set(finder.markers.within(probe.tool_round))) - delimiters - calls
            joined = " ".join(
                [*profile.wrapping.starts, profile.wrapping.end, *profile.wrapping.joints]
            )
            between = set(finder.markers.within(joined)) - delimiters
            self.call_markers = Spellings(calls - turns - between)
        ends = files.special | set(profile.eos_texts)
        wrapping = profile.wrapping
        reserved = ends | (roles & files.added) | set(self.image_tokens)
        is_series = profile.reasoning and not profile.reasoning.is_matched and bool(wrapping.joints)
        own = set() if profile.channels or is_series else delimiters | (calls - turns)
        self.special = Spellings(ends & files.added)
        self.eos = Spellings(profile.eos_texts)
        self.roles = Spellings(roles)
        self.not_for_users = Spellings(reserved)
        # The assistant's past turns, and instructions about them, hold its own delimiters.
        self.not_for_assistant = Spellings(
            (ends | (turns & files.added) | set(self.image_tokens)) - own
        )
        self.delimiters = (
            delimiters
            | calls
            | between
            | ({CHANNEL, MESSAGE, START} if profile.channels else set())
        )
        self.markup = Spellings(reserved | self.delimiters)
        self.joints = Spellings(wrapping.joints)
        # A stop string matches none of these in part.
        self.unbroken = Spellings(
            (ends | self.delimiters) & files.added
            | self.special.all
            | {
                j
                for j in wrapping.joints
                if not files.special.isdisjoint(self.markup.pattern.findall(j))
            }
        )
        tags = {text for text in files.added if MARKER.fullmatch(text) and not is_html(text)}
        shown = roles | self.delimiters | {text for pair in wrapping.wrappers for text in pair}
        # What shows, in an answer, that some of the model's markup was not understood.
        self.strays = Spellings(tags | {t for t in shown if MARKER.fullmatch(t) and not is_html(t)})

    @cached_property
    def awaited(self) -> Spellings:
        """All that changes the meaning of a generation once it is spelled out."""
        profile = self.profile
        channels = [END, CONSTRAIN] if profile.channels else []
        wrapping = profile.wrapping
        around = [*wrapping.starts, wrapping.end, *wrapping.joints, *chain(*wrapping.wrappers)]
        unshown = [profile.unshown_reasoning, THINK.close or ""] * bool(profile.unshown_reasoning)
        return Spellings([*self.markup.all, *around, *unshown, *channels])

    @cached_property
    def thinking_switches(self) -> list[str]:
        return self._probe.thinking_switches() if self._probe else []

    @cached_property
    def call_samples(self) -> CallSamples:
        if (probe := self._probe) is None:
            return CallSamples()
        turns = (probe.call, probe.two_calls, probe.reasoned_call, probe.empty_call)
        one, two, reasoned, empty = map(self._sample, turns)
        return CallSamples(one, two, reasoned, empty, probe.ids, "<![CDATA[" in probe.escaped_call)

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """How this model writes calls. Finding out may import vLLM."""
        described = self._probe.tools_prompt if self._probe else ""
        if self.call_samples.one and not (
            described or self.profile.tool_call or self._config.tool_parser
        ):
            return None
        known = (self.profile, self._config, self.token_ids, self.call_samples)
        return find_tool_format(*known, described, self.call_markers)

    def answers_for_call(self, request: ChatRequest) -> bool:
        """Whether it takes no tools, and gives the one call that a chat forces as a JSON answer."""
        is_forced = request.must_call and len(request.callable_tools) == 1
        return bool(is_forced and request.messages and self.why_no_tools())

    def tool_format_for(self, request: ChatRequest) -> ToolFormat | None:
        return BARE_ARGUMENTS if self.answers_for_call(request) else self.tool_format

    @property
    def describes_tools(self) -> bool:
        """Whether we tell it of its tools, since its template writes calls and leaves those out."""
        dialect = self.dialect
        has_system = "a system message" not in dialect.drops
        return (
            dialect.tools_in is None
            and dialect.writes_calls
            and has_system
            and bool(self.tool_format)
        )

    def why_no_tools(self) -> str | None:
        """Why rows cannot offer tools to this model, and what to set."""
        if self.dialect.tools_in is None and not self.describes_tools:
            return (
                "the model's chat template drops tools;"
                " set `profile.chat_template` to one that shows them"
            )
        return self.why_no_calls()

    def why_no_calls(self) -> str | None:
        """Why this model's calls cannot be read, and what to set."""
        if self.tool_format is None:
            return (
                "the model's tool-call format is unknown;"
                " set `profile.tool_call` to its delimiters, or `profile.tool_parser`"
            )
        return None

    def require(self, capabilities: Collection[str]) -> None:
        if "tools" in capabilities and (why := self.why_no_tools()):
            raise ServiceError(f"`require` lists tools, but {why}")
        if "reasoning" in capabilities and self.profile.reasoning is None:
            raise ServiceError(
                "`require` lists reasoning, but the model shows no reasoning delimiters;"
                " set `profile.reasoning`"
            )

    def digest(self) -> str:
        """Changes with anything that affects a prompt or a result; the rest derives from these.

        Stored results hold it, so the names and their order stay, or an upgrade would make every
        running batch look as if two set-ups had answered it.
        """
        profile = self.profile
        named = ("eos_texts", "eos_without_id", "turn_end_token", "stop", "tool_call", "reasoning")
        found = {
            "eos": {},
            **{name: getattr(profile, name) for name in (*named, "reasoning_label")},
            "answer_starts": profile.wrapping.starts,
            "answer_end": profile.wrapping.end,
            "channels": profile.channels,
            "evidence": {},
        }
        parser = self.tool_format.name if self.tool_format else None
        template = self.template and self.template.source
        facts: list[object] = [found, list(profile.eos), parser, template]
        facts += ["no reasoning"] if self._config.reasoning is False else []
        facts += [self.pooling] if self.files.is_for_pooling or self.pooling.prompts else []
        return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()

    def describe(self) -> dict[str, Any]:
        """The profile, with where each fact came from."""
        profile = self.profile
        reasoning = msgspec.to_builtins(profile.reasoning)
        if reasoning:
            ending = self._probe.prompt.rpartition(QUESTION)[2] if self._probe else ""
            reasoning["opened_by_template"] = opens_reasoning(profile, ending)
        eos = [
            {"id": token_id, "token": self.files.spelling_of(token_id), "from": origins}
            for token_id, origins in profile.eos.items()
        ]
        template = self.template.origin if self.template else None
        return {
            "eos_token_ids": list(profile.eos),
            "turn_end_token": profile.turn_end_token,
            "stop": profile.stop,
            "tool_call": msgspec.to_builtins(profile.tool_call),
            "tool_parser": self.tool_format.name if self.tool_format else None,
            "tools_refused": self.why_no_tools(),
            "reasoning": reasoning,
            "pooling": msgspec.to_builtins(self.pooling) if self.files.is_for_pooling else None,
            "sources": {"eos": eos, "chat_template": template, **profile.evidence},
            "warnings": self.files.warnings,
        }

    def _sample(self, call: str) -> str:
        pair = self.profile.reasoning
        text = self._finder.bare_call(call, pair.close if pair else None) if self._finder else ""
        for start in self.profile.wrapping.starts:
            text = text.removeprefix(start).lstrip()
        return text


def _template(files: ModelFiles, config: ProfileConfig) -> ChatTemplate | None:
    given = config.chat_template
    if given is None:
        sources, origin = files.templates()
    elif "{{" in given or "{%" in given:
        sources, origin = {"default": given}, "the config"
    else:
        sources, origin = {"default": read_text(Path(given).expanduser())}, given
    if sources:
        return JinjaTemplate(sources, origin, files.named)
    return vllm_engine.encoder_for(files)
