"""Checks rows against a model's real template, tokenizer and context, with no engine."""

import logging
import warnings
from collections.abc import Callable

import msgspec

from batchmill.model_config import ModelConfig
from batchmill.request import overlay, parse_request
from batchmill_workers import vllm_engine
from batchmill_workers.plan import plan_for
from batchmill_workers.responder import load_model
from batchmill_workers.tokenizer import Tokenizer


def checker_for(config: ModelConfig) -> Callable[[bytes], None]:
    """A function that raises `Refusal` for a request that a replica would refuse unrun."""
    model = load_model(config)
    logging.disable(logging.WARNING)  # vLLM's chatter would land on the user's terminal
    try:
        with warnings.catch_warnings(action="ignore"):
            vllm_engine.load("limits")
            from batchmill_workers.vllm_engine.limits import info_without_weights

            info = info_without_weights(config)
    finally:
        logging.disable(logging.NOTSET)
    tokenizer = Tokenizer(model, info.tokenizer)

    def check(body: bytes) -> None:
        request = parse_request(overlay(config.defaults, msgspec.json.decode(body)))
        plan_for(model, tokenizer, info, request, None)

    return check
