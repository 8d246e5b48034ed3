"""Shuffled epochs from Parquet files to PyTorch tensors, in milliseconds.

python benches/files.py [--rows-per-group N] [--folder FOLDER]

The files have pyarrow's defaults, and are in the page cache. The pyarrow loop converts and permutes
each batch of `iter_batches`. The Polars loop reads the whole file first. Each epoch is first
checked against ours. After them come the peak memory, and the time to plan a large run.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import arrow_device as ad
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from epochs import BATCH, in_order
from race import pad_with_numpy, rng, token_lists


def embeddings():
    values = rng.random(190_000 * 400, "float32")

    def from_arrow(batch):
        return {"x": batch["x"].flatten().to_numpy().reshape(-1, 400)}

    def from_polars(frame):
        return {"x": frame["x"].to_numpy()}

    columns = {"x": pa.FixedSizeListArray.from_arrays(values, 400)}
    return columns, {"x": "x"}, from_arrow, from_polars


def tokens():
    def from_arrow(batch):
        return dict(zip(["x", "x_mask"], pad_with_numpy(batch["x"], 256), strict=True))

    def from_polars(frame):
        return from_arrow({"x": frame["x"].rechunk().to_arrow()})

    columns = {"x": token_lists(210_000, 256)}
    return columns, {"x": ad.Output.padded(length=256)}, from_arrow, from_polars


def tabular():
    columns = {f"c{i}": rng.random(1_100_000, "float32") for i in range(30)}

    def from_arrow(batch):
        return {"x": batch.drop_columns("id").to_tensor(row_major=True).to_numpy()}

    def from_polars(frame):
        return {"x": frame.drop("id").to_numpy(order="c")}

    return columns, {"x": ad.Output.matrix(list(columns))}, from_arrow, from_polars


def nulls():
    """The tabular data, a tenth of which is missing and becomes NaN."""
    columns, _, _, from_polars = tabular()
    columns = {name: pa.array(it, mask=rng.random(len(it)) < 0.1) for name, it in columns.items()}

    def from_arrow(batch):
        matrix = batch.drop_columns("id").to_tensor(row_major=True, null_to_nan=True)
        return {"x": matrix.to_numpy()}

    return columns, {"x": ad.Output.matrix(list(columns), fill=np.nan)}, from_arrow, from_polars


def contestants(path, outputs, from_arrow, from_polars):
    def ours(**options):
        columns, convert = options.pop("columns", outputs | {"id": "id"}), torch.from_dlpack
        return ad.Loader(
            path, batch_size=BATCH, shuffle=True, columns=columns, convert=convert, **options
        )

    def shuffled(arrays):
        order = rng.permutation(len(arrays["id"]))
        for start in range(0, len(order), BATCH):
            rows = order[start : start + BATCH]
            yield {name: torch.from_numpy(it.take(rows, 0)) for name, it in arrays.items()}

    def with_pyarrow():
        for batch in pq.ParquetFile(path).iter_batches():
            yield from shuffled(from_arrow(batch) | {"id": batch["id"].to_numpy()})

    def with_polars():
        frame = pl.read_parquet(path)
        yield from shuffled(from_polars(frame) | {"id": frame["id"].to_numpy()})

    def one_rank(rank):
        return lambda: ours(rank=rank, world_size=8, even=True)

    others = [lambda: ours(memory="1GiB"), lambda: ours(memory="128MiB")]
    if len(pq.read_schema(path)) > 2:
        each = {name: ad.Output.column(fill=0) for name in pq.read_schema(path).names}
        others.append(lambda: ours(columns=each))
    return [ours, with_pyarrow, with_polars], [one_rank(rank) for rank in range(8)], others


def milliseconds(open_epoch):
    start = time.perf_counter()
    for _ in open_epoch():
        pass
    return (time.perf_counter() - start) * 1000


def run(folder, rows_per_group):
    print(
        "| Data | Ours | pyarrow loop | Polars loop | Best loop / ours | Slowest rank of 8 ", end=""
    )
    print("| 1GiB | 128MiB | A tensor for each column |\n|---|" + "--:|" * 8)
    snappy = [(data, "snappy") for data in [embeddings, tokens, tabular, nulls]]
    for data, codec in [(tokens, "zstd"), (tabular, "zstd"), *snappy]:
        (columns, *ways), path = data(), Path(folder) / f"{data.__name__}.parquet"
        table = pa.table(columns)
        table = table.append_column("id", pa.array(np.arange(len(table))))
        pq.write_table(table, path, row_group_size=rows_per_group, compression=codec)
        del table, columns
        epochs, ranks, others = contestants(path, *ways)
        expected = in_order(epochs[0]())
        for open_epoch in epochs[1:] + others[:2]:
            found = in_order(open_epoch())
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        del expected, found
        rounds = [[milliseconds(epoch) for epoch in epochs + ranks] for _ in range(7)]
        ours, arrow, polars, *parts = map(statistics.median, zip(*rounds, strict=True))
        more = [statistics.median(milliseconds(epoch) for _ in range(3)) for epoch in others]
        print(
            f"| {data.__name__}, {codec} | {ours:.0f} | {arrow:.0f} | {polars:.0f} "
            f"| {min(arrow, polars) / ours:.1f}x | {max(parts) / ours:.2f} |",
            *[f"{it:.0f} |" for it in more],
            *["|"] * (3 - len(more)),
            flush=True,
        )


PEAK = """
import arrow_device as ad, re, sys
for _ in ad.Loader(sys.argv[1:], batch_size=1024, shuffle=True, columns=["x"]):
    pass
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10)
"""


def peak_memory(folder):
    for copies in [1, 10]:
        paths = [Path(folder) / "embeddings.parquet"] * copies
        peak = subprocess.check_output([sys.executable, "-c", PEAK, *paths], text=True)
        print(f"Peak memory for {copies} x the embeddings: {peak.strip()} MiB")


def planning(folder):
    """One rank's first batch of row numbers, so that no values are decoded."""
    pq.write_table(pa.table({"x": np.zeros(100_000, "int8")}), folder / "0.parquet")
    for number in range(1, 10_000):
        shutil.copy(folder / "0.parquet", folder / f"{number}.parquet")
    options = {"shuffle": True, "even": True, "rank": 1000, "world_size": 1024}
    start = time.perf_counter()
    loader = ad.Loader(folder, batch_size=32, columns={"row": ad.Output.row_index()}, **options)
    made = time.perf_counter()
    next(iter(loader))
    footers, first = (made - start) * 1000, (time.perf_counter() - made) * 1000
    print(f"10,000 files, a billion rows, 1,024 ranks: {footers:.0f} ms to read the footers,")
    print(f"and {first:.1f} ms to plan an epoch and make its first batch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows-per-group", type=int, help="by default pyarrow's 1,048,576")
    parser.add_argument("--folder", help="where to leave the files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        run(arguments.folder or temporary, arguments.rows_per_group)
        peak_memory(arguments.folder or temporary)
    with tempfile.TemporaryDirectory() as temporary:
        planning(Path(temporary))
