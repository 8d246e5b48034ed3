"""Each refusal names its cause, and its advice works."""

from decimal import Decimal
from fractions import Fraction

import arrow_device as ad
import numpy as np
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
