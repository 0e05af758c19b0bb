"""A replica's part in a cache: it says which model gave an answer, and parses stale ones again."""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from batchmill.config import ModelConfig
from batchmill.protocol import Completion, ModelIdentity, Row
from batchmill.store import is_cut
from batchmill_workers.model import Model
from batchmill_workers.profile import UNKNOWN_CONTEXT, adapter_identity, identity_of
from batchmill_workers.prompt import Plan, PoolingPlan


class Identities(Struct, frozen=True):
    """What a replica has loaded. If that is not known, its answers go into no cache."""

    model: ModelIdentity | None = None
    adapters: dict[str, str] = {}

    @classmethod
    def read(cls, config: ModelConfig, model: Model) -> Self:
        adapters = {name: adapter_identity(config, name) for name in config.adapters}
        return cls(identity_of(config, model.files.folder), adapters)

    def of(self, name: str | None) -> ModelIdentity | None:
        if self.model and name in self.adapters:
            return replace(self.model, adapter=self.adapters[name])
        return self.model


def stamped(
    completion: Completion, row: Row, plan: Plan | PoolingPlan, identity: ModelIdentity | None
) -> Completion:
    earlier = row.earlier.completion if row.redo and row.earlier else None
    if earlier and len(row.redo) < len(earlier.raw) and not _is_from(earlier, completion, identity):
        return completion  # two models have each written some of its choices
    if identity and identity.context == UNKNOWN_CONTEXT and is_cut(completion):
        return completion  # the server may have a longer one tomorrow
    fixed = (
        not isinstance(plan, Plan)
        or plan.sampling.temperature == 0
        or plan.request.seed not in (None, -1)
    )
    return replace(completion, identity=identity, fixed=fixed)


def _is_from(earlier: Completion, new: Completion, identity: ModelIdentity | None) -> bool:
    """An answer from a cache has only its fingerprint."""
    return (
        earlier.identity == identity if earlier.identity else earlier.fingerprint == new.fingerprint
    )


def still_holds(
    cached: Completion, model: Model, plan: Plan | PoolingPlan, now: ModelIdentity
) -> bool:
    """Whether this model would have written these tokens. A format can steer what is written."""
    before = cached.identity
    if not before or before.key != now.key or (is_cut(cached) and before.context != now.context):
        return False
    if isinstance(plan, PoolingPlan):
        return True
    request, has_grammar = plan.request, plan.sampling.structure is not None
    if before.tool_format != now.tool_format and request.tools and has_grammar:
        return False
    if before.reasoning_format != now.reasoning_format:
        is_steered = request.structure or request.tools or request.thinking_token_budget != -1
        if is_steered or request.stops or model.profile.stop or request.beam_width > 1:
            return False
    return plan.prompt_tokens == cached.usage.prompt_tokens
