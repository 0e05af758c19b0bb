import json

import pytest

from batchmill import BatchNotFound, InvalidInput, RowFailed
from tests.support.queue import json_lines, numbered, until, write_rows


def test_a_batch_goes_through_every_command(rig, client, cli, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", numbered(3, max_tokens=1))
    id = cli("submit", rows, "--key", "nightly\x1b[2J", "--priority", 2).stdout.strip()
    assert "paused" in cli("pause", id).stdout
    assert json.loads(cli("priority", id, -4, "--json").stdout)["priority"] == -4
    header, listed = cli("list", "--state", "paused", "--model", "m").stdout.splitlines()
    assert dict(zip(header.split()[:6], listed.split(), strict=False)) == {
        **{"batch": id, "state": "paused", "owner": "default"},
        **{"model": "m", "key": "nightly\\x1b[2J", "priority": "-4"},
    }
    assert "queued" in cli("resume", id).stdout
    assert json.loads(cli("fleet", "--json").stdout)["backlog"] == 3
    assert "3 cancelled" in cli("cancel", id).stdout

    rig.add_replica()
    assert cli("retry", id, "--set", "max_tokens=9", "--wait").exit_code == 0
    assert id in cli("status", "--key", "nightly\x1b[2J", "--watch").stdout
    cli("results", id, "--follow", "-o", "out.jsonl")
    lines = json_lines((tmp_path / "out.jsonl").read_text())
    assert sorted(each["custom_id"] for each in lines) == ["r0", "r1", "r2"]
    cli("results", id, "-o", "out.csv")
    assert "row 2" in (tmp_path / "out.csv").read_text()
    assert "no damage" in cli("verify", id).stdout
    assert json.loads(cli("usage", "--by", "model", "--json").stdout)["succeeded"] == 3
    until(lambda: cli("fleet").stdout.splitlines()[1].split()[:4] == ["m", "1", "0", "0"])
    cli("delete", id)
    with pytest.raises(BatchNotFound):
        cli("status", id)


def test_a_schemas_fields_become_columns(served, cli, tmp_path):
    (tmp_path / "in.csv").write_text("n\n4\n")
    (tmp_path / "s.json").write_text('{"properties": {"stars": {"type": "integer"}}}')
    template = '{"stars": {{ n }} }'
    id = cli(
        "submit", "in.csv", "--prompt", template, "--schema", "s.json", "--wait"
    ).stdout.strip()
    cli("results", id, "-o", "out.csv")
    assert "n,stars," in (tmp_path / "out.csv").read_text()


def test_a_key_that_several_owners_have_needs_an_owner(client, cli):
    ids = {o: client.submit(numbered(1), model="m", owner=o, key="k").id for o in ("ann", "bob")}
    with pytest.raises(InvalidInput, match="ann, bob"):
        cli("status", "--key", "k")
    assert ids["bob"] in cli("status", "--key", "k", "--owner", "bob").stdout
    assert cli("status").exit_code == 2


def test_ask_prints_the_answer(served, cli):
    assert cli("ask", "What is a weir?", "--model", "m").stdout == "What is a weir?\n"
    cut = cli("ask", "one two three", "--set", "max_tokens=2", "--system", "Be brief.")
    assert (cut.stdout, cut.exit_code) == ("one two\n", 0)
    assert json.loads(cli("ask", "hi", "--json").stdout)["choices"][0]["message"]["content"] == "hi"
    with pytest.raises(RowFailed, match=r"^the service has no model"):
        cli("ask", "hi", "--model", "nope")
