"""Each kind of file that people have gives the requests of its clean twin."""

import json
import re

import pytest

from batchmill.protocol.requests.request import parse_request
from tests.support.files import taken
from tests.support.queue import ROOT

CASES = ROOT / "tests/support/input_cases"
FLAGS = json.loads((CASES / "flags.json").read_text())
FILES = sorted(f for f in CASES.iterdir() if f.with_suffix(".clean.jsonl").exists())


def requests_in(file, prompt=None):
    for _, parsed in taken(file, prompt):
        assert parsed.refusal is None
        request = parse_request(json.loads(parsed.body) | {"model": None, "return_response": None})
        yield parsed.custom_id, request, None if prompt else json.loads(parsed.metadata)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_a_file_gives_its_clean_requests(file, caplog):
    prompt = FLAGS.get(file.name, [None])[-1]
    assert list(requests_in(file, prompt)) == list(requests_in(file.with_suffix(".clean.jsonl")))
    assert "does not start with a request" not in caplog.text


def test_other_providers_lines_run_from_a_program(served):
    names = ["anthropic.jsonl", "azure.jsonl", "bedrock.jsonl", "gemini.jsonl"]
    for name in names:
        line = json.loads((CASES / name).read_text())
        (result,) = served.submit([line], model="m").results()
        assert (result.custom_id, result.error) == ("a", None)


def test_a_workbook_and_a_conversation_run_from_the_command_line(served, cli, url):
    def metadata(name, *flags):
        done = cli("submit", CASES / name, *flags, "--model", "m", "--redis", url, "--wait")
        assert done.exit_code == 0
        batch = served.batch(re.findall(r"batch_\w+", done.stdout)[0])
        return {result.custom_id: result.metadata for result in batch.results()}

    assert metadata("sharegpt.json") == {"a": {"reference": "At noon."}}
    found = metadata("workbook.xlsx", "--prompt", "{{ text }}", "--id-column", "code")
    assert found["007"] == {"code": "007", "text": "Good soup."}
