"""What a replica needs of an inference engine: token ids in, token ids out."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from batchmill.config import ModelConfig
from batchmill.protocol import Refusal
from batchmill_workers.engines.step_costs import StepCosts

# A position's candidates as (token id, logprob, rank), with the token that stands there first.
Candidates = list[tuple[int, float, int]]

_SEED_STRIDE = 0x9E3779B97F4A7C15
# With virtual tokens, an engine holds a vector for each position, outside the memory that it has
# set aside. This many numbers, in all its sequences, are 1 GiB in half precision.
MAX_VECTOR_NUMBERS = 1 << 29
# Scoring takes the whole vocabulary's logits for each token that is not cached.
MAX_SCORED_TOKENS = 512


class EngineDead(Exception):
    """The engine is gone, and will run no more rows."""


class MultimodalPrompt(Struct, frozen=True):
    """A prompt with its images in it."""

    prompt: list[int]  # each placeholder has become its image's tokens
    images: list[tuple[int, str]]  # where each image starts, and its digest
    media: Any  # for `Sampling.media`


class ImageProcessor(Struct, frozen=True):
    max_images: int  # in one prompt
    # Takes a prompt and a Pillow image for each placeholder. It blocks, and raises `Refusal`.
    process: Callable[[list[int], list[Any]], MultimodalPrompt]


class PoolerInput(Struct, frozen=True):
    ids: list[int]
    second: int | None = None  # where the second text of a pair starts, if the model is told
    adapter: str | None = None
    cache_salt: str | None = None


class Pooled(Struct, frozen=True):
    data: bytes  # a vector or a score, in little-endian float32
    cached_tokens: int = 0


class Pooler(Struct, frozen=True):
    """What a model for embeddings or rerank has in place of `generate`."""

    task: Literal["embed", "rerank"]
    dimensions: int
    normalizes: bool
    # Takes whether it is urgent. Cancelling aborts it, and it raises as `generate` does.
    run: Callable[[PoolerInput, bool], Awaitable[Pooled]]


class EngineInfo(Struct, frozen=True):
    max_num_seqs: int  # how many sequences it runs at once
    max_model_len: int
    vocab_size: int
    identity: str  # the engine's version and the settings that can change its output
    defaults: dict[str, Any] = {}  # the model's generation defaults, as request fields
    tokenizer: Any = None  # its Hugging Face tokenizer; None means the model's tokenizer.json
    vision: ImageProcessor | None = None  # None if the model takes no images
    why_no_vision: str = ""  # if that is for this install's lack, and not the model's
    # Takes a row's sampling and the field to blame for its grammar, and gives what `generate`
    # takes. It blocks, and raises `Refusal` for what the engine could not run.
    admit: "Callable[[Sampling, str], Sampling] | None" = None
    hidden_size: int = 0
    virtual_tokens: dict[str, Any] = {}  # of each prompt-tuning adapter, as in `Sampling`
    lacks: dict[str, str] = {}  # the controls that do not work here, and why
    pooler: Pooler | None = None  # None if the model generates text
    step_tokens: int = 0  # a step's fixed cost, as the tokens whose arithmetic takes as long
    block_tokens: int = 1  # its prefix cache is sure to keep only whole runs of this many
    cache_tokens: int = 0  # that its prefix cache holds; none if it has no such cache
    # Others use it too. So its death is no row's fault, and only `max_concurrency` tells its seats.
    is_shared: bool = False
    costs: StepCosts | None = None  # if it tells of its steps


class TopPDecay(Struct, frozen=True):
    factor: float
    least: float
    reset_ids: list[int]


class Sampling(Struct, frozen=True):
    """How to generate one sequence."""

    max_tokens: int
    stop_token_ids: list[int]  # all of them: the engine adds no EOS of its own
    min_tokens: int = 0
    seed: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    banned: list[list[int]] = []  # token sequences that must not be completed
    structure: dict[str, Any] | None = None  # as vLLM's `structured_outputs`
    logprobs: int | None = None  # how many alternatives to report at each position
    prompt_logprobs: int | None = None
    adapter: str | None = None  # a key of the config's `adapters`
    media: Any = None  # the prompt's images, in the engine's own form
    stream: bool = False  # whether the caller reads along, and may stop early
    urgent: bool = False  # whether it takes the next seat that comes free
    allowed: list[int] | None = None  # the only tokens that it may write
    ngram: int = 0  # no run of this many tokens may come twice
    decay: TopPDecay | None = None
    virtual_tokens: Any = None  # vectors that stand before the prompt, as a NumPy array of float32
    cache_salt: str | None = None
    written: int = 0  # how many of the prompt's last tokens are the choice's own
    scored_tail: int = 0  # if set, `prompt_logprobs` are of only so many last tokens, or of none
    logits: bool = False  # whether to report the raw logits of its one token

    @property
    def num_virtual_tokens(self) -> int:
        return 0 if self.virtual_tokens is None else len(self.virtual_tokens)

    def after(self, written: int, max_tokens: int | None = None) -> "Sampling":
        """For a sequence that goes on from this one's first tokens, which end its prompt."""
        left = self.max_tokens - written if max_tokens is None else max_tokens
        return replace(
            self,
            written=written,
            max_tokens=left,
            min_tokens=min(max(self.min_tokens - written, 0), left),
            # Or it would make its first draws over again.
            seed=None if self.seed is None else (self.seed + written * _SEED_STRIDE) % 2**63,
            prompt_logprobs=None if written else self.prompt_logprobs,
        )


class Output(Struct, frozen=True):
    """The tokens since the last output. A stop token is included."""

    token_ids: list[int]
    ended_by: Literal["stop", "length"] | None = None  # set on the last output
    cached_tokens: int = 0
    logprobs: list[Candidates] = []  # one for each token, if asked for
    prompt_logprobs: list[Candidates] = []  # from the second prompt token on; sent once
    logits: bytes = b""  # little-endian float32, if asked for
    drafted: int = 0  # how many of the tokens the row's draft had


class EngineLoad(Struct, frozen=True):
    tokens: int = 0  # written since its start
    kv_cache_use: float | None = None  # from 0 to 1
    sequences: int = 0  # running or waiting, for each data-parallel rank


class Engine(Protocol):
    info: EngineInfo

    @property
    def steps(self) -> int:
        """A count that rises while the engine works. It tells a hang from a long generation."""

    @property
    def max_concurrency(self) -> int:
        """How many sequences like the latest ones fit in the KV cache, up to `max_num_seqs`."""

    @property
    def load(self) -> EngineLoad: ...

    def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output, None]:
        """Run one sequence. Closing or cancelling the generator aborts it.

        A single output is enough unless `sampling.stream` is set. Raises `Refusal` for a
        sequence that the engine cannot run, and `EngineDead`.
        """

    def check(self) -> None:
        """Raise `EngineDead` if the engine is gone."""

    async def close(self) -> None: ...


# Raises `ServiceError` if the model cannot load.
EngineFactory = Callable[[ModelConfig], Awaitable[Engine]]


async def next_token(engine: Engine, prompt: list[int], sampling: Sampling) -> Output:
    """Run a sequence whose `max_tokens` is 1."""
    async with aclosing(engine.generate(prompt, replace(sampling, stream=False))) as outputs:
        found = [output async for output in outputs if output.token_ids]
    if not found:
        raise unfinished(engine)
    return found[0]


def unfinished(engine: Engine) -> Refusal:
    engine.check()
    return Refusal("the engine left this row unfinished", code="generation_failed", status=422)
