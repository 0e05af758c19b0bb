"""Shares a replica's time out among the batches whose rows it holds."""

import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from batchmill.store import Spending
from batchmill_workers.engines import StepCosts

REMEMBERED = 4096  # batches
MEASURED_ROWS = 8  # fewer say nothing of a full engine, and single jobs would each cost a fit
MOSTLY_FULL = 0.9


@dataclass
class Account:
    batch: str
    mark: Any  # of the engine's steps, at its first row
    cpu_seconds: float  # of this process by then
    ended_before: int  # rows of any batch
    rows: int = 0  # under way
    ended: int = 0
    seconds: float = 0  # that no result has taken yet


class Meter:
    """Each moment is divided evenly among the rows under way. Idle time is nobody's."""

    def __init__(self, costs: StepCosts | None, gpus: int, gpu_hour: float | None) -> None:
        self._costs, self._gpus, self._price = costs, gpus, (gpu_hour or 0) / 3600
        self._accounts: OrderedDict[str, Account] = OrderedDict()
        self._rows = self._ended = 0
        self._share = self._at = 0.0  # what a row that had always been here would owe, and when

    def begin(self, batch: str) -> tuple[Account, float]:
        """Gives the arguments of `end`."""
        account = self._accounts.get(batch) or Account(
            batch, self._costs and self._costs.mark(), time.process_time(), self._ended
        )
        self._move(account, 1)
        return account, self._share

    def end(self, account: Account, since: float) -> None:
        self._move(account, -1)
        account.seconds += self._share - since
        account.ended += 1
        self._ended += 1

    def take(self, batch: str, with_speed: bool) -> Spending | None:
        """What its rows that have ended owe, and after the last of them, the engine's speed."""
        if not (account := self._accounts.get(batch)):
            return None
        seconds, account.seconds, speed = account.seconds * self._gpus, 0, None
        if self._costs and with_speed and not account.rows and account.ended >= MEASURED_ROWS:
            speed = self._costs.speed_since(account.mark)
        if speed:
            # Light steps cost this process more for each row than full ones would.
            spent = (time.process_time() - account.cpu_seconds) * (speed.full > MOSTLY_FULL)
            speed = replace(
                speed, row=spent / (self._ended - account.ended_before), gpus=self._gpus
            )
        return Spending(seconds, seconds * self._price, speed)

    def _move(self, account: Account, rows: int) -> None:
        now = time.monotonic()
        if self._rows:
            self._share += (now - self._at) / self._rows
        self._at, self._rows = now, self._rows + rows
        account.rows += rows
        self._accounts[account.batch] = account
        self._accounts.move_to_end(account.batch)
        if len(self._accounts) > REMEMBERED:
            self._accounts.popitem(last=False)
