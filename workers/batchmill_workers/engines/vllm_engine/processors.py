"""A logits processor that hands `apply_rules` the batch of vLLM's V2 runner, which a GPU uses.

vLLM loads it in its sampler's process.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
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

        return apply_to_rows(logits, wanted, sequences)


def apply_to_rows(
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
