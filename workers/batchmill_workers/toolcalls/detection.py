"""Finds a model's tool-call format by round trip: a reader must get the template's calls back."""

import re
from collections.abc import Iterator

from batchmill.config import ProfileConfig
from batchmill.protocol import ServiceError
from batchmill_workers.engines import vllm_engine
from batchmill_workers.profile import (
    ARGUMENTS,
    FUNCTION,
    TOOLS,
    VALUE,
    CallSamples,
    DelimiterPair,
    Profile,
    split,
)
from batchmill_workers.text import Spellings
from batchmill_workers.toolcalls.calls import Call, ToolFormat, as_arguments
from batchmill_workers.toolcalls.channel_calls import ChannelFormat
from batchmill_workers.toolcalls.json_calls import JsonFormat
from batchmill_workers.toolcalls.learn_format import learn_syntax
from batchmill_workers.toolcalls.learned_calls import LearnedFormat
from batchmill_workers.toolcalls.vllm_calls import ParsedFormat, python_calls

_CALL = Call(FUNCTION, ARGUMENTS)


def find_tool_format(
    profile: Profile,
    config: ProfileConfig,
    token_ids: dict[str, int],
    samples: CallSamples,
    described: str,
    markers: Spellings,
) -> ToolFormat | None:
    """`described` is a prompt that offers a tool, and `markers` are those that only calls have."""
    pair = profile.tool_call
    sample, two, reasoned = samples.one, samples.two, samples.reasoned

    def fits(candidate: ToolFormat) -> bool:
        turns = [sample, reasoned] if VALUE in reasoned else [sample]
        return all(_returns(profile, candidate, turn) for turn in turns)

    evidence = profile.evidence.get("tool_call")
    example = described.rpartition(pair.open)[2] if pair and evidence == "system prompt" else ""
    own = _json_format(pair, sample, example)
    if config.tool_parser == "json":
        return own
    if config.tool_parser:
        for candidate in _parsed_formats(pair, token_ids, sample, [config.tool_parser]):
            return candidate
        raise ServiceError(f"`profile.tool_parser`: {config.tool_parser} does not fit this model")
    if config.tool_call is False:
        return None
    if profile.channels and pair:
        channels = ChannelFormat()
        return channels if not sample or fits(channels) else None
    if sample:
        if fits(own):
            return own
        if evidence != "the config" and (syntax := learn_syntax(samples)):
            learned = LearnedFormat(syntax, markers, pair)
            # Some templates write a Python call without its quotes or commas, and models
            # write them.
            if syntax.arguments == "python":
                return learned
            if fits(learned) and _returns(profile, learned, two or sample):
                return learned
        found = [f for f in _parsed_formats(pair, token_ids, sample) if fits(f)]
        # The best also reads two calls, and then has a grammar for calls that it can read.
        found.sort(key=lambda f: (not _returns(profile, f, two), not f.has_grammar))
        return found[0] if found else own if evidence == "the config" else None
    if pair is None:
        return None
    if evidence == "system prompt":
        body = example.partition(pair.close)[0] if pair.close and pair.close in example else ""
        if "</" in body and "{" not in body:
            return None  # the example is written in tags, whatever the prompt says of JSON
        return own if '"name"' in example or "json" in described.lower() else None
    if evidence == "vocabulary":
        # Nothing shows the body. It is JSON, unless a parser knows these very delimiters.
        body = python_calls([_CALL])
        sample = pair.open + body + (pair.close or "")
        for parsed in _parsed_formats(pair, token_ids, sample):
            if _returns(profile, parsed, sample) and not parsed.parse(body, TOOLS):
                return parsed
    return own


def _json_format(pair: DelimiterPair | None, sample: str, example: str) -> JsonFormat:
    bare = pair is None or (bool(sample) and pair.open not in sample)
    body = example or (sample.partition(pair.open)[2] if pair and not bare else sample)
    # With no example, go by convention: `<name>` holds one call, and `<|name|>` a list.
    listed = body.lstrip().startswith("[") if body or not pair else "|" in pair.open
    key = re.search(r'"(arguments|parameters|args)"', body)
    return JsonFormat(
        pair,
        bare=bare,
        listed=listed,
        arguments_key=key[1] if key else "arguments",
        padding=body[: len(body) - len(body.lstrip())],
    )


def _parsed_formats(
    pair: DelimiterPair | None,
    token_ids: dict[str, int],
    sample: str,
    names: list[str] | None = None,
) -> Iterator[ParsedFormat]:
    for parser in vllm_engine.load("tool_parsers").tool_parsers(token_ids, sample, pair, names):
        yield ParsedFormat(parser, pair, sample)


def _returns(profile: Profile, candidate: ToolFormat, sample: str) -> bool:
    """Whether the calls come back from what is left of a sample once it is ended and split."""
    text = Spellings(profile.eos_texts).pattern.split(sample, maxsplit=1)[0]
    calls: list[Call] = []
    for span in split(profile, text, reasoning_open=False):
        answer = text[span.start : span.end]
        if span.recipient:
            calls.append(
                Call(span.recipient.removeprefix("functions."), as_arguments(answer) or {})
            )
        elif span.kind == "answer":
            blocks = candidate.read(answer, TOOLS, cut=False)
            calls += [call for block in blocks for call in block.calls]
            edges = [0, *(at for block in blocks for at in (block.start, block.end)), len(answer)]
            left = "".join(answer[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
            if Spellings(profile.wrapping.joints).pattern.sub("", left).strip():
                return False
    found = [Call(call.name, call.arguments) for call in calls]
    return bool(found) and found == [_CALL] * sample.count(VALUE)
