"""A batch's summary and rows, which must agree with its results however they were stored."""

import json
from collections import Counter

import httpx
import pytest

from batchmill.follow import browsing
from batchmill.protocol import InputRow
from tests.support.http import ADA
from tests.support.queue import json_lines, numbered, row, until, use_storage

MOODS = {"type": "object", "properties": {"mood": {"enum": ["glad", "sad"]}, "why": {}}}


@pytest.fixture
def http(base_url):
    with httpx.Client(base_url=f"{base_url}/batches", headers=ADA) as opened:
        yield opened


@pytest.fixture
def mixed(client, rig):
    """Of 700 rows, each hundredth is cut short, one fails in the engine, and one never runs."""
    rig.add_replica()
    rows = numbered(700)
    for each in rows[::100]:
        each["max_tokens"] = 1
    rows[1:3] = [row("raise", custom_id="r1"), row("x", custom_id="r2", n=0)]
    (batch := client.submit(rows, owner="ada")).wait()
    return batch


def summary(http, batch):
    return http.get(f"/{batch.id}/summary").raise_for_status().json()


def rows(http, batch, **query):
    found, after = [], {}
    while True:
        page = http.get(f"/{batch.id}/rows", params=query | after).raise_for_status().json()
        found += page["data"]
        if not page["after"]:
            return found
        after = {"after": page["after"]}


def ids(http, batch, **query):
    return sorted(each["custom_id"] for each in rows(http, batch, **query))


def check_counts(http, batch):
    """Each count is of as many rows as its filter finds, and the flags are the status's."""
    counts = summary(http, batch)["facets"]
    assert counts == {facet: len(rows(http, batch, where=facet, limit=200)) for facet in counts}
    flags = {facet[5:]: count for facet, count in counts.items() if facet.startswith("flag:")}
    assert flags == batch.status().flags
    return counts


def test_counts_and_filters_agree_with_the_results(http, mixed):
    counts = check_counts(http, mixed)
    assert (counts["state:succeeded"], counts["flag:truncated"], counts["tokens:1"]) == (698, 7, 7)
    errors = Counter(f"error:{r.error.code}" for r in mixed.results() if r.error)
    assert len(errors) == 2 and errors.items() <= counts.items()
    assert ids(http, mixed, limit=33) == sorted(f"r{n}" for n in range(700))
    assert ids(http, mixed, where="finish:length", text="ROW 30") == ["r300"]
    assert ids(http, mixed, where=["finish:stop", "flag:truncated"]) == []
    assert ids(http, mixed, text="user") == []
    (pace,) = (steps := summary(http, mixed)["throughput"])[:1]
    assert pace["rows_per_second"] > 0
    tokens = sum(step["tokens_per_second"] * (step["end"] - step["start"]) for step in steps)
    assert tokens == pytest.approx(mixed.status().usage.completion_tokens, rel=0.01)


def test_a_filter_reads_only_the_parcels_that_have_its_rows(http, mixed, monkeypatch, raw):
    read, real = [], browsing.read_parcels
    monkeypatch.setattr(browsing, "read_parcels", lambda *a: (read.extend(a[2]), real(*a))[1])
    found = rows(http, mixed, where="state:failed")
    assert read == [int(each["id"].split("-")[0]) for each in found]
    assert int(raw.hget(f"batchmill:batch:{mixed.id}", "parcels")) > len(read) == 2


def test_the_rows_of_a_line_are_found_before_they_run(http, client, monkeypatch):
    monkeypatch.setattr(browsing, "SEARCH_SECONDS", 0)
    given = [
        InputRow(each, line=n % 100, file=f"{n // 200}.jsonl")
        for n, each in enumerate(numbered(400))
    ]
    batch = client.submit(given, owner="ada")
    assert ids(http, batch, line=7) == ["r107", "r207", "r307", "r7"]
    assert ids(http, batch, line=7, file="1.jsonl", limit=1) == ["r207", "r307"]
    assert ids(http, batch, line=0, text="row 3") == ["r300"]
    assert ids(http, batch, line=100) == ids(http, batch, file="2.jsonl") == []
    assert http.get(f"/{batch.id}/rows", params={"line": "x"}).status_code == 400


def test_filters_find_rows_in_every_group_of_the_index(http, client, rig, raw):
    rig.add_replica()
    many = numbered(8500)
    for each in many[::2000]:
        each["max_tokens"] = 1
    (batch := client.submit(many, owner="ada")).wait()
    assert raw.hexists(f"batchmill:parcels:{batch.id}", "facet:1:state:succeeded")
    cut = ids(http, batch, where="flag:truncated")
    assert cut == ["r0", "r2000", "r4000", "r6000", "r8000"]
    whole = ids(http, batch, where="finish:stop", limit=200)
    assert sorted(whole + cut) == sorted(each["custom_id"] for each in many)


def test_a_long_search_ends_pages_early_and_misses_nothing(http, mixed, monkeypatch):
    monkeypatch.setattr(browsing, "SEARCH_SECONDS", 0)
    assert http.get(f"/{mixed.id}/rows", params={"text": "nowhere"}).json()["after"]
    assert ids(http, mixed, text="row 69") == ["r69", *(f"r69{n}" for n in range(10))]


def test_the_parts_of_a_count_add_up_to_the_rows_that_match(http, mixed, monkeypatch):
    def counted(**query):
        total, after = Counter(), {}
        while after is not None:
            part = http.get(f"/{mixed.id}/counts", params=query | after).raise_for_status().json()
            total.update(part["facets"] | {n: part[n] for n in ("rows", "refused", "to_rerun")})
            after = part["after"] and {"after": part["after"]}
        return +total

    monkeypatch.setattr(browsing, "SEARCH_SECONDS", 0)
    assert counted() == summary(http, mixed)["facets"] | {
        "rows": 700,
        "refused": 1,
        "to_rerun": 699,
    }
    within = counted(where="state:succeeded", text="row 30")
    assert (within["rows"], within["flag:truncated"], within["finish:stop"]) == (11, 1, 10)


@pytest.mark.parametrize("seconds", [0, 100])
def test_rows_by_confidence_come_once_each_the_lowest_first(
    http, client, rig, monkeypatch, seconds
):
    monkeypatch.setattr(browsing, "SEARCH_SECONDS", seconds)
    engine = rig.engines[rig.add_replica()]
    many = [row("maybe", custom_id=f"r{n}", seed=n, metadata="wxyz"[n % 4] * 3) for n in range(300)]
    batch = client.submit([row("x", n=0), *many], choices=["maybe", "no"], owner="ada")
    for text, certainty in {"xxx": 0.58, "yyy": 0.53, "zzz": 0.2}.items():
        batch.wait()
        engine.certainty = certainty
        batch.retry(text=text, overrides={"max_tokens": 9})
    batch.wait()
    expected = sorted(rows(http, batch, limit=200), key=lambda each: each["confidence"] or 2)
    assert len({each["confidence"] for each in expected}) == 5
    assert rows(http, batch, order="confidence", limit=40) == expected
    assert rows(http, batch, order="confidence", after=expected[99]["id"]) == expected[100:]
    assert rows(http, batch, order="confidence", confidence_below=0.55) == expected[:225]
    for after in ("~junk", "999-0"):
        reply = http.get(f"/{batch.id}/rows", params={"order": "confidence", "after": after})
        assert reply.status_code == 400


def test_a_form_can_give_the_key_for_a_download_and_for_nothing_else(http, mixed, base_url):
    def post(path, headers={}, **form):  # noqa: B006
        return httpx.post(f"{base_url}/batches/{mixed.id}/{path}", data=form, headers=headers)

    assert post("content", key="ada-secret").content == http.get(f"/{mixed.id}/content").content
    refused = [
        post("content"),
        post("content", key="wrong"),
        post("content", key="ada-secret", more="x" * 10_000),
        post("cancel", key="ada-secret"),
        post("content", key="bob-secret"),
        post("content", {"sec-fetch-site": "cross-site"}, key="ada-secret"),
    ]
    assert [reply.status_code for reply in refused] == [401, 401, 401, 401, 404, 403]


def test_an_owner_sees_only_what_it_holds_itself(client, base_url):
    client.submit(numbered(7), model="m", owner="ada")
    (used,) = httpx.get(f"{base_url}/me", headers=ADA).json()["used"].items()
    assert (used[0], used[1]["pending_rows"]) == ("ada", 7)
    assert httpx.get(f"{base_url}/me", params={"owner": "bob"}, headers=ADA).status_code == 403


def test_a_retry_of_a_filter_runs_only_its_rows(http, mixed, rig):
    rig.stop_replica(next(iter(rig.workers)))
    before = summary(http, mixed)["facets"]
    wanted = {"where": ["flag:truncated"], "text": "row 30", "overrides": {"max_tokens": 9}}
    http.post(f"/{mixed.id}/retry", json=wanted).raise_for_status()
    assert summary(http, mixed)["facets"] == before
    assert [r["custom_id"] for r in rows(http, mixed, limit=200) if r["awaits_retry"]] == ["r300"]
    engine = rig.engines[rig.add_replica()]
    mixed.wait()
    assert (engine.sequences, check_counts(http, mixed)["flag:truncated"]) == (1, 6)
    (mended,) = rows(http, mixed, text="row 300")
    whole = http.get(f"/{mixed.id}/rows/{mended['id']}").json()
    assert (whole["request"]["max_tokens"], whole["choices"][0]["content"]) == (9, "row 300")


def test_a_batch_without_an_index_is_counted_by_reading(http, client, rig, raw):
    batch = client.submit([*numbered(3), row("a b", custom_id="cut", max_tokens=1)], owner="ada")
    raw.hdel(f"batchmill:parcels:{batch.id}", "facets")
    rig.add_replica()
    batch.wait()
    until(lambda: summary(http, batch)["complete"])
    assert check_counts(http, batch)["finish:stop"] == batch.summary()["finish:stop"] == 3
    assert ids(http, batch, where="flag:truncated") == ["cut"]


def test_labels_are_counted_and_found_beyond_the_indexs_size(http, client, rig, tmp_path):
    rig.add_replica()
    use_storage(client, str(tmp_path))
    answers = [json.dumps({"mood": mood, "why": "so"}) for mood in ("glad", "sad", "glad", "odd")]
    (batch := client.submit(map(row, answers), schema=MOODS, owner="ada")).wait()
    labels = {f: n for f, n in check_counts(http, batch).items() if f.startswith("label:")}
    assert labels == {"label:mood=glad": 2, "label:mood=sad": 1}

    numbers = ["3.1", "3.10", "1e3", "[1]"]
    (batch := client.submit(map(row, numbers), choices=numbers, owner="ada")).wait()
    assert {f"label:answer={each}" for each in numbers} <= check_counts(http, batch).keys()

    words = [f"w{n}" for n in range(520)]
    (batch := client.submit(map(row, words), choices=words, show_schema=False, owner="ada")).wait()
    found = summary(http, batch)
    left_out = next(word for word in words if f"label:answer={word}" not in found["facets"])
    assert not found["complete"]
    assert [r["answer"] for r in rows(http, batch, where=f"label:answer={left_out}")] == [left_out]


def test_a_cancelled_batch_has_its_unfinished_rows_in_its_download(http, client, rig):
    batch = client.submit(numbered(3), owner="ada")
    assert http.get(f"/{batch.id}/content").status_code == 409
    batch.cancel()
    assert check_counts(http, batch) == {"state:unfinished": 3}
    lines = json_lines(http.get(f"/{batch.id}/content").text)
    assert [(x["custom_id"], bool(x["error"])) for x in lines] == [
        (f"r{n}", True) for n in range(3)
    ]


def test_bad_questions_get_clear_errors(http, client, rig):
    id = client.submit(numbered(1), owner="ada").id
    for query in ("where=truncated", "where=flag:long", "after=1", "after=-1-0", "limit=0"):
        assert http.get(f"/{id}/rows?{query}").status_code == 400
    assert [http.get(f"/{id}/rows/{r}").status_code for r in ("0-1", "9-0", "x")] == [404, 404, 400]
    assert http.get(f"/{id}/rows?after=999-0").json()["data"] == []
    assert http.delete(f"/{id}").json()["deleted"]
    assert {http.get(f"/{id}{end}").status_code for end in ("", "/rows", "/summary")} == {404}
