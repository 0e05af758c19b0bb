"""Logits processors for vLLM's V1 runner, which its CPU build uses. Later releases lack it."""

from abc import abstractmethod
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from vllm.v1.sample import logits_processor as v1

from batchmill_workers.engines.vllm_engine.processors import apply_to_rows
from batchmill_workers.engines.vllm_engine.sampler_args import LogitRules, rules_of


class _V1Processor(v1.LogitsProcessor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        # By row. vLLM goes on adding to the list of output tokens.
        self._rows: dict[int, tuple[LogitRules, Tensor, list[int]]] = {}

    @abstractmethod
    def own_part(self, rules: LogitRules) -> LogitRules | None: ...

    def update_state(self, batch_update: Any) -> None:
        def new_state(parameters: Any, prompt: list[int], output: list[int]) -> Any:
            own = (rules := rules_of(parameters)) and self.own_part(rules)
            return own and (own, torch.tensor(prompt), output)

        v1.process_dict_updates(self._rows, batch_update, new_state)

    def apply(self, logits: Tensor) -> Tensor:
        def sequences(rows: list[int]) -> tuple[Tensor, list[int]]:
            whole = [
                torch.cat([prompt, torch.tensor(output, dtype=prompt.dtype)])
                for _, prompt, output in (self._rows[row] for row in rows)
            ]
            return pad_sequence(whole, batch_first=True).to(logits.device), [*map(len, whole)]

        return apply_to_rows(
            logits, {row: state[0] for row, state in self._rows.items()}, sequences
        )


class V1BeforeTemperature(_V1Processor):
    """It runs before the penalties too, which change no ban."""

    def is_argmax_invariant(self) -> bool:
        return False

    def own_part(self, rules: LogitRules) -> LogitRules | None:
        return replace(rules, nucleus=None) if rules.ngram or rules.logits_file else None


class V1AfterTemperature(_V1Processor):
    def is_argmax_invariant(self) -> bool:
        return True

    def own_part(self, rules: LogitRules) -> LogitRules | None:
        if rules.nucleus is None:
            return None
        return replace(rules, ngram=0, nucleus=replace(rules.nucleus, temperature=1.0))
