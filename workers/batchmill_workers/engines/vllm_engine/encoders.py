"""vLLM's programs that write a prompt, for the models that have no chat template."""

import importlib
import inspect
from typing import Any

from vllm.tokenizers import get_tokenizer

from batchmill.protocol import ServiceError
from batchmill_workers.profile import ModelFiles, TemplateRefused, Turn


class Encoder:
    """A `ChatTemplate`, so a profile is learned from what it writes as from any other."""

    def __init__(self, mode: str, files: ModelFiles) -> None:
        self.origin = f"vLLM's encoder {mode}"
        self.tokens = files.named
        try:
            self._tokenizer = get_tokenizer(str(files.tokenizer_folder), tokenizer_mode=mode)
        except Exception as error:  # Transformers has errors of its own
            raise ServiceError(f"{files.tokenizer_folder} has no tokenizer: {error}") from error
        self.source = inspect.getsource(importlib.import_module(f"vllm.tokenizers.{mode}_encoding"))
        reading = inspect.getsource(self._tokenizer.apply_chat_template)
        switches = ("thinking", "enable_thinking", "drop_thinking", "reasoning_effort")
        self.variables = {name for name in switches if f'get("{name}"' in reading}

    def render(
        self,
        turns: list[Turn],
        tools: list[dict[str, Any]] | None = None,
        *,
        generate: bool = True,
        variables: dict[str, Any] | None = None,
    ) -> str:
        if not generate and turns[-1]["role"] != "assistant":
            raise TemplateRefused("it always opens the assistant's turn")
        # Any other name would be taken for an argument of the tokenizer.
        read = {name: value for name, value in (variables or {}).items() if name in self.variables}
        if read.get("reasoning_effort") in ("minimal", "medium"):  # V4.1 refuses what V4 lowers
            read["reasoning_effort"] = "low"
        # To these programs, a developer is a kind of user, whose message they may drop.
        turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
        read |= {"tokenize": False, "add_generation_prompt": generate}
        try:
            return str(self._tokenizer.apply_chat_template(turns, tools, **read))
        except Exception as error:
            raise TemplateRefused(str(error)) from error
