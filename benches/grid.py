"""Every operation on every kind of column, beside the best of several ways to do it without us.

    tests/python/run --python benches/grid.py [--chart docs/grid.svg] [WORDS OF A CELL'S NAME]

Everyone starts from the same Arrow data, ends with float32, and has one thread. Results are
compared first. Then ours and the two fastest peers take turns, and a time is the median.
"""

import argparse
import ctypes
import itertools
import math
import os
import statistics
import subprocess
import tempfile
import time
from functools import cache, partial
from pathlib import Path

os.environ["POLARS_MAX_THREADS"] = "1"

import arrow_device as ad
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

PLAIN = ["float32", "float64", "int64", "int16", "float16", "bool"]
KINDS = [*PLAIN, "nulls", "dictionary", "run-end", "decimal"]
CHUNKS = {"one chunk": None, "chunks of 100 rows": 100}
rng = np.random.default_rng(0)


def options(kind):
    return {"dtype": "float32"} | ({"fill": math.nan} if kind == "nulls" else {})


def values(kind, count):
    numbers = rng.integers(0, 1000, count)
    if kind in PLAIN:
        return pa.array((numbers % 2 if kind == "bool" else numbers).astype(kind))
    if kind == "nulls":
        return pa.array(numbers.astype("float32"), mask=rng.random(count) < 0.1)
    if kind == "dictionary":
        return pa.DictionaryArray.from_arrays(numbers.astype("int32"), rng.random(1000))
    if kind == "run-end":
        return pc.run_end_encode(np.repeat(numbers, rng.integers(1, 20, count))[:count] / 8)
    return pa.array(numbers * 997).cast(pa.decimal128(20, 0)).view(pa.decimal128(20, 2))


def chunked(data, rows):
    if rows is None:
        return data
    parts = [data[start : start + rows] for start in range(0, len(data), rows)]
    return pa.chunked_array(parts) if isinstance(data, pa.Array) else pa.Table.from_batches(parts)


def joined(data):
    return data.combine_chunks() if isinstance(data, pa.ChunkedArray) else data


def decoded(array):
    return pc.run_end_decode(array) if pa.types.is_run_end_encoded(array.type) else array


def by_pyarrow(array):
    return decoded(array).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)


def by_numpy(array):
    array = decoded(array)
    if pa.types.is_dictionary(array.type):
        array = joined(array)
        return by_numpy(array.dictionary).take(array.indices.to_numpy())
    if pa.types.is_decimal(array.type):
        return by_pyarrow(array)
    return array.to_numpy(zero_copy_only=False).astype(np.float32, copy=False)


def by_polars(array):
    return pl.from_arrow(decoded(array), rechunk=False).cast(pl.Float32).to_numpy()


# Ways from a column of numbers to NumPy, each also after joining the chunks.
WAYS = [by_pyarrow, by_numpy, by_polars]
WAYS += [lambda array, way=way: way(joined(array)) for way in WAYS]


def to_tensor(kind, rows):
    column = chunked(values(kind, 1_000_000), rows)
    return (
        column,
        partial(ad.to_tensor, column, **options(kind)),
        [partial(it, column) for it in WAYS],
    )


def matrix_ways(table):
    def stacked(way):
        matrix = np.empty((len(table), table.num_columns), np.float32)
        return np.stack([way(column) for column in table.columns], axis=1, out=matrix)

    def own():
        batch = (
            table if isinstance(table, pa.RecordBatch) else table.combine_chunks().to_batches()[0]
        )
        floats = pa.record_batch(
            [decoded(it).cast(pa.float32(), safe=False) for it in batch], batch.schema.names
        )
        return floats.to_tensor(null_to_nan=True).to_numpy()

    def polars():
        return pl.from_arrow(table, rechunk=False).cast(pl.Float32).to_numpy(order="c")

    return [own, polars, *(partial(stacked, way) for way in WAYS)]


def table_of(kind, count, rows):
    return chunked(pa.record_batch({f"c{it}": values(kind, count) for it in range(12)}), rows)


def to_matrix(kind, rows):
    table = table_of(kind, 250_000, rows)
    return table, partial(ad.to_matrix, table, **options(kind)), matrix_ways(table)


def take(width, count, taken, kind, rows):
    flat, indices = values(kind, count * width), rng.integers(0, count, taken)
    column = chunked(flat if width == 1 else pa.FixedSizeListArray.from_arrays(flat, width), rows)
    shape = (-1,) if width == 1 else (-1, width)

    def items(array):
        return array if width == 1 else joined(array).flatten()

    def in_arrow(way):
        return way(items(column.take(indices))).reshape(shape)

    def afterwards(way):
        return way(items(column)).reshape(shape).take(indices, axis=0)

    def before_the_cast():
        stored = items(joined(column)).to_numpy().reshape(shape)
        return stored.take(indices, axis=0).astype(np.float32, copy=False)

    def polars():
        return by_polars(
            items(pl.from_arrow(column, rechunk=False).gather(indices).to_arrow())
        ).reshape(shape)

    peers = [partial(order, way) for order in (in_arrow, afterwards) for way in WAYS[:3]]
    return (
        column,
        partial(ad.take, column, indices, **options(kind)),
        [before_the_cast, polars, *peers],
    )


def pad(longest, count, kind, rows):
    offsets = np.concatenate([[0], rng.integers(0, longest + 1, count).cumsum()])
    column = chunked(pa.ListArray.from_arrays(offsets, values(kind, offsets[-1])), rows)

    def masked(way):
        lists = joined(column)
        lengths, items = np.diff(lists.offsets), lists.flatten()
        mask = np.arange(lengths.max(), dtype=np.int32) < lengths[:, None]
        padded = np.zeros(mask.shape, np.float32)
        flat = way(items.fill_null(0) if items.null_count else items)
        padded[mask] = flat
        if items.null_count:
            mask[mask.copy()] = items.is_valid().to_numpy(zero_copy_only=False)
        return padded, mask

    return (
        column,
        partial(ad.pad, column, dtype="float32"),
        [partial(masked, it) for it in WAYS[:3]],
    )


def epoch(kind, rows):
    table = table_of(kind, 200_000, rows)
    columns = {"x": ad.Output.matrix(table.schema.names, **options(kind))}

    def ours():
        loader = ad.Loader(table, batch_size=1024, shuffle=True, columns=columns, prefetch=0)
        return [batch["x"] for batch in loader]

    def peer(way):
        matrix, order = way(), rng.permutation(len(table))
        return [matrix.take(order[it : it + 1024], axis=0) for it in range(0, len(order), 1024)]

    return table, ours, [partial(peer, way) for way in matrix_ways(table)]


OPERATIONS = {
    "to_tensor": to_tensor,
    "to_matrix": to_matrix,
    "take 1 wide": partial(take, 1, 1_000_000, 250_000),
    "take 8 wide": partial(take, 8, 500_000, 50_000),
    "take 384 wide": partial(take, 384, 20_000, 2048),
    "pad short": partial(pad, 8, 200_000),
    "pad long": partial(pad, 512, 4096),
    "epoch": epoch,
}


def comparable(result):
    if isinstance(result, list):  # an epoch, whose order is its own
        return [np.sort(np.concatenate([np.asarray(it) for it in result]), axis=0)]
    return [np.asarray(it) for it in (result if isinstance(result, tuple) else [result])]


def timed(work, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def race(data, ours, peers):
    """The seconds of ours, of the best peer, and of pyarrow's export of the data alone."""
    expected, able = comparable(ours()), []
    for peer in peers:
        try:
            found = comparable(peer())
        except (pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException):
            continue  # it does not serve this type
        for own, other in zip(expected, found, strict=True):
            np.testing.assert_allclose(own, other, rtol=2e-7, strict=True)
        able.append((min(timed(peer), timed(peer)), peer))
    able.sort(key=lambda it: it[0])

    def export():
        """Each chunk is exported and released, with nothing done to it."""
        if isinstance(data, pa.Table | pa.ChunkedArray):
            drain(data.__arrow_c_stream__())

    contestants = [ours, export, *(peer for _, peer in able[:2])]
    repeats = max(1, min(1000, int(2e-3 / able[0][0])))
    rounds = [[timed(it, repeats) for it in contestants] for _ in range(11)]
    own, exported, *others = map(statistics.median, zip(*rounds, strict=True))
    return own, min(others), exported


DRAIN = """
struct Array { long long counts[5]; void *links[3]; void (*release)(struct Array *); void *own; };
struct Stream { void *schema; int (*next)(struct Stream *, struct Array *); };
void drain(struct Stream *stream) {
    struct Array array;
    while (!stream->next(stream, &array) && array.release) array.release(&array);
}
"""


@cache
def drainer():
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/drain.so"
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library],
            input=DRAIN,
            text=True,
            check=True,
        )
        return ctypes.CDLL(library).drain


def drain(capsule):
    pointer = ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    drainer()(ctypes.c_void_p(pointer(capsule, b"arrow_array_stream")))


def chart(cells):
    """One square for each cell, with the best peer's time over ours."""
    left, top, width, height = 120, 26, 68, 24
    block = top + height * len(OPERATIONS) + 14
    size = f'width="{left + width * len(KINDS) + 10}" height="{2 * block + 24}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    ]
    parts.append('<rect width="100%" height="100%" fill="white"/>')

    def text(x, y, words, style='text-anchor="middle"'):
        parts.append(f'<text x="{x}" y="{y}" {style}>{words}</text>')

    for number, chunks in enumerate(CHUNKS):
        text(4, number * block + 18, chunks, 'font-weight="bold" font-size="11"')
        for column, kind in enumerate(KINDS):
            x = left + column * width
            text(x + width / 2, number * block + 18, kind)
            for row, operation in enumerate(OPERATIONS):
                own, peer, export = cells[operation, kind, chunks]
                y, ratio = number * block + top + row * height, peer / own
                lightness = 96 - 14 * min(abs(math.log2(ratio)), 2.5)
                colour = f"hsl({210 if ratio >= 1 else 20},75%,{lightness:.0f}%)"
                parts.append(
                    f'<rect x="{x}" y="{y}" width="{width - 2}" height="{height - 2}" '
                    f'fill="{colour}"/>'
                )
                text(x + width / 2, y + 15, f"{ratio:.1f}x{'*' * (export > peer)}")
                if column == 0:
                    text(4, y + 15, operation, "")
    text(
        4,
        2 * block + 10,
        "The best peer's time over ours. "
        "* pyarrow's export of the chunks alone takes longer than the peer.",
        "",
    )
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--chart", type=Path)
    parser.add_argument("words", nargs="*")
    arguments, cells = parser.parse_args(), {}
    pa.set_cpu_count(1)
    ad.set_max_threads(1)
    for chunks, operation, kind in itertools.product(CHUNKS, OPERATIONS, KINDS):
        name = f"{operation}, {kind}, {chunks}"
        if all(word in name for word in arguments.words):
            own, peer, export = cells[operation, kind, chunks] = race(
                *OPERATIONS[operation](kind, CHUNKS[chunks])
            )
            note = f"  * {own / export:.2f} times the export" if export > peer else ""
            print(
                f"{name:48}{own * 1e3:9.3f} ms, peer {peer * 1e3:9.3f} ms {peer / own:6.2f}x{note}",
                flush=True,
            )
    mean = statistics.geometric_mean
    free = [peer / own for own, peer, export in cells.values() if export <= peer]
    bound = [own / export for own, peer, export in cells.values() if export > peer]
    print(f"geometric mean of all: {mean(it[1] / it[0] for it in cells.values()):.2f}x")
    if free:
        print(f"of the {len(free)} unmarked: {mean(free):.2f}x, at least {min(free):.2f}x")
    if bound:
        print(f"the {len(bound)} marked take at most {max(bound):.2f} times the export")
    if arguments.chart:
        arguments.chart.write_text(chart(cells))


if __name__ == "__main__":
    main()
