"""Logits processors that hand `apply_rules` the batch of each of vLLM's runners.

vLLM loads them in its sampler's process. It uses the V1 runner on a CPU, and mostly V2 on a GPU.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from vllm.v1.sample import logits_processor as v1
from vllm.v1.worker.gpu.sample.logits_processor import interface as v2

from batchmill_workers.engines.vllm_engine.logit_rules import apply_rules, on_device
from batchmill_workers.engines.vllm_engine.sampler_args import LogitRules, rules_of

# vLLM has set no GPU memory aside for this work, which takes several copies of its rows' logits.
_ROWS_AT_ONCE = 64


class V2Processor(v2.LogitsProcessor):  # type: ignore[misc]
    """It runs after the penalties and before temperature."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._states = req_states
        self._wanted: dict[int, LogitRules | None] = {}  # by slot

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._wanted[req_idx] = rules_of(sampling_params)
        return self._wanted[req_idx] is not None

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        slots = ctx.idx_mapping_np.tolist()
        wanted = {row: each for row, slot in enumerate(slots) if (each := self._wanted.get(slot))}

        def sequences(rows: list[int]) -> tuple[Tensor, list[int]]:
            lengths = [int(ctx.seq_lens_upper_bound_np[row]) for row in rows]
            held = on_device([slots[row] for row in rows], logits)
            return self._states.all_token_ids.gpu[held, : max(lengths)], lengths

        return _apply(logits, wanted, sequences)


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

        return _apply(logits, {row: state[0] for row, state in self._rows.items()}, sequences)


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


def _apply(
    logits: Tensor,
    wanted: dict[int, LogitRules],
    sequences: Callable[[list[int]], tuple[Tensor, list[int]]],
) -> Tensor:
    """`sequences` gives the tokens of some rows so far, and their lengths."""
    for row, each in wanted.items():
        if each.logits_file:
            _save(logits[row], Path(each.logits_file))
    others = [row for row, each in wanted.items() if not each.logits_file]
    for start in range(0, len(others), _ROWS_AT_ONCE):
        at = on_device(rows := others[start : start + _ROWS_AT_ONCE], logits)
        logits[at] = apply_rules(logits[at], *sequences(rows), [wanted[row] for row in rows])
    return logits


def _save(logits: Tensor, path: Path) -> None:
    """A prompt that is read in parts comes here for each, and the last part's logits stay."""
    with contextlib.suppress(OSError), path.open("r+b") as file:  # a cancelled row's is gone
        file.write(logits.cpu().numpy().astype("<f4").tobytes())
