"""Reading an output folder as its users do."""

import json
from pathlib import Path

import duckdb
import pandas
import polars
import pyarrow.parquet


def parts_of(folder="out"):
    return sorted(Path(folder).glob("*.parquet"))


def manifest_of(folder="out"):
    return json.loads(Path(folder, "_manifest.json").read_text())


def lines_of(folder="out"):
    """Those of every part, once the parts have proved to have one schema, and each reader all."""
    tables = [pyarrow.parquet.ParquetFile(part).read() for part in parts_of(folder)]
    lines = pyarrow.concat_tables(tables).to_pylist()
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        counted = len(database.read_parquet(f"{folder}/").to_arrow_table())
    assert counted == len(pandas.read_parquet(folder)) == len(lines)
    assert len(polars.read_parquet(f"{folder}/*.parquet")) == len(lines)
    return lines


def cells_of(name, folder="out"):
    return [line[name] for line in lines_of(folder)]
