"""Running a row's sequences at the same time."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from batchmill.store import MAX_SEATS

S = TypeVar("S")
T = TypeVar("T")


async def side_by_side(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """If one fails, the others are aborted, and its own error is raised."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def in_seats(run: Callable[[S], Awaitable[T]], items: Sequence[S]) -> list[T]:
    """Run each item, `MAX_SEATS` of them side by side. The results are in the items' order."""
    if len(items) == 1:
        await asyncio.sleep(0)  # as a task would, or it passes the sequences of the row before
        return [await run(items[0])]
    found: dict[int, T] = {}
    waiting = enumerate(items)

    async def fill_a_seat() -> None:
        for place, item in waiting:
            found[place] = await run(item)

    await side_by_side(fill_a_seat() for _ in items[:MAX_SEATS])
    return [found[place] for place in range(len(items))]
