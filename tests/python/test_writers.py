"""Other writers' tensors, and raw bytes: built as each writer stores them, and its own files."""

import io
import json
import pickle

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

SHAPE = (2, 4, 3)


def table(array, name=None, metadata=None):
    """A column whose type is not registered, so that it lives on the field."""
    text = metadata if isinstance(metadata, bytes) else json.dumps(metadata)
    entries = {"ARROW:extension:name": name, "ARROW:extension:metadata": text} if name else None
    return pa.table([array], schema=pa.schema([pa.field("x", array.type, metadata=entries)]))


def each(rows, convert, type):
    return pa.array([None if row is None else convert(row) for row in rows], type)


def flat(rows, type):
    return each(rows, lambda row: row.ravel().tolist(), type)


def shaped(rows, lists, extent):
    type = pa.struct({"data": lists(pa.uint8()), "shape": lists(extent)})
    return each(rows, lambda row: {"data": row.ravel().tolist(), "shape": row.shape}, type)


def daft(array, datatype):
    return table(array, "daft.super_extension", {"datatype": datatype})


def images(rows):
    sizes = {"channel": pa.uint16(), "height": pa.uint32(), "width": pa.uint32()}
    type = pa.struct({"data": pa.large_list(pa.uint8()), **sizes, "mode": pa.uint8()})
    names = ["height", "width", "channel"]
    return each(
        rows,
        lambda row: dict(zip(names, row.shape, strict=True), data=row.ravel().tolist(), mode=3),
        type,
    )


def datasets(rows, shape):
    array = each(rows, np.ndarray.tolist, pa.list_(pa.list_(pa.list_(pa.uint8()))))
    return table(array, "datasets.features.features.Array3DExtensionType", [shape, "uint8"])


VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def vector(row, is_sparse):
    if not is_sparse:
        return {"type": 1, "values": row.tolist()}
    (indices,) = row.nonzero()
    return {"type": 0, "size": len(row), "indices": indices, "values": row[indices].tolist()}


PIXELS = pa.list_(pa.uint8(), 24)
RAY, RAY_VARIABLE = "ray.data.arrow_tensor", "ray.data.arrow_variable_shaped_tensor"
# Each one's row shape, in which `None` may differ from row to row, and how it stores rows.
WRITERS = {
    "ray": (SHAPE, lambda rows: table(flat(rows, pa.list_(pa.uint8())), RAY, SHAPE)),
    "ray v2": (
        SHAPE,
        lambda rows: table(flat(rows, pa.large_list(pa.uint8())), RAY + "_v2", SHAPE),
    ),
    "ray variable": (
        (None, None, None),
        lambda rows: table(shaped(rows, pa.list_, pa.int64()), RAY_VARIABLE, 3),
    ),
    "daft fixed": (
        SHAPE,
        lambda rows: daft(flat(rows, PIXELS), {"FixedShapeTensor": ["UInt8", SHAPE]}),
    ),
    "daft embedding": ((24,), lambda rows: daft(flat(rows, PIXELS), {"Embedding": ["UInt8", 24]})),
    "daft fixed image": (
        SHAPE,
        lambda rows: daft(flat(rows, PIXELS), {"FixedShapeImage": ["RGB", 2, 4]}),
    ),
    "daft tensor": (
        (None, None, None),
        lambda rows: daft(shaped(rows, pa.large_list, pa.uint64()), {"Tensor": "UInt8"}),
    ),
    "daft image": ((None, None, 3), lambda rows: daft(images(rows), {"Image": "RGB"})),
    "datasets": (SHAPE, lambda rows: datasets(rows, SHAPE)),
    "datasets open": ((None, 4, 3), lambda rows: datasets(rows, [None, 4, 3])),
    "spark dense": (
        (None,),
        lambda rows: table(each(rows, lambda row: vector(row, False), VECTOR)),
    ),
    "spark mixed": (
        (None,),
        lambda rows: table(each(rows, lambda row: vector(row, row.sum() % 3), VECTOR)),
    ),
}


def random_rows(rng, shape, ragged=False, nulls=False):
    def row():
        free = (rng.integers(1, 5) if ragged else size for size in SHAPE)
        lengths = [known or length for known, length in zip(shape, free, strict=False)]
        return rng.integers(1, 200, lengths, np.uint8) * rng.integers(0, 2, lengths, np.uint8)

    return [None if nulls and index % 4 == 2 else row() for index in range(13)]


def through_parquet(data):
    pq.write_table(data, file := io.BytesIO())
    return pq.read_table(file)


def through_ipc(data):
    with pa.ipc.new_stream(file := io.BytesIO(), data.schema) as writer:
        writer.write_table(data)
    return pa.ipc.open_stream(file.getvalue()).read_all()


def layouts(rows, store):
    """The same rows whole, sliced, in chunks and from files."""
    whole = store(rows)
    yield whole
    yield store(rows[5:8] + rows + rows[:2]).slice(3, len(rows))
    yield pa.concat_tables([whole.slice(0, 3), whole.slice(3, 0), store(rows[2:]).slice(1)])
    yield through_ipc(whole)
    yield through_parquet(whole)


def check_uniform(data, rows, **stated):
    like = next(row for row in rows if row is not None)
    valid = np.array([row is not None for row in rows])
    expected = np.stack([np.full_like(like, 7) if row is None else row for row in rows])
    same = np.testing.assert_array_equal
    same(ad.to_tensor(data, fill=7, **stated), expected)
    same(ad.to_tensor(data, fill=7, dtype="float32", **stated), expected)
    indices = np.array([[12, 2, 0], [2, 5, 7]])
    same(ad.take(data, indices, fill=7, **stated), expected[indices])
    values, mask = ad.to_masked(data, **stated)
    same(mask, valid)
    same(values.numpy()[valid], expected[valid])
    same(ad.validity(data, **stated).numpy().reshape(len(rows), -1).T, [valid] * like.size)
    if not stated:
        same(ad.to_matrix(data, fill=7), expected.reshape(len(rows), -1))
    if not valid.all():
        with pytest.raises(ValueError, match=r'"x".*row 2'):
            ad.to_tensor(data, **stated)
    outputs = {"x": ad.Output.column(fill=7, **stated)}
    for source in data, iter(data.to_batches()):
        batches = list(ad.Loader(source, batch_size=5, columns=outputs))
        same(np.concatenate([batch["x"] for batch in batches]), expected)


def check_ragged(data, rows, **stated):
    longest = np.max([row.shape for row in rows if row is not None], axis=0)
    expected = np.full((len(rows), *longest), 255)
    for slot, row in zip(expected, rows, strict=True):
        if row is not None:
            slot[tuple(map(slice, row.shape))] = row
    values, mask = (it.numpy() for it in ad.pad(data, fill=255, **stated))
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(mask, (expected != 255).all(tuple(range(mask.ndim, values.ndim))))
    (batch,) = ad.Loader(data, batch_size=20, columns={"x": ad.Output.padded(fill=255, **stated)})
    np.testing.assert_array_equal(batch["x"], expected)
    for found, row in zip(ad.to_ragged(data, fill=0, **stated), rows, strict=True):
        assert found.nbytes == 0 if row is None else found.tolist() == row.tolist()


@pytest.mark.parametrize("nulls", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_agrees_with_numpy(writer, nulls):
    (shape, store), rng = WRITERS[writer], np.random.default_rng(1)
    rows = random_rows(rng, shape, nulls=nulls)
    for data in layouts(rows, store):
        check_uniform(data, rows)
    rows = random_rows(rng, shape, ragged=True, nulls=nulls)
    for data in layouts(rows, store):
        check_ragged(data, rows)


@pytest.mark.parametrize("writer", [name for name in WRITERS if name != "spark mixed"])
def test_adjacent_rows_are_a_view(writer):
    shape, store = WRITERS[writer]
    data = store(random_rows(np.random.default_rng(2), shape))
    values = data["x"].chunk(0)
    if pa.types.is_struct(values.type):
        values = values.field("values" if "spark" in writer else "data")
    tensor = ad.to_tensor(data.slice(3), copy=False)
    assert tensor.data_ptr() == values.buffers()[-1].address + 3 * tensor[0].nbytes
    assert ad.to_ragged(data.slice(3), copy=False).values.data_ptr() == tensor.data_ptr()


BINARY = [pa.binary(), pa.large_binary(), pa.binary_view()]


@pytest.mark.parametrize("nulls", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float64"])
@pytest.mark.parametrize("type", [*BINARY, "fixed", "dictionary"], ids=str)
def test_bytes_agree_with_numpy(type, dtype, nulls):
    def rows(ragged):
        made = random_rows(np.random.default_rng(3), (None, 3), ragged, nulls)
        return [None if row is None else row.astype(dtype) for row in made]

    def store(rows):
        if type == "dictionary":
            return table(each(rows, np.ndarray.tobytes, pa.binary()).dictionary_encode())
        own = pa.binary(6 * np.dtype(dtype).itemsize) if type == "fixed" else type
        return table(each(rows, np.ndarray.tobytes, own))

    for data in layouts(rows(False), store):
        check_uniform(data, rows(False), stored=dtype, shape=(2, 3))
        with pytest.raises(TypeError, match=r"never guessed.*`stored`"):
            ad.to_tensor(data)
    for data in layouts(rows(type != "fixed"), store):
        check_ragged(data, rows(type != "fixed"), stored=dtype, shape=(None, 3))


@pytest.mark.parametrize("type", [*BINARY, pa.binary(16)], ids=str)
def test_adjacent_aligned_bytes_are_a_view(type):
    values = np.arange(20, dtype=np.float32).reshape(5, 4)
    array = each(values, np.ndarray.tobytes, type)
    tensor = ad.to_tensor(array[2:], stored="float32", copy=False)
    assert tensor.data_ptr() == array.buffers()[-1].address + 32
    assert tensor.tolist() == values[2:].tolist()


def test_misaligned_bytes_are_copied():
    array = pa.array([b"x", np.float32([1, 2]).tobytes(), np.float32([3, 4]).tobytes()])[1:]
    assert ad.to_tensor(array, stored="float32").tolist() == [[1, 2], [3, 4]]
    with pytest.raises(BufferError):
        ad.to_tensor(array, stored="float32", copy=False)


def second(type, good, bad):
    return pa.array([good, bad], type)


TENSOR = pa.struct({"data": pa.list_(pa.uint8()), "shape": pa.list_(pa.int64())})
ONE = {"data": [1, 2], "shape": [1, 2]}
DENSE = {"type": 1, "values": [1, 2, 3]}


def sparse(size, indices, values):
    row = {"type": 0, "size": size, "indices": indices, "values": values}
    return table(second(VECTOR, DENSE, row))


BAD_ROWS = {
    "a short row": table(second(pa.list_(pa.uint8()), [1, 2], [3]), RAY, [1, 2]),
    **{
        f"the shape {shape}": table(second(TENSOR, ONE, ONE | {"shape": shape}), RAY_VARIABLE, 2)
        for shape in ([2, 2], [2], [-1, -2], [None, 2], [2**62, 8])
    },
    "an index past the size": sparse(3, [3], [1]),
    "a negative index": sparse(3, [-1], [1]),
    "a null index": sparse(3, [None], [1]),
    "a repeated index": sparse(3, [1, 1], [1, 2]),
    "fewer indices than values": sparse(3, [1], [1, 2]),
    "no size": sparse(None, [1], [1]),
    "an unknown type": table(second(VECTOR, DENSE, DENSE | {"type": 2})),
    "a dense row of another size": table(second(VECTOR, DENSE, DENSE | {"size": 4})),
    "other channels": daft(
        images([np.ones((1, 1, 3), int), np.ones((1, 3, 1), int)]), {"Image": "RGB"}
    ),
    "a narrow box": datasets([np.ones((1, 4, 3), int), np.ones((1, 4, 2), int)], [None, 4, 3]),
    "odd bytes": table(pa.array([b"ab", b"abc"])),
}


@pytest.mark.parametrize("fault", BAD_ROWS)
def test_a_bad_row_is_named(fault):
    data, stated = BAD_ROWS[fault], {"stored": "int16"} if fault == "odd bytes" else {}
    for call in ad.to_tensor, ad.pad, ad.to_ragged, lambda data, **kw: ad.take(data, [0, 1], **kw):
        with pytest.raises(ValueError, match=r'"x".*row 1\b|row 1\b.*"x"'):
            call(data, **stated)
    assert len(ad.to_tensor(data.slice(0, 1), **stated)) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (daft(pa.nulls(0, PIXELS), {"FixedShapeTensor": ["UInt8", [5, 5]]}), "25 elements"),
        (daft(pa.nulls(0, PIXELS), {"Embedding": ["Float32", 24]}), "declares float32"),
        (daft(pa.nulls(0, PIXELS), {"FixedShapeImage": ["L", 2, 4]}), "8 elements"),
        (daft(pa.nulls(0, PIXELS), {"Tensor": "UInt8"}), "is stored as a struct"),
        (datasets([], [4, 3]), "declares the shape"),
        (table(pa.array([1]), RAY, [1]), "is stored as a list"),
        (table(pa.nulls(0, PIXELS), RAY, [1] * 65), "64"),
        (table(pa.nulls(0, TENSOR), RAY_VARIABLE, 2**40), "64"),
        (table(pa.nulls(0, PIXELS), RAY, [2**40] * 2), "overflows"),
        (table(pa.nulls(0, PIXELS), RAY, b" " * 2**20 + b"[24]"), "1048576"),
        (table(pa.nulls(0, PIXELS), RAY, b"[" * 2**19), "not the JSON"),
    ],
)
def test_metadata_that_cannot_be_right_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        ad.to_tensor(data)


def test_an_unknown_kind_is_read_as_its_storage():
    assert ad.to_tensor(daft(pa.array([[1, 2]]), {"Audio": 3})).tolist() == [[1, 2]]


def test_pickled_metadata_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for protocol in 0, 5:
        data = table(pa.array([[1, 2, 3, 4]]), RAY, pickle.dumps(Trap(), protocol))
        with pytest.raises(ValueError, match=r'"x".*(state the `shape`|without their field)'):
            ad.to_tensor(data)
        assert ad.to_tensor(data["x"], shape=(2, 2)).tolist() == [[[1, 2], [3, 4]]]
    assert not (tmp_path / "ran").exists()


def test_the_real_writers_files(digits):
    def read(file, column=None):
        data = pq.read_table(digits.parent / "writers" / f"{file}.parquet")
        return data.select([column]) if column else [data.select([it]) for it in data.schema.names]

    files = ["ray_v2", "daft_tensor", "daft_default", "daft_image", "daft_anyimage"]
    for data in [*(it for file in files for it in read(file)), read("ray_variable", "same")]:
        assert (
            ad.to_tensor(data, copy=False).tolist() == np.arange(120).reshape(4, 2, 5, 3).tolist()
        )
    shapes = [(2, 2, 3), (1, 4, 3), (3, 2, 3), (2, 1, 3)]
    rows = [np.arange(np.prod(shape)).reshape(shape) + row for row, shape in enumerate(shapes)]
    check_ragged(read("ray_variable", "x"), rows)
    turned = read("ray_variable", "turned")
    assert [row.shape for row in ad.to_ragged(turned)] == [(2, 4, 3), (4, 2, 3)] * 2
    with pytest.raises(ValueError, match="row 1"):
        ad.to_tensor(turned)
    assert ad.to_matrix(read("spark_dense", "features")).tolist() == [
        list(range(first, first + 8)) for first in (1, 9, 17)
    ]
    assert (
        ad.to_tensor(read("spark_sparse", "features")).tolist()
        == (7 * np.eye(8)[[5, 0, 2]]).tolist()
    )
    boxes = read("hf", "boxes")
    assert [row.shape for row in ad.to_ragged(boxes)] == [(2, 4), (0, 4), (3, 4), (1, 4)]
    assert ad.to_tensor(boxes.slice(1, 1)).shape == (1, 0, 4)


@pytest.mark.parametrize("writer", ["ray variable", "daft tensor", "daft image"])
def test_a_tensor_without_its_type_needs_its_shape(writer):
    shape, store = WRITERS[writer]
    rows = random_rows(np.random.default_rng(4), shape)
    bare = table(store(rows)["x"])
    for call in ad.to_tensor, ad.to_matrix:
        with pytest.raises(TypeError, match=r"table.select.*`shape`"):
            call(bare)
    check_uniform(bare, rows, shape=SHAPE)
    check_ragged(bare, rows, shape=(None, None, None))


def test_stored_gives_null_rows_their_type():
    assert ad.to_masked(pa.nulls(2), stored="int16", shape=2)[0].dtype == "int16"
    for output in ad.Output.column, ad.Output.padded:
        for shape in 2, None:
            batches = (pa.record_batch({"x": [row]}) for row in (None, b"\1\1\0\0"))
            columns = {"x": output(stored="int16", shape=shape, fill=7)}
            found = [it["x"] for it in ad.Loader(batches, batch_size=1, columns=columns)]
            assert [it.dtype for it in found] == ["int16"] * 2
            assert set(found[0].tolist()[0]) <= {7} and found[1].tolist() == [[257, 0]]
