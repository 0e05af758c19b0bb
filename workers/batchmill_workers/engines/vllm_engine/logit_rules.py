"""What n-gram bans and top-p decay do to logits. It is the same under both of vLLM's runners.

Nothing here reads a value back from the device, so a GPU is never waited for.
"""

import math
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from batchmill_workers.engines.vllm_engine.sampler_args import LogitRules, Nucleus


def apply_rules(
    logits: Tensor, tokens: Tensor, lengths: Sequence[int], wanted: Sequence[LogitRules]
) -> Tensor:
    """Each row's logits, with minus infinity for the tokens that it may not write next.

    A row of `tokens` holds its sequence so far, up to its length, and anything after that.
    """
    logits, tokens = logits.clone(), tokens.long().clamp(0, logits.shape[1] - 1)
    ends = _column(lengths, tokens)
    by_size = sorted(range(len(wanted)), key=lambda row: wanted[row].ngram)
    for size, group in groupby(by_size, key=lambda row: wanted[row].ngram):
        if 0 < size <= tokens.shape[1]:
            rows = list(group)
            at, starts = on_device(rows, tokens), [wanted[row].prompt_start for row in rows]
            logits[at] = _banned(logits[at], tokens[at], _column(starts, tokens), ends[at], size)
    if nuclei := {row: each.nucleus for row, each in enumerate(wanted) if each.nucleus}:
        at, starts = on_device(list(nuclei), tokens), [wanted[row].output_start for row in nuclei]
        top_p = _top_p(tokens[at], _column(starts, tokens), ends[at], list(nuclei.values()))
        logits[at] = _in_nucleus(logits[at], top_p, list(nuclei.values()))
    return logits


def _banned(logits: Tensor, tokens: Tensor, starts: Tensor, ends: Tensor, size: int) -> Tensor:
    count = tokens.shape[1] - size + 1
    places = torch.arange(count, device=tokens.device)  # where an earlier n-gram may start
    repeats = (places >= starts) & (places + size <= ends)
    for offset in range(size - 1):
        latest = tokens.gather(1, (ends - size + 1 + offset).clamp(min=0))
        repeats &= tokens[:, offset : offset + count] == latest
    bans = torch.zeros_like(repeats, dtype=logits.dtype).masked_fill(repeats, -math.inf)
    return logits.scatter_add(1, tokens[:, size - 1 :], bans)


def _top_p(tokens: Tensor, starts: Tensor, ends: Tensor, nuclei: list[Nucleus]) -> Tensor:
    """It follows from the tokens alone, so it outlasts a sequence's preemption."""
    resets = [nucleus.decay.reset_ids for nucleus in nuclei]
    places = torch.arange(tokens.shape[1], device=tokens.device)
    is_reset = torch.zeros_like(tokens, dtype=torch.bool)
    for number in range(max(map(len, resets))):
        ids = [each[number] if number < len(each) else -1 for each in resets]
        is_reset |= tokens == _column(ids, tokens)
    after_reset = ((places + 1) * (is_reset & (places < ends))).amax(1, keepdim=True)
    steps = (ends - torch.maximum(after_reset, starts)).clamp(min=0)
    first = _column([nucleus.top_p for nucleus in nuclei], tokens)
    factor = _column([nucleus.decay.factor for nucleus in nuclei], tokens)
    least = _column([nucleus.decay.least for nucleus in nuclei], tokens)
    return torch.where(steps > 0, torch.maximum(first * factor**steps, least), first)


def _in_nucleus(logits: Tensor, top_p: Tensor, nuclei: list[Nucleus]) -> Tensor:
    """As in vLLM, `top_p` is a share of what temperature, `min_p` and `top_k` have left."""
    width = logits.shape[1]
    ranked, order = logits.sort(dim=1, descending=True)
    weights = ((ranked - ranked[:, :1]) / _column([n.temperature for n in nuclei], logits)).exp()
    last = _column([min(n.top_k, width) - 1 if n.top_k > 0 else width - 1 for n in nuclei], logits)
    floor = torch.maximum(weights.gather(1, last), _column([n.min_p for n in nuclei], logits))
    weights = weights * (weights >= floor)
    before = weights.cumsum(1) - weights
    dropped = (before > 0) & (before >= top_p * weights.sum(1, keepdim=True)) & (top_p < 1)
    return logits.masked_fill(torch.empty_like(dropped).scatter(1, order, dropped), -math.inf)


def on_device(values: Sequence[float], beside: Tensor) -> Tensor:
    return torch.tensor(values, pin_memory=beside.is_cuda).to(beside.device, non_blocking=True)


def _column(values: Sequence[float], beside: Tensor) -> Tensor:
    return on_device(values, beside)[:, None]
