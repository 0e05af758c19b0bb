"""The two ends of the pacing, joined as Serve joins them: by queues that have no limit."""

import asyncio

from batchmill_router.api import pacing
from batchmill_router.api.pacing import WINDOW_BYTES, ProxyEnd, ReplicaEnd

PIECE = b"x" * 250_000

PIECES = 400


def like_serve(replica):
    async def proxy(scope, receive, send):
        inward, outward = asyncio.Queue(), asyncio.Queue()

        async def read():
            while True:
                inward.put_nowait(await receive())

        tasks = [asyncio.create_task(w) for w in (read(), replica(scope, inward.get, outward.put))]
        while (message := await outward.get()).get("more_body", True):
            await send(message)
        await send(message)
        tasks[0].cancel()

    return proxy


async def test_a_fast_sender_stays_a_window_ahead_in_both_directions():
    made = {"up": 0, "down": 0}
    leads = {"up": [], "down": []}

    def make(way, kind):
        made[way] += 1
        return {"type": kind, "body": PIECE, "more_body": made[way] < PIECES}

    async def consume_slowly(way):
        leads[way].append(made[way] - len(leads[way]))
        for _ in range(20):
            await asyncio.sleep(0)

    async def api(scope, receive, send):
        for _ in range(PIECES):
            await receive()
            await consume_slowly("up")
        for _ in range(PIECES):
            await send(make("down", "http.response.body"))

    async def client_sends():
        return make("up", "http.request") if made["up"] < PIECES else await asyncio.Future()

    async def client_reads(message):
        assert message["type"] == "http.response.body"
        await consume_slowly("down")

    service = ProxyEnd(like_serve(ReplicaEnd(api)))
    await service({"type": "http", "path": "/v1/files"}, client_sends, client_reads)
    for lead in leads.values():
        assert len(lead) == PIECES
        assert max(lead[:8]) <= 4  # while the window is at its smallest
        assert 10 < max(lead) <= WINDOW_BYTES // len(PIECE) + 2


@pytest.mark.parametrize("through", [lambda api: api, lambda api: ProxyEnd(like_serve(api))])
async def test_a_reply_that_is_not_read_is_cut_short_with_little_of_it_sent(through, monkeypatch):
    monkeypatch.setattr(pacing, "UNREAD_SECONDS", 0.05)
    taken, ended = [], asyncio.Event()

    async def api(scope, receive, send):
        try:
            await send({"type": "http.response.body", "body": PIECE * 100})
        finally:
            ended.set()

    async def client_stalls(message):
        taken.append(len(message["body"]))
        await asyncio.Future()

    scope = {"type": "http", "path": "/v1/files"}
    await through(ReplicaEnd(api))(scope, asyncio.Future, client_stalls)
    await ended.wait()
    assert taken == [pacing.FIRST_WINDOW_BYTES]
