import asyncio

from batchmill_workers.engines.endpoint.window import MIN_QUEUED, QUEUED_SECONDS, RequestWindow


class Line:
    """Sequences that all want a place at once, and a clock that only the test moves."""

    def __init__(self, count, most=4096):
        self.now, self.entered = 0, []
        self.window = RequestWindow(most, lambda: self.now)
        self.tasks = [asyncio.create_task(self._enter(number)) for number in range(count)]

    async def _enter(self, number):
        await self.window.enter()
        self.entered.append(number)

    async def start(self, count=0):
        for _ in range(count):
            self.window.start()
        await asyncio.sleep(0)
        return self.window.open


async def test_a_server_that_starts_all_that_it_has_gets_twice_as_many():
    line = Line(1000)
    assert await line.start() == MIN_QUEUED
    assert await line.start(MIN_QUEUED) == 3 * MIN_QUEUED
    assert await line.start(2 * MIN_QUEUED) == 7 * MIN_QUEUED
    assert line.entered == list(range(7 * MIN_QUEUED))


async def test_a_full_server_keeps_a_short_queue_and_its_replica_few_rows():
    line = Line(1000)
    await line.start()
    await line.start(8)
    for _ in range(20):
        line.now += QUEUED_SECONDS + 1
        line.window.leave(has_started=True)
        await line.start(1)
    assert line.window.open == line.window.size == 8 + MIN_QUEUED + 1


async def test_an_idle_replica_keeps_the_size_that_it_has_found():
    line = Line(3000)
    while (opened := await line.start()) < 3000:
        await line.start(opened - getattr(line, "started", 0))
        line.started = opened
    found = line.window.size
    line.now += 100
    assert line.window.size == found > 3000


async def test_an_urgent_sequence_does_not_wait_and_a_cancelled_one_gives_up_its_place():
    line = Line(4, most=2)
    await line.start()
    await line.window.enter(urgent=True)
    line.window.leave(has_started=False)
    line.window.leave(has_started=False)
    line.tasks[2].cancel()  # just as its turn has come
    await line.start()
    assert (await line.start(), line.entered) == (2, [0, 1, 3])
