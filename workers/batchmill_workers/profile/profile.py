"""A model's profile: what ends its turns and what marks its reasoning and its tool calls.

It is derived from metadata alone, and never from the model's name or type.
"""

from collections import defaultdict

from msgspec import Struct
from msgspec.structs import replace

from batchmill.config import Delimiters, ProfileConfig
from batchmill.protocol import ServiceError
from batchmill_workers.profile.delimiters import DelimiterFinder, FoundDelimiters
from batchmill_workers.profile.model_files import ModelFiles
from batchmill_workers.profile.probe import ANSWER, QUESTION, THOUGHT, Probe
from batchmill_workers.profile.wrapping import Wrapping, wrapping_of
from batchmill_workers.text import markers


class DelimiterPair(Struct, frozen=True):
    """Two delimiters. An id is None for one that is not a single, known token."""

    open: str
    close: str | None
    open_id: int | None
    close_id: int | None

    @property
    def is_matched(self) -> bool:
        """If not, the closing one may well end other things too."""
        return self.close in markers.closers_of(self.open)


THINK = DelimiterPair("<think>", "</think>", None, None)


class Profile(Struct, frozen=True):
    eos: dict[int, list[str]]  # each id that ends a turn, with the files that say so
    eos_texts: list[str]  # their spellings, where known
    eos_without_id: list[str]  # those that can only be matched as text
    turn_end_token: str | None
    stop: list[str]
    tool_call: DelimiterPair | None
    reasoning: DelimiterPair | None
    reasoning_label: str  # words that follow the opening delimiter and are markup too
    unshown_reasoning: str  # with no `reasoning`: the start of an output that reasons all the same
    wrapping: Wrapping
    channels: bool  # whether a turn is a series of messages on named channels
    evidence: dict[str, str]  # where `tool_call` and `reasoning` came from


def derive_profile(
    files: ModelFiles, probe: Probe | None, finder: DelimiterFinder | None, config: ProfileConfig
) -> Profile:
    eos, spelled = _declared_eos(files)
    reserved = {token_id: role for role in ("pad", "bos") for token_id in _role_ids(files, role)}
    reserved |= dict.fromkeys(eos, "eos")
    if finder:
        for text, origin in ((finder.turn_end, "a turn"), (finder.call_end, "a tool call")):
            if text and text not in spelled["the template's end of a turn"]:
                spelled[f"the template's end of {origin}"].append(text)
    eos_texts, without_id = _settle_eos(files, eos, spelled, config)

    thought = finder.reasoning() if finder else None
    call = finder.tool_call(thought) if finder else None
    channels = bool(finder and finder.channels) and config.reasoning is None
    if channels:
        reserved = {}  # there, the token that closes a call ends the turn as well
    reasoning, thought = _pair(files, thought, config.reasoning, ("bor", "eor"), reserved)
    tool_call, call = _pair(files, call, config.tool_call, ("bot", "eot"), reserved)
    if reasoning and not reasoning.close:
        files.warn(f"reasoning is not split off: nothing is known to close {reasoning.open}")
        reasoning = thought = None
    elif probe and THOUGHT in probe.thought and not reasoning and config.reasoning is None:
        files.warn("the template shows reasoning but no delimiters for it; set `profile.reasoning`")
    wrapping, unshown = Wrapping(), ""
    if probe and finder:
        wrapping = wrapping_of(finder, probe, reasoning.close if reasoning else None)
        if reasoning is None and config.reasoning is None:
            # Models that were taught to reason in plain text begin a new line for it.
            unshown = THINK.open + ("" if THINK.open in files.added else "\n")
    if tool_call and tool_call.close and tool_call.is_matched:
        empty = [tool_call.open + gap + tool_call.close for gap in ("", " ", "\n", "\n\n")]
        wrapping = replace(wrapping, joints=[*wrapping.joints, *empty])

    stop = config.stop
    if not eos_texts and not eos and not files.is_for_pooling:
        files.warn("nothing ends a turn; set `profile.extra_eos`")
    elif probe and finder and not finder.turn_end:
        between = probe.chat.partition(ANSWER)[2].partition(QUESTION)[0].strip()
        if wrapping.end and between.startswith(wrapping.end) and between != wrapping.end:
            stop = [*stop, between]  # what ends an answer ends other parts too, until a user speaks
        elif between and not between.startswith((*eos_texts, *config.stop)):
            files.warn(
                f"the template ends a turn with no token; if the model runs on into {between!r},"
                " add that to `profile.stop`"
            )
    return Profile(
        eos=dict(sorted(eos.items())),
        eos_texts=eos_texts,
        eos_without_id=without_id,
        turn_end_token=finder.turn_end if finder else None,
        stop=stop,
        tool_call=tool_call,
        reasoning=reasoning,
        reasoning_label=thought.label if thought else "",
        unshown_reasoning=unshown,
        wrapping=wrapping,
        channels=channels,
        evidence={
            name: found.evidence
            for name, found in (("tool_call", call), ("reasoning", thought))
            if found
        },
    )


def _declared_eos(files: ModelFiles) -> tuple[dict[int, list[str]], dict[str, list[str]]]:
    eos: dict[int, list[str]] = defaultdict(list)
    spelled: dict[str, list[str]] = defaultdict(list)
    for token_id, name in files.declared("eos_token_id"):
        eos[token_id].append(name)
    for text, name in files.eos_spellings.items():
        spelled[name].append(text)
        if (known := files.id_of(text)) is not None:
            eos[known].append(name)
    return eos, spelled


def _role_ids(files: ModelFiles, role: str) -> list[int]:
    text, known = files.named.get(f"{role}_token"), files.token_ids()
    declared = [token_id for token_id, _ in files.declared(f"{role}_token_id", warn=False)]
    return [known[text], *declared] if text in known else declared


def _settle_eos(
    files: ModelFiles,
    eos: dict[int, list[str]],
    spelled: dict[str, list[str]],
    config: ProfileConfig,
) -> tuple[list[str], list[str]]:
    """Add spelled tokens and the config's corrections to `eos`. Returns the spellings."""
    without_id = set()
    for origin, texts in spelled.items():
        for text in texts:
            if (token_id := files.id_of(text)) is None:
                without_id.add(text)
            else:
                eos[token_id].append(origin)
    for token in config.extra_eos:
        eos[_configured_id(files, token, "extra_eos")].append("the config")
    for token in config.not_eos:
        if token in without_id:
            without_id.remove(token)
        else:
            eos.pop(_configured_id(files, token, "not_eos"), None)
    for token_id, origins in eos.items():
        eos[token_id] = list(dict.fromkeys(origins))
    if files.token_ids():
        for text in sorted(without_id):
            files.warn(f"{text} ends a turn but has no known id, so it is matched as text")
    # An ordinary word of the vocabulary ends a turn by its id alone.
    spellings = {text for text in map(files.spelling_of, eos) if text and text in files.added}
    return sorted(spellings | without_id), sorted(without_id)


def _configured_id(files: ModelFiles, token: str | int, key: str) -> int:
    token_id = files.id_of(token) if isinstance(token, str) else token
    if token_id is None or not files.in_vocabulary(token_id):
        hint = "; `profile.stop` takes any text" if isinstance(token, str) else ""
        raise ServiceError(f"`profile.{key}`: {token!r} is not a token of this model{hint}")
    return token_id


def _pair(
    files: ModelFiles,
    found: FoundDelimiters | None,
    corrected: Delimiters | bool | None,
    roles: tuple[str, str],
    reserved: dict[int, str],
) -> tuple[DelimiterPair | None, FoundDelimiters | None]:
    """Give delimiters their ids, from the vocabulary and from genai_config.json."""
    if isinstance(corrected, Delimiters):
        opener, closer = corrected.open, corrected.close
        pair = DelimiterPair(
            opener, closer, files.id_of(opener), files.id_of(closer) if closer else None
        )
        return pair, FoundDelimiters(opener, closer, "the config")
    if corrected is False:
        return None, None
    texts = (found.open, found.close) if found else (None, None)
    start, start_id = _delimiter(files, texts[0], roles[0], reserved)
    end, end_id = _delimiter(files, texts[1], roles[1], reserved)
    if start is None:
        return None, None
    return DelimiterPair(start, end, start_id, end_id), found or FoundDelimiters(
        start, end, "genai_config.json"
    )


def _delimiter(
    files: ModelFiles, text: str | None, role: str, reserved: dict[int, str]
) -> tuple[str | None, int | None]:
    token_id = files.id_of(text) if text else None
    if token_id in reserved:
        files.warn(f"{text} is left out as a delimiter: it is the {reserved[token_id]} token")
        text = token_id = None
    key = f"{role}_token_id"
    for stated, name in files.declared(key, within=("genai_config.json",)):
        spelling = files.spelling_of(stated)
        if stated in reserved:
            files.warn(f"{name}: {key} {stated} is left out: it is the {reserved[stated]} token")
        elif text is None and spelling is None:
            files.warn(f"{name}: {key} {stated} is left out: no file spells that token")
        elif text is None or (spelling is None and not files.lists(text)):
            text, token_id = text or spelling, stated
        elif stated != token_id:
            files.warn(f"the id of {text} is left out: {name} has {key} {stated}, another token")
            token_id = None
    return text, token_id
