"""Finishes stored results again from their tokens, with the profile that a model has today."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from batchmill.config import ModelConfig
from batchmill.protocol import LISTED_CONTROLS, InvalidInput, Refusal, Row, StoredResult, place
from batchmill_workers.offline.check import Preflight
from batchmill_workers.prompt import Plan
from batchmill_workers.respond import OtherTokenizer, finished_again


class Reparser:
    def __init__(self, config_for: Callable[[str], ModelConfig]) -> None:
        """`config_for` takes the name under which a row was queued."""
        self._config_for = config_for
        self._models: dict[str, tuple[Preflight, str]] = {}
        self.counts: Counter[str] = Counter()  # rows that are "changed", "same" or "refused"

    def reparsed(self, name: str, row: Row, record: StoredResult) -> StoredResult:
        """A row that failed, has no generated text or would be refused today stays as it is."""
        if not (record.completion and record.completion.raw):
            return record
        preflight, digest = self._model(name)
        try:
            plan = preflight.plan(row)
            assert isinstance(plan, Plan)
            again, changed = finished_again(
                preflight.model, preflight.tokenizer, plan, record.completion, digest
            )
        except Refusal:
            self.counts["refused"] += 1
            return record
        except OtherTokenizer:
            raise InvalidInput(
                f"{place(row.file, row.line)} was written by a model with another tokenizer than"
                f" {self._config_for(name).source}; name its own with --model or --config"
            ) from None
        self.counts["changed" if changed else "same"] += 1
        return replace(record, completion=again)

    def _model(self, name: str) -> tuple[Preflight, str]:
        if name not in self._models:
            preflight = Preflight(replace(self._config_for(name), controls=[*LISTED_CONTROLS]))
            self._models[name] = preflight, preflight.model.digest()
        return self._models[name]
