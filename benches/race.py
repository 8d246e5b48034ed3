"""Races each copy against NumPy, pyarrow, Polars and PyTorch, in one run.

python benches/race.py [WORD ...] [--chart FILE.svg]

Every peer gets its own kind of input ready-made and may use all cores. Results are compared before
anything is timed. Ours is timed from Arrow data to a NumPy array or a record batch.
"""

import argparse
import math
import statistics
import time
from pathlib import Path

import arrow_device as ad
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import torch

MILLION = 1_000_000
rng = np.random.default_rng(0)


def seconds(contestants, rounds=5, budget=0.06):
    """Each one's median time. They take turns, so a change in the machine's speed hits all."""
    times = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            # Lets the previous contestant's threads stop spinning.
            time.sleep(0.02)
            deadline = time.perf_counter() + budget
            while (start := time.perf_counter()) < deadline:
                run()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def to_matrix(columns, masks=None, dtype=None):
    arrays = [
        pa.array(values, mask=masks[i] if masks else None) for i, values in enumerate(columns)
    ]
    batch = pa.record_batch(arrays, names=[f"c{i}" for i in range(len(columns))])
    frame, tensors = pl.DataFrame(batch), [torch.from_numpy(values) for values in columns]
    floats = pa.schema([(name, pa.float32()) for name in batch.schema.names])
    fill = np.nan if masks else None

    def with_numpy():
        if masks:
            return np.stack([array.to_numpy(zero_copy_only=False) for array in arrays], 1)
        return np.stack(columns, 1, dtype="float32", casting="unsafe")

    def with_pyarrow():
        same = batch.cast(floats, safe=False) if dtype else batch
        return same.to_tensor(null_to_nan=bool(masks), row_major=True).to_numpy()

    peers = {
        "ours": lambda: np.from_dlpack(ad.to_matrix(batch, dtype=dtype, fill=fill)),
        "Polars": lambda: (frame.cast(pl.Float32) if dtype else frame).to_numpy(order="c"),
        "pyarrow": with_pyarrow,
        "NumPy": with_numpy,
    }
    if not masks:
        peers["PyTorch"] = lambda: torch.stack([tensor.float() for tensor in tensors], 1)
    return peers


def floats(rows, width):
    return list(rng.random((width, rows), "float32"))


def mixed():
    types = ["int32", "int64", "float64"]
    return to_matrix(
        [(rng.random(MILLION) * 1000).astype(types[i % 3]) for i in range(16)], dtype="float32"
    )


def to_columns():
    matrix, names = rng.random((MILLION, 16), "float32"), [f"c{i}" for i in range(16)]
    tensor = torch.from_numpy(matrix)
    return {
        "ours": lambda: pa.record_batch(ad.from_matrix(matrix, names)),
        "pyarrow": lambda: pa.record_batch([pa.array(column) for column in matrix.T], names),
        "NumPy": lambda: pa.record_batch(list(np.ascontiguousarray(matrix.T)), names),
        "Polars": lambda: pl.from_numpy(matrix, names, orient="row"),
        "PyTorch": lambda: pa.record_batch(list(tensor.T.contiguous().numpy()), names),
    }


def contiguous(view):
    tensor = torch.from_numpy(view)
    return {
        "ours": lambda: np.from_dlpack(ad.from_dlpack(view).contiguous()),
        "NumPy": lambda: np.ascontiguousarray(view),
        "PyTorch": tensor.contiguous,
    }


def unpack():
    array = pa.array(rng.integers(0, 2, 64 * MILLION, "uint8").view(bool))
    bits, series = np.frombuffer(array.buffers()[1], "uint8"), pl.Series(array)
    return {
        "ours": lambda: np.from_dlpack(ad.to_tensor(array)),
        "NumPy": lambda: np.unpackbits(bits, count=len(array), bitorder="little").view(bool),
        "pyarrow": lambda: array.to_numpy(zero_copy_only=False),
        "Polars": series.to_numpy,
    }


def pack():
    flags = rng.integers(0, 2, 64 * MILLION, "uint8").view(bool)

    def with_numpy():
        bits = pa.py_buffer(np.packbits(flags, bitorder="little"))
        return pa.Array.from_buffers(pa.bool_(), len(flags), [None, bits])

    return {
        "ours": lambda: pa.array(ad.to_arrow(flags)),
        "NumPy": with_numpy,
        "pyarrow": lambda: pa.array(flags),
        "Polars": lambda: pl.Series(flags),
    }


def token_lists(rows, longest):
    lengths = rng.integers(1, longest + 1, rows)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype("int32")
    return pa.ListArray.from_arrays(offsets, rng.integers(1, 50_000, offsets[-1], "int32"))


def pad_with_numpy(lists, length):
    mask = np.arange(length, dtype="int32") < np.diff(lists.offsets.to_numpy())[:, None]
    padded = np.zeros(mask.shape, "int32")
    padded[mask] = lists.flatten().to_numpy()
    return padded, mask


def pad():
    lists = token_lists(32_768, 512)
    lengths = torch.tensor(np.diff(lists.offsets.to_numpy()))
    rows = torch.tensor(lists.values.to_numpy()).split(lengths.tolist())

    def with_torch():
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return padded, torch.arange(512, dtype=torch.int32) < lengths[:, None]

    return {
        "ours": lambda: tuple(map(np.from_dlpack, ad.pad(lists, length=512))),
        "NumPy": lambda: pad_with_numpy(lists, 512),
        "PyTorch": with_torch,
    }


def take():
    parts = [rng.random(10_000 * 384, "float32") for _ in range(20)]
    column = pa.chunked_array([pa.FixedSizeListArray.from_arrays(part, 384) for part in parts])
    series, indices = pl.from_arrow(column, rechunk=False), rng.integers(0, len(column), 4096)

    def with_numpy():
        out, (chunks, rows) = np.empty((len(indices), 384), "float32"), divmod(indices, 10_000)
        for chunk, part in enumerate(parts):
            out[chunks == chunk] = part.reshape(-1, 384)[rows[chunks == chunk]]
        return out

    return {
        "ours": lambda: np.from_dlpack(ad.take(column, indices)),
        "Polars": lambda: series.gather(indices).to_numpy(),
        "pyarrow": lambda: pc.take(column, indices).chunk(0).values.to_numpy().reshape(-1, 384),
        "NumPy": with_numpy,
    }


CASES = {
    "1M x 16 f32 columns to a matrix": lambda: to_matrix(floats(MILLION, 16)),
    "100k x 256": lambda: to_matrix(floats(100_000, 256)),
    "4096 x 48": lambda: to_matrix(floats(4096, 48)),
    "1M x 16 of int32, int64 and f64 to f32": mixed,
    "1M x 16 with 10% nulls to NaN": lambda: to_matrix(
        floats(MILLION, 16), list(rng.random((16, MILLION)) < 0.1)
    ),
    "1M x 16 matrix to columns": to_columns,
    "transpose 4096 x 4096 f32": lambda: contiguous(rng.random((4096, 4096), "float32").T),
    "256 images, HWC to CHW": lambda: contiguous(
        rng.integers(0, 256, (256, 224, 224, 3), "uint8").transpose(0, 3, 1, 2)
    ),
    "unpack 64M bools": unpack,
    "pack 64M bools": pack,
    "pad 32,768 lists to 512": pad,
    "take 4,096 rows of 200k x 384": take,
}


SIZES = {
    f"{rows:,} x 16": lambda rows=rows: to_matrix(floats(rows, 16))
    for rows in (1, 10, 100, 1000, 10_000, 100_000, MILLION, 10 * MILLION)
}


def comparable(result):
    if isinstance(result, tuple):
        return [np.asarray(part) for part in result]
    if isinstance(result, pa.RecordBatch | pl.DataFrame):
        return [column.to_numpy() for column in pa.table(result).columns]
    array = np.asarray(result)
    assert array.flags.c_contiguous
    return [array]


def race(cases, words):
    print("| Work | Ours, ms | Peers, ms | Fastest peer / ours |\n|---|--:|---|--:|")
    ratios = {}
    for name, prepare in cases.items():
        if words and not any(word in name for word in words):
            continue
        contestants = prepare()
        expected = comparable(contestants["ours"]())
        for run in contestants.values():
            for found, ours in zip(comparable(run()), expected, strict=True):
                np.testing.assert_array_equal(found, ours, strict=True)
        times = seconds(contestants)
        ours, peers = times.pop("ours"), sorted(times.items(), key=lambda entry: entry[1])
        ratios[name] = peers[0][1] / ours
        listed = ", ".join(f"{peer} {time * 1e3:.3g}" for peer, time in peers)
        print(f"| {name} | {ours * 1e3:.3g} | {listed} | {ratios[name]:.2g}x |", flush=True)
    return ratios


def chart(groups):
    """Bars on a logarithmic scale, which go left where we lose."""
    shapes, y, even, scale = [], 0, 440, 70
    for title, ratios in groups.items():
        shapes.append(f'<text x="8" y="{y + 20}" font-weight="bold">{title}</text>')
        y += 30
        for name, ratio in ratios.items():
            end = even + scale * math.log(ratio)
            left, right, colour = (
                min(even, end),
                max(even, end),
                "#3b6ea5" if ratio > 1 else "#b5482f",
            )
            shapes += [
                f'<text x="272" y="{y + 13}" text-anchor="end">{name}</text>',
                f'<path d="M{left:.0f} {y}H{right:.0f}v17H{left:.0f}z" fill="{colour}"/>',
                f'<text x="{right + 6:.0f}" y="{y + 13}">{ratio:.2g}x</text>',
            ]
            y += 24
    shapes.append(f'<path d="M{even} 28V{y}" stroke="#000" stroke-dasharray="3"/>')
    style = 'font-family="sans-serif" font-size="13"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {y + 10}" {style}>'
    return "\n".join([start, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    work = race(CASES, arguments.words)
    if work:
        print(f"\nGeometric mean: {statistics.geometric_mean(work.values()):.1f}x\n")
    sizes = race(SIZES, arguments.words)
    if arguments.chart:
        groups = {"Times as fast as the fastest peer": work, "Columns of f32 to a matrix": sizes}
        arguments.chart.write_text(chart(groups))
