import numpy
import pandas
import pytest

import batchmill
from batchmill import InvalidInput
from tests.support.files import read_csv
from tests.support.queue import numbered
from tests.support.votes import ASKED, larger_service, votes

RECORDS = votes(600)


@pytest.fixture
def larger(url, rig):
    rig.add_replica()
    return larger_service(url)


@pytest.fixture
def large(larger):
    return larger.engines[larger.add_replica("large")]


def agreement(batch):
    results = list(batch.results())
    return sum(r.content == r.metadata["large"] for r in results) / len(results)


def test_the_large_model_gets_a_sample_and_the_rows_up_to_the_threshold(client, large):
    batch = client.submit(RECORDS, model="m", **ASKED)
    found = batch.escalate("large", agree=0.95).escalation
    results = list(batch.results())
    moved = [r for r in results if r.body["model"] == "large"]
    assert len(moved) == found.escalated == large.sequences == batch.summary()["state:escalated"]
    assert all(r.first.labels == {"answer": r.metadata["small"]} for r in moved)
    assert min(r.confidence["answer"] for r in results if not r.first) >= found.threshold
    assert 0 < sum(r.first.confidence > found.threshold for r in moved) <= found.sampled
    assert agreement(batch) >= found.agreement == 0.95
    assert found.pays and found.saved == pytest.approx(1 - len(moved) / 600)
    assert batch.escalate("large").escalation == found and large.sequences == len(moved)


def test_map_adds_the_model_of_each_row(client, large):
    table = client.map(pandas.DataFrame(RECORDS), model="m", escalate="large", **ASKED)
    assert (table.model == "large").sum() == large.sequences
    assert list(table.answer) == list(table.large.where(table.model == "large", table.small))


def test_a_cancelled_escalation_goes_on_where_it_was(client, larger):
    (batch := client.submit(RECORDS, model="m", **ASKED)).wait()
    sampled = batch.escalate("large", wait=False).escalation.sampled
    assert not batch.cancel().escalation.done
    large = larger.engines[larger.add_replica("large")]
    found = client.batch(batch.id).escalate("large").escalation
    assert (found.sampled, found.escalated) == (sampled, large.sequences)
    assert agreement(batch) >= 0.95


def test_a_cache_has_both_models_answers_tomorrow(client, large):
    def labelled():
        batch = client.submit(RECORDS, model="m", cache="c", **ASKED)
        return batch.escalate("large"), [(r.content, r.body["model"]) for r in batch.results()]

    (today, first), paid = labelled(), large.sequences
    client.batch(today.id).delete()
    entries = [cache.answers for cache in client.caches()]
    tomorrow, second = labelled()
    assert (second, large.sequences, tomorrow.reused) == (first, paid, 600)
    assert tomorrow.escalation.threshold == today.escalation.threshold
    client.batch(tomorrow.id).delete()
    assert [cache.answers for cache in client.caches()] == entries


def test_a_model_that_is_sure_and_wrong_is_said_not_to_pay(client, large, cli):
    records = [each | {"sure": 1} for each in votes(300, wrong=lambda sure: 0.5)]
    batch = client.submit(records, model="m", **ASKED)
    said = cli("escalate", batch.id, "--model", "large").stdout
    assert "does not pay" in said and "is not truth" in said and "at least 95.0%" in said
    assert agreement(batch) >= 0.95 and batch.status().escalated < 300  # ties are divided


def test_every_field_must_agree_and_a_row_with_no_label_is_escalated(client, large):
    field = {"enum": ["yes", "no"]}
    schema = {"type": "object", "properties": {"a": field, "b": field}, "required": ["a", "b"]}
    form = '{{"a":"yes","b":"{}"}}'.format
    records = [
        r | {n: form(r[n]) for n in ("small", "large")} for r in votes(300, lambda sure: 0.3)
    ]
    records[7] |= {"small": "{}", "sure": 1}
    batch = client.submit(
        records, model="m", prompt=ASKED["prompt"], schema=schema, confidence=True
    )
    found = batch.escalate("large", agree=0.9).escalation
    assert found.agreed < 0.85 * found.sampled and agreement(batch) >= 0.9
    assert list(batch.results())[7].first.confidence is None


def test_rows_that_the_large_model_fails_lower_the_bound(client, larger):
    larger.add_replica("large", max_model_len=200)
    records = [r | {"n": f"{r['n']} " * (300 if r["n"] < 30 else 1)} for r in votes(300)]
    records[:30] = [each | {"sure": 0.5} for each in records[:30]]
    status = client.submit(records, model="m", **ASKED).escalate("large")
    assert status.escalation.failed == 30 and status.escalation.agreement == pytest.approx(0.85)


def test_an_answer_that_is_cut_short_does_not_replace_a_label(client, large):
    records = [r | {"large": "no-" * 9, "sure": 0.5} if r["n"] < 9 else r for r in votes(300)]
    batch = client.submit(records, model="m", overrides={"max_tokens": 4}, **ASKED)
    status = batch.escalate("large", agree=numpy.float64(0.95))
    assert [r.content for r in batch.results()][:9] == [r["small"] for r in records[:9]]
    assert (status.escalation.failed, status.escalation.agreement) == (9, pytest.approx(0.92))
    spent = sum((entry.usage for entry in client.usage()), batchmill.Usage())
    assert spent == status.usage + status.replaced_usage
    assert spent.completion_tokens == 2 * 300 + large.tokens


def test_a_retry_that_replaces_answers_ends_the_claim_and_keeps_the_column(client, large):
    batch = client.submit(RECORDS[:200], model="m", **ASKED)
    batch.escalate("large")
    assert batch.retry().escalation.done
    batch.retry(where="label:answer=yes")
    assert batch.wait().escalation.void and batch.status().escalation.agreement is None
    with pytest.raises(InvalidInput, match="since it was escalated"):
        batch.escalate("large")
    batch.write("out.csv")
    assert {line["model"] for line in read_csv("out.csv")} == {"m", "large"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"escalate": "huge"}, "no model 'huge'"),
        ({"escalate": "m"}, "is the first model"),
        ({"escalate": "large", "agree": 95}, "such as 0.95"),
        ({"agree": 0.9}, "name the larger model"),
        ({"escalate": "large", "choices": None}, "only labels"),
    ],
)
def test_a_mistake_is_refused_before_any_row_runs(client, larger, options, cause):
    with pytest.raises(batchmill.BatchmillError, match=cause):
        client.map(pandas.DataFrame(RECORDS), model="m", **ASKED | options)
    assert list(client.batches()) == []


def test_a_batch_without_labels_is_left_as_it_is(client, large):
    with pytest.raises(InvalidInput, match="label with a confidence"):
        client.submit(numbered(3), model="m").escalate("large")
    assert large.sequences == 0
