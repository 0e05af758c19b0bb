"""Who may see what, and act on it."""

import re

import httpx
import openai
import pytest

import batchmill
from batchmill.config import OWNERS_FILE_VARIABLE, ModelConfig, OwnerConfig, ServiceConfig
from batchmill.store import QueueRefused, fleet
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


@pytest.fixture
def busy(rig):
    """A replica that is ready, and has no room."""
    replica = fleet.ReplicaInfo("full", rig.service.id, "m", "ready", capacity=0)
    rig.thread.run(fleet.heartbeat(rig.connection, replica, 600))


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


def test_only_an_admin_lifts_a_batch_past_other_owners(as_owner, rig, busy):
    his, hers = (as_owner[name].submit(numbered(2), priority=0) for name in ("bob", "ada"))
    assert hers.set_priority(3).priority == 3
    assert his.status().waiting == "waiting for its turn on a replica"
    as_owner["ops"].batch(hers.id).set_priority(4)
    assert his.status().waiting == "batches of a higher priority go first"
    assert [parcel.lease.batch for parcel in rig.claim("r", 4)] == [hers.id] * 2 + [his.id] * 2


@pytest.mark.parametrize("admin", ["key", "Redis"])
def test_an_admins_pause_holds_until_an_admin_ends_it(as_owner, client, admin):
    hers = as_owner["ada"].submit(numbered(1), model="m")
    assert hers.pause().state == "paused" and hers.resume().state == "queued"
    steered = (as_owner["ops"] if admin == "key" else client).batch(hers.id)
    steered.pause()
    for undo in (hers.resume, hers.retry, lambda: hers.pause() and hers.resume()):
        with pytest.raises(batchmill.InvalidInput, match="an admin has paused it"):
            undo()
    assert hers.status().state == "paused"
    steered.resume()
    assert hers.pause().state == "paused" and hers.resume().state == "queued"

    steered.pause()
    hers.cancel()
    with pytest.raises(batchmill.InvalidInput, match="an admin has paused it"):
        hers.retry()
    assert steered.retry().state == "queued"
    assert hers.pause().state == "paused" and hers.retry().state == "queued"


def test_an_admins_demotion_holds_and_lifts_nothing(as_owner, busy):
    his = as_owner["bob"].submit(numbered(1))
    hers = as_owner["ada"].submit(numbered(1), priority=9)
    steered = as_owner["ops"].batch(hers.id)
    steered.set_priority(5)
    assert his.status().waiting == "waiting for its turn on a replica"
    steered.set_priority(-5)
    with pytest.raises(batchmill.InvalidInput, match="an admin has lowered it"):
        hers.set_priority(-4)
    assert [hers.set_priority(n).priority for n in (-7, -5)] == [-7, -5]
    steered.set_priority(-2)
    with pytest.raises(batchmill.InvalidInput, match="an admin has lowered it"):
        hers.set_priority(0)
    steered.set_priority(0)
    assert hers.set_priority(8).priority == 8
    assert his.status().waiting == "waiting for its turn on a replica"
    steered.set_priority(8)
    assert his.status().waiting == "batches of a higher priority go first"


def test_without_keys_the_console_can_undo_what_the_commands_did(url, client):
    batch = client.submit(numbered(1), model="m")
    batch.pause()
    batch.set_priority(-1)
    with running_api(url, keys="") as base_url, batchmill.Client(base_url) as anyone:
        assert anyone.batch(batch.id).resume().state == "queued"
        assert anyone.batch(batch.id).set_priority(1).priority == 1


def test_admins_and_quotas_follow_the_config_file(url, tmp_path, monkeypatch):
    (file := tmp_path / "config.yaml").write_text("owners: {ada: {admin: true}}")
    monkeypatch.setenv(OWNERS_FILE_VARIABLE, str(file))
    with running_api(url) as base_url:

        def me(text):
            file.write_text(text)
            found = httpx.get(f"{base_url}/me", headers=ADA).json()
            return found["admin"], found["limits"]["ada"]

        assert me("models: {}\nowners: {ada: {admin: true}}") == (True, {})
        changed = "owners: {default: {weight: 2, max_priority: 1}, ada: {max_priority: null}}"
        assert me(changed) == (False, {"weight": 2, "max_priority": None})
        for wrong in ("", "ownres: {}", "owners: {ada: {weight: -1}}", "owners: ["):
            assert me(wrong) == (False, {"weight": 2, "max_priority": None})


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
