"""Telling the console's own requests from those that another site makes a browser send."""

import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address

from batchmill.config import is_loopback


def is_from_elsewhere(headers: Mapping[str, str]) -> bool:
    """A proxy may rewrite `Host`, so the browser's own word comes first. Programs send neither."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def names_loopback(headers: Mapping[str, str]) -> bool:
    """Any site can point a name of its own at loopback, and is then the same origin."""
    return is_loopback(_host(headers))


def may_be_rebound(headers: Mapping[str, str]) -> bool:
    """Whether a page that writes may have pointed its name here. TLS or an address rule it out."""
    with suppress(ValueError):
        ip_address(_host(headers))
        return False
    return headers.get("origin", "").startswith("http:") and not names_loopback(headers)


def _host(headers: Mapping[str, str]) -> str:
    return re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")
