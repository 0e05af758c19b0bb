"""What a model for embeddings says of itself in the files of Sentence Transformers."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.config import ProfileConfig
from batchmill.protocol import Refusal, ServiceError, excerpt
from batchmill_workers.profile.model_files import read_text

_MODES = {  # that vLLM computes, under the older spelling and the newer
    **{"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"},
    **{"cls": "cls", "mean": "mean"},
}
_OF_DOCUMENTS = ("document", "passage", "corpus")


class PoolingProfile(Struct, frozen=True):
    modes: list[str] = []  # none if the files do not say
    normalizes: bool = False
    lowercases: bool = False
    prompts: dict[str, str] = {}  # the prefix for each `input_type`
    default_prompt: str | None = None  # one of those names
    pools_prompt: bool = True

    def prefix_for(self, input_type: str | None) -> str:
        if (name := input_type or self.default_prompt) is None:
            return ""
        for each in (name, *(_OF_DOCUMENTS if name in _OF_DOCUMENTS else ())):
            if each not in self.prompts:
                continue
            if self.prompts[each] and not self.pools_prompt:
                problem = "this model leaves its prefix out of the pooling, which vLLM cannot do"
                raise Refusal(problem, param="input_type", code="unsupported_parameter")
            return self.prompts[each]
        known = f"only {', '.join(self.prompts)}" if self.prompts else "none"
        raise Refusal(
            f"`input_type` is {excerpt(name)!r}, and of prefixes the model's files have {known};"
            " write its prefix into the text, or set `profile.prompts`",
            param="input_type",
        )

    def check(self, source: str) -> None:
        """vLLM would fall back on another pooling with only a warning."""
        if self.modes and (self.modes[1:] or self.modes[0] not in _MODES.values()):
            modes = " and ".join(self.modes)
            raise ServiceError(f"the model {source} cannot load: vLLM lacks its pooling, {modes}")


class _Module(Struct):
    type: str
    path: str = ""


class _Prompts(Struct):
    prompts: dict[str, str] | None = None
    default_prompt_name: str | None = None


def read_pooling(folder: Path, config: ProfileConfig) -> PoolingProfile:
    """Raises `ServiceError` for a malformed file."""
    modules = _read(folder / "modules.json", list[_Module], "[]")
    paths = {module.type.rpartition(".")[2]: module.path for module in modules}
    pooling = {}
    if "Pooling" in paths:
        pooling = _read(folder / paths["Pooling"] / "config.json", dict[str, Any])
    named = pooling.get("pooling_mode") or []
    modes = [*map(str, named if isinstance(named, list) else [named])]
    modes += [k[13:] for k, on in pooling.items() if k.startswith("pooling_mode_") and on is True]
    own = _read(folder / "config_sentence_transformers.json", _Prompts)
    return PoolingProfile(
        [_MODES.get(mode, mode) for mode in modes],
        "Normalize" in paths,
        _read(folder / "sentence_bert_config.json", dict[str, Any]).get("do_lower_case") is True,
        (own.prompts or {}) | config.prompts,
        own.default_prompt_name,
        pooling.get("include_prompt") is not False,
    )


def _read(file: Path, kind: Any, if_absent: str = "{}") -> Any:
    try:
        return msgspec.json.decode(read_text(file) if file.exists() else if_absent, type=kind)
    except msgspec.DecodeError as error:
        raise ServiceError(f"{file} is malformed: {error}") from None
