"""Columns that span many tiles and many tiny chunks, beside Python's own lists."""

import itertools
import math

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from numpy.testing import assert_array_equal

KINDS = [
    "float64",
    "int16",
    "bool",
    "nulls",
    "keys",
    "null_keys",
    "null_words",
    "runs",
    "null_runs",
    "decimal",
]
CHUNKINGS = ["one", "tiny", "uneven"]
ROWS = 6000


def numbers(kind, count, rng):
    """An array, and its values with NaN for a null."""
    plain, mask = rng.integers(-99, 99, count), rng.random(count) < 0.2 * ("null" in kind)
    if kind.endswith("keys"):
        keys = np.where(mask, -1, rng.integers(0, 50, count)).astype("int8")  # as pandas has them
        array = pa.DictionaryArray.from_arrays(
            pa.array(keys, mask=mask), pa.array(range(-9, 60))[9:]
        )
        plain = keys
    elif kind == "null_words":
        plain, mask = plain % 3, plain % 3 == 1
        array = pa.DictionaryArray.from_arrays(plain, [0.0, None, 2.0])
    elif kind.endswith("runs"):
        lengths = rng.choice([1, 2, 9, 70], count)
        plain, mask = plain.repeat(lengths)[:count], mask.repeat(lengths)[:count]
        array = pc.run_end_encode(pa.array(plain, mask=mask))
    elif kind == "decimal":
        array, plain = (
            pa.array(plain * 25).cast(pa.decimal128(20)).view(pa.decimal128(20, 2)),
            plain / 4,
        )
    else:
        plain = plain.astype("float32" if kind == "nulls" else kind)
        array = pa.array(plain, mask=mask)
    return array, np.where(mask, np.nan, plain).astype("float32")


def cut(array, chunking, rng):
    if chunking == "one":
        return array
    sizes = [0, 1, 3, 8] * 30 + [1500] * (chunking == "uneven")
    borders = [
        0,
        *(it for it in rng.choice(sizes, len(array)).cumsum() if it < len(array)),
        len(array),
    ]
    return pa.chunked_array([array[start:end] for start, end in itertools.pairwise(borders)])


def batches(column, output):
    """A shuffled epoch, and its rows' numbers."""
    columns = {"x": output, "row": ad.Output.row_index()}
    # A list of batches keeps its chunks, where a table's tiny ones are merged.
    return list(
        ad.Loader(
            pa.table({"x": column}).to_batches(), batch_size=2500, shuffle=True, columns=columns
        )
    )


@pytest.mark.parametrize("chunking", CHUNKINGS)
@pytest.mark.parametrize("shape", ["flat", "fixed 3", "fixed 40", "list 3"])
@pytest.mark.parametrize("kind", KINDS)
def test_rows(kind, shape, chunking):
    rng, width = np.random.default_rng(0), 1 if shape == "flat" else int(shape.split()[1])
    array, expected = numbers(kind, (ROWS + 5) * width, rng)
    if shape != "flat":
        nulls, expected = rng.random(ROWS + 5) < 0.1 * ("null" in kind), expected.reshape(-1, width)
        expected[nulls] = np.nan
        array = (
            pa.FixedSizeListArray.from_arrays(array, width, mask=pa.array(nulls))
            if "fixed" in shape
            else pa.ListArray.from_arrays(np.arange(ROWS + 6) * width, array, mask=pa.array(nulls))
        )
    column, expected = cut(array[5:], chunking, rng), expected[5:]
    options = {"dtype": "float32", "fill": math.nan}
    assert_array_equal(ad.to_tensor(column, **options), expected)
    assert_array_equal(ad.validity(column), ~np.isnan(expected))
    for indices in (rng.integers(0, ROWS, count) for count in (3, 2500)):
        assert_array_equal(ad.take(column, indices, **options), expected[indices])
    for batch in batches(column, ad.Output.column(**options)):
        assert_array_equal(batch["x"], expected[batch["row"].numpy()])
    table = pa.table(
        {"a": column, "text": cut(pa.array(map(str, range(ROWS))), chunking, rng), "b": column}
    )
    assert_array_equal(
        ad.to_matrix(table, columns=["a", "b"], **options), np.column_stack([expected] * 2)
    )


@pytest.mark.parametrize("chunking", CHUNKINGS)
@pytest.mark.parametrize(
    ("longest", "length", "side"), [(5, None, "right"), (30, 20, "left"), (90, 70, "right")]
)
@pytest.mark.parametrize("kind", KINDS)
def test_padding(kind, longest, length, side, chunking):
    rng, rows = np.random.default_rng(0), 2600
    offsets, nulls = (
        7 + rng.integers(0, longest + 1, rows + 1).cumsum(),
        rng.random(rows) < 0.1 * ("null" in kind),
    )
    array, flat = numbers(kind, offsets[-1], rng)
    column = cut(pa.LargeListArray.from_arrays(offsets, array, mask=pa.array(nulls)), chunking, rng)
    expected = np.full((rows, room := length or longest), np.nan, "float32")
    for row in np.flatnonzero(~nulls):
        own = flat[offsets[row] : offsets[row + 1]][-room:]
        expected[row, (start := (room - len(own)) * (side == "left")) : start + len(own)] = own
    options = {
        "dtype": "float32",
        "fill": math.nan,
        "length": length,
        "side": side,
        "truncate": "left",
    }
    values, mask = ad.pad(column, **options)
    assert_array_equal(values, expected)
    assert_array_equal(mask, ~np.isnan(expected))
    for batch in batches(column, ad.Output.padded(**options | {"length": room})):
        assert_array_equal(batch["x"], own := expected[batch["row"].numpy()])
        assert_array_equal(batch["x_mask"], ~np.isnan(own))


@pytest.mark.parametrize("chunking", CHUNKINGS)
@pytest.mark.parametrize("row", [0, 1023, 1024, 4321, ROWS - 1])
@pytest.mark.parametrize("fault", [None, 300])
@pytest.mark.parametrize("encode", [lambda it: it, pc.dictionary_encode, pc.run_end_encode])
def test_a_fault_is_named_by_its_row_and_spares_the_others(encode, fault, row, chunking):
    rng = np.random.default_rng(0)
    values = encode(pa.array([fault if it == row else it % 7 for it in range(ROWS)]))
    column, lists = (
        cut(values, chunking, rng),
        cut(pa.ListArray.from_arrays(range(ROWS + 1), values), chunking, rng),
    )
    order = rng.permutation(ROWS)
    calls = [
        lambda: ad.to_tensor(column, dtype="uint8"),
        lambda: ad.take(column, order, dtype="uint8"),
    ]
    calls += [lambda: ad.pad(lists, dtype="uint8")] * (fault is not None)
    for call in calls:
        with pytest.raises(ValueError, match=rf"row {row}\b"):
            call()
    others = order[order != row]
    assert_array_equal(ad.take(column, others, dtype="uint8"), others % 7)


def test_merged_chunks_of_text_and_of_other_dictionaries_keep_their_values():
    words = [None if it % 11 == 0 else "é" * (it % 5) for it in range(900)]
    chunks = [pa.array([it, it + 1, it]).dictionary_encode() for it in range(300)]
    table = pa.table(
        {
            "key": pa.chunked_array(chunks),
            "word": cut(pa.array(words), "tiny", np.random.default_rng(0)),
        }
    )
    for name in table.schema.names:
        columns = {name: ad.Output.arrow()}
        (batch,) = ad.Loader(table.select([name]), batch_size=900, writable=True, columns=columns)
        assert pa.array(batch[name]).to_pylist() == table[name].to_pylist()
