import json
import random

import pandas
import pytest
from msgspec.structs import replace

from batchmill import InvalidInput
from batchmill.config import ModelConfig
from batchmill.protocol import EngineSpeed
from batchmill.quality import estimating
from tests.support.queue import MODEL, numbered, row, write_rows


@pytest.fixture
def engine(rig, monkeypatch):
    monkeypatch.setattr(estimating, "Random", lambda: random.Random(0))
    rig.models["m"] = ModelConfig(MODEL, {"tensor_parallel_size": 2}, gpu_hour=1800)
    return rig.engines[rig.add_replica(seconds=0.002)]


def holds(figure, real):
    return figure.low <= real <= figure.high and figure.value == pytest.approx(real, rel=0.15)


def test_a_file_sorted_by_length_is_sampled_all_through(client, engine):
    rows = [row(f"{n} " + "word " * (n // 10), max_tokens=60) for n in range(1000)]
    found = client.estimate([*rows, "{broken"], sample=100)
    assert (found.rows, found.sampled, engine.sequences) == (1001, 100, 100)
    assert list(client.batches()) == []
    real = client.submit(rows).wait()
    assert holds(found.prompt_tokens, real.usage.prompt_tokens)
    assert holds(found.completion_tokens, real.usage.completion_tokens)
    assert holds(found.flags["truncated"], real.flags["truncated"] / 1001)
    assert found.flags["failed"].low == pytest.approx(1 / 1001) and "JSON" in found.first_error
    assert found.cost.value == pytest.approx(1800 * found.gpu_hours.value, rel=0.01)


@pytest.mark.parametrize(
    ("gpu_seconds", "full", "error"), [(2, 1, 0.15), (0.2, 1, 0.465), (2, 0, 0.5)]
)
def test_the_time_is_less_sure_from_a_short_or_a_light_sample(
    client, engine, monkeypatch, gpu_seconds, full, error
):
    measured = {"gpu_seconds": gpu_seconds, "speed": EngineSpeed(0, row=1, full=full, gpus=2)}
    begin = estimating.Estimator.begin
    monkeypatch.setattr(
        estimating.Estimator, "begin", lambda its, status: begin(its, replace(status, **measured))
    )
    seconds = client.estimate(numbered(100), sample=10).seconds
    assert (seconds.value, seconds.high) == pytest.approx((100, 100 * (1 + error)))


def test_identical_rows_count_once_only_where_they_share_an_answer(client, engine):
    frame = pandas.DataFrame({"text": [f"value {n % 50}" for n in range(1000)]})
    fixed, sampled = (
        client.estimate(frame, prompt="{{ text }}", overrides={"temperature": t}) for t in (0, 1)
    )
    assert holds(sampled.prompt_tokens, fixed.prompt_tokens.value)
    assert fixed.computed_tokens.value == pytest.approx(
        sampled.computed_tokens.value / 20, rel=0.05
    )


def test_a_cache_keeps_the_sample_and_what_it_knows_costs_nothing(client, engine):
    rows = numbered(1000)
    whole = client.estimate(rows, sample=0.05, cache="c")
    assert client.submit(rows, cache="c").wait().reused == 50 and engine.sequences == 1000
    later = client.estimate(numbered(1100), sample=50, cache="c")
    assert holds(later.reused, 1000) and later.sampled > 200
    assert (
        later.computed_tokens.low <= whole.computed_tokens.value / 10 <= later.computed_tokens.high
    )
    assert later.computed_tokens.high < whole.computed_tokens.value / 5


def test_the_command_runs_on_a_service_and_run_takes_its_answers(
    client, engine, cli, url, tmp_path
):
    write_rows(tmp_path / "in.jsonl", numbered(100))
    said = cli("estimate", "in.jsonl", "--url", url, "--sample", "10%", "--gpu-hour", 2).stdout
    assert "a sample of 10 has run" in said and "not kept" in said and client.caches() == []
    cli("estimate", "in.jsonl", "--url", url, "--sample", 20, "-o", "out.jsonl")
    done = cli("run", "in.jsonl", "--url", url, "-o", "out.jsonl", "--json")
    assert json.loads(done.stdout)["reused"] == 20


def test_gpu_time_and_its_price_are_in_the_status_and_stay_in_the_usage(client, engine, cli):
    status = (batch := client.submit(numbered(50))).wait()
    assert status.gpu_seconds >= 2 * 0.002 * 50 / 16
    assert status.cost == pytest.approx(status.gpu_seconds / 2, abs=1e-4)
    assert "GPU-seconds, which cost" in cli("status", batch.id).stdout
    batch.delete()
    (entry,) = client.usage()
    assert (entry.gpu_seconds, entry.cost) == (status.gpu_seconds, status.cost)
    assert cli("usage").stdout.split("\n")[0].split()[-2:] == ["GPU-seconds", "cost"]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([], {}, "no rows"),
        (["{broken"], {}, "no rows that can run"),
        ([row("a", model="m"), row("b", model="alias")], {}, "several models"),
        ([row("a", model="misspelt")], {}, "every row of the sample failed: the service has no"),
        ([row("a")], {"sample": 0}, "above 0"),
        ([row("a")], {"key": "k"}, "no option `key`"),
    ],
)
def test_a_mistake_is_named(client, rig, rows, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        client.estimate(rows, **options)
