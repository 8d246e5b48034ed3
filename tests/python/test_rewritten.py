"""Offsets, keys and bitmaps that are NumPy's, and are written after we have seen them.

Every result has to be an error, or a valid array whose values lie inside the buffers. Each values
buffer is followed by bytes that no result may show.
"""

import contextlib
import gc
import itertools
import pickle
import threading

import arrow_device as ad
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

ROWS = 12
OUTSIDE = 0x7E
REFUSALS = (ValueError, TypeError, IndexError, OverflowError, MemoryError)


class Maker:
    """Makes arrays of ROWS rows, and keeps the NumPy arrays that say where their values are."""

    def __init__(self):
        self.structure = []

    def kept(self, values, dtype):
        self.structure.append(np.array(values, dtype))
        return pa.py_buffer(self.structure[-1])

    def array(self, kind, buffers, children=None):
        bitmap = self.kept([0b11111011, 0b1111], "uint8")
        return pa.Array.from_buffers(kind, ROWS, [bitmap, *buffers], children=children)

    def values(self, size):
        memory = np.full(size + 8192, OUTSIDE, "uint8")
        memory[:size] = np.arange(size) % 20 + ord("a")
        return pa.py_buffer(memory[:size])

    def bytes(self, kind, dtype):
        return self.array(
            kind, [self.kept(range(0, 2 * ROWS + 1, 2), dtype), self.values(2 * ROWS)]
        )

    def views(self):
        data = self.values(13 * ROWS)
        prefix = [int.from_bytes(data[13 * row :][:4], "little") for row in range(ROWS)]
        views = [[13, prefix[row], 0, 13 * row] for row in range(ROWS)]
        return self.array(pa.string_view(), [self.kept(np.ravel(views), "int32"), data])

    def lists(self, kind, dtype, child):
        return self.array(kind(child.type), [self.kept(range(ROWS + 1), dtype)], [child])

    def list_views(self, child):
        buffers = [self.kept(range(ROWS), "int32"), self.kept([1] * ROWS, "int32")]
        return self.array(pa.list_view(child.type), buffers, [child])

    def dictionary(self, child):
        keys = self.array(pa.int32(), [self.kept(range(ROWS)[::-1], "int32")])
        return pa.DictionaryArray.from_arrays(keys, child)

    def runs(self, child):
        ends = pa.Array.from_buffers(
            pa.int32(), ROWS, [None, self.kept(range(1, ROWS + 1), "int32")]
        )
        return pa.RunEndEncodedArray.from_arrays(ends, child)

    def union(self, child):
        kind = pa.dense_union([pa.field("a", child.type)])
        buffers = [None, self.kept([0] * ROWS, "int8"), self.kept(range(ROWS), "int32")]
        return pa.Array.from_buffers(kind, ROWS, buffers, children=[child])


LEAVES = {
    "numbers": lambda it: it.array(pa.uint8(), [it.values(ROWS)]),
    "string": lambda it: it.bytes(pa.string(), "int32"),
    "large_binary": lambda it: it.bytes(pa.large_binary(), "int64"),
    "string_view": Maker.views,
}
LEVELS = {
    "list": lambda it, child: it.lists(pa.list_, "int32", child),
    "large_list": lambda it, child: it.lists(pa.large_list, "int64", child),
    "list_view": Maker.list_views,
    "fixed_list": lambda it, child: it.array(pa.list_(child.type, 1), [], [child]),
    "struct": lambda it, child: it.array(pa.struct({"a": child.type}), [], [child]),
    "dictionary": Maker.dictionary,
    "runs": Maker.runs,
    "union": Maker.union,
}
NESTINGS = [
    levels
    for depth in range(3)
    for levels in itertools.product(LEVELS, repeat=depth)
    # Arrow has neither.
    if levels not in [("dictionary", "dictionary"), ("runs", "runs")]
]


def make(levels, leaf):
    maker = Maker()
    array = LEAVES[leaf](maker)
    for level in reversed(levels):
        array = LEVELS[level](maker, array)
    array.validate(full=True)
    return array, maker.structure


def check(result):
    """Reads all of a result."""
    if isinstance(result, tuple):
        return check(result[0])
    if isinstance(result, ad.Ragged):
        return [check(row) for row in result]
    if isinstance(result, ad.Tensor):
        assert OUTSIDE not in np.asarray(result)
        return None
    array = pa.array(result)
    array.validate(full=True)
    assert not any(text in repr(array.to_pylist()) for text in ("~", str(OUTSIDE)))
    return None


def epochs(array, output, **options):
    """Each yields the column of a loader that has already seen the array."""
    for shuffle, writable in [(False, False), (False, True), (True, False)]:
        table = pa.Table.from_batches([pa.record_batch({"x": array})] * 2)
        with contextlib.suppress(TypeError):
            loader = ad.Loader(
                table,
                batch_size=5,
                shuffle=shuffle,
                writable=writable,
                columns={"x": output},
                **options,
            )
            yield lambda loader=loader: [batch["x"] for batch in loader]


def readers(array, leaf):
    """Calls that each return some results, from data that has been imported by now."""
    held, stored = ad.to_device(array, "cpu"), "uint8" if leaf == "large_binary" else None
    yield from epochs(array, ad.Output.arrow(), prefetch=0)
    yield from epochs(array, ad.Output.padded(stored=stored), prefetch=0)
    yield lambda: [pickle.loads(pickle.dumps(held))]
    for data in (held, array):
        yield lambda data=data: [ad.to_tensor(data, fill=0, stored=stored)]
        yield lambda data=data: [ad.take(data, [11, 0, 5], fill=0, stored=stored)]
        yield lambda data=data: [ad.pad(data, stored=stored)]
        yield lambda data=data: [ad.to_ragged(data, fill=0, stored=stored)]
    chunked = pa.chunked_array([array, array])
    yield lambda: [ad.to_device(chunked, "cpu")]


def spoil(rng, values):
    limits = np.iinfo(values.dtype)
    choices = [0, 1, ROWS, 100, 4000, 60_000_000, limits.max, limits.min, -1]
    choices = [it for it in choices if limits.min <= it <= limits.max]
    values[rng.choice([0, -1, rng.integers(len(values))])] = choices[rng.integers(len(choices))]


@pytest.mark.parametrize("leaf", LEAVES)
def test_any_write_between_calls_gives_an_error_or_values_from_inside(leaf):
    rng, refused, served = np.random.default_rng(0), 0, 0
    for levels in NESTINGS:
        array, structure = make(levels, leaf)
        calls = list(readers(array, leaf))
        for batch in calls[0]()[:1]:
            assert pa.array(batch).to_pylist() == array.to_pylist()[:5], levels
        for values, _ in itertools.product(structure, range(3)):
            before = values.copy()
            spoil(rng, values)
            for call in calls:
                try:
                    results = call()
                except REFUSALS:
                    refused += 1
                    continue
                served += 1
                for result in results:
                    check(result)
            values[:] = before
    assert min(refused, served) > 1000


@pytest.mark.parametrize("levels", [(), ("struct",), ("list",)])
@pytest.mark.parametrize("leaf", ["string", "large_binary"])
@pytest.mark.parametrize("last", [4000, 60_000_000])
def test_a_loader_refuses_a_last_offset_that_has_grown(levels, leaf, last):
    array, structure = make(levels, leaf)
    calls = list(epochs(array, ad.Output.arrow()))
    assert [sum(map(len, call())) for call in calls] == [2 * ROWS] * 3
    structure[0][-1] = last
    for call in calls:
        with pytest.raises(ValueError, match=r'column "x".*outside its values'):
            call()


class BlobArray(pa.ExtensionArray):
    pass


class Blob(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.large_binary(), "tests.blob")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, serialized):
        return cls()

    def __arrow_ext_class__(self):
        return BlobArray


def test_pyarrow_is_asked_whether_a_last_offset_fits():
    array, structure = make((), "large_binary")
    table, subclassed = pa.table({"x": array}), Blob().wrap_array(array)
    structure[0][-1] = 60_000_000
    for data in (array, table, table["x"], subclassed):
        with pytest.raises(ValueError, match="larger than values array"):
            ad.pad(data, stored="uint8")


def four_bytes():
    offsets = np.arange(5, dtype="int32")
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"abcd")]
    return pa.Array.from_buffers(pa.binary(), 4, buffers), offsets


def test_an_offset_that_another_columns_chunks_make_the_last_is_checked():
    array, offsets = four_bytes()
    table = pa.table({"s": array, "x": pa.chunked_array([[1, 2], [3, 4]])})
    offsets[2] = 60_000_000
    with pytest.raises(ValueError, match="larger than values array"):
        list(ad.Loader(table, columns={"s": ad.Output.arrow()}, batch_size=2))


def test_tiny_chunks_are_not_merged_from_beyond_their_last_offset():
    array, offsets = four_bytes()
    chunks = [pa.array([[b"a"]])] * 40 + [pa.ListArray.from_arrays([1, 2], array)]
    table = pa.table({"s": pa.chunked_array(chunks), "x": pa.chunked_array([[1.0]] * 41)})
    offsets[1:3] = 60_000_000, 60_000_100
    assert ad.to_matrix(table, columns=["x"]).tolist() == [[1]] * 41


def test_a_batch_that_was_handed_out_stays_valid():
    for levels, leaf in itertools.product(NESTINGS, ["string", "string_view"]):
        array, structure = make(levels, leaf)
        results = [it for call in epochs(array, ad.Output.arrow()) for it in call()]
        expected = [pa.array(it).to_pylist() for it in results]
        for values in structure:
            values[:] = 99
        assert [pa.array(it).to_pylist() for it in results] == expected, levels


def test_an_unshuffled_batch_still_shares_its_values():
    for levels in [(), ("list",), ("dictionary",)]:
        array, _ = make(levels, "string")
        first = pa.array(next(epochs(array, ad.Output.arrow()))()[0])
        found, own = (it.dictionary if "dictionary" in levels else it for it in (first, array))
        assert found.buffers()[-1].address == own.buffers()[-1].address


def test_a_write_during_a_call_gives_an_error_or_values_from_inside():
    array, structure = make(("list", "dictionary"), "string")
    held, done = ad.to_device(array, "cpu"), threading.Event()
    calls = [*epochs(array, ad.Output.arrow()), lambda: [pickle.loads(pickle.dumps(held))]]
    originals = [it.copy() for it in structure]

    def write():
        rng = np.random.default_rng(0)
        for values, before in itertools.cycle(zip(structure, originals, strict=True)):
            if done.is_set():
                return
            spoil(rng, values)
            values[:] = before

    writer = threading.Thread(target=write)
    writer.start()
    served = 0
    try:
        for call in calls * 50:
            results = []
            with contextlib.suppress(ValueError):
                results = call()
            served += len([check(it) for it in results])
    finally:
        done.set()
        writer.join()
    assert served > 0


QUERY = "select range a, 'a text of some length ' || range b, {'c': [range]} c from range(5000)"


@pytest.mark.parametrize(
    "produce",
    [
        lambda: duckdb.sql(QUERY),
        lambda: pa.table(duckdb.sql(QUERY)),
        lambda: pl.DataFrame(duckdb.sql(QUERY)),
    ],
    ids=["duckdb", "pyarrow", "polars"],
)
@pytest.mark.parametrize("name", ["a", "b", "c.c"])
def test_a_column_outlives_the_release_of_its_batch(produce, name):
    expected = pa.table(duckdb.sql(QUERY)).flatten()[name].to_pylist()
    loader = ad.Loader(produce(), batch_size=100, columns={"x": ad.Output.arrow(name)})
    batches = [batch["x"] for batch in loader]
    del loader
    gc.collect()
    # Whatever was freed is written again.
    others = [pa.table(produce()) for _ in range(3)]
    others += [np.full(size, OUTSIDE, "uint8") for size in (1 << 14, 40_000, 1 << 17) * 20]
    assert [value for it in batches for value in pa.array(it).to_pylist()] == expected
