"""Null rows, nested fields and padding."""

import io

import arrow_device as ad
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch


def through_parquet(table):
    pq.write_table(table, file := io.BytesIO())
    return pq.read_table(file)


@pytest.mark.parametrize("kind", ["fixed_shape_tensor", "fixed_size_list", "list"])
def test_null_rows_go_both_ways_without_a_copy(kind):
    values, valid = np.arange(1797 * 6, dtype=np.float32).reshape(-1, 2, 3), np.arange(1797) != 9
    array = pa.array(ad.to_arrow(values, valid=valid, kind=kind, copy=False))
    array.validate(full=True)
    assert array.is_valid().to_pylist() == valid.tolist()
    found, mask = ad.to_masked(array[5:], copy=False)
    assert (found.data_ptr(), found.shape) == (values[5:].ctypes.data, (1792, 2, 3))
    assert mask.tolist() == valid[5:].tolist()


def test_a_null_inside_a_valid_row_still_needs_a_fill():
    array = pa.array([[1, 2], None, [3, None]], pa.list_(pa.int8(), 2))
    with pytest.raises(ValueError, match="row 2"):
        ad.to_masked(array)
    assert [it.tolist() for it in ad.to_masked(array, fill=9)] == [
        [[1, 2], [9, 9], [3, 9]],
        [True, False, True],
    ]
    assert ad.to_masked(array[:2], copy=False)[1].tolist() == [True, False]


@pytest.mark.parametrize(
    "array",
    [
        pa.array([1, None, 3]),
        pa.array([True, None, False]),
        pa.array([1, None, 3]).dictionary_encode(),
        pa.DictionaryArray.from_arrays([0, 1, 0], [1, None]),
        pa.RunEndEncodedArray.from_arrays([1, 3, 4], [1, None, 2]),
        pa.chunked_array([[1], [None, 2]]),
        pa.nulls(2),
    ],
    ids=lambda array: str(array.type),
)
def test_the_mask_is_where_arrow_sees_nulls(array):
    values, mask = (it.tolist() for it in ad.to_masked(array))
    found = [value if is_valid else None for value, is_valid in zip(values, mask, strict=True)]
    assert found == array.to_pylist()


def test_validity_may_come_from_anywhere():
    expected, flags = [0, None, 2], [True, False, True]
    for valid in flags, np.array(flags), torch.tensor(flags), pa.array([False, *flags])[1:]:
        assert pa.array(ad.to_arrow(np.arange(3), valid=valid)).to_pylist() == expected
    with pytest.raises(ValueError, match=r'"y" has 3 rows.* has 2'):
        ad.to_arrow(np.arange(3), valid=flags[:2], name="y")
    with pytest.raises(ValueError, match="`valid` is null at row 1"):
        ad.to_arrow(np.arange(2), valid=pa.array([True, None]))
    with pytest.raises(TypeError, match="bool"):
        ad.to_arrow(np.arange(3), valid=np.array([1, 0, 1]))


def test_a_tensor_goes_back_under_its_files_schema():
    table = through_parquet(pa.table({"x": pa.array([[1, 2], [3, 4]], pa.list_(pa.int64(), 2))}))
    assert table.field("x").type.value_field.name == "element"
    doubled = ad.to_tensor(table).numpy() * 2
    array = pa.array(ad.to_arrow(doubled, field=table.field("x"), copy=False))
    assert array.type.value_field.name == "element"
    assert array.values.buffers()[1].address == doubled.ctypes.data
    with pytest.raises(ValueError, match="reshape it"):
        ad.to_arrow(doubled.reshape(1, 4), field=table.field("x"))


POINTS = pa.table(
    {
        "id": [1, 2, 3],
        "at": [{"x": 1, "deep": {"y": 2.5, "z": [3, 4]}}, None, {"x": 5, "deep": None}],
        "note": [{"text": "a", "stars": 4}] * 3,
    }
)


def test_a_struct_spreads_into_a_matrix():
    expected = [[1, 2.5, 3, 4, 1], [-1, -1, -1, -1, 2], [5, -1, -1, -1, 3]]
    options = {"dtype": "float32", "fill": -1}
    for table in POINTS, pa.concat_tables([POINTS[:1], POINTS[1:]]), pl.from_arrow(POINTS):
        assert ad.to_matrix(table, columns=["at", "id"], **options).tolist() == expected
        (batch,) = ad.Loader(
            table, batch_size=3, columns={"m": ad.Output.matrix(["at", "id"], **options)}
        )
        assert batch["m"].tolist() == expected
    with pytest.raises(ValueError, match=r'"at.x".*row 1'):
        ad.to_matrix(POINTS, columns=["at"], dtype="float32")


def test_a_dot_names_a_field_unless_a_column_is_called_so():
    assert ad.to_matrix(POINTS, columns=["note.stars", "id"]).tolist() == [[4, 1], [4, 2], [4, 3]]
    assert ad.to_matrix(
        POINTS[1:], columns=["at.deep.y", "at.x"], fill=0, dtype="int8"
    ).tolist() == [[0, 0], [0, 5]]
    both = POINTS.append_column("note.stars", [[7, 8, 9]])
    assert ad.to_matrix(both, columns=["note.stars"]).tolist() == [[7], [8], [9]]
    for source in POINTS, iter(POINTS.to_batches(2)):
        (batch,) = ad.Loader(source, batch_size=3, columns={"at.deep.z": ad.Output.column(fill=0)})
        assert batch["at.deep.z"].tolist() == [[3, 4], [0, 0], [0, 0]]
    with pytest.raises(ValueError, match=r"at.w"):
        ad.to_matrix(POINTS, columns=["at.w"])


def test_other_columns_are_never_looked_at():
    wide = pl.DataFrame({"y": [1, 2], "big": pl.Series([1, 2], dtype=pl.Int128)})
    cells = pd.DataFrame({"y": [1, 2], "cube": [np.ones((2, 2, 2))] * 2, "mixed": [1, "a"]})
    for frame in wide, cells:
        assert ad.to_matrix(frame, columns=["y"]).tolist() == [[1], [2]]
        for source in frame, iter([frame]):
            assert [it["y"].tolist() for it in ad.Loader(source, batch_size=2, columns=["y"])] == [
                [1, 2]
            ]
    with pytest.raises(ValueError, match=r'"big".*leave it out'):
        ad.to_matrix(wide)


@pytest.mark.parametrize("index", [[5, 3], pd.Index([5, 3], name="key"), [["a", "b"], [1, 2]]])
def test_a_stored_index_is_no_feature(index):
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4]}, index=index)
    table = through_parquet(pa.Table.from_pandas(frame, preserve_index=True))
    assert table.num_columns > 2
    assert ad.to_matrix(table).tolist() == ad.to_matrix(frame).tolist() == [[1, 3], [2, 4]]
    assert ad.to_matrix(table, columns=table.column_names[-1:]).shape == (2, 1)
    assert ad.to_matrix(table.select([table.num_columns - 1])).shape == (2, 1)


@pytest.mark.parametrize("shape", [(), (4,), (2, 3), (0, 2), (2, 1, 2)])
def test_take_has_the_shape_of_its_indices(shape):
    values = np.arange(30).reshape(5, 2, 3)
    indices = np.random.default_rng(0).integers(0, 5, shape[::-1]).T
    for given in indices, torch.from_numpy(indices):
        np.testing.assert_array_equal(
            ad.take(ad.to_arrow(values), given), values[indices], strict=True
        )
    assert ad.take(pa.array([7, 8]), [[1], [0]]).tolist() == [[8], [7]]


TOKENS = pa.array([[1, 2, 3, 4, 5], [6], None])


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"max_length": 9}, 5),
        ({"max_length": 3, "truncate": True}, 3),
        ({"multiple_of": 4}, 8),
        ({"multiple_of": 5}, 5),
        ({"multiple_of": 4, "max_length": 6}, 6),
        ({"multiple_of": 4, "length": 6}, 8),
    ],
)
def test_padded_lengths(options, length):
    expected = [((row or []) + [0] * 9)[:length] for row in TOKENS.to_pylist()]
    values, mask = ad.pad(TOKENS, **options)
    assert values.tolist() == expected
    assert mask.tolist() == (np.array(expected) > 0).tolist()
    columns = {"ids": ad.Output.padded("x", mask="attention_mask", **options)}
    (batch,) = ad.Loader(pa.table({"x": TOKENS}), batch_size=3, columns=columns)
    assert {key: it.tolist() for key, it in batch.items()} == {
        "ids": expected,
        "attention_mask": mask.tolist(),
    }


def test_padding_drops_nothing_unasked():
    with pytest.raises(ValueError, match=r"row 0.*truncate"):
        ad.pad(TOKENS, max_length=3)
    with pytest.raises(ValueError, match="multiple_of"):
        ad.pad(TOKENS, multiple_of=0)


def test_a_mask_may_be_left_out():
    (batch,) = ad.Loader(
        pa.table({"x": TOKENS}), batch_size=3, columns={"x": ad.Output.padded(mask=False)}
    )
    assert list(batch) == ["x"]


def test_each_axis_of_a_tensor_has_its_own_length():
    tensors = ad.from_ragged(np.arange(1, 9), [0, 6, 8], np.int32([[2, 3], [1, 2]]))
    values, _ = ad.pad(tensors, length=(3, None))
    assert values.tolist() == [[[1, 2, 3], [4, 5, 6], [0] * 3], [[7, 8, 0], [0] * 3, [0] * 3]]
    assert ad.pad(tensors, length=(1, 2), truncate=True)[0].tolist() == [[[1, 2]], [[7, 8]]]
    with pytest.raises(ValueError, match="3 lengths"):
        ad.pad(tensors, length=(3, 3, 3))


def test_a_field_whose_lists_have_another_size_is_refused():
    parts = {"data": pa.list_(pa.float64()), "shape": pa.list_(pa.int64(), 3)}
    name = "ray.data.arrow_variable_shaped_tensor"
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": "2"}
    with pytest.raises(ValueError, match="lists of 3 where the tensor needs 2"):
        ad.to_arrow(np.zeros((2, 2, 3)), field=pa.field("x", pa.struct(parts), metadata=metadata))
