"""Removes what must not reach a database, a terminal or the model's next turn."""

import re

from batchmill_workers.text.spelling import Spellings

# No part of a sequence can hold the start of another, so one pass is linear and final.
_CONTROL_CODES = re.compile(
    r"""
    (?=[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]) (?:
      (?:\x1b\[ | \x9b(?=[0-9?])) [0-?]*+ [ -/]*+ (?:[@-~]|\Z)           # colours, the cursor
    | (?:\x1b[\]PX^_] | [\x90\x9d]) [^\x00-\x1f\x80-\x9f]*+ (?:\x07|\x9c|\x1b\\)  # titles, links
    | \x1b[()*+\#%][0-9A-Z@]                                             # character sets
    | \x1b[78=>\\] | \x1b[cDEHM](?![a-z])    # short ones, unless the letter starts a word
    | . )
    """,
    re.VERBOSE | re.DOTALL,
)
# What the next characters could still make a sequence of.
_UNFINISHED = re.compile(
    r"""
    (?: (?:\x1b\[ | \x9b) [0-?]*+ [ -/]*+
    | (?:\x1b[\]PX^_] | [\x90\x9d]) [^\x00-\x1f\x80-\x9f]*+ \x1b?
    | \x1b[()*+\#%cDEHM]? ) \Z
    """,
    re.VERBOSE,
)


def without_control_codes(text: str) -> str:
    """Drop ANSI sequences, lone surrogates, DEL, and C0 and C1 codes but tab, CR and LF."""
    return text if text.isprintable() else _CONTROL_CODES.sub("", text)


def sanitize(text: str, special: Spellings) -> str:
    text = without_control_codes(text)
    cleaned, removed = special.pattern.subn("", text)
    if removed and special.pattern.search(cleaned):
        return _without_nested(cleaned, special)
    return cleaned


def settled_clean(text: str, special: Spellings) -> str:
    """The start of what `sanitize` makes of this text, however it goes on."""
    if unfinished := _UNFINISHED.search(text):
        text = text[: unfinished.start()]
    text, end = sanitize(text, special), None
    while end != (end := special.unfinished_from(text, end)):  # one may be inside another
        pass
    return text[:end]


def _without_nested(text: str, special: Spellings) -> str:
    """Removing one token can join the halves of another, to any depth."""
    lengths = sorted({len(spelling) for spelling in special.all}, reverse=True)
    waiter = {spelling[-1] for spelling in special.all}
    kept: list[str] = []
    for character in text:
        kept.append(character)
        if character in waiter:
            for length in lengths:
                if "".join(kept[-length:]) in special.all:
                    del kept[-length:]
                    break
    return "".join(kept)
