"""Takes rows' work to threads in groups, since the trip costs as much as a small row does."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec import Struct

S = TypeVar("S")

GROUP_ROWS = 64
TRIP_SECONDS = 0.1  # of CPU time, after which the rest of a group queues again, behind the others
UNFINISHED = object()  # the outcome of such an item
_THREADS = 4

IsLate = Callable[[], bool]


class _Group(Struct):
    company: Hashable
    items: dict[asyncio.Future[Any], Any] = {}


class ThreadQueue(Generic[S]):
    def __init__(
        self, name: str, work_on: Callable[[list[S], IsLate], list[Any]], hold_up_seconds: float = 0
    ) -> None:
        """`work_on` gives each item's result or its exception. Results come in the order of the
        calls, except that a group holds the later ones up for `hold_up_seconds` at most."""
        self._threads = ThreadPoolExecutor(_THREADS, name)
        self._work_on = work_on
        self._hold_up_seconds = hold_up_seconds
        self._gathered: list[_Group] = []
        self._started: deque[tuple[_Group, asyncio.Future[list[Any]]]] = deque()
        self._delivering: asyncio.Task[None] | None = None

    async def run(self, item: S, company: Hashable = None) -> Any:
        """Items that come together and have the same `company` share a trip. None goes alone."""
        loop, groups = asyncio.get_running_loop(), self._gathered
        if not groups:
            loop.call_soon(self._start)
        is_open = groups and groups[-1].company == company and len(groups[-1].items) < GROUP_ROWS
        if company is None or not is_open:
            groups.append(_Group(company))
        groups[-1].items[result := loop.create_future()] = item
        return await result

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _start(self) -> None:
        groups, self._gathered = self._gathered, []
        self._started += [(group, work) for group in groups if (work := self._submit(group))]
        if self._delivering is None or self._delivering.done():
            self._delivering = asyncio.create_task(self._deliver_in_order())

    def _submit(self, group: _Group) -> asyncio.Future[list[Any]] | None:
        try:
            return asyncio.wrap_future(self._threads.submit(self._work, group))
        except RuntimeError:  # it is closed
            for result in group.items:
                result.cancel()
            return None

    def _work(self, group: _Group) -> list[Any]:
        group.items = {result: item for result, item in group.items.items() if not result.done()}
        until = time.thread_time() + TRIP_SECONDS
        return self._work_on(list(group.items.values()), lambda: time.thread_time() > until)

    async def _deliver_in_order(self) -> None:
        while self._started:
            group, work = self._started.popleft()
            if self._hold_up_seconds and not work.done():
                await asyncio.wait([work], timeout=self._hold_up_seconds)
            work.add_done_callback(partial(self._deliver, group))

    def _deliver(self, group: _Group, work: asyncio.Future[list[Any]]) -> None:
        rest = _Group(group.company)
        for at, (result, item) in enumerate(group.items.items()):
            if result.done() or work.cancelled():
                result.cancel()
            elif (outcome := work.exception() or work.result()[at]) is UNFINISHED:
                rest.items[result] = item
            elif not isinstance(outcome, BaseException):
                result.set_result(outcome)
            elif isinstance(outcome, Exception) and not isinstance(outcome, StopIteration):
                result.set_exception(outcome)
            else:  # such as a panic in the tokenizer, which would stop the event loop
                result.set_exception(RuntimeError(repr(outcome)))
        if rest.items and (again := self._submit(rest)):
            again.add_done_callback(partial(self._deliver, rest))


def outcome_of(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except BaseException as error:
        return error
