"""Plans a group of rows side by side, so that their texts are tokenized in one call."""

from typing import Any

from msgspec import Struct

from batchmill_workers.limits import quickly
from batchmill_workers.model import Tokenizer
from batchmill_workers.prompt import Tokenizing
from batchmill_workers.respond.thread_queue import UNFINISHED, IsLate, outcome_of


class Planning(Struct):
    """A row's planning, which may take several trips to a thread."""

    work: Tokenizing[Any]
    tokens: Any = None  # of the text that it last handed out, or the tokenizer's exception

    def step(self) -> str:
        resume = self.work.throw if isinstance(self.tokens, BaseException) else self.work.send
        return resume(self.tokens)


def plan_together(tokenizer: Tokenizer, rows: list[Planning], is_late: IsLate) -> list[Any]:
    """Each row's plan or its exception, unless it is `UNFINISHED`."""
    outcomes: list[Any] = [UNFINISHED] * len(rows)
    waiting = [*range(len(rows))]
    while waiting:
        texts = {}
        for at in waiting:
            if is_late():
                break
            if isinstance(found := outcome_of(quickly, rows[at].step), str):
                texts[at] = found
            else:
                outcomes[at] = found.value if isinstance(found, StopIteration) else found
        if not (waiting := [*texts]):
            break
        encoded = outcome_of(tokenizer.encode_all, [*texts.values()])
        if isinstance(encoded, BaseException):  # only the row at fault fails
            encoded = [outcome_of(tokenizer.encode, text) for text in texts.values()]
        for at, tokens in zip(texts, encoded, strict=True):
            rows[at].tokens = tokens
    return outcomes
