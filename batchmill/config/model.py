"""One entry of the service config's `models` block."""

import math
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct
from msgspec.structs import asdict

from batchmill.protocol import ListedControl

Name = Annotated[str, Meta(min_length=1)]

# The engine arguments whose product is the number of GPUs that a replica needs.
PARALLEL_SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
    "data_parallel_size",
)

# vLLM would take all the memory that it has not seen in use, and leave none for our processors.
GPU_MEMORY_UTILIZATION = 0.92

MAX_PRICE = 10**6

# Any other engine argument is taken to change results, which at worst costs a rerun.
CAPACITY_ARGUMENTS = frozenset(
    {
        *PARALLEL_SIZES,
        "async_scheduling",
        "block_size",
        "compilation_config",
        "cpu_offload_gb",
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "download_dir",
        "enable_chunked_prefill",
        "enable_expert_parallel",
        "enable_prefix_caching",
        "enforce_eager",
        "gpu_memory_utilization",
        "hf_token",
        "kv_cache_memory_bytes",
        "long_prefill_token_threshold",
        "max_cpu_loras",
        "max_cudagraph_capture_size",
        "max_loras",
        "max_model_len",  # rows that it cut or refused are told apart one by one
        "max_num_batched_tokens",
        "max_num_seqs",
        "num_gpu_blocks_override",
        "prefix_cache_retention_interval",
        "prefix_match_unit",
        "watermark",
    }
)

# With an endpoint, only those that say how to read the model's files mean anything.
_ENDPOINT_ARGUMENTS = (
    *("hf_token", "max_model_len", "revision"),
    *("tokenizer", "tokenizer_revision", "trust_remote_code"),
)
_SEVERAL_NODES = ("nnodes", "node_rank")


class Endpoint(Struct, frozen=True, forbid_unknown_fields=True):
    """Servers of vLLM or SGLang that someone else has started, each with the whole model."""

    urls: Annotated[list[Name], Meta(min_length=1)]
    key_variable: Annotated[str, Meta(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None = None
    model: Name | None = None  # what they call it, if that does not show that it is the `source`

    def __post_init__(self) -> None:
        for url in self.urls:  # which are never quoted, as a wrong one may hold a key
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("an endpoint's URL must be as in `http://127.0.0.1:8000`")
            if "@" in parts.netloc or parts.query or parts.fragment:
                raise ValueError(
                    "an endpoint's URL is shown in logs, so it can have no password and no query; "
                    "put its key into an environment variable"
                )
        if len(set(self.roots)) < len(self.urls):
            raise ValueError("an endpoint lists one URL twice")

    @property
    def roots(self) -> list[str]:
        """Without the `/v1` that OpenAI's clients want."""
        return [url.rstrip("/").removesuffix("/v1") for url in self.urls]


class Replicas(Struct, frozen=True, forbid_unknown_fields=True):
    min: Annotated[int, Meta(ge=0)] = 1
    max: Annotated[int, Meta(ge=1)] | None = None  # None: as many as the GPUs hold
    # How long the last replica stays with no backlog. Too short reloads it between batches.
    idle_seconds: Annotated[float, Meta(ge=0)] | None = None  # None: 300 s, if it scales at all
    gpus: Annotated[int, Meta(ge=0)] | None = None  # for each; None: what its parallel sizes need
    group: Name | None = None  # on a cluster, the worker group to run on

    def __post_init__(self) -> None:
        if self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`")


class Delimiters(Struct, frozen=True, forbid_unknown_fields=True):
    open: Name
    close: Name | None = None


class ProfileConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """Corrections to the profile that is derived from a model's files."""

    extra_eos: list[Name | int] = []  # tokens that also end a turn, by spelling or id
    not_eos: list[Name | int] = []  # tokens that do not, whatever the files say
    stop: list[Name] = []  # stop strings for every row
    tool_parser: Name | None = None  # "json", or the name of one of vLLM's tool parsers
    tool_call: Delimiters | Literal[False] | None = None  # False: the model has no such format
    reasoning: Delimiters | Literal[False] | None = None
    chat_template: Name | None = None  # a Jinja file, or the template itself
    prompts: dict[Name, str] = {}  # for embeddings: the prefix of each `input_type`

    def __post_init__(self) -> None:
        if self.reasoning and not self.reasoning.close:
            raise ValueError("`reasoning` needs `close`")


class ModelConfig(Struct, frozen=True, forbid_unknown_fields=True):
    source: Name  # a hub name or a folder
    engine: dict[str, Any] = {}  # vLLM's engine arguments
    aliases: list[Name] = []
    replicas: Replicas = Replicas()
    defaults: dict[str, Any] = {}  # request fields for rows that omit them
    # How long an engine may sleep with rows in it; one that computes gets four times as long. Too
    # short replaces an engine that is only compiling; too long idles its GPUs after a hang.
    stall_seconds: Annotated[float, Meta(gt=0)] = 300
    adapters: dict[Name, Name] = {}  # LoRA or prompt tuning: the name that rows use, and its source
    controls: list[ListedControl] = []  # request fields that work only where they are listed
    # For embeddings. Ids of another tokenizer, as some clients send, give wrong vectors unnoticed.
    accept_token_ids: bool = False
    profile: ProfileConfig = ProfileConfig()
    require: list[Literal["tools", "reasoning"]] = []  # refuse to start without these
    endpoint: Endpoint | None = None  # None: each replica runs vLLM itself
    gpu_hour: Annotated[float, Meta(gt=0, le=MAX_PRICE)] | None = None  # its price, in any currency

    def __post_init__(self) -> None:
        if self.endpoint:
            for name in sorted(self.engine.keys() - _ENDPOINT_ARGUMENTS):
                raise ValueError(
                    f"with an endpoint, the engine argument `{name}` is for the command that "
                    "starts the server"
                )
            if self.replicas != Replicas(group=self.replicas.group):
                raise ValueError(
                    "an endpoint has one replica for each URL, so leave out `replicas`"
                )
        for name in _SEVERAL_NODES:
            if self.engine.get(name) not in (None, int(name == "nnodes")):
                raise ValueError(
                    f"a replica runs on one node, so it cannot take the engine argument `{name}`; "
                    "start `vllm serve` on those nodes, and give its URL as the model's `endpoint`"
                )

    def names(self, name: str) -> list[str]:
        """Every name by which a row can ask for this model, its own first."""
        return [name, *self.aliases, *self.adapters]

    @property
    def billed_gpus(self) -> int:
        """Of a replica. One that runs on a CPU, or on an endpoint's server, counts as one."""
        return self.replicas.gpus or math.prod(self.engine.get(n, 1) for n in PARALLEL_SIZES)

    def adapter_for(self, name: str | None) -> str | None:
        return name if name in self.adapters else None

    def answer_settings(self) -> dict[str, Any]:
        """What makes its answers what they are, as against how fast they come."""
        unset = asdict(ProfileConfig())  # so that a release with a new setting changes nothing
        engine = {n: v for n, v in self.engine.items() if n not in CAPACITY_ARGUMENTS}
        if self.endpoint:  # not its URLs, since a server that moves is still the same
            engine["endpoint"] = {"model": self.endpoint.model}
        return {
            "source": self.source,
            "adapters": self.adapters,
            "engine": engine,
            "profile": {n: v for n, v in asdict(self.profile).items() if v != unset[n]},
            "defaults": self.defaults,
        }
