"""What a model for embeddings says of itself in the files of Sentence Transformers."""

import re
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
# vLLM knows a module by its whole name, and passes over any other.
MODULE_TYPES = {
    "sentence_transformers.models.Pooling",
    "sentence_transformers.sentence_transformer.modules.pooling.Pooling",
    "sentence_transformers.models.Dense",
    "sentence_transformers.base.modules.dense.Dense",
    "pylate.models.Dense.Dense",
    "sentence_transformers.models.Normalize",
    "sentence_transformers.base.modules.normalize.Normalize",
    "sentence_transformers.sentence_transformer.modules.normalize.Normalize",
}
_ORDER = re.compile(r"(Transformer )?(Pooling (Dense )*(Normalize )?)?")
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


class Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _Prompts(Struct):
    prompts: dict[str, str] | None = None
    default_prompt_name: str | None = None


def read_pooling(folder: Path, config: ProfileConfig) -> PoolingProfile:
    """Raises `ServiceError` for a malformed file."""
    pooling = _pooling_config(folder)
    named = pooling.get("pooling_mode") or []
    modes = [*map(str, named if isinstance(named, list) else [named])]
    modes += [k[13:] for k, on in pooling.items() if k.startswith("pooling_mode_") and on is True]
    own = _read(folder / "config_sentence_transformers.json", _Prompts)
    return PoolingProfile(
        [_MODES.get(mode, mode) for mode in modes],
        any(module.kind == "Normalize" for module in modules_of(folder)),
        _read(folder / "sentence_bert_config.json", dict[str, Any]).get("do_lower_case") is True,
        (own.prompts or {}) | config.prompts,
        own.default_prompt_name,
        pooling.get("include_prompt") is not False,
    )


def why_wrong_vectors(folder: Path, own: PoolingProfile, is_pooling_set: bool) -> str | None:
    """What vLLM would leave out or replace, with a warning at most."""
    modules = modules_of(folder)
    for module in modules:
        if module.kind != "Transformer" and module.type not in MODULE_TYPES:
            return f"vLLM would leave out its module {module.type}"
    if not _ORDER.fullmatch(order := "".join(f"{module.kind} " for module in modules)):
        return f"vLLM would not run its modules in their order, which is {order.strip()}"
    if is_pooling_set or not own.modes:
        return None
    if own.modes[1:] or own.modes[0] not in _MODES.values():
        return f"vLLM lacks its pooling, {' and '.join(own.modes)}"
    if isinstance(_pooling_config(folder).get("pooling_mode"), list):
        setting = f'{{"pooling_type": "{own.modes[0].upper()}"}}'
        return f"vLLM cannot read its `pooling_mode`; set the engine's `pooler_config` to {setting}"
    return None


def modules_of(folder: Path) -> list[Module]:
    modules: list[Module] = _read(folder / "modules.json", list[Module], "[]")
    return modules


def _pooling_config(folder: Path) -> dict[str, Any]:
    paths = [module.path for module in modules_of(folder) if module.kind == "Pooling"]
    return dict(_read(folder / paths[0] / "config.json", dict[str, Any])) if paths else {}


def _read(file: Path, kind: Any, if_absent: str = "{}") -> Any:
    try:
        return msgspec.json.decode(read_text(file) if file.exists() else if_absent, type=kind)
    except msgspec.DecodeError as error:
        raise ServiceError(f"{file} is malformed: {error}") from None
