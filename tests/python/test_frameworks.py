"""Real libraries on both ends, with pointers compared wherever a view is promised."""

import ctypes
import io

import arrow_device as ad
import duckdb
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_array_equal

CUBE = np.arange(24, dtype="float32").reshape(2, 3, 4)


def address(array):
    """Of the innermost values."""
    return array.buffers()[-1].address


def freed(tensor):
    part = tensor[100:]
    tensor.untyped_storage().resize_(0)
    return part


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("convert", [ad.from_dlpack, ad.to_arrow, lambda x: ad.to_device(x, "cpu")])
def test_a_slice_of_a_tensor_without_memory_is_refused(convert):
    def refuse(tensor):
        with pytest.raises(BufferError, match=r"has no memory.*convert a real tensor"):
            convert(tensor)
        return tensor

    for start in (1, 100):
        torch.func.functionalize(lambda x, start=start: refuse(x[start:]))(torch.arange(200.0))
    with torch._subclasses.FakeTensorMode():
        refuse(torch.arange(200.0)[100:])
    # Showing this one in a failure's report would read it.
    refused = False
    try:
        convert(freed(torch.arange(200.0)))
    except BufferError:
        refused = True
    assert refused
    assert np.asarray(convert(torch.arange(200.0)[100:]))[0] == 100


def through_parquet(array):
    file = io.BytesIO()
    pq.write_table(pa.table([pa.array(array)], schema=pa.schema([pa.field(array)])), file)
    return pq.read_table(file)


def test_a_column_reaches_each_framework_in_place():
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(
        np.array(ad.from_dlpack(CUBE, copy=True), copy=False)
    )
    tensor = ad.to_tensor(column, copy=False)
    assert (tensor.shape, tensor.strides, tensor.dtype) == ((2, 3, 4), (12, 4, 1), "float32")
    assert (tensor.device, len(tensor), tensor.writable) == ("cpu", 2, False)
    results = [
        (np.from_dlpack(tensor), lambda x: x.ctypes.data),
        (np.asarray(tensor), lambda x: x.ctypes.data),
        (torch.from_dlpack(tensor), torch.Tensor.data_ptr),
        (jnp.from_dlpack(tensor), lambda x: x.unsafe_buffer_pointer()),
    ]
    for result, pointer in results:
        assert pointer(result) == address(column)
        assert_array_equal(result, CUBE)
    assert_array_equal(jnp.asarray(tensor), CUBE)
    assert not results[0][0].flags.writeable


@pytest.mark.parametrize("make", [np.array, torch.tensor, jnp.array])
def test_each_frameworks_tensor_becomes_a_column_in_place(make):
    source = make(CUBE)
    column = pa.array(ad.to_arrow(source, copy=False))
    assert address(column) == np.from_dlpack(source).ctypes.data
    assert_array_equal(column.to_numpy_ndarray(), CUBE)


def test_results_are_aligned_for_jax_and_narrowing_is_checked():
    matrix = ad.to_matrix(pa.table({"a": [1, 2], "b": [3, 2**40]}), dtype="float32")
    assert jax.dlpack.from_dlpack(matrix).unsafe_buffer_pointer() == matrix.data_ptr()
    with pytest.raises(ValueError, match="row 1: 1099511627776 does not fit int32"):
        ad.to_tensor(pa.array([1, 2**40]), dtype=jnp.int32)


def test_polars_in_both_directions():
    series = pl.Series("x", ad.to_arrow(CUBE, kind="fixed_size_list"))
    assert series.dtype == pl.Array(pl.Float32, (3, 4))
    assert ad.to_tensor(series, copy=False).data_ptr() == CUBE.ctypes.data

    frame = pl.DataFrame(
        {"a": [1, None], "s": ["x", "y" * 20], "n": [None, None], "b": [True, False]}
    )
    assert_array_equal(ad.to_matrix(frame, columns=["b", "a", "n"], fill=7), [[1, 1, 7], [0, 7, 7]])
    assert pl.DataFrame(ad.to_device(frame, "cpu")).equals(frame)
    assert pl.DataFrame(ad.from_matrix(CUBE[0].T, ["a", "b", "c"]))["b"].to_list() == [4, 5, 6, 7]


def test_duckdb_in_both_directions():
    embeddings = duckdb.sql("select [i, i + 0.5]::float[] as e from range(3000) t(i)")
    assert_array_equal(ad.to_tensor(embeddings), np.arange(6000).reshape(-1, 2) / 2)
    assert_array_equal(
        ad.to_matrix(duckdb.sql("select 1.25 as a, 2 as b"), dtype=float), [[1.25, 2]]
    )

    batch = ad.from_matrix(CUBE[0], list("abcd"))  # noqa: F841
    assert duckdb.sql("select sum(b) from batch").fetchall() == [(15,)]
    lists = pa.table({"x": pa.array(ad.to_arrow(CUBE, kind="list"))})  # noqa: F841
    assert duckdb.sql("select x[2][3] from lists").fetchall() == [(6,), (18,)]


# In the order of their DLPack codes.
FLOAT8 = [
    f"float8_{name}"
    for name in ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
]
NUMPY = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
DTYPES = [*NUMPY.split(), "complex64", "complex128", "bfloat16", *FLOAT8]


def random_view(rng, base):
    view = base[tuple(slice(rng.integers(2), None, rng.choice([1, 1, 2, -1])) for _ in base.shape)]
    view = view.transpose(rng.permutation(view.ndim))
    return np.broadcast_to(view, (2, *view.shape)) if rng.random() < 0.2 else view


class Relabelled:
    """NumPy exports only its own types, so this changes the type in an export of the bits."""

    def __init__(self, view):
        self.bits = view.view(f"u{view.itemsize}")
        self.code = 4 if view.dtype.name == "bfloat16" else 7 + FLOAT8.index(view.dtype.name)

    def __dlpack__(self, **keywords):
        capsule = self.bits.__dlpack__(**keywords)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, b"dltensor_versioned")
        ctypes.c_uint8.from_address(pointer + 52).value = self.code
        return capsule


@pytest.mark.parametrize("name", DTYPES)
def test_random_strided_views_agree_with_numpy_after_parquet(name):
    rng = np.random.default_rng(DTYPES.index(name))
    for _ in range(25):
        base = (
            rng.integers(0, 4, rng.integers(2, 6, rng.integers(1, 5)))
            .astype("float32")
            .astype(getattr(ml_dtypes, name, name))
        )
        view = random_view(rng, base)
        source = Relabelled(view) if name in ("bfloat16", *FLOAT8) else view
        array = ad.to_arrow(source, permuted=bool(rng.integers(2)), name="x")
        back = np.asarray(ad.to_tensor(through_parquet(array)))
        assert (back.dtype, back.shape) == (view.dtype, view.shape)
        assert back.tobytes() == view.tobytes()


def test_a_permutation_is_read_as_numpy_would():
    kind = pa.fixed_shape_tensor(
        pa.float32(), [2, 3, 4], dim_names=list("abc"), permutation=[2, 0, 1]
    )
    values = np.arange(48, dtype="float32")
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(values, 24))
    tensor = ad.to_tensor(through_parquet(ad.to_device(column, "cpu")))
    assert (tensor.strides, tensor.dim_names) == ((24, 1, 12, 4), ("", "c", "a", "b"))
    assert_array_equal(tensor, values.reshape(2, 2, 3, 4).transpose(0, 3, 1, 2))
    assert tensor.contiguous().strides == (24, 6, 3, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.float8_e4m3fn])
def test_torchs_other_types_survive_a_batch(dtype):
    source = torch.arange(6.0).reshape(2, 3).to(dtype)
    column = pa.record_batch(ad.from_matrix(source, list("abc"))).select(["b"])
    assert torch.from_dlpack(ad.to_tensor(column)).tolist() == source[:, 1].tolist()
    back = torch.from_dlpack(ad.to_tensor(pa.array(ad.to_arrow(source))))
    assert (back.dtype, back.data_ptr()) == (dtype, source.data_ptr())


def test_registering_keeps_types_on_a_bare_array(python):
    code = """
        import arrow_device as ad, numpy as np, pickle, pyarrow as pa
        values = np.array([1j], "complex64")
        print(pa.array(ad.to_arrow(values)).type)
        ad.register_pyarrow_types()
        ad.register_pyarrow_types()
        array = pickle.loads(pickle.dumps(pa.array(ad.to_arrow(values))))
        print(np.asarray(ad.to_tensor(array)))
    """
    assert python(code).splitlines() == ["fixed_size_binary[8]", "[0.+1.j]"]


def test_lazy_conjugates_and_negations_keep_their_signs():
    conjugate = torch.tensor([1 + 2j]).conj()
    assert (conjugate.is_conj(), conjugate.imag.is_neg()) == (True, True)
    assert_array_equal(ad.from_dlpack(conjugate), [1 - 2j])
    assert pa.array(ad.to_arrow(conjugate.imag)).to_pylist() == [-2]
    with pytest.raises(BufferError, match="is_neg"):
        ad.from_dlpack(conjugate.imag, copy=False)


def test_results_come_from_torchs_allocator_inside_its_scope():
    table = pa.table({"a": np.zeros(25_000, "float32")})

    def torch_allocates():
        with torch.profiler.profile(profile_memory=True) as profile:
            result = ad.to_matrix(table)
        return any(event.cpu_memory_usage == 100_000 for event in profile.events()), result

    with ad.use_allocator(torch):
        used, result = torch_allocates()
        assert used and result.writable
        with ad.use_allocator(None):
            assert not torch_allocates()[0]
        assert torch_allocates()[0]
    assert not torch_allocates()[0]
    with pytest.raises(TypeError, match="no allocator"), ad.use_allocator(np):
        pass


def test_tvm_ffi_takes_a_read_only_view_through_the_exchange_api():
    import tvm_ffi

    column = pa.array([1.0, 2.0])
    assert tvm_ffi.from_dlpack(ad.to_tensor(column)).data_ptr() == address(column)
    seen = []
    tvm_ffi.convert(lambda tensor: seen.append(np.from_dlpack(tensor).tolist()))(
        ad.to_tensor(column)
    )
    assert seen == [[1, 2]]


def test_a_rust_vec_is_changed_by_torch_and_comes_back(extension):
    tensor, vec = extension.make(3)
    theirs = torch.from_dlpack(tensor)
    del tensor
    holder = extension.Holder(theirs.mul_(2))
    with pytest.raises(BufferError, match="shared"):
        holder.recover()
    del theirs
    assert holder.recover() == (vec, 100, [0, 2, 4])


def test_another_module_takes_and_returns_arrow_data(extension):
    batch = pa.record_batch({"a": [1, 2], "b": [3, 4]})
    column, matrix, tail = extension.read(pa.chunked_array([[1], [2]]), batch, batch)
    assert_array_equal(column, [1, 2])
    assert_array_equal(ad.from_dlpack(matrix), [[1, 3], [2, 4]])
    assert pa.record_batch(tail) == batch[1:]
    pieces = pa.chunked_array([[1], [2]])
    with pytest.raises(ValueError, match="combine them"):
        extension.read(pieces, batch, pieces)
    assert pa.array(extension.read(pieces, batch, pieces.combine_chunks())[2]).to_pylist() == [2]


def test_what_python_can_write_is_not_borrowed_as_bools(extension):
    zero, _ = extension.make(1)
    assert zero.writable and not extension.lends_bools(zero)


def test_a_pandas_index_is_not_a_column():
    import pandas as pd

    frame = pd.DataFrame({"a": [1.0, 2, 3, 4], "b": [0.5, 1.5, 2.5, 3.5]})
    for rows in [frame[frame.a != 2], frame.set_index("b"), frame.iloc[[2, 0, 1]]]:
        index = rows.index.copy()
        assert_array_equal(ad.to_matrix(rows), rows.to_numpy(), strict=True)
        assert list(next(iter(ad.Loader(rows, batch_size=2)))) == list(rows)
        assert rows.index.equals(index)
    assert ad.to_tensor(frame[["a"]].set_axis([9, 3, 5, 1])).shape == (4,)


def test_pandas_takes_results_as_columns():
    import pandas as pd

    frame = pd.DataFrame({"a": [7, 8]})
    frame = frame.assign(array=ad.to_arrow(np.arange(2)), tensor=ad.from_dlpack(np.arange(2)))
    assert frame.to_dict("list") == {"a": [7, 8], "array": [0, 1], "tensor": [0, 1]}
    assert list(frame.dtypes) == ["int64"] * 3


def test_masked_values_are_refused():
    with pytest.raises(ValueError, match="mask"):
        ad.to_arrow(np.ma.array([1.0, -999], mask=[0, 1]))
    assert pa.array(ad.to_arrow(np.ma.array([1.0, 2]))).to_pylist() == [1, 2]


def test_arrow_libraries_types_are_dtypes():
    types = {pa.float16(): "float16", pa.float32(): "float32", pa.float64(): "float64"}
    types |= {pl.Float32: "float32", pl.UInt8: "uint8", pl.Boolean: "bool"}
    for dtype, name in types.items():
        assert ad.to_tensor(pa.array([1]), dtype=dtype).dtype == name
    with pytest.raises(TypeError):
        ad.to_tensor(pa.array([1]), dtype="float")


def test_pytorchs_short_way_refuses_what_its_dlpack_method_does():
    class Other(torch.Tensor):
        def __dlpack__(self, **options):
            return torch.zeros(1).__dlpack__(**options)

    with pytest.raises(BufferError, match="detach"):
        ad.from_dlpack(torch.ones(2, requires_grad=True))
    with pytest.raises(BufferError, match="layout"):
        ad.from_dlpack(torch.ones(2).to_sparse())
    with pytest.raises((BufferError, RuntimeError, ValueError)):
        ad.from_dlpack(torch.ones(2, device="meta"))
    assert ad.from_dlpack(torch.ones(2).as_subclass(Other)).tolist() == [0]
