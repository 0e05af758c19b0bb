"""What a replica needs of an inference engine: token ids in, token ids out."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

from batchmill.config import ModelConfig

# A position's candidates as (token id, logprob, rank), with the token that stands there first.
Candidates = list[tuple[int, float, int]]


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


class EngineInfo(Struct, frozen=True):
    max_num_seqs: int  # how many sequences it runs at once
    max_model_len: int
    vocab_size: int
    identity: str  # the engine's version and the settings that can change its output
    defaults: dict[str, Any] = {}  # the model's generation defaults, as request fields
    tokenizer: Any = None  # its Hugging Face tokenizer; None means the model's tokenizer.json
    vision: ImageProcessor | None = None  # None if the model takes no images
    # Takes a row's sampling and the field to blame for its grammar, and gives what `generate`
    # takes. It blocks, and raises `Refusal` for what the engine could not run.
    admit: "Callable[[Sampling, str], Sampling] | None" = None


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


class Output(Struct, frozen=True):
    """The tokens since the last output. A stop token is included."""

    token_ids: list[int]
    ended_by: Literal["stop", "length"] | None = None  # set on the last output
    cached_tokens: int = 0
    logprobs: list[Candidates] = []  # one for each token, if asked for
    prompt_logprobs: list[Candidates] = []  # from the second prompt token on; sent once


class EngineLoad(Struct, frozen=True):
    tokens: int = 0  # written since its start
    kv_cache_use: float | None = None  # from 0 to 1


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
