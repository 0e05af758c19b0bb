import json

import pytest

from tests.support.files import request_in, save, taken
from tests.support.queue import GOOD, outcomes, row


@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n", " \n\n\t\n").encode(),
        lambda text: text.replace("\n", "\n\ufeff").encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(served, tmp_path, as_saved):
    rows = [row("café\u2028文", custom_id="a"), row("two", custom_id="b")]
    path = tmp_path / "in.jsonl"
    path.write_bytes(as_saved("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in rows)))
    assert outcomes(served.submit(path)) == [("a", "café\u2028文"), ("b", "two")]


def test_another_encoding_is_named_as_the_cause(served, tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes((GOOD.replace("hi", "café") + "\n" + GOOD).encode("cp1252"))
    assert [text for _, text in outcomes(served.submit(path))] == [
        "line 1: the text is not valid UTF-8; save the file as UTF-8, or name its encoding, as in "
        "encoding='cp1252' or encoding='utf-16'",
        "hi",
    ]
    assert [text for _, text in outcomes(served.submit(path, encoding="cp1252"))] == ["café", "hi"]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("in.jsonl", ['{"id": "a", "text": "x"}\n', '{"id": "b", "text": "y"}\n']),
        ("in.json", ['[{"id": "a", "text": "x"}]', '[{"id": "b", "text": "y"}]']),
        ("in.csv", ["\n", "id,text\na,x\n", "b,y\n"]),
        ("in.csv", ["id,text\na,x\n", 'b,"y" is refused\n']),
    ],
)
def test_the_marks_of_joined_files_reach_no_id(name, parts):
    save(name, "".join(f"\ufeff{part}" for part in parts))
    assert [each.custom_id for each, _ in taken(name, id_column="id")] == ["a", "b"]


def test_a_line_from_a_program_may_have_its_files_mark():
    assert request_in(f"\ufeff{GOOD}") == request_in(GOOD)
