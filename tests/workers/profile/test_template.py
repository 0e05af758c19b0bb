"""The sandbox that chat templates run in."""

import jinja2
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchmill_workers.profile.template import _JINJA

NAMES = ["role", "items", "pop", "_own", "__class__", "first", "index0", "length", "count", "none"]


def outcome(environment, source):
    message = {"role": "user", "items": 1, "_own": 2, "__class__": 3}
    try:
        return environment.from_string(source).render(messages=[message])
    except jinja2.TemplateError as error:
        return type(error)


@pytest.mark.parametrize("holder", ["message", "loop", "space"])
def test_an_attribute_is_what_jinjas_own_sandbox_gives(holder):
    for name in NAMES:
        source = (
            "{% set space = namespace(count=3, _own=4) %}{% for message in messages %}"
            f"{{{{ {holder}.{name} is callable or {holder}.{name} ~ {holder}.{name}.real }}}}"
            "{% endfor %}"
        )
        assert outcome(_JINJA, source) == outcome(ImmutableSandboxedEnvironment(), source), name
