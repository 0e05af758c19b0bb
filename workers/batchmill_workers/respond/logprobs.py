"""Writes log probabilities in the forms of OpenAI's two APIs and of vLLM."""

import codecs
from typing import Any

from batchmill_workers.engines import Candidates
from batchmill_workers.model import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def cumulative(positions: list[Candidates]) -> float:
    return sum(_finite(candidates[0][1]) for candidates in positions)


def for_chat(tokenizer: Tokenizer, positions: list[Candidates], top: int) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        own = tokenizer.token_bytes(token)
        return {"token": own.decode(errors="replace"), "logprob": _finite(logprob), "bytes": [*own]}

    content = []
    for candidates in positions:
        others = [entry(token, logprob) for token, logprob, _ in _likeliest(candidates, top)]
        content.append(entry(*candidates[0][:2]) | {"top_logprobs": others})
    return {"content": content, "refusal": None}


def for_text(
    tokenizer: Tokenizer,
    echoed: list[Candidates],
    positions: list[Candidates],
    top: int,
    prompt_length: int,
) -> dict[str, Any]:
    """Offsets count characters from the start of the prompt, whether it is `echoed` or not."""
    *before, end = _offsets(tokenizer, echoed)
    # The tokenizer may have put a token or a space in front of the prompt's own text.
    offsets = [max(0, offset + prompt_length - end) for offset in before]
    offsets += [prompt_length + offset for offset in _offsets(tokenizer, positions)[:-1]]
    positions = [*echoed, *positions]
    return {
        "tokens": [_name(tokenizer, candidates[0][0]) for candidates in positions],
        "token_logprobs": [_finite(candidates[0][1]) for candidates in positions],
        "top_logprobs": [
            {
                _name(tokenizer, token): _finite(logprob)
                for token, logprob, _ in (*_likeliest(candidates, top), candidates[0])
            }
            for candidates in positions
        ],
        "text_offset": offsets,
    }


def for_prompt(tokenizer: Tokenizer, positions: list[Candidates]) -> list[Any]:
    """In vLLM's form. Nothing predicts the first token."""
    return [None] + [
        {
            token: {
                "logprob": _finite(logprob),
                "rank": rank,
                "decoded_token": tokenizer.decode([token]),
            }
            for token, logprob, rank in candidates
        }
        for candidates in positions
    ]


def _offsets(tokenizer: Tokenizer, positions: list[Candidates]) -> list[int]:
    """Where each token starts, and then where the last one ends."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offsets = [0]
    for candidates in positions:
        offsets.append(offsets[-1] + len(decoder.decode(tokenizer.token_bytes(candidates[0][0]))))
    return offsets


def _name(tokenizer: Tokenizer, token: int) -> str:
    own = tokenizer.token_bytes(token)
    try:
        return own.decode()
    except UnicodeDecodeError:  # part of a character, written as OpenAI does
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)


def _likeliest(candidates: Candidates, top: int) -> Candidates:
    return sorted(candidates, key=lambda candidate: candidate[2])[:top]


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
