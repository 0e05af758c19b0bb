import inspect
import sqlite3

import pytest

import batchmill
from tests.support.queue import row, until


def test_rows_are_drawn_on_the_callers_thread(client):
    cursor = sqlite3.connect(":memory:").execute("VALUES ('a'), ('b')")
    assert client.submit((row(text) for (text,) in cursor), model="m").status().total == 2


def test_cancel_keeps_finished_rows_and_aborts_the_rest(rig, client, tmp_path):
    engine = rig.engines[rig.add_replica()]
    batch = client.submit([row("quick"), *[row(f"hold {tmp_path}/never")] * 200])
    until(lambda: batch.status().succeeded)
    status = batch.cancel()
    assert (status.state, status.succeeded, status.cancelled) == ("cancelled", 1, 200)
    assert [r.content or r.error.code for r in batch.results()] == ["quick"] + [
        "batch_cancelled"
    ] * 200
    until(lambda: engine.running == 0)
    assert client.generate(row("next")).content == "next"


def test_a_message_goes_back_in_as_history(served):
    history = row("one")["messages"]
    history.append(served.generate({"messages": history}).message)
    assert served.generate({"messages": [*history, *row("two")["messages"]]}).content == "two"


def test_generate_raises_for_a_bad_row_and_for_a_timeout(served, tmp_path):
    with pytest.raises(batchmill.RowFailed, match="no model 'nope'") as caught:
        served.generate(row("x", model="nope"))
    assert caught.value.result.error.status_code == 404
    with pytest.raises(TimeoutError):
        served.generate(row(f"hold {tmp_path}/never"), timeout=0.1)


async def test_the_blocking_client_works_inside_a_running_loop(served):
    assert served.generate(row("notebook")).content == "notebook"


@pytest.mark.parametrize("kind", ["Client", "Batch"])
def test_both_clients_have_the_same_methods_and_arguments(kind):
    def surface(cls):
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(m).parameters.values()]
            for name, m in vars(cls).items()
            if not name.startswith("_") and name != "open_batch"  # whose calls need a loop
        }

    assert surface(getattr(batchmill, kind)) == surface(getattr(batchmill, f"Async{kind}"))
