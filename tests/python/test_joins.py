"""Joins, pickles and unshuffled batches keep what rows share, and the order of dictionaries."""

import pickle

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pytest


def joined(*chunks):
    return pa.array(ad.to_device(pa.chunked_array(chunks), "cpu"))


def pickled(array):
    return pa.array(pickle.loads(pickle.dumps(ad.to_device(array, "cpu"))))


def batches(array, size):
    loader = ad.Loader(pa.table({"x": array}), batch_size=size, columns={"x": ad.Output.arrow()})
    return [pa.array(batch["x"]) for batch in loader]


def ordered(keys, values):
    return pa.DictionaryArray.from_arrays(pa.array(keys, "int8"), pa.array(values), ordered=True)


def test_overlapping_list_views_keep_their_items_once():
    rows, width = 300, 64
    starts, sizes = np.arange(rows, dtype="int32"), np.full(rows, width, "int32")
    windows = pa.ListViewArray.from_arrays(starts, sizes, pa.array(range(rows + width)))
    expected = windows.to_pylist()
    for found, copies in [(pickled(windows), 1), (joined(windows, windows), 2)]:
        assert found.to_pylist() == expected * copies
        assert len(found.values) <= copies * (rows + width)
    parts = batches(windows, 100)
    assert [row for part in parts for row in part.to_pylist()] == expected
    assert all(len(part.values) <= 100 + width for part in parts)


@pytest.mark.parametrize("seed", range(20))
def test_any_list_views_join_into_the_same_rows(seed):
    rng = np.random.default_rng(seed)

    def chunk():
        starts, sizes = (rng.integers(limit, size=12, dtype="int32") for limit in (10, seed + 1))
        mask = pa.array(rng.random(12) < 0.2)
        array = pa.ListViewArray.from_arrays(starts, sizes, pa.array(rng.random(40)), mask=mask)
        return array[rng.integers(4) :]

    chunks = [chunk() for _ in range(3)]
    found = joined(*chunks)
    found.validate(full=True)
    assert found.to_pylist() == pa.chunked_array(chunks).to_pylist()


def test_joined_string_views_share_their_data():
    first, second = (pa.array([text * 50, None, text], pa.string_view()) for text in "ab")
    found = joined(first, second[:1], second)
    assert found.to_pylist() == ["a" * 50, None, "a", "b" * 50, "b" * 50, None, "b"]
    addresses = {it.buffers()[2].address for it in (first, second)}
    assert {it.address for it in found.buffers()[2:]} == addresses


def test_a_dictionary_may_have_more_values_than_its_keys_can_count():
    array = ordered([5, 1, 3], range(200))
    for found in (pickled(array), joined(array, array)[3:], *batches(array, 3)):
        assert found.equals(array)


def test_merged_dictionaries_keep_their_values_in_order():
    found = joined(ordered([5, 1, 3], range(100)), ordered([7, 2], range(1, 101)))
    assert found.to_pylist() == [5, 1, 3, 8, 3]
    assert found.dictionary.to_pylist() == [1, 3, 5, 8]


def test_merged_dictionaries_have_each_value_once():
    chunks = [pa.DictionaryArray.from_arrays([0, 1], [text, None]) for text in "aba"]
    found = joined(*chunks)
    assert found.to_pylist() == ["a", None, "b", None, "a", None]
    assert found.dictionary.to_pylist() == ["a", None, "b"]
