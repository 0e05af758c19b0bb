import re

import pytest

from batchmill.store import scripts
from tests.support.queue import ROOT

NAMES = sorted(path.stem for path in (ROOT / "batchmill/store/lua").glob("*.lua"))
HELPERS = {name for name, _ in scripts._helpers()}


def defined_in(source):
    return set(re.findall(r"^local (?:function )?(\w+)", source, re.MULTILINE))


@pytest.mark.parametrize("name", NAMES)
def test_a_script_compiles_and_defines_each_helper_that_it_uses_first_and_no_other(name, raw):
    source = scripts.script_source(name)
    assert raw.script_load(source)
    for helper in HELPERS:
        uses = [found.start() for found in re.finditer(rf"\b{helper}\b", source)]
        assert len(uses) != 1
        assert not uses or source[: uses[0]].endswith(("\nlocal ", "\nlocal function "))


def test_every_helper_is_used_and_a_small_script_gets_few():
    assert set().union(*(defined_in(scripts.script_source(name)) for name in NAMES)) >= HELPERS
    assert defined_in(scripts.script_source("save_speed")) & HELPERS == {
        "FORMAT",
        "SPEEDS",
        "ticket_key",
    }


def test_no_helper_uses_the_arguments_which_are_decoded_after_it():
    assert [name for name, code in scripts._helpers() if re.search(r"\bargs\b", code)] == []
