"""What the shortest call gives, on SmolLM2 through real vLLM."""

import io
import json
from datetime import date, time
from decimal import Decimal
from typing import Literal

import httpx
import pyarrow
import pyarrow.parquet
import pydantic
import pytest

import batchmill
from tests.support.http import ADA, ended, sdk
from tests.support.queue import MODEL, row

pytestmark = pytest.mark.engine

REVIEWS = pyarrow.table({"review": ["Fine flour.", "It came damp.", "Not bad.", "So so."]})


def test_labels_are_the_same_on_every_run_and_the_model_has_seen_them(client, tokenizer):
    options = {"prompt": "Classify: {{ review }}", "choices": ["positive", "negative"]}
    greedy = client.map(REVIEWS, **options, overrides={"temperature": 0})
    assert min(greedy["answer_confidence"].to_pylist()) < 0.7, "samples would differ"
    again = client.map(pyarrow.concat_tables([REVIEWS] * 3), **options, dedupe=False)
    assert again["answer"].to_pylist() == greedy["answer"].to_pylist() * 3
    batch = client.submit(REVIEWS[:1], overrides={"return_token_ids": True}, **options)
    prompt = tokenizer.decode(next(batch.results()).body["prompt_token_ids"])
    assert prompt.index("- positive\n- negative") < prompt.index("Classify")


class Booking(pydantic.BaseModel):
    day: date
    opens: time
    price: Decimal
    share: Literal[0.1, 0.7]
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}-\d{3}$")
    note: str = pydantic.Field(max_length=12)


def test_the_engine_takes_the_rules_of_a_class_and_its_answers_parse(client):
    ask = row("Book a table for 3 May 2024 at 09:30. It costs 12.50, and the code is AB-123.")
    (result,) = client.submit(
        [ask | {"temperature": 0, "max_tokens": 200}], schema=Booking
    ).results()
    assert isinstance(result.parsed, Booking), (result.content, result.mismatch)


def test_an_uploaded_document_is_shortened_and_its_columns_keep_their_types(service):
    table = pyarrow.table(
        {"text": ["The mill. " * 2000, "A weir."], "on": [date(2024, 1, 1), None]}
    )
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    api = sdk(service.url)
    upload = api.files.create(file=("in.parquet", file.getvalue()), purpose="batch")
    options = {"prompt": "Summarise: {{ text }}", "shorten": "text", "model": MODEL}
    options["overrides"] = {"max_tokens": 4}
    created = api.batches.create(
        input_file_id=upload.id,
        endpoint="/v1/chat/completions",
        completion_window="24h",
        extra_body=options,
    )
    ended(api, created)
    address = f"{service.url}/batches/{created.id}/content"
    reply = httpx.get(address, params={"format": "parquet"}, headers=ADA)
    found = pyarrow.parquet.read_table(io.BytesIO(reply.content))
    assert found.select(["text", "on"]) == table
    assert ["input_shortened" in flags for flags in found["flags"].to_pylist()] == [True, False]
    assert 1000 < found["prompt_tokens"][0].as_py() <= 1020


@pytest.mark.parametrize("salt", [{}, {"cache_salt": "same"}], ids=["plain", "salted"])
def test_owners_do_not_share_the_prefix_cache_and_ones_own_batches_do(service, salt):
    secret = row(f"{json.dumps(salt)} " + "The code is 4711. " * 40, max_tokens=1) | salt

    def cached(key, is_direct=False):
        with batchmill.Client(service.url, api_key=key) as client:
            if is_direct:
                return [*client.stream(secret)][-1].result.usage.cached_tokens
            return next(client.submit([secret]).results()).usage.cached_tokens

    assert [cached("ada-secret"), cached("eve-secret", is_direct=not salt)] == [0, 0]
    assert min(cached("ada-secret"), cached("ada-secret", is_direct=True)) >= 256
