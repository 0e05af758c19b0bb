"""The values of `format` that are enforced and checked. Any other is only a note to the model."""

import ipaddress
import re
from collections.abc import Callable
from datetime import date

_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31"
_DATE = rf"[0-9]{{4}}-(?:{_DAY})"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
# RFC 3339 demands an offset, which a model would have to invent for a local time.
_TIME = rf"{_CLOCK}:(?:[0-5][0-9]|60)(?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})?"
_AMOUNT = r"[0-9]+(?:\.[0-9]+)?"
_BYTE = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_IN_URI = r'(?:[^\x00-\x20"<>\\^`{|}%]|%[0-9a-fA-F]{2})*'
_ATOM = r'[^\x00-\x20"(),.:;<>@\[\\\]]+'
_DOMAIN = r"[A-Za-z0-9\x80-\U0010ffff-]+"
_POINTER = r"(?:/(?:[^~/]|~[01])*)*"


def _in_order(units: str) -> str:
    """At least one of the units, each with its amount."""
    first, rest = f"{_AMOUNT}{units[0]}", units[1:] and _in_order(units[1:])
    return f"(?:{first}{rest}?|{rest})" if rest else f"(?:{first})"


FORMATS = {  # each is a pattern for the whole text
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"-?P(?:{_in_order('YMWD')}(?:T{_in_order('HMS')})?|T{_in_order('HMS')})",
    "decimal": r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?",
    "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": r"[0-9a-fA-F]{0,4}:[0-9a-fA-F:.]{1,40}",
    "email": rf'(?:"(?:[^"\\]|\\.)*"|{_ATOM}(?:\.{_ATOM})*)@'
    rf"(?:{_DOMAIN}(?:\.{_DOMAIN})*|\[[A-Za-z0-9:.]+\])",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*\.?",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}",
    "uri-reference": _IN_URI,
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
}
_PARSERS: dict[str, Callable[[str], object]] = {  # for what the patterns leave open
    "date": date.fromisoformat,
    "date-time": lambda text: date.fromisoformat(text[:10]),
    "ipv6": ipaddress.IPv6Address,
    "hostname": lambda text: text.encode("idna"),  # which counts each label's characters
}
_COMPILED = {name: re.compile(pattern) for name, pattern in FORMATS.items()}


def has_format(text: str, name: str) -> bool:
    if name in _COMPILED and not _COMPILED[name].fullmatch(text):
        return False
    try:
        _PARSERS.get(name, str)(text)
    except ValueError:
        return False
    return True
