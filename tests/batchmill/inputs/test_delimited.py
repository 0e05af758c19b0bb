"""CSV and TSV as people save them."""

import pytest

from batchmill import InvalidInput
from tests.support.files import columns, prompts, save, taken

CLEAN = 'id,text,price\n007,"café, ""two""\nlines\u2028",1.10\n008,plain,\n'

CELLS = [
    {"id": "007", "text": 'café, "two"\nlines\u2028', "price": "1.10"},
    {"id": "008", "text": "plain", "price": ""},
]


def delimited_by(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"café{delimiter}", "café,")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip("\n"),
        "\n \n" + CLEAN.replace("1.10\n", "1.10\n\n,,\n") + "\n\n",
        delimited_by(";"),
        delimited_by("\t"),
        delimited_by("|"),
        delimited_by(", "),
        "sep=;\n" + delimited_by(";"),
        "Reviews, all of them\n\n" + CLEAN,
        "Text,,\nExported,2026-01-01,\n,,\n" + CLEAN,
        CLEAN.replace("price\n", "price,,\n").replace("1.10\n", "1.10,,\n"),
        CLEAN.replace("id,text,", " id,text ,"),
        CLEAN.replace("008", "\ufeffid,text,price\n008"),
        CLEAN.replace("008", '\ufeff"id","text","price"\n008'),
        CLEAN.replace("008", "ID,Text,Price\n008"),
    ],
    ids=range(18),
)
def test_a_table_as_people_save_it_gives_the_clean_result(text):
    assert columns(save("in.csv", text)) == CELLS
    assert prompts("in.csv") == [CELLS[0]["text"], "plain"]
    assert [row.custom_id for row, _ in taken("in.csv", id_column="id")] == ["007", "008"]


def test_a_ragged_row_costs_only_itself_and_is_named_by_its_line():
    save("in.csv", 'id,text\n1,"a\nb"\n2,one, two\n3\n4,"said" she\n5,say "hi",,\n')
    first, long, short, quoted, last = prompts("in.csv")
    assert (first, last) == ("a\nb", 'say "hi"')
    assert [line for line, _ in (long, short, quoted)] == [4, 5, 6]
    assert "3 cells and the header has 2" in long[1]
    assert "1 cell and the header has 2" in short[1]
    assert "double quote" in quoted[1]
    assert [row.custom_id for row, _ in taken("in.csv", id_column="id")] == list("12345")


@pytest.mark.parametrize("rest", ["2,b\n", '2,"b"\n3,c\n'])
def test_a_quote_that_is_never_closed_swallows_no_rows(rest):
    with pytest.raises(InvalidInput, match=r"in\.csv: line 2: a cell starts with a double quote"):
        prompts(save("in.csv", 'id,text\n1,"open\n' + rest))


def test_quotes_in_a_tsv_that_has_no_quoting_are_text():
    texts = ['"Hi" she said', '"open', "plain", 'closed"', '"last']
    save("in.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert prompts("in.tsv") == texts


def test_commas_in_a_table_of_one_column_are_text():
    assert prompts(save("in.csv", 'text\na, b\n"c, d"\ntext\n')) == ["a, b", "c, d", "text"]


def test_a_very_long_cell_is_whole():
    cell = "word\n" * 1000 + "x" * 300_000
    assert prompts(save("in.csv", f'id,text\n1,"{cell}"\n2,b\n')) == [cell, "b"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_as_the_cause_and_can_be_given(encoding):
    save("in.csv", "id,text\n1,café\n".encode(encoding))
    with pytest.raises(InvalidInput, match=r"not valid UTF-8.*encoding='cp1252'"):
        prompts("in.csv")
    assert prompts("in.csv", encoding=encoding) == ["café"]


def test_a_table_with_no_prompt_is_told_to_have_one():
    with pytest.raises(InvalidInput, match=r"needs a prompt.*the columns are 'id', 'text', 'pri"):
        prompts(save("in.csv", CLEAN), None)


@pytest.mark.parametrize(
    ("rows", "quoted", "unquoted"),
    [
        ('1\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"], ['"def f():', 'return 1"']),
        ('1\t"Best\n\n2\tsize 5"\n', ["Best\n\n2\tsize 5"], ['"Best', 'size 5"']),
        ('1\t"Hello"\n', ["Hello"], ['"Hello"']),
    ],
)
def test_the_quotes_of_a_tsv_are_read_one_way_throughout(rows, quoted, unquoted):
    text = "id\ttext\n" + rows
    with pytest.raises(InvalidInput, match=r"line 2: the double quotes.*quoted=True.*quoted=False"):
        prompts(save("in.tsv", text))
    assert prompts("in.tsv", quoted=True) == quoted
    assert prompts("in.tsv", quoted=False) == unquoted
    escaped, stray = '3\t"a ""b"""\n', '4\t"Hi" she said\n'
    assert prompts(save("in.tsv", text + escaped)) == [*quoted, 'a "b"']
    assert prompts(save("in.tsv", text + stray)) == [*unquoted, '"Hi" she said']
    with pytest.raises(InvalidInput, match=r"has quoted cells, and line \d a stray quote"):
        prompts(save("in.tsv", text + escaped + stray))


@pytest.mark.parametrize("delimiter", ",\t|")
def test_a_row_of_too_many_cells_costs_only_itself(delimiter):
    many = f"a{delimiter}" * 200_000
    save("in.csv", f'id{delimiter}text\n1{delimiter}"{many}"\n2{delimiter}{many}\n3{delimiter}c\n')
    assert prompts("in.csv") == [many, (3, "the row has over 100,000 cells"), "c"]


def test_a_row_of_many_long_lines_is_not_read_to_its_end():
    cell = '"' + "x" * (9 << 20) + '\n",'
    with pytest.raises(InvalidInput, match=r"line 2: the row is over 33,554,432 characters, or"):
        prompts(save("in.csv", "id,text\n" + cell * 5))
