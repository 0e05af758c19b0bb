"""Every example in the docs, as a reader would type it, with real vLLM's answers."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import batchmill
from tests.service.conftest import EMBEDDER
from tests.support.docs import PAGES, blocks_of, examples_of, run_examples
from tests.support.models import shared
from tests.support.processes import free_port
from tests.support.queue import BATCHMILL, MODEL, ROOT

pytestmark = pytest.mark.engine

FORWARDING = f"{sys.executable} -m tests.service.forwarding"
COMMAND = f"""#!/bin/sh
case $1 in
    run|doctor) exec {FORWARDING} "$@" ;;
    serve) BATCHMILL_REDIS_URL= XDG_STATE_HOME=$PWD/state exec {FORWARDING} "$@" ;;
    *) exec {BATCHMILL} "$@" ;;
esac
"""
WITH_EXAMPLES = [page for page in PAGES if examples_of(page) and page.stem != "CONTRIBUTING"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_a_pages_examples_run_and_print_what_it_shows(page, request, tmp_path):
    service = request.getfixturevalue("pooling_service" if page.stem == "embeddings" else "service")
    for folder in ("examples", "config"):
        shutil.copytree(ROOT / folder, folder)
    if "Qwen3-4B" in page.read_text():  # only its metadata is needed
        shutil.copytree(shared("models", "qwen3-4b"), "Qwen/Qwen3-4B")
    Path("batchmill").write_text(COMMAND)
    Path("batchmill").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    queues = dict.fromkeys(["BATCHMILL_REDIS_URL", "SHARED_QUEUE"], service.queue)
    replacements = {
        "Qwen/Qwen3-8B": MODEL,
        "--port 8000": f"--port {free_port()}",
        "http://127.0.0.1:8000/v1": service.url,
        "OPENAI_API_KEY=none": "OPENAI_API_KEY=ada-secret",
        "https://mill.example.com": service.url,
        "YOUR-KEY": "ada-secret",
    }
    environment = os.environ | queues | {"PATH": path, "no_proxy": "127.0.0.1"}
    outputs = run_examples(examples_of(page), environment, FORWARDING, replacements.items())
    assert "RowError" not in "".join(outputs)


@pytest.mark.parametrize("embeds", [False, True])
def test_the_example_rows_get_answers(request, embeds):
    rows = [
        line
        for page in PAGES
        for block in blocks_of(page)
        if block.language == "json" and "…" not in block.code and "..." not in block.code
        for line in block.code.splitlines()
        if (page.stem == "embeddings") == embeds
    ]
    assert rows
    queue = request.getfixturevalue("pooling_service" if embeds else "service").queue
    overrides = {"model": EMBEDDER} if embeds else {"model": MODEL, "max_tokens": 2}
    with batchmill.Client(queue) as client:
        batches = [client.submit([row], overrides=overrides) for row in rows]
        errors = [result.error for batch in batches for result in batch.results()]
    assert errors == [None] * len(rows)
