"""Prints each answer in a results file: python show_answers.py answers.jsonl"""

import json
import sys
from pathlib import Path

with Path(sys.argv[1]).open(encoding="utf-8") as results:
    for row in map(json.loads, results):
        body = row["response"]["body"] if row["response"] else row
        if body.get("error"):
            print(f"{row['custom_id']}: failed: {body['error']['message']}")
        for choice in body.get("choices", []):
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            print(f"{row['custom_id']}: {text!r}")
