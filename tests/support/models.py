"""Model folders, an engine that says a script, and ways to ask a responder."""

import base64
import contextlib
import functools
import io
import json
import os
import shutil
import tempfile
from pathlib import Path

import jsonschema
import pytest
import yaml
from openai.types import Completion
from openai.types.chat import ChatCompletion
from PIL import Image
from tokenizers import Tokenizer

from batchmill.config.model import ModelConfig, ProfileConfig
from batchmill.protocol.stored import Row
from batchmill_workers.engines.engine import EngineInfo, EngineLoad, Output
from batchmill_workers.model.model import Model
from batchmill_workers.offline.parse import finish_line
from batchmill_workers.respond.responder import Responder
from batchmill_workers.text.spelling import Spellings
from census.turns import Writer
from tests.support import simulated
from tests.support.formats import TEMPLATES

OWN = Path(__file__).parent / "model_folders"
SHARED = Path(__file__).parents[3] / "shared"
SMALL = {"kv_cache_memory_bytes": 1 << 26}
HELLO = [{"role": "user", "content": "Hello"}]
HARBOUR = {"type": "object", "properties": {"harbour": {"type": "string"}}, "required": ["harbour"]}
TIDES = {"type": "function", "function": {"name": "tides", "parameters": HARBOUR}}
BINS = {"type": "function", "function": {"name": "bins"}}
CALL = '<tool_call>\n{"name": "tides", "arguments": {"harbour": "North"}}\n</tool_call>'
NORTH = ("tides", {"harbour": "North"})

# Their tool formats need vLLM's parsers.
NEED_VLLM = (
    *("deepseek-r1", "deepseek-v3.1", "gemma-4-e2b", "glm-4.5", "kimi-k2", "lfm2-2.6b"),
    *("phi-4-mini", "qwen3-coder", "tagged"),
)


def shared(*parts):
    """A path among other people's files, which are not part of the project."""
    if not SHARED.exists():
        reason = "the model metadata and specs beside the checkout are absent"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return SHARED.joinpath(*parts)


@functools.cache
def _openapi():
    def widen(node):
        """JSON Schema does not know OpenAPI's `nullable`."""
        if isinstance(node, list):
            return [widen(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: widen(value) for key, value in node.items()}
        return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node

    document = yaml.load(shared("specs", "openai-openapi.yaml").read_text(), yaml.CSafeLoader)
    return {"components": widen(document["components"])}


def as_openai(body):
    """A result's body as the SDK's object, once it has passed OpenAI's schema."""
    name, kind = {
        "chat.completion": ("CreateChatCompletionResponse", ChatCompletion),
        "text_completion": ("CreateCompletionResponse", Completion),
    }[body["object"]]
    schema = {"$ref": f"#/components/schemas/{name}"} | _openapi()
    jsonschema.Draft202012Validator(schema).validate(body)
    return kind.model_validate(body)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def picture(image, **fields):
    """A content part for a Pillow image, or for a file's bytes."""
    data = base64.b64encode(image if isinstance(image, bytes) else encoded(image)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"} | fields}


def shown(*parts, role="user"):
    """A conversation of one message, from its parts and texts."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": role, "content": content}]


def family(name, *values, id=None):
    marks = [pytest.mark.slow] if name in NEED_VLLM else []
    return pytest.param(name, *values, marks=marks, id=id or name)


@functools.cache
def model_named(name):
    if name in TEMPLATES:
        with tempfile.TemporaryDirectory() as scratch:
            Writer(TEMPLATES[name]).write_folder(folder := Path(scratch, "model"), [])
            return Model(folder)
    return Model(OWN / name if (OWN / name).exists() else shared("models", name))


def altered(name, out, **files):
    """A copy of one of our folders. Each keyword names a JSON file, and gives keys to set in it."""
    folder = shutil.copytree(OWN / name, out / name)
    for stem, changes in files.items():
        file = folder / f"{stem}.json"
        old = json.loads(file.read_text()) if file.exists() else {}
        file.write_text(json.dumps(old | changes))
    return folder


def parsed(model, raw, ended_by="eos", **request):
    line = {"model": "m", "raw": raw, "ended_by": ended_by, "request": request}
    found = model_named(model) if isinstance(model, str) else model
    return flat(finish_line(json.dumps(line).encode(), lambda _: found))


def flat(choice):
    """A choice with its message's fields beside its own, and each call as (name, arguments)."""
    if "text" in choice:
        return choice
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return choice | choice["message"] | {"calls": calls}


def row_of(body):
    return Row(0, 1, "row", json.dumps(body).encode())


async def ask(responder, **fields):
    """The first choice, flat, with the fields of the body."""
    body = {} if fields.keys() & {"prompt", "prompt_token_ids"} else {"messages": HELLO}
    completion = await responder.respond(row_of(body | {"return_token_ids": True} | fields))
    body = json.loads(completion.body)
    return body | flat(body["choices"][0]) | {"raw": completion.raw[0], "body": body}


class Parrot:
    """An engine that says `script`: a text, or pieces that are encoded one by one."""

    def __init__(self, folder):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        size = self.tokenizer.get_vocab_size()
        self.info = EngineInfo(8, 4096, size, "parrot", {"top_k": 7, "temperature": 0.25})
        self.script = "Hi"
        self.stride = 1
        self.samplings = []
        self.sent = 0

    async def start(self, folder, **config):
        async def factory(_):
            return self

        self.responder = await Responder.start("m", ModelConfig(str(folder), **config), factory)
        return self

    async def ask(self, script="Hi", **fields):
        self.script = script
        return await ask(self.responder, **fields)

    async def prompt(self, messages, **fields):
        """The prompt's text, and the added tokens in it."""
        ids = (await self.ask(messages=messages, **fields))["prompt_token_ids"]
        added = self.tokenizer.get_added_tokens_decoder()
        tokens = [added[i].content for i in ids if i in added]
        return self.tokenizer.decode(ids, skip_special_tokens=False), tokens

    async def generate(self, prompt, sampling):
        self.samplings.append(sampling)
        pieces = [self.script] if isinstance(self.script, str) else self.script
        ids = [i for piece in pieces for i in self.tokenizer.encode(piece).ids]
        stops = [at for at, i in enumerate(ids) if i in sampling.stop_token_ids]
        ids = ids[: stops[0] + 1] if stops else ids
        ended_by = "length" if len(ids) > sampling.max_tokens else "stop"
        ids = ids[: sampling.max_tokens]
        stride = self.stride if sampling.stream else len(ids) + 1
        for at in range(0, len(ids) or 1, stride):
            self.sent = min(at + stride, len(ids))
            some = ids[at : at + stride]
            yield Output(
                some,
                ended_by if self.sent == len(ids) else None,
                logprobs=[] if sampling.logprobs is None else self.scores(some),
                prompt_logprobs=[] if sampling.prompt_logprobs is None else self.scores(prompt[1:]),
            )

    def scores(self, ids):
        """Each token comes second, after "~"."""
        return [[(i, -2.0, 2), (self.tokenizer.token_to_id("~"), -1.0, 1)] for i in ids]

    def check(self):
        pass

    async def close(self):
        pass


class Actor(Parrot):
    """An engine that says what `lines` makes of the prompt, in each replica that a rig adds."""

    steps = 0
    max_concurrency = 16
    load = EngineLoad()

    def __init__(self, folder, monkeypatch):
        super().__init__(folder)

        async def responder(name, _):
            return await Responder.start(name, ModelConfig(str(folder)), factory)

        async def factory(_):
            return self

        monkeypatch.setattr(simulated, "responder", responder)

    async def generate(self, prompt, sampling):
        self.script = self.lines(self.tokenizer.decode(prompt, skip_special_tokens=False))
        self.script += "<|done|>"
        async for output in super().generate(prompt, sampling):
            yield output


class Scripted:
    """A scripted model in real vLLM."""

    def __init__(self, folder, responder):
        self.folder, self.responder = folder, responder
        self.biases = json.loads((folder / "scripts.json").read_text())
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    async def say(self, script, **fields):
        fields = {"logit_bias": self.biases[script], "temperature": 0} | fields
        return await ask(self.responder, **fields)


@contextlib.asynccontextmanager
async def running(folder, engine=None, **config):
    responder = await Responder.start(
        "m", ModelConfig(str(folder), SMALL | (engine or {}), **config)
    )
    try:
        yield Scripted(folder, responder)
    finally:
        await responder.close()


def thinker_with(*changes):
    template = (OWN / "thinker/chat_template.jinja").read_text()
    for old, new in changes:
        assert old in template
        template = template.replace(old, new)
    return Model(OWN / "thinker", ProfileConfig(chat_template=template))


SPECIAL = Spellings(["<|a|>", "<|ab|>", "[X]", "<s>", "</s>"])

DIRT = [*map(chr, [*range(32), *range(127, 160)]), "\x1b[", "\x1b]", "1;31m", "\x1b\\", "\ud800"]

HALVES = ["<|", "a|>", "a", "b|>", "[", "X]", "<", "s>", "/", *SPECIAL.all]


RED = Image.new("RGB", (8, 4), "red")

AT = "messages[0].content[0]"
