"""`image()` sends an image's content, and only where a template asks for it."""

import base64
import io
import json
import os
import pickle
import random
from pathlib import Path
from urllib.parse import quote

import datasets
import fsspec
import pandas
import polars
import pyarrow
import pytest
from PIL import Image

from batchmill import InvalidInput
from batchmill.inputs import Interface, UsedColumns, frame_of
from batchmill.inputs import parquet as pages
from tests.support.files import parquet, prompts, reader, save, taken
from tests.support.models import RED, encoded, picture, shown

PNG = encoded(RED)
PART = picture(PNG)
ONE = "{{ image(x) }}"
NOISE = Image.frombytes("L", (300, 300), random.Random(0).randbytes(300 * 300))


def sent(cell, template=ONE, **options):
    """The message's content, or the row's refusal."""
    ((row, parsed),) = taken([{"x": cell}], template, **options)
    return parsed.refusal or json.loads(row.body)["messages"][-1]["content"]


def opened(part):
    return Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))


def test_an_image_stands_where_the_template_has_it():
    save("a.png", PNG)
    template = "A {{ image(x[0], detail='low') }}{% for p in x %}, {{ image(p) if p }}{% endfor %}?"
    parts = shown("A ", picture(PNG, detail="low"), ", ", PART, ", ?")
    assert sent(["a.png", ""], template) == parts[0]["content"]
    assert sent("", "Plain{{ image(x) if x }}{{ row.y | default('') }}") == "Plain"


def test_the_request_is_the_same_wherever_the_image_was(tmp_path):
    save("a.png", PNG)
    save("misnamed.txt", PNG)
    cells = ["a.png", " a.png ", tmp_path / "misnamed.txt", PNG, base64.encodebytes(PNG).decode()]
    cells += [{"bytes": PNG, "path": "gone.png"}, {"bytes": None, "path": "a.png"}]
    cells += [f"data:image/jpeg;base64,{base64.b64encode(PNG).decode()}"]
    bodies = {row.body for row, _ in taken([{"x": cell} for cell in cells], ONE)}
    assert [json.loads(body) for body in bodies] == [{"messages": shown(PART)}]


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_an_images_bytes_arrive_whole_however_they_were_spelled(kind):
    content = encoded(NOISE.resize((16, 16)), kind)
    usual = base64.b64encode(content).decode()
    cells = [bytearray(content), memoryview(content), f"\n {usual}", f"data:;base64,{quote(usual)}"]
    cells += [base64.urlsafe_b64encode(content).decode().rstrip("=")]
    for cell in cells:
        assert sent(cell)[0]["image_url"]["url"] == f"data:image/{kind.lower()};base64,{usual}"


def test_a_changed_file_gives_another_request():
    first = sent(save("a.png", PNG))
    assert sent(save("a.png", encoded(NOISE))) == [picture(encoded(NOISE))] != first


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "GIF"])
def test_a_format_is_told_by_its_content(kind):
    (part,) = sent(save("a.png", encoded(RED, kind)))
    assert part["image_url"]["url"].startswith(f"data:image/{kind.lower()};base64,")


def test_a_relative_path_starts_at_the_current_folder():
    Path("set").mkdir()
    save("set/a.png", PNG)
    save("set/in.csv", "name\na.png\n")
    assert prompts("set/in.csv", "{{ image('set/' ~ name) }}") == [[PART]]
    assert prompts("set/in.csv", "{{ image(name) }}") == [
        (2, f"cannot read {Path.cwd()}/a.png: No such file or directory")
    ]


TABLES = {
    "Parquet": lambda: save(
        "in.parquet", parquet(pyarrow.table({"image": [{"bytes": PNG, "path": None}]}))
    ),
    "Polars": lambda: polars.DataFrame({"image": [PNG]}),
    "pandas": lambda: pandas.DataFrame({"image": [RED]}),
    "map": lambda: UsedColumns(frame_of(pandas.DataFrame({"n": [object()], "image": [RED]}))),
    "Dataset": lambda: datasets.Dataset.from_dict({"image": [RED]}),
    "Dataset of paths": lambda: datasets.Dataset.from_dict(
        {"image": [save("a.png", PNG)]}
    ).cast_column("image", datasets.Image()),
    "records": lambda: [{"image": RED}],
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_data_sets_image_is_sent_and_is_never_printed(table):
    ((part,),) = prompts(table(), "{{ image(image) }}")
    assert opened(part).tobytes() == RED.tobytes()
    assert "write {{ image(" in prompts(table(), "{{ image }}")[0][1]


def test_map_answers_beside_the_images_that_it_was_given(served):
    table = served.map(pandas.DataFrame({"x": [RED, None]}), prompt="{{ image(x) }}")
    assert table["x"][0] is RED
    assert "empty in 'x'" in table["error"][1]
    assert "image" in table["error"][0]  # this model reads only text


def test_a_pillow_image_keeps_its_orientation_and_a_photograph_stays_a_jpeg():
    (exif := Image.Exif())[274] = 6
    photo = Image.open(io.BytesIO(encoded(RED, "JPEG", exif=exif)))
    found = opened(*sent(photo))
    assert (found.format, found.getexif()[274]) == ("JPEG", 6)
    assert opened(*sent(RED.convert("CMYK"))).tobytes() == RED.tobytes()


def test_a_pillow_image_that_cannot_be_sent_as_it_looks_costs_one_row():
    whole = encoded(NOISE)
    with Image.open(save("a.png", whole)) as closed:
        pass
    causes = {
        "truncated": Image.open(io.BytesIO(whole[:999])),
        "broken PNG": Image.open(io.BytesIO(b"\0\0\0\0".join(whole.rsplit(b"IDAT", 1)))),
        "was closed": closed,
        "scale it to 8 bits": Image.new("I;16B", (4, 4), 30_000),
    }
    *bad, good = prompts(pandas.DataFrame({"x": [*causes.values(), RED]}), ONE)
    assert all(cause in message for cause, (_, message) in zip(causes, bad, strict=True))
    assert good == [PART]


def test_a_tables_large_images_become_text_one_at_a_time(monkeypatch):
    sizes, forms_of = [], pages.forms_of
    monkeypatch.setattr(
        pages, "forms_of", lambda cells: sizes.append(len(cells)) or forms_of(cells)
    )
    monkeypatch.setattr(pages, "PAGE_BYTES", len(PNG) - 1)
    table = pyarrow.table({"x": [{"bytes": PNG, "path": None}] * 3})
    assert prompts(table, ONE) == [[PART]] * 3
    assert sizes == [1, 1, 1]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("gone.png", "No such file"),
        ("notes.png", "notes.png is not a PNG, JPEG, WebP or GIF image"),
        (".", "it is not a file"),
        ("pipe", "it is not a file"),
        ("-", "No such file"),
        ("a\0b", "null"),
        ({"bytes": b"notes.png", "path": "a.png"}, "the cell is not a PNG"),
        (encoded(RED, "TIFF"), "the cell is not a PNG"),
        (NOISE.tobytes(), "the cell is not a PNG"),
        (["a.png"], "takes one path, bytes or image, not ['a.png']"),
        ({"bytes": None, "path": None}, "not an empty cell"),
    ],
    ids=range(11),
)
def test_what_is_no_image_is_not_sent(cell, cause):
    save("a.png", PNG)
    save("notes.png", "private words")
    os.mkfifo("pipe")
    refusal = sent(cell)
    assert cause in str(refusal) and "private" not in str(refusal)
    assert refusal.code == "invalid_image"


def test_images_that_are_too_large_together_cost_their_row():
    save("a.png", PNG + bytes(13 << 20))
    assert len(sent("a.png")) == 1
    assert sent("a.png", ONE * 2).status == 413


@pytest.mark.parametrize("text", ["{{ image('a.png') }}", "a.png", json.dumps([PART])])
def test_a_cell_that_is_printed_stays_text(text):
    save("a.png", PNG)
    assert sent(text, "{{ x }}{{ image('a.png') }}") == shown(text, PART)[0]["content"]


def test_a_url_is_fetched_only_from_where_the_template_names():
    fsspec.filesystem("memory").pipe({"memory://ours/a.png": PNG, "memory://ours2/a.png": PNG})
    naming = "{% set allowed = 'memory://ours/' %}{{ image(x) }}"
    assert sent("a.png", "{{ image('memory://ours/' ~ x) }}") == [PART]
    assert sent("memory://ours/a.png", naming) == [PART]
    for cell, template in [
        ("memory://ours/a.png", ONE),
        ("ours/a.png", "{{ image('memory://' ~ x) }}"),
        ("memory://ours2/a.png", naming),
        ("memory://ours/../ours2/a.png", naming),
        ("memory://ours/a.png::memory://ours2/a.png", naming),
    ]:
        assert sent(cell, template).code == "invalid_image_url"


def test_a_cell_cannot_leave_the_folder_that_the_template_names():
    Path("set/notes").mkdir(parents=True)
    save("set/a.png", PNG)
    save("private.png", PNG)
    assert sent("notes/../a.png", "{{ image('set/' ~ x) }}") == [PART]
    assert sent("../a.png", "{% set all = 'set/' %}{{ image('set/notes/' ~ x) }}") == [PART]
    for cell, template in [
        ("../private.png", "{{ image('set/' ~ x) }}"),
        ("/notes/../../private.png", "{{ image('set/' ~ x) }}"),
        ("../private", "{{ image('set/%s.png' % x) }}"),
    ]:
        assert "it is outside set/" in str(sent(cell, template))


def test_a_service_takes_bytes_and_opens_nothing():
    save("a.png", PNG)
    fsspec.filesystem("memory").pipe("memory://ours/a.png", PNG)
    assert sent(PNG, interface=Interface.HTTP) == [PART]
    for cell, template in [
        ("a.png", ONE),
        ("gone.png", ONE),
        ({"path": "a.png"}, ONE),
        ("a.png", "{{ image('memory://ours/' ~ x) }}"),
    ]:
        assert "a service opens no path" in str(sent(cell, template, interface=Interface.HTTP))


def test_another_process_can_fill_the_template():
    save("a.png", PNG)
    *_, row = reader(ONE, defer=True).items(save("in.csv", "x\na.png\na.png\n"))
    assert json.loads(pickle.loads(pickle.dumps(row)).filled().value)["messages"] == shown(PART)


def test_a_column_or_a_macro_can_still_be_called_image():
    assert prompts([{"image": "nginx"}], "{{ image }}") == ["nginx"]
    assert sent("a", "{% macro image(p) %}<{{ p }}>{% endmacro %}{{ image(x) }}") == "<a>"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "{{ 'See ' ~ image(x) }}"}, "must stand by itself"),
        ({"prompt": "{{ image(x) | upper }}"}, "must stand by itself"),
        ({"prompt": "{% set a %}{{ image(x) }}{% endset %}{{ a }}"}, "must stand by itself"),
        ({"prompt": "{% if image(x) %}a{% endif %}"}, "must stand by itself"),
        ({"prompt": "{{ image(x, y) }}"}, "takes one image"),
        ({"prompt": "{{ x }}", "system": ONE}, "can only be in `prompt`"),
        ({"embed": ONE}, "can only be in `prompt`"),
        ({"prompt": ONE + "{{ y }}", "shorten": "y"}, "cannot go with `shorten`"),
    ],
)
def test_a_template_that_would_lose_its_image_is_refused_at_once(options, cause):
    with pytest.raises(InvalidInput, match=cause):
        reader(**options)
