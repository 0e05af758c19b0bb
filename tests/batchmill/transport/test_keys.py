"""A key gives its batch again only to the same rows, with the same options, for the same model."""

import pyarrow
import pytest

import batchmill
from batchmill.config import ModelConfig, ServiceConfig
from batchmill.store import fleet
from tests.support.queue import numbered, until

TABLE = pyarrow.table({"text": ["a", "b"]})


def restart(rig, **config):
    digests = ServiceConfig({"m": ModelConfig("source", **config)}).settings_digests
    rig.service.settings.update(digests)
    rig.thread.run(fleet.heartbeat(rig.connection, rig.service))


@pytest.mark.parametrize(
    "other", [{"dedupe": False}, {"priority": 1}, {"deadline": 60}, {"cache": "c"}]
)
def test_an_option_is_not_ignored_under_a_used_key(client, other):
    client.submit(numbered(2), model="m", key="k")
    with pytest.raises(batchmill.KeyConflict, match="another priority, deadline, dedupe or cache"):
        client.submit(numbered(2), model="m", key="k", **other)
    first = client.submit(numbered(2), model="m", key="new", **other)
    first.set_priority(7)
    assert client.submit(numbered(2), model="m", key="new", **other).id == first.id


@pytest.mark.parametrize(
    "change",
    [{"defaults": {"temperature": 0}}, {"engine": {"revision": "v2"}}, {"adapters": {"a": "b"}}],
)
def test_a_key_gives_no_answers_of_a_model_that_has_changed(served, rig, change):
    restart(rig)
    first = served.map(TABLE, prompt="{{ text }}", key="nightly")
    restart(rig, engine={"max_num_seqs": 8}, stall_seconds=5)  # which change no answer
    assert served.map(TABLE, prompt="{{ text }}", key="nightly") == first
    restart(rig, **change)
    with pytest.raises(batchmill.KeyConflict, match="settings of the model 'm' changed"):
        served.map(TABLE, prompt="{{ text }}", key="nightly")


def test_a_key_gives_no_answers_of_weights_that_have_been_replaced(client, rig):
    first = rig.add_replica(weights="old")
    client.map(TABLE, prompt="{{ text }}", key="nightly")
    rig.stop_replica(first)
    rig.add_replica(weights="new")
    until(lambda: client.fleet()[0].ready)
    with pytest.raises(batchmill.KeyConflict, match="weights of the model 'm' changed"):
        client.map(TABLE, prompt="{{ text }}", key="nightly")


def test_a_key_gives_no_answers_of_the_model_that_was_the_only_one(served, rig):
    restart(rig)
    served.map(TABLE, prompt="{{ text }}", key="nightly")
    rig.service.names.clear()
    rig.service.names["large"] = "large"
    restart(rig)
    with pytest.raises(batchmill.KeyConflict, match="stopped having the model 'm'"):
        served.map(TABLE, prompt="{{ text }}", key="nightly")
