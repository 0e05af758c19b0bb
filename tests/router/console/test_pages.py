import re
import subprocess
import typing

import httpx
import pytest

from batchmill.follow import State
from batchmill.protocol import FLAGS
from tests.support.http import ADA, running_api
from tests.support.processes import program
from tests.support.queue import ROOT

STATIC = ROOT / "router/batchmill_router/console/static"
ELSEWHERE = [
    {"origin": "https://other.example"},
    {"origin": "null"},
    {"sec-fetch-site": "cross-site"},
    {"sec-fetch-site": "same-site"},
]


@pytest.fixture
def http(base_url):
    with httpx.Client(base_url=base_url.removesuffix("/v1")) as opened:
        yield opened


def test_the_pages_need_no_key_and_allow_only_their_own_code(http):
    for path in ("/", "/console/", "/console/index.html"):
        assert http.get(path, follow_redirects=True).url.path == "/console"
    for path in ("/console", "/console/app.js", "/console/icon.svg"):
        headers = http.get(path).raise_for_status().headers
        assert headers["content-security-policy"].startswith(
            "default-src 'none'; script-src 'self';"
        )
        assert http.get(path, headers={"if-none-match": headers["etag"]}).status_code == 304
    for name in ("pages.py", "..%2Fpages.py", "nothing.js"):
        assert http.get(f"/console/{name}").status_code == 404


def test_other_sites_can_link_to_the_console_and_no_more(http):
    for headers in ELSEWHERE:
        assert http.get("/console/app.js", headers=headers).status_code == 403
        for route in ("GET me", "DELETE batches/b", "GET batches/b/rows", "POST batches/check"):
            method, path = route.split()
            reply = http.request(method, f"/v1/{path}", headers=ADA | headers)
            assert (reply.status_code, reply.json()["error"]["code"]) == (403, "other_origin")
    link = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}
    assert http.get("/console", headers=link).is_success
    behind_a_proxy = {"origin": "https://llm.example", "sec-fetch-site": "same-origin"}
    assert http.get("/v1/me", headers=ADA | behind_a_proxy).is_success


def test_with_no_key_other_host_names_and_sites_are_refused(url):
    rebound = {"host": "other.example", "sec-fetch-site": "same-origin"}
    with running_api(url, keys="") as base_url:
        origin = base_url.removesuffix("/v1")
        for path in ("/console", "/v1/batches", "/v1/me"):
            assert httpx.get(origin + path, headers={"origin": origin}).is_success
            for headers in (rebound, *ELSEWHERE):
                assert httpx.get(origin + path, headers=headers).status_code == 403


def test_with_anonymous_callers_a_page_writes_only_where_its_name_cannot_be_forged(url):
    origins = {"http://other.example": 403, "https://llm.example": 404, "http://10.0.0.1:80": 404}
    with running_api(url, keys="", allow_anonymous=True) as base_url:
        for origin, status in origins.items():
            headers = {"origin": origin, "host": origin.partition("//")[2]}
            assert httpx.delete(f"{base_url}/batches/none", headers=headers).status_code == status


def test_every_flag_and_state_has_its_plain_words():
    named = set(re.findall(r"^  (\w+): ", (STATIC / "words.js").read_text(), re.MULTILINE))
    assert named == {*FLAGS, *typing.get_args(State)}


def test_the_scripts_and_styles_are_formatted_and_linted():
    done = subprocess.run([program("biome"), "ci"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
