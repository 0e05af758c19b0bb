"""Who may see what, and act on it."""

import re

import httpx
import openai
import pytest

import batchmill
from batchmill.config import ModelConfig, OwnerConfig, ServiceConfig
from batchmill.store import QueueRefused
from batchmill.transport import http_session
from batchmill_router.api import app
from batchmill_router.api.http import keys
from tests.support.http import ADA, KEYS, create, ended, line, running_api, sdk, upload
from tests.support.queue import limit, numbered, row

OPEN = {"/health", "/ready", "/openapi.json"}
PAGES = ("/", "/console", "/console/", "/console/index.html", "/console/{name}")  # hold no data


def every_route(node):
    for route in node.routes:
        if inner := getattr(route, "original_router", None):
            yield from every_route(inner)
        else:
            yield from ((method, route.path) for method in route.methods)


API = app.create_app(ServiceConfig({"m": ModelConfig("m")}), "redis://127.0.0.1:1", keys.Keys(""))
ROUTES = sorted(route for route in every_route(API) if route[1] not in PAGES)


@pytest.fixture
def base_url(url):
    with running_api(url, f"{KEYS},ops:ops-secret", owners={"ops": OwnerConfig(admin=True)}) as at:
        yield at


@pytest.fixture
def as_owner(base_url):
    opened = {n: batchmill.Client(base_url, api_key=f"{n}-secret") for n in ("ada", "bob", "ops")}
    yield opened
    for client in opened.values():
        client.close()


def test_every_route_needs_a_key_and_hides_another_owners_ids(served, base_url):
    batch = ended(served, create(served, [line("a")]))
    ids = {
        "batches": [batch.id, ended(served, create(served, ["not JSON"])).id],
        "files": [batch.input_file_id, batch.output_file_id],
        "uploads": [served.uploads.create(bytes=1, filename="a", mime_type="", purpose="batch").id],
        "staged": [
            httpx.post(f"{base_url}/queue/2/staged", json={"owner": "ada"}, headers=ADA).json()
        ],
    }
    assert len(ROUTES) > 35
    with httpx.Client(base_url=base_url.removesuffix("/v1")) as http:
        for method, path in ROUTES:
            for key in ({}, {"authorization": "Bearer wrong"}):
                reply = http.request(method, re.sub(r"\{.*?\}", "1", path), headers=key)
                assert reply.status_code == (200 if path in OPEN else 401), (method, path)
            kind = re.search(r"(\w+)/\{id\}", path)
            for id in ids[kind[1]] if kind else ():
                place = path.format(id=id, number=0, row="0-0")
                reply = http.request(method, place, headers={"authorization": "Bearer bob-secret"})
                assert (reply.status_code, reply.json()["error"]["code"]) == (404, "not_found"), (
                    place
                )
        assert http.delete(f"/v1/queue/2/staged/{ids['staged'][0]}", headers=ADA).is_success
    assert served.batches.retrieve(batch.id) == batch
    served.uploads.cancel(ids["uploads"][0])


def test_an_owner_sees_its_own_and_an_admin_everyones(as_owner, rig, base_url):
    rig.add_replica()
    ada, bob, ops = as_owner.values()
    hers, his = (each.submit(numbered(1), key="k").wait() for each in (ada, bob))
    assert (hers.owner, his.owner) == ("ada", "bob")
    assert [s.id for s in ada.batches()] == [s.id for s in ada.batches(key="k")] == [hers.id]
    assert [e.owner for e in ada.usage()] == ["ada"]
    assert [s.id for s in ops.batches()] == [his.id, hers.id]
    assert [e.owner for e in ops.usage()] == ["ada", "bob"]
    assert [r.content for r in ops.batch(hers.id).results()] == ["row 0"]
    with sdk(base_url, "ops-secret") as api:
        assert api.files.content(api.batches.retrieve(his.id).output_file_id).text
    assert ops.submit(numbered(1), owner="ada").status().owner == "ada"
    assert ops.fleet()[0].model == "m"
    for refused in (
        lambda: ada.submit(numbered(1), owner="bob"),
        lambda: list(ada.stream(row("x"), owner="bob")),
        lambda: list(ada.batches(owner="bob")),
        ada.fleet,
    ):
        with pytest.raises(QueueRefused, match="admin"):
            refused()
    assert httpx.get(f"{base_url}/usage?owner=bob", headers=ADA).status_code == 403


def test_a_name_that_is_not_listed_is_no_admin_even_if_default_is(url):
    with running_api(url, "default:one,new:two", owners={"default": OwnerConfig(admin=True)}) as at:
        replies = (
            httpx.get(f"{at}/fleet", headers={"authorization": f"Bearer {k}"})
            for k in ("one", "two")
        )
        assert [reply.status_code for reply in replies] == [200, 403]


def test_only_an_admin_lifts_a_batch_above_its_owners_priority(as_owner, url):
    limit(url, ada={"max_priority": 2})
    batch = as_owner["ada"].submit(numbered(1), model="m", priority=2)
    with pytest.raises(batchmill.QuotaExceeded, match="max_priority"):
        batch.set_priority(3)
    assert as_owner["ops"].batch(batch.id).set_priority(3).priority == 3


def test_openais_routes_give_429_past_a_quota_until_room_is_made(api, url):
    limit(url, ada={"max_stored_bytes": 5000, "max_pending_rows": 2})
    first = upload(api, b"x" * 3000)
    with pytest.raises(openai.RateLimitError, match="max_stored_bytes"):
        upload(api, b"x" * 3000)
    api.files.delete(first.id)
    too_many = ended(api, create(api, [line(id, model="m") for id in "abc"]))
    assert (too_many.status, too_many.errors.data[0].code) == ("failed", "quota_exceeded")
    with batchmill.Client(url) as client:
        client.submit(numbered(2), model="m", owner="ada")
    with pytest.raises(openai.RateLimitError, match="max_pending_rows"):
        create(api, [line("a", model="m")])


def test_keys_are_added_and_revoked_with_no_restart(url, tmp_path, monkeypatch):
    monkeypatch.setattr(http_session, "RECONNECT_SECONDS", 0)
    (file := tmp_path / "keys").write_text("ada:one\n")
    with running_api(url, keys.Keys("", file)) as base_url:

        def statuses(text):
            file.write_bytes(text.encode()) if text is not None else file.unlink()
            headers = ({"authorization": f"Bearer {key}"} for key in ("one", "two"))
            return [httpx.get(f"{base_url}/models", headers=h).status_code for h in headers]

        assert statuses("ada:one\n") == [200, 401]
        assert statuses("\ufeffada:one\r\nbob:two\r\n") == [200, 200]
        assert statuses("# left, in May\n# ada:one\nbob:two") == [401, 200]
        assert statuses("bob:two, #ada:one") == [401, 200]
        assert statuses("a typo\nbob:two") == [401, 200]
        assert statuses("ada:one\nbob:one,bob:two") == [401, 200]
        assert statuses("# nobody") == [401, 401]
        assert statuses("") == statuses(None) == [503, 503]


def test_the_specification_has_each_public_route_and_resolves(base_url):
    text = httpx.get(base_url.replace("/v1", "/openapi.json")).text
    document = httpx.Response(200, text=text).json()
    listed = {(m.upper(), path) for path, methods in document["paths"].items() for m in methods}
    public = {(m, p.replace(":path", "")) for m, p in ROUTES if "/queue/" not in p}
    assert listed == public - {("GET", "/openapi.json")}
    named = set(re.findall(r'"#/components/schemas/(\w+)"', text))
    assert named and named <= document["components"]["schemas"].keys()
    chat = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]
    assert {"messages", "stream"} <= chat["application/json"]["schema"]["properties"].keys()
