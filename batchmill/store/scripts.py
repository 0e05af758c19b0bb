"""Builds each Lua script from its own file and the helpers in `lua/lib` that it uses."""

import re
from functools import cache
from importlib.resources import files

# A helper is a top-level `local` in one of these. It can use only those that come before it.
LIBRARIES = ("keys", "batches", "facets", "owners", "caches", "queue", "leases", "tickets")


def _code(name: str) -> str:
    source = (files("batchmill.store") / f"lua/{name}.lua").read_text("utf-8")
    return re.sub(r" *--.*", "", source)  # so no string in a script may hold two hyphens


@cache
def script_source(name: str) -> str:
    shebang, body = _code(name).split("\n", 1)
    code = _code("lib/guards") + body
    for helper, definition in reversed(_helpers()):
        if helper in code and re.search(rf"\b{helper}\b", code):
            code = definition + code
    flags = shebang.partition("flags=")[2].split()
    return f"#!lua flags={','.join([*flags, 'no-cluster'])}\n{code}"


@cache
def _helpers() -> list[tuple[str, str]]:
    source = "".join(_code(f"lib/{library}") for library in LIBRARIES)
    found = re.finditer(r"^local (?:function )?(\w+).*?(?=^local |\Z)", source, re.M | re.S)
    return [(helper[1], helper[0]) for helper in found]
