"""Writes the files beside it, whose pages are as pyarrow, Polars and DuckDB lay them out."""

from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq


def table(rows, seed=0):
    rng = np.random.default_rng(seed)

    def nulls(count):
        # None at first, then scattered ones, and then a long run.
        place = np.arange(count) / max(count, 1)
        return (place > 0.3) & (rng.random(count) < 0.2) | (place > 0.7) & (place < 0.8)

    def numbers(count, dtype, nullable=True):
        # A few values at first, so that a dictionary only fills later.
        values = rng.integers(-100, 100, count) * np.where(np.arange(count) < count / 3, 0, 999)
        values += rng.integers(0, 3, count)
        with np.errstate(over="ignore"):
            return pa.array(values.astype(dtype), mask=nulls(count) if nullable else None)

    def lists(dtype, nullable):
        lengths = rng.choice([0, 0, 1, 2, 3, 9], rows)
        lengths[rows // 2] = 300
        mask = nulls(rows) & nullable
        offsets = np.concatenate([[0], np.cumsum(lengths * ~mask)]).astype("int32")
        items = numbers(offsets[-1], dtype, nullable)
        return pa.ListArray.from_arrays(offsets, items, mask=pa.array(mask))

    dtypes = ["int8", "uint16", "int32", "uint32", "int64", "float32", "float64"]
    columns = {dtype: numbers(rows, dtype) for dtype in dtypes}
    columns["time"] = numbers(rows, "int64").cast(pa.timestamp("us"))
    columns["required"] = numbers(rows, "int64", nullable=False)
    columns["lists"] = lists("int32", nullable=True)
    columns["bytes"] = lists("uint8", nullable=True)
    columns["full"] = lists("float64", nullable=False)
    columns["fixed"] = pa.FixedSizeListArray.from_arrays(numbers(3 * rows, "float32"), 3)
    strict = {"required": pa.int64(), "full": pa.list_(pa.field("item", pa.float64(), False))}
    fields = [pa.field(k, strict.get(k, v.type), k not in strict) for k, v in columns.items()]
    return pa.table(columns).cast(pa.schema(fields))


def write(folder, rows, page_bytes):
    small = {"data_page_size": page_bytes, "dictionary_pagesize_limit": page_bytes}
    small |= {"write_batch_size": 16, "write_statistics": False}
    for version, index in [("1.0", False), ("1.0", True), ("2.0", False)]:
        path = folder / f"pyarrow-{version}{'-indexed' * index}.parquet"
        pq.write_table(rows, path, data_page_version=version, write_page_index=index, **small)
    frame = pl.from_arrow(rows)
    frame.write_parquet(folder / "polars.parquet", data_page_size=page_bytes, statistics=False)
    for version in ["V1", "V2"]:
        path = folder / f"duckdb-{version}.parquet"
        duckdb.sql(f"copy (from rows) to '{path}' (parquet_version {version})")


if __name__ == "__main__":
    write(Path(__file__).parent, table(200), 256)
