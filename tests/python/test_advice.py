"""Each refusal names its cause, and its advice works."""

import sys
from decimal import Decimal
from fractions import Fraction

import arrow_device as ad
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_array_equal

NUMBERS = pa.array([10, None, 12])
STRUCTS = pa.array([{"a": 1, "b": 2}])
NESTED = pa.array([[[1], [2, 3]], [[4]]])
RECORDS = pa.array([[{"a": 1}], [{"a": 2}, {"a": 3}]])
PAIRS = pa.array([[("k", 1)], [("k", 2), ("l", 3)]], pa.map_(pa.string(), pa.int64()))
CATEGORIES = pa.array(["b", "a", "b"]).dictionary_encode()
WORDS = pa.table({"id": ["a", "b"]})
CODED_LISTS = pa.DictionaryArray.from_arrays([1, 0], pa.array([[1], [2, 3]]))
SPARSE = scipy.sparse.csr_matrix([[0, 2]])
MASK = [True, False, True]


def words():
    return next(iter(ad.Loader(WORDS, batch_size=2, columns={"id": ad.Output.arrow()})))["id"]


ADVICE = [
    (lambda: ad.Loader(WORDS, batch_size=2), r"Output.arrow\(\)", lambda: len(words()), 2),
    (lambda: list(words()), "to_pylist", lambda: pa.array(words()).to_pylist(), ["a", "b"]),
    (lambda: ad.to_tensor(STRUCTS), "`to_matrix`", lambda: ad.to_matrix(STRUCTS), [[1, 2]]),
    (
        lambda: ad.pad(NESTED),
        r"`flatten\(\)`",
        lambda: ad.pad(NESTED.flatten())[0],
        [[1, 0], [2, 3], [4, 0]],
    ),
    (
        lambda: ad.to_ragged(NESTED, dtype="int8"),
        r"`flatten\(\)`",
        lambda: ad.to_ragged(NESTED.flatten()).values,
        [1, 2, 3, 4],
    ),
    (
        lambda: ad.pad(RECORDS),
        "`ListArray.from_arrays`",
        lambda: ad.pad(pa.ListArray.from_arrays(RECORDS.offsets, RECORDS.values.field("a")))[0],
        [[1, 0], [2, 3]],
    ),
    (
        lambda: ad.pad(PAIRS),
        "`ListArray.from_arrays`",
        lambda: ad.pad(pa.ListArray.from_arrays(PAIRS.offsets, PAIRS.items))[0],
        [[1, 0], [2, 3]],
    ),
    (
        lambda: ad.to_tensor(CATEGORIES),
        "`pyarrow.compute.index_in`",
        lambda: ad.to_tensor(pc.index_in(CATEGORIES, pa.array(["a", "b"]))),
        [1, 0, 1],
    ),
    (lambda: ad.from_dlpack(SPARSE), "toarray", lambda: ad.from_dlpack(SPARSE.toarray()), [[0, 2]]),
    (
        lambda: ad.take(CODED_LISTS, [0, 1]),
        "Arrow's own `take`",
        lambda: ad.pad(CODED_LISTS.take([1, 0]))[0],
        [[1, 0], [2, 3]],
    ),
    (lambda: ad.to_tensor(NUMBERS), "`to_masked`", lambda: ad.to_masked(NUMBERS)[1], MASK),
    (lambda: ad.to_tensor(CODED_LISTS), "`pad`", lambda: ad.pad(CODED_LISTS)[0], [[2, 3], [1, 0]]),
    (lambda: ad.pad(NUMBERS), "`to_tensor`", lambda: ad.to_tensor(NUMBERS, fill=0), [10, 0, 12]),
    (
        lambda: ad.take(NUMBERS, MASK),
        "`numpy.flatnonzero`",
        lambda: ad.take(NUMBERS, np.flatnonzero(MASK)),
        [10, 12],
    ),
]


@pytest.mark.parametrize(("refused", "advice", "followed", "expected"), ADVICE)
def test_following_the_advice_works(refused, advice, followed, expected):
    with pytest.raises((TypeError, ValueError), match=advice):
        refused()
    assert_array_equal(followed(), expected)


def refuses(advice, call, *arguments, **options):
    with pytest.raises((TypeError, ValueError, BufferError), match=advice):
        call(*arguments, **options)


ONE, WIDE, LISTS = pa.array([1]), pa.array([300]), pa.array([[1], [2, 3]])
MIXED = pa.table({"a": [1], "b": [1.5]})
BYTES = pa.array([b"\1\1\1"])
BARE = pa.array(ad.from_ragged(np.arange(2), [0, 2], [[1, 2]])).storage
SQUARE = np.ones((1, 2, 2), "int8")


def as_list(result):
    if isinstance(result, ad.Array):
        return pa.array(result).to_pylist()
    return (result[0] if isinstance(result, tuple) else result).tolist()


# A call and its input, the refused options, the advice, the advised options, and the result.
OPTIONS = [
    (ad.to_tensor, NUMBERS, {}, "give a `fill`", {"fill": 0}, [10, 0, 12]),
    (ad.to_tensor, WIDE, {"dtype": "int8"}, "a `dtype` that holds it", {"dtype": "int16"}, [300]),
    (ad.to_tensor, ONE, {"dtype": "real"}, 'such as "float32"', {"dtype": "float32"}, [1]),
    (ad.to_tensor, ONE, {"fill": 0.5}, "or `dtype`", {"fill": 0.5, "dtype": float}, [1]),
    (ad.to_tensor, ONE, {"fill": 10**400}, "a smaller one", {"fill": 1}, [1]),
    (ad.to_tensor, pa.array([Decimal("1.5")]), {}, "a float `dtype`", {"dtype": float}, [1.5]),
    (ad.to_tensor, pa.array([True]), {"copy": False}, "copy=None", {"copy": None}, [True]),
    (ad.to_tensor, BYTES, {}, "with `stored`", {"stored": "int8"}, [[1, 1, 1]]),
    (ad.to_tensor, BYTES, {"stored": "int16"}, "another `stored`", {"stored": "int8"}, [[1] * 3]),
    (ad.to_tensor, ONE, {"stored": "int8"}, "cast with `dtype`", {"dtype": "int8"}, [1]),
    (ad.to_tensor, BARE, {}, "`None` for free axes", {"shape": (None, None)}, [[[0, 1]]]),
    (ad.to_tensor, ONE, {"shape": (2,)}, "state another `shape`", {"shape": ()}, [1]),
    (ad.to_tensor, LISTS[1:], {"shape": (3,)}, "mend that", {"shape": (2,)}, [[2, 3]]),
    (ad.pad, LISTS[1:], {"shape": (None, 3)}, "mend that", {"shape": (None, 2)}, [[[2, 3]]]),
    (ad.pad, LISTS, {"field": "a"}, "leave `field` out", {}, [[1, 0], [2, 3]]),
    (ad.pad, LISTS, {"length": 1}, "raise that", {"length": 2}, [[1, 0], [2, 3]]),
    (ad.pad, LISTS, {"length": 1}, "`truncate`", {"length": 1, "truncate": True}, [[1], [2]]),
    (ad.pad, LISTS[:1], {"length": (2, 2)}, "one for each", {"length": (2,)}, [[1, 0]]),
    (ad.pad, LISTS[:1], {"length": 2, "max_length": 2}, "one of them", {"length": 2}, [[1, 0]]),
    (ad.pad, LISTS, {"side": "up"}, 'among.*"left"', {"side": "left"}, [[0, 1], [2, 3]]),
    (ad.take, ONE, {"indices": [-1]}, "at least 0 and below 1", {"indices": [0]}, [1]),
    (ad.take, ONE, {"indices": [[0], []]}, "equally long", {"indices": [[0]] * 2}, [[1], [1]]),
    (ad.to_matrix, MIXED, {}, "choose a `dtype`", {"dtype": float}, [[1, 1.5]]),
    (ad.to_matrix, MIXED, {"columns": ["c"]}, 'among.*"b"', {"columns": ["b"]}, [[1.5]]),
    (
        ad.to_matrix,
        WORDS.append_column("a", [[1, 2]]),
        {},
        "out of",
        {"columns": ["a"]},
        [[1], [2]],
    ),
    (ad.from_dlpack, torch.tensor([1j]).conj(), {"copy": False}, "copy=None", {}, [-1j]),
    (
        ad.to_arrow,
        np.ones(1),
        {"valid": np.zeros(1)},
        "with 0",
        {"valid": np.zeros(1) != 0},
        [None],
    ),
    (ad.to_arrow, np.ones(1), {"valid": MASK}, "one value for each row", {"valid": [True]}, [1]),
    (ad.to_arrow, np.ones(1), {"field": "x"}, "schema.field", {"field": MIXED.field("b")}, [1]),
    (ad.to_arrow, np.ones(1), {"dim_names": []}, "one for each", {"dim_names": ["n"]}, [1]),
    (ad.from_ragged, np.ones(1), {"offsets": []}, "one more than", {"offsets": [0, 1]}, [[1]]),
    (ad.from_ragged, np.ones(1), {"offsets": [1, 0]}, "to rise", {"offsets": [0, 1]}, [[1]]),
]


@pytest.mark.parametrize(("call", "data", "refused", "advice", "advised", "expected"), OPTIONS)
def test_the_advised_option_works(call, data, refused, advice, advised, expected):
    refuses(advice, call, data, **refused)
    assert as_list(call(data, **advised)) == expected


UNEVEN = np.ones(2, "int32,int8")["f0"]
HIDDEN = np.ma.array([1, 2], mask=[False, True])
UNION = pa.UnionArray.from_sparse(pa.array([0], "int8"), [ONE])
SPANS = pa.array([(1, 2, 3)], pa.month_day_nano_interval())
HUGE = pl.DataFrame({"a": pl.Series([1], dtype=pl.Int128)})
TWINS = pa.table([ONE, WIDE], ["a", "a"])
# A call, the refused input, the advice, what to do with that input, and the result.
INPUTS = [
    (ad.to_tensor, [1], "make it a `pyarrow.array`", pa.array, [1]),
    (ad.to_matrix, {"a": [1]}, "`pyarrow.table`", pa.table, [[1]]),
    (ad.to_matrix, pl.LazyFrame({"a": [1]}), "collect it", pl.LazyFrame.collect, [[1]]),
    (ad.from_dlpack, [1], "make it a `numpy.asarray`", np.asarray, [1]),
    (ad.from_dlpack, HIDDEN, r"`filled\(value\)`", lambda it: it.filled(0), [1, 0]),
    (ad.from_dlpack, memoryview(np.ones(1, ">i4")), "native byte order", np.int32, [1]),
    (ad.from_dlpack, memoryview(UNEVEN), "make it contiguous", np.ascontiguousarray, [1, 1]),
    (ad.to_arrow, np.ones(()), "reshape the tensor", lambda it: it.reshape(1), [1]),
    (ad.to_matrix, HUGE, "cast it", lambda it: it.cast(pl.Int64), [[1]]),
    (ad.to_tensor, NUMBERS, "drop such rows", pc.drop_null, [10, 12]),
    (ad.to_tensor, UNION, "children one by one", lambda it: it.field(0), [1]),
    (ad.to_tensor, SPANS, "a number from its", lambda it: pa.array([it[0].value.days]), [2]),
    (ad.pad, pa.array(["a"]), "lists of integers", lambda _: pa.array([list(b"a")]), [[97]]),
    (ad.pad, pa.nulls(1), "a list type", lambda it: it.cast(LISTS.type), [[]]),
    (
        lambda it: ad.to_matrix(it, columns=["a"]),
        TWINS,
        "rename them",
        lambda it: it.rename_columns(["b", "a"]),
        [[300]],
    ),
]


@pytest.mark.parametrize(("call", "data", "advice", "mend", "expected"), INPUTS)
def test_the_advised_input_works(call, data, advice, mend, expected):
    refuses(advice, call, data)
    assert as_list(call(mend(data))) == expected


# The refused call, its input, the advice, the advised call, and the result.
CALLS = [
    (ad.to_tensor, np.ones(1), "use `from_dlpack`", ad.from_dlpack, [1]),
    (ad.from_dlpack, pa.chunked_array([ONE]), "use `to_tensor`", ad.to_tensor, [1]),
    (ad.to_matrix, ONE, "`to_tensor` serves", ad.to_tensor, [1]),
    (ad.to_tensor, LISTS, "`to_ragged`", lambda it: ad.to_ragged(it).values, [1, 2, 3]),
    (ad.to_arrow, HIDDEN, "`pyarrow.array`", lambda it: ad.to_masked(pa.array(it))[1], [1, 0]),
    (int, ad.to_tensor(WIDE), "index it, or use `tolist`", lambda it: it[0], 300),
    (lambda it: it[[0]], ad.to_tensor(WIDE), r"`numpy\(\)`", lambda it: it.numpy()[[0]], [300]),
]


@pytest.mark.parametrize(("refused", "data", "advice", "advised", "expected"), CALLS)
def test_the_advised_call_works(refused, data, advice, advised, expected):
    refuses(advice, refused, data)
    assert as_list(advised(data)) == expected


def test_advice_on_fields():
    one, strict = np.ones(1, "int64"), pa.field("x", pa.int64(), nullable=False)
    refuses("leave the other options out", ad.to_arrow, one, field=strict, name="y")
    refuses("give such a field, and cast the array", ad.to_arrow, one, field=pa.string())
    assert pa.array(ad.to_arrow(one, field=strict)).cast(pa.string()).to_pylist() == ["1"]
    nullable, unknown = strict.with_nullable(True), pa.nulls(1, pa.bool_())
    refuses("make its field nullable", ad.to_arrow, one, field=strict, valid=[False])
    refuses(r"`fill_null\(False\)`", ad.to_arrow, one, valid=unknown)
    assert as_list(ad.to_arrow(one, field=nullable, valid=unknown.fill_null(False))) == [None]
    fours = pa.list_(pa.int8(), 4)
    refuses("reshape it, or give another field", ad.to_arrow, SQUARE, field=fours)
    assert as_list(ad.to_arrow(SQUARE.reshape(1, 4), field=fours)) == [[1] * 4]

    halves = torch.ones(1, 2, dtype=torch.bfloat16)
    refuses("choose another `kind`", ad.to_arrow, halves, kind="fixed_shape_tensor")
    assert as_list(ad.to_tensor(ad.to_arrow(halves, kind="fixed_size_list"))) == [[1, 1]]
    marks = {"ARROW:extension:name": "ray.data.arrow_tensor", "ARROW:extension:metadata": "?"}
    table = pa.table([LISTS[1:]], pa.schema([pa.field("x", LISTS.type, metadata=marks)]))
    refuses("state the `shape`.*remove the extension name", ad.to_tensor, table)
    assert as_list(ad.to_tensor(table, shape=(2,))) == as_list(ad.to_tensor(table["x"])) == [[2, 3]]
    refuses("give one for each", ad.from_matrix, SQUARE[0], ["a"])
    assert pa.table(ad.from_matrix(SQUARE[0], ["a", "b"])).shape == (2, 2)


def test_a_field_of_structs_with_nulls_is_decoded_first():
    def lists(values):
        structs = pa.StructArray.from_arrays([values], ["a"], mask=pa.array([False, True]))
        return pa.ListArray.from_arrays([0, 2], structs)

    runs = pa.RunEndEncodedArray.from_arrays([2], [7])
    refuses("decode it first", ad.pad, lists(runs), field="a")
    assert as_list(ad.pad(lists(pc.run_end_decode(runs)), field="a")) == [[7, 0]]


def test_advice_on_protocols():
    tensor = ad.to_tensor(ONE)
    refuses("pass stream=None", tensor.__dlpack__, stream=1)
    capsule = tensor.__dlpack__(stream=None)
    assert as_list(ad.from_dlpack(capsule)) == [1]
    refuses("ask its producer for another", ad.from_dlpack, capsule)
    copied = {"max_version": (1, 0), "copy": True}
    refuses("made a copy; pass copy=None", ad.from_dlpack, tensor.__dlpack__(**copied), copy=False)
    assert as_list(ad.from_dlpack(tensor.__dlpack__(**copied), copy=None)) == [1]

    batch = ad.to_device(MIXED, "cpu")
    refuses("as it is, and then select", pa.record_batch, batch, schema=MIXED.schema.remove(0))
    assert pa.record_batch(batch).select(["b"]).to_pydict() == {"b": [1.5]}


def test_numpy_without_ml_dtypes(monkeypatch):
    halves = ad.to_tensor(ONE, dtype="bfloat16")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ml_dtypes", None)
        assert np.asarray(ad.to_tensor(ONE, dtype="float32")).tolist() == [1]
        refuses("install it, or give another `dtype` to the call that makes", np.asarray, halves)
    assert np.asarray(halves).tolist() == [1]


@pytest.mark.parametrize("mask", [np.array(MASK), torch.tensor(MASK), pa.array(MASK)])
def test_no_kind_of_bool_is_an_index(mask):
    for indices in [mask, list(mask)]:
        with pytest.raises(TypeError, match="integers, not bool"):
            ad.take(NUMBERS, indices, fill=0)


def test_a_fill_is_exact_or_refused():
    for fill in [Decimal(2**53 + 1), Fraction(2**53 + 1)]:
        assert np.asarray(ad.to_tensor(NUMBERS, fill=fill))[1] == 2**53 + 1
    for fill in [-(2**63) - 1, Decimal(2**53) + Decimal("0.5"), Decimal("1e-400")]:
        with pytest.raises(ValueError, match="does not fit int64"):
            ad.to_tensor(NUMBERS, fill=fill)
        with pytest.raises(ValueError, match="does not fit int64"):
            ad.Loader(
                pa.table({"x": NUMBERS}), batch_size=1, columns={"x": ad.Output.column(fill=fill)}
            )
        assert np.asarray(ad.to_tensor(NUMBERS, fill=fill, dtype=float))[1] == float(fill)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: ad.Loader(pa.table({"x": [1]}), batch_size=2**63), "`batch_size` is 9223"),
        (lambda: ad.pad(pa.array([[1]]), length=2**63), "`length` is 9223"),
        (lambda: ad.to_tensor(NUMBERS, fill=10**400), "`fill` is too large"),
        (lambda: ad.to_tensor(NUMBERS, fill=Decimal("1e400"), dtype=float), "`fill` is too large"),
        (lambda: ad.take(NUMBERS, [2**70]), "`indices` holds 1180591620717411303424"),
    ],
)
def test_a_number_that_is_too_large_is_named(call, text):
    with pytest.raises(ValueError, match=text):
        call()


def test_an_output_may_share_no_buffer_with_the_input():
    memory = np.zeros(16, "int32")
    own, out = pa.py_buffer(memory), memory[:4].reshape(4, 1)
    keys = pa.Array.from_buffers(pa.int32(), 4, [None, own])
    for column in [
        pa.DictionaryArray.from_arrays(keys, pa.array([7], "int32")),
        pa.Array.from_buffers(pa.int32(), 4, [own, pa.py_buffer(np.ones(4, "int32"))]),
        pa.StructArray.from_buffers(
            pa.struct({"a": pa.int32()}), 4, [own], children=[pa.array([1] * 4, "int32")]
        ),
    ]:
        table = column if isinstance(column, pa.StructArray) else pa.table({"x": column})
        with pytest.raises(ValueError, match="shares memory"):
            ad.to_matrix(table, out=out, fill=1)
        ad.to_matrix(table, out=out.copy(), fill=1)


def test_a_batch_lists_its_names():
    assert list(ad.from_matrix(np.zeros((1, 2)), ["a", "b"])) == ["a", "b"]


def test_tensors_of_lists():
    def tensors(items, kind):
        parts = [pa.array([items], pa.list_(kind)), pa.array([[1, 2]], pa.list_(pa.int32(), 2))]
        rows = pa.StructArray.from_arrays(parts, ["data", "shape"])
        name = {"ARROW:extension:name": "arrow.variable_shape_tensor"}
        field = pa.field("x", rows.type, metadata=name | {"ARROW:extension:metadata": "{}"})
        return pa.record_batch([rows], schema=pa.schema([field]))

    with pytest.raises(TypeError, match="make a column of tensors that hold numbers"):
        ad.pad(tensors([[1], [2]], pa.list_(pa.int64(), 1)))
    assert ad.pad(tensors([1, 2], pa.int64()))[0].tolist() == [[[1, 2]]]
