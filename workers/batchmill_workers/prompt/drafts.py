"""The guess at its own output that a row brings."""

from collections import defaultdict
from typing import Any

import numpy as np
from msgspec import Struct

from batchmill.protocol import ChatRequest, Refusal, predicted_text
from batchmill_workers.engines import EngineInfo, Sampling
from batchmill_workers.model import Tokenizer
from batchmill_workers.prompt.clashes import clash_with
from batchmill_workers.prompt.matrices import array_of

_CHARACTERS_PER_TOKEN = 16  # more of a prediction is not read
_MAX_CHARACTERS = 1 << 20
REJOINING_TOKENS = 3  # in common, after which the output is taken to have rejoined the draft


class RowDraft(Struct, frozen=True):
    ids: list[int]  # at most `max_tokens`; none for a prediction that cannot be checked
    logits: Any = None  # a row for each id
    threshold: float | None = None
    ends: dict[tuple[int, ...], list[int]] = {}  # where each run of `REJOINING_TOKENS` ends
    is_hint: bool = False  # a prediction, which need not be checked


def _indexed(ids: list[int], is_hint: bool = False) -> RowDraft:
    ends = defaultdict(list)
    for end in range(REJOINING_TOKENS, len(ids)):
        ends[tuple(ids[end - REJOINING_TOKENS : end])].append(end)
    return RowDraft(ids, ends=ends, is_hint=is_hint)


def draft_for(
    tokenizer: Tokenizer, request: ChatRequest, info: EngineInfo, sampling: Sampling
) -> RowDraft | None:
    limit, text = sampling.max_tokens, predicted_text(request.prediction)
    if not (ids := request.draft_input_ids):
        if not text:
            return None
        if "draft_input_ids" in info.lacks or clash_with("draft_input_ids", request, sampling):
            return RowDraft([])  # as a hint, it fails no row
        ids = tokenizer.encode(text[: min(limit * _CHARACTERS_PER_TOKEN, _MAX_CHARACTERS)])
        return _indexed([token for token in ids[:limit] if token < info.vocab_size], is_hint=True)
    if text:
        raise Refusal("`prediction` cannot go with `draft_input_ids`", param="prediction")
    if not (request.draft_logits or request.draft_acceptance_threshold):
        return _indexed(ids[:limit])
    logits = None
    if request.draft_logits:
        logits, shape = array_of(request.draft_logits, "draft_logits"), (len(ids), info.vocab_size)
        if logits.shape != shape:
            raise Refusal(
                f"`draft_logits` has the shape {list(logits.shape)}, and needs {list(shape)}: the"
                " whole vocabulary for each of the `draft_input_ids`",
                param="draft_logits",
            )
        if not np.isfinite(logits.max(axis=1)).all():
            message = "each row of `draft_logits` must have a finite maximum"
            raise Refusal(message, param="draft_logits")
    return RowDraft(ids[:limit], logits, request.draft_acceptance_threshold)
