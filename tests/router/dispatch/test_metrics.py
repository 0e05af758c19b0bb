"""The series, read from a real Redis, and the dashboard and alerts that are built on them."""

import re

import httpx
import pytest
import yaml

from batchmill.store import activity, fleet, leases
from batchmill_router.dispatch import metrics
from tests.support.docs import blocks_of
from tests.support.monitoring import ALERTS, RULES, panel_queries, selectors_in_use
from tests.support.processes import free_port, program, server
from tests.support.queue import ROOT, numbered, row, until


def read(rig):
    seen = rig.thread.run(fleet.read(rig.connection))
    done = rig.thread.run(activity.read(rig.connection, rig.service.names))
    found = metrics.samples(rig.service, seen, done)
    return {(name, *labels.values()): value for name, labels, value in found}


def test_every_series_is_there_before_its_first_event_and_none_is_added(rig, client):
    before = read(rig)
    assert {name for name, *_ in before} == metrics.SERIES.keys()
    assert [key for key, value in before.items() if value] == [("queue_up",)]

    rig.add_replica()
    for owner in "ab":
        client.submit(numbered(3), model="alias", owner=owner).wait()
    assert read(rig).keys() == before.keys()


def test_totals_match_the_results_and_outlive_the_batch(rig, client):
    rig.add_replica(replaced=True)
    rows = [*numbered(5), row("a b c", max_tokens=1), row("raise"), row("die")]
    batch = client.submit(rows, model="alias")
    usage = batch.wait().usage
    batch.delete()

    found = read(rig)
    assert (found["rows_total", "m", "succeeded"], found["rows_total", "m", "failed"]) == (6, 2)
    assert found["flags_total", "m", "truncated"] == found["quarantines_total", "m"] == 1
    for kind in ("prompt", "cached", "completion"):
        assert found["tokens_total", "m", kind] == getattr(usage, f"{kind}_tokens") > 0


def test_a_retry_makes_no_total_fall(rig, client):
    rig.add_replica()
    batch = client.submit([row("a b c", max_tokens=1)], model="m")
    batch.wait()
    before = read(rig)
    batch.retry(flags=["truncated"], overrides={"max_tokens": 9})
    batch.wait()
    after = read(rig)
    assert all(after[key] >= total for key, total in before.items() if key[0].endswith("_total"))
    assert (after["rows_total", "m", "succeeded"], after["flags_total", "m", "truncated"]) == (2, 1)


def test_a_model_with_no_replica_shows_its_backlog_and_the_age_of_its_oldest_row(rig, client, raw):
    old, new = client.submit(numbered(3), model="alias"), client.submit(numbered(4), model="m")
    raw.zincrby("batchmill:waiting:alias", -3_600_000, old.id)
    assert read(rig)["backlog_rows", "m"] == 7
    assert read(rig)["oldest_row_age_seconds", "m"] >= 3600
    old.cancel()
    assert read(rig)["oldest_row_age_seconds", "m"] < 3600
    rig.add_replica()
    new.wait()
    assert read(rig)["backlog_rows", "m"] == read(rig)["oldest_row_age_seconds", "m"] == 0


def test_a_model_that_has_done_its_part_of_a_batch_has_no_oldest_row(rig, client):
    rig.thread.run(fleet.heartbeat(rig.connection, fleet.ServiceInfo("other", {"x": "x"})))
    rig.add_replica()
    batch = client.submit([row("a", model="m"), row("b", model="x")])
    until(lambda: batch.status().succeeded)
    assert read(rig)["oldest_row_age_seconds", "m"] == 0


def test_an_expired_lease_counts_once(rig, client, raw):
    client.submit(numbered(1), model="m")
    (parcel,) = rig.claim("silent", 64)
    raw.zadd("batchmill:leases", {f"{parcel.lease.batch}:0": 0})
    for _ in range(2):
        rig.thread.run(leases.sweep(rig.connection))
    assert read(rig)["lease_expiries_total",] == 1


def test_the_docs_cover_every_series_and_alert():
    page = (ROOT / "docs/monitoring.md").read_text()
    used = {name.removeprefix("ray_batchmill_") for name, _ in selectors_in_use()}
    assert used == {*metrics.SERIES, "replicas_wanted"}
    documented = set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))
    assert documented == used | {rule["alert"] for rule in RULES}


@pytest.mark.slow
def test_prometheus_loads_the_alerts_and_runs_every_panels_query(tmp_path):
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)]}))
    port = free_port()
    with (
        server([program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"], port, tmp_path),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as api,
    ):
        until(lambda: api.get("/-/ready").is_success)
        (group,) = api.get("/api/v1/rules").json()["data"]["groups"]
        assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in RULES]
        blocks = blocks_of(ROOT / "docs/monitoring.md")
        for query in [*panel_queries(), *(b.code for b in blocks if b.language == "promql")]:
            answer = api.get("/api/v1/query", params={"query": query}).json()
            assert answer["status"] == "success", (query, answer)
