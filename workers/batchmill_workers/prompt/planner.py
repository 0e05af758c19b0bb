"""From a row to its plan. `check` and a replica both go this way, so they refuse the same rows."""

from batchmill.config import ModelConfig
from batchmill.protocol import ChatRequest, PoolingRequest, Row, pooling_request_of, request_of
from batchmill_workers.engines import EngineInfo
from batchmill_workers.model import Model, Tokenizer
from batchmill_workers.prompt.plan import Plan, planning, prompt_for
from batchmill_workers.prompt.pooling import PoolingPlan, PoolingPlanner, wrong_model
from batchmill_workers.prompt.tokenizing import Tokenizing, alone
from batchmill_workers.text import unescape


class Planner:
    """Each step raises `Refusal` for a row that this model cannot run. Threads can share it."""

    def __init__(
        self, config: ModelConfig, model: Model, tokenizer: Tokenizer, info: EngineInfo
    ) -> None:
        self.model, self.tokenizer, self.info = model, tokenizer, info
        self._config = config
        self._pooling = info.pooler and PoolingPlanner(model.pooling, info, config.accept_token_ids)

    def plan(self, row: Row) -> Plan | PoolingPlan:
        return alone(self.tokenizer, self.planning(self.request_of(row)))

    def request_of(self, row: Row) -> ChatRequest | PoolingRequest:
        if (row.kind != "generation") != bool(self._pooling):
            raise wrong_model(self.info)
        return (pooling_request_of if self._pooling else request_of)(row, self._config.defaults)

    def planning(self, request: ChatRequest | PoolingRequest) -> Tokenizing[Plan | PoolingPlan]:
        """For what `request_of` gave."""
        adapter = self._config.adapter_for(request.model)
        if isinstance(request, ChatRequest):
            return (yield from planning(self.model, self.tokenizer, self.info, request, adapter))
        assert self._pooling
        return self._pooling.plan(request, adapter)

    def tokens_of(self, row: Row) -> list[int]:
        """Those of a text or a chat, also if it is too long to run."""
        request = request_of(row, {} if self._pooling else self._config.defaults)
        if self._pooling and not request.is_completion:
            raise wrong_model(self.info)
        tokens = prompt_for(self.model, self.tokenizer, self.info, request)
        is_closed = self._pooling and request.add_special_tokens is not False
        return tokens + self.tokenizer.closing if is_closed else tokens

    def prompt_of(self, plan: Plan | PoolingPlan) -> tuple[str, int]:
        """What the model reads, or of several inputs the first, and the tokens of all."""
        if isinstance(plan, Plan):
            text = unescape(self.tokenizer.decode_escaped(plan.prompt)[0])
            return text, plan.prompt_tokens
        assert self._pooling
        return self._pooling.text_of(plan.inputs[0]), sum(len(given.ids) for given in plan.inputs)
