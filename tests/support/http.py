"""The API without Serve, and an OpenAI client that holds every reply to OpenAI's schema."""

import json
import os
import re
import socket
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import jsonschema
import openai
import uvicorn

from batchmill.config.model import ModelConfig
from batchmill.config.service import HttpConfig, ServiceConfig
from batchmill.protocol.requests.rows import CHAT_URL
from batchmill_router.api.app import create_app
from batchmill_router.api.http.keys import Keys
from tests.support.models import SHARED, _openapi
from tests.support.queue import MODEL, json_lines, row, until

KEYS = "ada:ada-secret,bob:bob-secret,eve:eve-secret"
ADA = {"authorization": "Bearer ada-secret"}
FORM = {"content-type": "multipart/form-data; boundary=edge"}
OPENING = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
ENDED = ("completed", "failed", "cancelled", "expired")
SCHEMAS = {
    "GET files": "ListFilesResponse",
    "POST files|GET files/[^/]+": "OpenAIFile",
    "DELETE files/[^/]+": "DeleteFileResponse",
    "GET batches": "ListBatchesResponse",
    "POST batches.*|GET batches/[^/]+": "Batch",
    "POST chat/completions": "CreateChatCompletionResponse",
    "POST completions": "CreateCompletionResponse",
    "GET models": "ListModelsResponse",
    "GET models/.+": "Model",
}


def check_reply(response):
    if response.headers["content-type"] == "text/event-stream":
        return
    if not SHARED.exists() and os.environ.get("CI") != "true":
        return  # the schema is among other people's files
    route = f"{response.request.method} {response.request.url.path.removeprefix('/v1/')}"
    names = [name for pattern, name in SCHEMAS.items() if re.fullmatch(pattern, route)]
    for name in ["ErrorResponse"] if response.is_error else names:
        schema = {"$ref": f"#/components/schemas/{name}"} | _openapi()
        jsonschema.Draft202012Validator(schema).validate(json.loads(response.read()))


def sdk(base_url, key="ada-secret"):
    http = openai.DefaultHttpxClient(event_hooks={"response": [check_reply]}, trust_env=False)
    return openai.OpenAI(base_url=base_url, api_key=key, max_retries=0, http_client=http)


@contextmanager
def running_api(redis, keys=KEYS, retention=None, owners=None, models=None, is_alone=True, **http):
    """Gives the base URL."""
    models = models or {"m": ModelConfig(MODEL, aliases=["alias"])}
    config = ServiceConfig(
        models, retention=retention, http=HttpConfig(**http), owners=owners or {}
    )
    app = create_app(config, redis, keys if isinstance(keys, Keys) else Keys(keys), is_alone)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


def line(custom_id, text="hello", url=CHAT_URL, **fields):
    body = row(text, **fields) if url == CHAT_URL else {"prompt": text, **fields}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def jsonl(lines):
    texts = (each if isinstance(each, str) else json.dumps(each) for each in lines)
    return "".join(f"{text}\n" for text in texts).encode()


def upload(api, content, name="in.jsonl", **options):
    data = content if isinstance(content, bytes) else jsonl(content)
    return api.files.create(file=(name, data), purpose="batch", **options)


def start_upload(base_url, declared, sent):
    address = urlsplit(base_url)
    plain = socket.create_connection((address.hostname, address.port), timeout=60)
    headers = ADA | FORM | {"host": address.netloc, "content-length": declared}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    plain.sendall(f"POST /v1/files HTTP/1.1\r\n{head}\r\n".encode() + sent)
    return plain


def unread(base_url, path, headers=ADA, body=None):
    """A socket on which a request has been sent."""
    address = urlsplit(base_url)
    plain = socket.create_connection((address.hostname, address.port), timeout=120)
    method, content = ("GET", "") if body is None else ("POST", json.dumps(body))
    headers = headers | {"host": address.netloc, "content-length": len(content)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    plain.sendall(f"{method} /v1/{path} HTTP/1.1\r\n{head}\r\n{content}".encode())
    return plain


def status_from(plain):
    return int(plain.recv(12, socket.MSG_WAITALL).split()[1])


def create(api, content, **options):
    usual = {"endpoint": CHAT_URL, "completion_window": "24h"}
    return api.batches.create(input_file_id=upload(api, content).id, **usual | options)


def batch_when(api, batch, condition):
    return until(lambda: condition(now := api.batches.retrieve(batch.id)) and now, seconds=200)


def ended(api, batch):
    return batch_when(api, batch, lambda now: now.status in ENDED)


def download(api, file_id):
    """The file's lines, once its stated size has proved right."""
    content = api.files.content(file_id).content
    assert api.files.retrieve(file_id).bytes == len(content)
    return json_lines(content.decode())


def answers(lines):
    bodies = {each["custom_id"]: each["response"]["body"] for each in lines}
    return {id: body["choices"][0]["message"]["content"] for id, body in bodies.items()}


def results(api, batch, **query):
    return api.get(f"/batches/{batch.id}/results", cast_to=object, options={"params": query})
