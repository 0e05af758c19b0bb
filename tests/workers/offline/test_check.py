"""`check`, with the real template, tokenizer and limits, and no weights."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from batchmill_workers.offline.check import blocks_of, reusable_tokens
from batchmill_workers.profile.source import locate
from tests.support.files import save
from tests.support.queue import MODEL, row, write_rows


@pytest.fixture
def check(cli):
    shutil.copytree(locate(MODEL), "m", ignore=shutil.ignore_patterns("*.safetensors"))
    return lambda *arguments: cli("check", *arguments, "--model", "./m")


@pytest.mark.slow
def test_check_lists_every_bad_row_and_shows_the_first_prompt(check):
    save("in.csv", "id,text\n1,Hi\x1b[2J\n" + "2,a,b\n" * 12 + "3," + "long " * 200 + "\n1,again\n")
    arguments = ["--prompt", "Say: {{ text }}", "--system", "Be brief.", "--id-column", "id"]
    done = check("in.csv", *arguments, "--engine-args", '{"max_model_len": 100}')
    lines = done.stdout.split("\n")
    assert done.exit_code == 3
    assert lines[1:6] == [
        "  | <|im_start|>system",
        "  | Be brief.<|im_end|>",
        "  | <|im_start|>user",
        "  | Say: Hi\\x1b[2J<|im_end|>",
        "  | <|im_start|>assistant",
    ]
    problems = [line for line in lines if line.startswith("line ")]
    assert [line.split(":")[0] for line in problems] == [f"line {n}" for n in range(3, 17)]
    assert "the prompt is too long" in problems[-2]
    assert "already the id of line 2" in problems[-1]
    assert "rows     1 of 15 can run" in lines
    assert "--set max_tokens=N" in done.stdout


@pytest.mark.slow
def test_check_counts_tokens_and_the_whole_blocks_that_prompts_share(check, tmp_path):
    a, b = list(range(100, 140)), list(range(200, 232))
    prompts = [[*a, 1], b, [*a[:31], 2, 3], [*a, 4], b, [5]]  # 32 + 16 of a, and 16 of b
    rows = [{"prompt": ids, "max_tokens": 10} for ids in prompts]
    write_rows(tmp_path / "1.jsonl", [row("Hi", n=2, max_tokens=7), *rows])
    write_rows(tmp_path / "2.jsonl", ["{oops", row("beyond the limit")])
    done = check("?.jsonl", "--json", "--limit", 8)
    found = json.loads(done.stdout)
    chat = Tokenizer.from_file("m/tokenizer.json").encode(found["first_prompt"]).ids
    total = len(chat) + sum(map(len, prompts))
    assert found | {"first_prompt": "", "problems": []} == {
        "rows": 8, "bad_rows": 1, "prompt_tokens": total, "longest_prompt": 41, "context": 8192,
        "reusable_tokens": 64, "reusable_share": round(64 / total, 4), "most_output_tokens": 74,
        "limited_by_context": 0, "shortened_rows": 0, "warnings": [],
        "first_prompt": "", "problems": [], "known_rows": None, "cache_note": None,
    }  # fmt: skip
    ((file, line, _, code, _),) = (problem.values() for problem in found["problems"])
    assert (file, line, code, done.exit_code) == ("2.jsonl", 1, "invalid_json_line", 3)
    assert check("1.jsonl").exit_code == 0


def test_prompts_share_nothing_from_where_their_images_differ():
    def shared(*digests):
        return reusable_tokens(sorted(blocks_of([7] * 70, [(20, each)]) for each in digests))

    assert (shared("cat", "cat"), shared("cat", "dog")) == (64, 16)


@pytest.mark.slow
def test_check_refuses_a_schema_that_is_valid_and_does_not_compile(check, tmp_path):
    schema = {"type": "object", "properties": {"at": {"$ref": "#/definitions/time"}}}
    rows = [
        row("When?", response_format={"type": "json_schema", "json_schema": {"schema": each}})
        for each in (schema, schema | {"definitions": {"time": {"type": "string"}}})
    ]
    write_rows(tmp_path / "in.jsonl", rows)
    done = check("in.jsonl", "--json")
    (problem,) = json.loads(done.stdout)["problems"]
    assert (problem["line"], problem["code"], done.exit_code) == (1, "invalid_request", 3)
    assert problem["message"].startswith("the grammar for `response_format` does not compile: ")
    assert "definitions" in problem["message"]
