"""A script for OpenAI's Batch API, with nothing of Batchmill's in it.

batchmill serve --config config/cpu.yaml --port 8000
OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none python examples/openai_sdk.py
"""

import json
import sys
import time

from openai import OpenAI

QUESTIONS = {"france": "What is the capital of France?", "italy": "What is the capital of Italy?"}

client = OpenAI()
model = client.models.list().data[0].id
lines = []
for custom_id, question in QUESTIONS.items():
    messages = [{"role": "user", "content": question}]
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 16}
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions"}
    lines.append(json.dumps(request | {"body": body}))

file = client.files.create(file=("questions.jsonl", "\n".join(lines).encode()), purpose="batch")
batch = client.batches.create(
    input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
)
while batch.status not in ("completed", "failed", "expired", "cancelled"):
    time.sleep(1)
    batch = client.batches.retrieve(batch.id)

if batch.output_file_id:
    # Not `splitlines` on text, which would also split at a U+2028 in an answer.
    for result in map(json.loads, client.files.content(batch.output_file_id).content.splitlines()):
        answer = result["response"]["body"]["choices"][0]["message"]["content"]
        print(f"{result['custom_id']}: {answer!r}")
if batch.errors:
    sys.exit(f"the file is not valid: {batch.errors.data}")
if batch.error_file_id:
    sys.exit(f"some rows failed:\n{client.files.content(batch.error_file_id).text}")
