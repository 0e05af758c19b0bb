"""The `Engine` protocol on one server. Any failure but a row's own is the engine's death."""

import asyncio
import resource
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Self

from msgspec.structs import replace

from batchmill.config import ModelConfig
from batchmill.protocol import Refusal, ServiceError
from batchmill_workers.engines.endpoint import survey
from batchmill_workers.engines.endpoint.connection import ServerConnection, ServerError
from batchmill_workers.engines.endpoint.model_info import EndpointAdmission, given_context
from batchmill_workers.engines.endpoint.server import cannot
from batchmill_workers.engines.endpoint.window import RequestWindow
from batchmill_workers.engines.engine import EngineDead, EngineInfo, EngineLoad, Output, Sampling

MAX_SEQUENCES = 4096  # each has a connection
SPARE_FILES = 256
CONTEXT_MARGIN = 8  # a server may end a sequence so far before the end of its context
TRIES = 3  # of a sequence that fails while the server runs others
BUSY_SECONDS = 0.5  # before a sequence is offered again to a server whose queue was full
IDLE_SECONDS = 5.0  # between two looks at a server that has no rows; a restart takes longer


class EndpointEngine:
    def __init__(
        self,
        connection: ServerConnection,
        found: survey.Survey,
        info: EngineInfo,
        why_no_grammars: str | None,
    ) -> None:
        self._connection, self._server = connection, found.server
        self._admission, self._why_no_grammars = EndpointAdmission(), why_no_grammars
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        seats = max(min(most_files - SPARE_FILES, MAX_SEQUENCES), 1)
        self._window = RequestWindow(seats)
        self._death: str | None = None
        self._trial: asyncio.Task[None] | None = None
        self._watching = asyncio.create_task(self._watch())
        self._tokens = self.steps = 0
        known = {"identity": found.facts.program, "cache_tokens": found.facts.cache_tokens}
        self.info = replace(info, max_num_seqs=seats, admit=self._admit, **known)

    @classmethod
    async def start(cls, url: str, config: ModelConfig, info: EngineInfo, opening: str) -> Self:
        """Raises `ServerError` if the server is away, and `ServiceError` if it will not do."""
        connection = ServerConnection(url, config)
        try:
            found = await survey.survey(connection, config)
            await survey.check_tokenizer(connection, found.server, info.tokenizer)
            why = await survey.why_no_grammars(found.server, info.tokenizer, opening)
        except BaseException:
            await connection.aclose()
            raise
        info = replace(info, max_model_len=given_context(config) or found.facts.context)
        return cls(connection, found, info, why)

    @property
    def max_concurrency(self) -> int:
        return self._window.size

    @property
    def load(self) -> EngineLoad:
        return EngineLoad(self._tokens, None, self._window.open)

    async def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output, None]:
        await self._window.enter(sampling.urgent)
        has_started, whole = False, Output([])
        try:
            async with aclosing(self._outputs(prompt, sampling)) as outputs:
                async for output in outputs:
                    if not has_started:
                        has_started = True
                        self._window.start()
                    if output is None:
                        whole = Output([])
                    elif sampling.stream:
                        yield output
                    else:
                        whole = _joined(whole, output)
        finally:
            self._window.leave(has_started)
        if not sampling.stream:
            yield whole

    def check(self) -> None:
        if self._death:
            raise EngineDead(self._death)

    async def close(self) -> None:
        self._death = self._death or "the replica has stopped"
        for task in filter(None, (self._watching, self._trial)):
            task.cancel()
        self._admission.close()
        await self._connection.aclose()

    def _admit(self, sampling: Sampling, param: str) -> Sampling:
        self._server.admit(sampling)
        if sampling.structure and self._why_no_grammars:
            raise cannot(param, self._why_no_grammars)
        return self._admission(sampling, param)

    async def _outputs(
        self, prompt: list[int], sampling: Sampling
    ) -> AsyncGenerator[Output | None, None]:
        """None takes back all outputs so far, which is only done if nobody reads along."""
        written: list[int] = []
        failures, is_over = 0, False
        room = self.info.max_model_len - len(prompt) - CONTEXT_MARGIN
        while not is_over:
            self.check()
            rest = sampling.after(len(written)) if written else sampling
            try:
                ended_by = None
                async with aclosing(self._server.run(prompt + written, rest)) as outputs:
                    async for output in outputs:
                        self.steps += 1
                        self._tokens += len(output.token_ids)
                        written += output.token_ids
                        ours = _in_our_terms(output, written, sampling, room)
                        ended_by, is_over = output.ended_by, bool(ours.ended_by)
                        yield ours
                if not ended_by:
                    raise ServerError(0, "a stream has ended before its sequence")
            except ServerError as error:
                if is_over:
                    return
                is_stuck = bool(written) and sampling.stream and not _can_go_on(sampling, written)
                is_last = failures + 1 == TRIES or (is_stuck and error.status == 500)
                failures += await self._judge(error, is_last)
                if is_stuck:  # another replica starts the row afresh
                    raise self._die(error) from None
                if written and not sampling.stream:
                    written = []
                    yield None

    async def _judge(self, error: ServerError, is_last: bool) -> bool:
        """Raise if the sequence is not to be sent again. Returns whether this try counts."""
        self.check()
        if error.status in (400, 413, 422):
            raise Refusal(f"the model's server refuses this row: {error}") from None
        if error.is_busy:
            await asyncio.sleep(BUSY_SECONDS)
            return False
        if not self._trial or self._trial.done():  # once for all that fail together
            self._trial = asyncio.create_task(self._try_one_token())
        await asyncio.shield(self._trial)
        self.check()
        if is_last:
            message = f"the model's server fails on this row, and runs others: {error}"
            raise Refusal(message, code="generation_failed", status=422) from None
        return True

    async def _try_one_token(self) -> None:
        """A server's routes still answer for a while after its engine has died."""
        try:
            await survey.write_one_token(self._server)
        except ServerError as error:
            if not error.is_busy:
                self._die(error)

    async def _watch(self) -> None:
        """Or a server that came back with another model while we were idle would go unnoticed."""
        while not self._death:
            await asyncio.sleep(IDLE_SECONDS)
            try:
                if not self._window.open:
                    await survey.listed(self._connection)
            except (ServerError, ServiceError) as error:
                self._die(error)

    def _die(self, error: Exception) -> EngineDead:
        self._death = self._death or f"the server {self._connection.url} is away: {error}"
        return EngineDead(self._death)


def _in_our_terms(output: Output, written: list[int], sampling: Sampling, room: int) -> Output:
    """The sequence must go on past a server's own cap on tokens, and past SGLang's own EOS ids."""
    if output.ended_by == "length" and len(written) < min(sampling.max_tokens, room):
        if not (output.token_ids and _can_go_on(sampling, written)):
            raise Refusal(
                f"the model's server ends every answer after {len(written):,} tokens; take "
                "`max_new_tokens` out of its generation config, or lower `max_tokens`",
                param="max_tokens",
            )
        return replace(output, ended_by=None)
    stops = sampling.stop_token_ids
    if output.ended_by != "stop" or written[-1] in stops:
        return output
    if sampling.structure and stops:  # the grammar is at its end
        return replace(output, token_ids=[*output.token_ids[:-1], stops[0]])
    return replace(output, ended_by=None if len(written) < sampling.max_tokens else "length")


def _can_go_on(sampling: Sampling, written: list[int]) -> bool:
    """A grammar, and these penalties, would start afresh after a longer prompt."""
    counts = sampling.presence_penalty or sampling.frequency_penalty
    return not (sampling.structure or counts) and len(written) < sampling.max_tokens


def _joined(whole: Output, more: Output) -> Output:
    return Output(
        whole.token_ids + more.token_ids,
        more.ended_by,
        whole.cached_tokens or more.cached_tokens,
        whole.logprobs + more.logprobs,
        whole.prompt_logprobs or more.prompt_logprobs,
    )
