"""vLLM's tool parsers, made to work on text alone."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import structlog
import tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.structural_tag_registry import (
    get_model_structural_tag,
    limit_to_single_tool_call,
)

from batchmill.protocol import Function, ServiceError, excerpt
from batchmill_workers.engines import tags
from batchmill_workers.engines.vllm_engine import internals
from batchmill_workers.profile import TOOLS, DelimiterPair
from batchmill_workers.text import MARKER

log = structlog.get_logger()

# A malformed call is flagged on its row. The parsers would log a traceback for each.
for _name in ("vllm.tool_parsers", "vllm.parser"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class VllmParser:
    def __init__(self, name: str, kind: Any, tokenizer: Any) -> None:
        self.name = name
        self._kind = kind
        self._tokenizer = tokenizer
        self._failures: Counter[str] = Counter()

    def parse(self, text: str, tools: list[Function]) -> list[tuple[str, str]]:
        try:
            request = _request(tools, "auto")
            # Parsers keep state, and take the types of arguments from the tools.
            parser = self._kind(self._tokenizer, request.tools)
            internals.parse_arguments_once(parser)
            found = parser.extract_tool_calls(text, request)
            return [(call.function.name, call.function.arguments) for call in found.tool_calls]
        except Exception as error:  # each of some fifty parsers fails in its own way
            if tools is not TOOLS:  # in detection, all but a few are meant to fail
                self._log("tool_parser_raised", error, text)
            return []

    def grammar(self, tools: list[Function], several: bool) -> dict[str, Any] | None:
        if self._kind.structural_tag_model is None:
            return None
        closed = [msgspec.structs.replace(t, parameters=tags.schema_of(t)) for t in tools]
        request = _request(closed, "required")
        tag = get_model_structural_tag(
            self._kind.structural_tag_model, request.tools, "required", reasoning=False
        )
        if not several:
            tag = limit_to_single_tool_call(tag)
        return dict(tag.model_dump(by_alias=True)["format"])

    def allows(self, text: str, tools: list[Function]) -> bool:
        try:
            grammar = self.grammar(tools, several=True)
            return grammar is not None and internals.grammar_accepts(grammar, text)
        except Exception as error:
            self._log("tool_grammar_raised", error, text)
            return False

    def _log(self, event: str, error: Exception, text: str) -> None:
        """The first of each kind, the tenth, the hundredth and so on."""
        kind = type(error).__name__
        self._failures[kind] += 1
        if str(times := self._failures[kind]).rstrip("0") == "1":
            cause = f"{kind}: {excerpt(str(error))}"
            log.warning(event, parser=self.name, cause=cause, text=excerpt(text), times=times)


def tool_parsers(
    token_ids: dict[str, int], sample: str, pair: DelimiterPair | None, names: list[str] | None
) -> Iterator[VllmParser]:
    """The named parsers, or all, as far as they accept this model's tokens."""
    known = ToolParserManager.list_registered()
    delimiters = [pair.open, pair.close] if pair else []
    tokenizer = _stand_in({*token_ids, *MARKER.findall(sample), *filter(None, delimiters)})
    for name in names or known:
        if name not in known:
            choices = ", ".join(["json", *known])
            raise ServiceError(f"`profile.tool_parser`: {name} is unknown; choose from {choices}")
        try:
            kind = ToolParserManager.get_tool_parser(name)
            kind(tokenizer, None)
        except Exception as error:  # it needs other tokens, or a package that is not installed
            if names:  # of all the parsers, most are for other models
                cause = f"{type(error).__name__}: {excerpt(str(error))}"
                log.warning("tool_parser_unusable", parser=name, cause=cause)
            continue
        yield VllmParser(name, kind, tokenizer)


class _Vocabulary(PreTrainedTokenizerFast):  # type: ignore[misc]
    """Every new parser asks for the vocabulary, which is otherwise built afresh each time."""

    words: dict[str, int] | None = None

    def get_vocab(self) -> dict[str, int]:
        self.words = self.words or super().get_vocab()
        return self.words


def _stand_in(spellings: set[str]) -> Any:
    """A tokenizer of only these tokens, since parsers ask for one even to read text."""
    words = {text: number for number, text in enumerate(sorted({"<unk>", *spellings}))}
    compiled = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<unk>"))
    return _Vocabulary(tokenizer_object=compiled)


def _request(tools: list[Function], choice: str) -> Any:
    offered = [
        {"type": "function", "function": msgspec.to_builtins(tool) | {"strict": True}}
        for tool in tools
    ]
    return ChatCompletionRequest(messages=[], tools=offered, tool_choice=choice)
