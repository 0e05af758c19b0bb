"""Extracts nested columns from a Polars frame, and saves them: extract_nested.py MODEL OUT.parquet

It uses the service at BATCHMILL_URL, or the one on this machine.
"""

import sys
from typing import Annotated, Literal

import polars
from pydantic import BaseModel, Field

import batchmill


class Item(BaseModel):
    product: Literal["flour", "oats", "bran"]
    sacks: int = Field(ge=1, le=20)


class Order(BaseModel):
    items: Annotated[list[Item], Field(min_length=1, max_length=3)]
    urgent: bool


model, output = sys.argv[1:]
notes = polars.DataFrame({"note": ["Two sacks of flour and one of oats.", "Five of bran, today!"]})

with batchmill.Client() as client:
    orders = client.map(
        notes,
        model=model,
        system='Write the order as JSON: its "items", each a "product" and "sacks", and "urgent".',
        prompt="{{ note }}",
        schema=Order,
        overrides={"temperature": 0, "max_tokens": 200},
    )

orders.write_parquet(output)
print(orders.select("note", "urgent", "items").explode("items").unnest("items"))
