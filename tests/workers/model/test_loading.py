import pytest

from batchmill.config.model import ProfileConfig
from batchmill.protocol.errors import ServiceError


async def test_bad_defaults_stop_the_start(parrot):
    with pytest.raises(ServiceError, match=r"defaults.*did you mean `max_tokens`"):
        await parrot(defaults={"max_token": 9})


async def test_the_fingerprint_follows_the_profile_and_not_the_name(parrot):
    configs = ({}, {"aliases": ["x"]}, {"profile": ProfileConfig(stop=["x"])})
    prints = [(await (await parrot(**c)).ask())["system_fingerprint"] for c in configs]
    assert prints[0] == prints[1] != prints[2]


async def test_the_configs_defaults_change_only_the_engines_part_of_the_fingerprint(parrot):
    async def parts(**defaults):
        return (await (await parrot(defaults=defaults)).ask())["system_fingerprint"].split("_")

    plain, cold = await parts(), await parts(temperature=0, seed=1)
    assert plain[2] == "1637d5fe"  # stored results of a model with no defaults hold this
    assert await parts(temperature=None) == plain
    assert await parts(seed=1, temperature=0) == cold
    others = [await parts(temperature=1, seed=1), await parts(chat_template_kwargs={"a": 1})]
    assert len({each[2] for each in (plain, cold, *others)}) == 4
    assert len({(each[1], each[3]) for each in (plain, cold, *others)}) == 1
