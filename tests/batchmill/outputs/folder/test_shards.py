"""A shard is told from others, and is known to have gone, whatever its name or its server."""

import http.server
import os
import threading
from base64 import b64encode
from pathlib import Path

import pytest

from batchmill import InvalidInput
from tests.batchmill.outputs.folder.conftest import contents, shard
from tests.support.folders import cells_of, parts_of


@pytest.fixture
def host():
    """Serves the working folder to those who have its password or a signature."""

    class Guarded(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            login = f"Basic {b64encode(b'me:hunter2').decode()}"
            if self.headers["Authorization"] == login or self.path.endswith("?sig=hunter2"):
                return super().send_head()
            return self.send_error(403)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_shards_of_any_name_are_kept_apart_and_found_again(run):
    names = ["a::b.csv", "data:1.csv", "file:2.csv", *map(os.fsdecode, (b"\xe8.csv", b"\xe9.csv"))]
    for number, name in enumerate(names):
        shard(name, number)
    run("*.csv")
    run("*.csv")
    assert (sorted(cells_of("content")), run.read) == ([*"01234"], [])
    for name in names:
        with pytest.raises(InvalidInput, match="which still exists"):
            run(*(other for other in names if other != name))


@pytest.mark.parametrize("output", ["a::b/", "data:1/"])
def test_a_colon_in_a_local_output_is_no_protocol(run, output):
    shard("in/a.csv", "a")
    run(output=output)
    assert len(parts_of(output)) == 1


def test_an_unknown_protocol_is_refused_without_its_password(run):
    with pytest.raises(InvalidInput, match=r"cannot read nosuch://host/a\.csv: Protocol"):
        run("nosuch://me:hunter2@host/a.csv")


def test_a_shard_behind_a_password_loses_its_rows_only_once_it_has_gone(run, host):
    shard("a.csv", "a")
    shard("b.csv", "b")
    urls = [f"http://me:hunter2@{host}/{name}.csv" for name in "ab"]
    run(*urls)
    with pytest.raises(InvalidInput, match=r"b\.csv, which still exists"):
        run(urls[0])
    Path("b.csv").unlink()
    run(urls[0])
    assert cells_of("content") == ["a"]
    assert not any(b"hunter2" in content for content in contents("out").values())


def test_a_server_that_refuses_to_say_costs_a_shard_no_rows(run, host):
    shard("a.csv", "a")
    shard("b.csv", "b")
    urls = [f"http://{host}/{name}.csv?sig=hunter2" for name in "ab"]
    run(*urls)
    with pytest.raises(InvalidInput, match=r"b\.csv, which may still exist .*403"):
        run(urls[0])
    assert cells_of("content") == ["a", "b"]


def test_parts_that_a_link_brings_into_the_pattern_are_no_input(run):
    shard("in/day/a.csv", "a")
    run("in/*/[ap]*")
    Path("in/latest").symlink_to("../out")
    with pytest.raises(InvalidInput, match="would take its files for an input"):
        run("in/*/[ap]*")
