"""Each function's options and errors."""

import pickle
import subprocess
import sys
import threading
from pathlib import Path

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_array_equal

TABLE = pa.table({"a": pa.array([1, 2, None], "int16"), "b": pa.array([0.5, 1.5, 2.5], "float32")})
LISTS = pa.chunked_array([[[1], None], [[2, 3, 4]]])


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("f4"), torch.float32])
def test_dtypes_of_any_library(dtype):
    assert ad.to_tensor(pa.array([1]), dtype=dtype).dtype == "float32"


def test_nulls_are_refused_or_filled_and_have_a_mask():
    assert_array_equal(ad.to_tensor(TABLE["a"], dtype=float, fill=np.nan), [1, 2, np.nan])
    assert_array_equal(ad.to_tensor(TABLE["a"], fill=np.int8(-1)), [1, 2, -1])
    assert_array_equal(ad.validity(TABLE["a"]), [True, True, False])


def test_who_may_write():
    column = pa.array([1, 2])
    own = ad.to_tensor(column, writable=True)
    alias = pa.array(ad.to_arrow(own))
    np.from_dlpack(own)[0] = 9
    assert (column.to_pylist(), alias.to_pylist()) == ([1, 2], [9, 2])
    assert np.asarray(own).flags.writeable and ad.to_tensor(column, dtype="int8").writable
    assert (
        not ad.from_dlpack(np.zeros(1)).writable and ad.from_dlpack(np.zeros(1), copy=True).writable
    )
    assert (
        repr(ad.to_tensor(column))
        == "Tensor(shape=(2,), dtype=int64, device=cpu, read-only, values=[1, 2])"
    )


def test_array_takes_numpys_dtype_and_copy():
    tensor = ad.to_tensor(pa.array([1, 2]))
    assert (
        np.array(tensor).ctypes.data
        != tensor.data_ptr()
        == np.array(tensor, copy=False).ctypes.data
    )
    assert np.asarray(tensor, "float32").dtype == "float32"
    with pytest.raises(ValueError, match="copy"):
        np.asarray(tensor, "float32", copy=False)


def test_misaligned_values_cost_one_copy():
    values = np.frombuffer(b"\0" + np.float32([1, 2]).tobytes(), "float32", offset=1)
    column = pa.Array.from_buffers(pa.float32(), 2, [None, pa.py_buffer(values)])
    assert_array_equal(ad.to_tensor(column), [1, 2])
    with pytest.raises(BufferError, match="misaligned"):
        ad.to_tensor(column, copy=False)


def test_matrices_from_tables_batches_streams_and_structs():
    expected = [[1, 0.5], [2, 1.5], [0, 2.5]]
    chunked = pa.concat_tables([TABLE[:1], TABLE[1:]])
    for source in [chunked, TABLE.to_batches()[0], chunked.to_reader(), TABLE.to_struct_array()]:
        assert_array_equal(ad.to_matrix(source, fill=0), np.float32(expected), strict=True)
    assert ad.to_matrix(TABLE, fill=0, order="F").strides == (1, 3)
    for out in [np.empty((3, 2)), np.empty((2, 3), "float16").T, torch.empty(6, 2)[::2]]:
        assert ad.to_matrix(TABLE, fill=0, out=out).data_ptr() == np.from_dlpack(out).ctypes.data
        assert_array_equal(out, expected)


def test_a_matrix_becomes_columns():
    matrix = np.asfortranarray(np.arange(6).reshape(3, 2))
    batch = ad.from_matrix(matrix, ["a", 'b"'], copy=False)
    assert (len(batch), batch.column_names) == (3, ["a", 'b"'])
    assert ad.to_tensor(batch['b"']).data_ptr() == matrix[:, 1].ctypes.data
    assert pa.table(batch) == pa.table({"a": [0, 2, 4], 'b"': [1, 3, 5]})


def test_padding_and_its_reverse():
    values, mask = ad.pad(LISTS)
    assert_array_equal(values, [[1, 0, 0], [0, 0, 0], [2, 3, 4]])
    assert pa.array(ad.unpad(values, mask)).to_pylist() == [[1], [], [2, 3, 4]]
    values, mask = ad.pad(LISTS, length=2, fill=-1, side="left", truncate="left", dtype="int8")
    assert_array_equal(values, np.int8([[-1, 1], [-1, -1], [3, 4]]), strict=True)
    attention = torch.from_dlpack(mask).long()
    assert pa.array(ad.unpad(torch.from_dlpack(values), attention)).to_pylist() == [[1], [], [3, 4]]


def test_ragged_values_and_offsets_are_views():
    column = pa.array([[1.0], [], [2.0, 3.0]])
    ragged = ad.to_ragged(column, copy=False)
    assert [tensor.data_ptr() for tensor in (ragged.offsets, ragged.values)] == [
        buffer.address for buffer in column.buffers()[1::2]
    ]
    assert [np.asarray(row).tolist() for row in ragged] == column.to_pylist()
    back = pa.array(ad.from_ragged(ragged.values, ragged.offsets))
    assert back == column and back.buffers()[3].address == ragged.values.data_ptr()

    tensors = ad.from_ragged(np.arange(5), [0, 1, 5], shapes=[[1, 1], [2, 2]])
    assert_array_equal(ad.to_ragged(pa.array(tensors))[-1], [[1, 2], [3, 4]])
    assert ad.pad(tensors)[0].shape == (2, 2, 2)


@pytest.mark.parametrize(
    "indices",
    [
        [2, 0],
        (2, 0),
        range(2, -1, -2),
        np.uint8([0, 2])[::-1],
        torch.tensor([2, 0]),
        pa.array([2, 0]),
    ],
)
def test_take_with_any_indices(indices):
    assert_array_equal(ad.take(pa.chunked_array([[10], [11, 12]]), indices), [12, 10])
    assert ad.take(pa.array([1]), []).shape == (0,)


def test_to_device_on_the_host_joins_chunks_and_copies_nothing_else():
    tensor = ad.from_dlpack(np.zeros(2))
    assert ad.to_device(tensor, torch.device("cpu")) is tensor
    chunked = pa.concat_tables([TABLE, TABLE]).replace_schema_metadata({"k": "v"})
    assert pa.table(ad.to_device(chunked, "cpu")).equals(chunked, check_metadata=True)
    assert pa.chunked_array(ad.to_device(LISTS, "cpu")) == LISTS
    assert isinstance(ad.to_device(TABLE.to_struct_array(), "cpu"), ad.Array)


OWN = np.zeros((3, 1))
ERRORS = [
    (
        lambda: ad.to_tensor(TABLE.select(["a"])),
        ValueError,
        '"a" has a null in row 2; give a `fill`',
    ),
    (lambda: ad.to_tensor(LISTS, fill=0), ValueError, "`pad` or `to_ragged`"),
    (lambda: ad.to_tensor(TABLE), TypeError, "`to_matrix`"),
    (lambda: ad.to_tensor(pa.array(["a"])), TypeError, "Utf8"),
    (lambda: ad.to_tensor(np.zeros(1)), TypeError, "`from_dlpack`"),
    (lambda: ad.to_tensor(pa.array([True]), copy=False), BufferError, "copy=None"),
    (lambda: ad.to_tensor(pa.array([1]), copy=False, writable=True), BufferError, "read-only"),
    (lambda: ad.to_tensor(pa.array([1]), dtype=np.dtype(">f4")), TypeError, "byte order"),
    (lambda: ad.to_tensor(pa.array([1]), fill="0"), TypeError, "`fill`"),
    (lambda: ad.to_tensor(pa.array([1]), fill=10**30), ValueError, "does not fit"),
    (lambda: ad.from_dlpack([1]), TypeError, "__dlpack__"),
    (lambda: ad.from_dlpack(torch.ones(1, requires_grad=True)), BufferError, "detach"),
    (lambda: ad.to_arrow(np.zeros(())), ValueError, "rank is 0"),
    (lambda: ad.to_arrow(OWN, kind="tensor"), ValueError, "fixed_size_list"),
    (lambda: ad.to_arrow(np.broadcast_to(np.uint8(0), 2**60)), MemoryError, "cannot allocate"),
    (lambda: ad.to_matrix(pa.table({"a": [1], "b": [1.0]})), TypeError, "choose a `dtype`"),
    (lambda: ad.to_matrix(TABLE, columns="ab"), TypeError, "list of names"),
    (lambda: ad.to_matrix(TABLE, columns=["c"]), ValueError, 'no column "c"'),
    (lambda: ad.to_matrix(TABLE["a"]), TypeError, "`to_tensor`"),
    (lambda: ad.to_matrix(TABLE, out=np.empty((2, 2))), ValueError, r"\[3, 2\] is needed"),
    (
        lambda: ad.to_matrix(TABLE, out=np.broadcast_to(0.0, (3, 2))),
        BufferError,
        "`out` is read-only",
    ),
    (lambda: ad.to_matrix(ad.from_matrix(OWN, ["a"]), out=OWN), ValueError, "shares memory"),
    (lambda: ad.from_matrix(np.zeros((2, 2)), ["a", "b"], copy=False), BufferError, "copy=None"),
    (lambda: ad.pad(LISTS, length=2), ValueError, "row 2.*`truncate`"),
    (lambda: ad.pad(LISTS, length=-1), ValueError, "`length`"),
    (lambda: ad.pad(LISTS, length=2**50), MemoryError, "cannot allocate"),
    (lambda: ad.take(TABLE["b"], [3]), ValueError, "no row 3"),
    (lambda: ad.take(TABLE["b"], np.array([True])), TypeError, "integers"),
    (lambda: ad.to_device(OWN, "gpu"), ValueError, "cuda:N"),
    (lambda: ad.to_device(OWN, "cuda:99"), RuntimeError, "CUDA is not available"),
]


@pytest.mark.parametrize(("call", "kind", "text"), ERRORS)
def test_errors_are_ordinary_and_name_the_way_out(call, kind, text):
    with pytest.raises(kind, match=text):
        call()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickles_keep_everything(protocol):
    def again(value):
        return pickle.loads(pickle.dumps(value, protocol))

    named = ad.to_arrow(np.arange(12).reshape(2, 2, 3), dim_names=["", "h", "w"], name="x")
    for tensor in [
        ad.to_tensor(named),
        ad.to_matrix(TABLE, fill=0, order="F"),
        ad.from_dlpack(np.zeros((0, 2))),
    ]:
        back = again(tensor)
        assert (back.dim_names, back.writable) == (tensor.dim_names, tensor.writable)
        assert_array_equal(back, np.asarray(tensor), strict=True)
    assert pa.array(again(named)) == pa.array(named) and again(named).name == "x"
    table = TABLE.append_column(
        "s", pa.array(list("aab")).dictionary_encode()
    ).replace_schema_metadata({"k": "v"})
    assert pa.table(again(ad.to_device(table, "cpu"))).equals(table, check_metadata=True)
    assert len(again(ad.to_device(table[:0], "cpu"))) == 0


def test_out_of_band_buffers_are_not_copied():
    for tensor in [ad.to_matrix(TABLE, fill=0), ad.to_tensor(TABLE["b"])]:
        buffers = []
        back = pickle.loads(
            pickle.dumps(tensor, 5, buffer_callback=buffers.append), buffers=buffers
        )
        assert (back.data_ptr(), back.writable) == (tensor.data_ptr(), tensor.writable)
    with pytest.raises(ValueError, match="out of bounds"):
        ad._unpickle(1, "tensor", b"1234", "int32", (2,), None, False)


def test_an_unpickled_array_outlasts_its_receive_buffer():
    sent = []
    stored = pickle.dumps(ad.to_device(pa.array(["a", "b"]), "cpu"), 5, buffer_callback=sent.append)
    received = bytearray(sent[0].raw())
    array = pickle.loads(stored, buffers=[received])
    received[:] = b"\x7f" * len(received)
    assert pa.array(array).to_pylist() == ["a", "b"]


def test_changed_offsets_never_reach_arrows_kernels():
    offsets = np.array([0, 1, 2], "int32")
    words = pa.Array.from_buffers(pa.string(), 2, [None, *map(pa.py_buffer, [offsets, b"ab"])])
    chunks = [pa.DictionaryArray.from_arrays([0, 1], it) for it in [words, pa.array(["x", "y"])]]
    column, one = pa.chunked_array(chunks), ad.to_device(words, "cpu")
    offsets[1] = 2**31 - 1
    with pytest.raises(ValueError):
        ad.to_device(column, "cpu")
    with pytest.raises(ValueError):
        pickle.dumps(one)


def test_a_result_that_cannot_be_had_is_a_memory_error():
    untouched = pa.array(np.empty(1 << 30, "uint8"))
    with pytest.raises(MemoryError):
        ad.to_device(pa.chunked_array([untouched] * 200000), "cpu")
    with pytest.raises(MemoryError):
        ad.take(TABLE["b"], range(2**50))
    with pytest.raises(MemoryError):
        ad.take(TABLE["b"], [range(2**50)])
    with pytest.raises(ValueError):
        ad.from_ragged(np.arange(2), [0, 1, 2], [[1], [1, 1]])


def test_a_conjugate_is_resolved_only_once():
    class Stubborn(np.ndarray):
        def is_conj(self):
            return True

        def resolve_conj(self):
            return self

    assert ad.from_dlpack(np.zeros(2).view(Stubborn)).shape == (2,)


def test_a_long_copy_lets_other_threads_run():
    source, started, ticks = np.broadcast_to(np.zeros(2)[::-1], (2**24, 2)), threading.Event(), []
    thread = threading.Thread(target=lambda: (started.wait(), ticks.append(1)))
    interval = sys.getswitchinterval()
    thread.start()
    # Without forced switches, the thread runs only if the copy releases the GIL.
    sys.setswitchinterval(1000)
    try:
        started.set()
        ad.from_dlpack(source, copy=True)
        assert ticks == [1]
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_the_stubs_match_the_module_and_everything_has_a_docstring():
    settings = Path(__file__).parents[2] / "pyproject.toml"
    stubtest = ["-m", "mypy.stubtest", "arrow_device._native", "--mypy-config-file", settings]
    subprocess.run([sys.executable, *stubtest], check=True)
    assert all(getattr(ad, name).__doc__ for name in ad.__all__)
    assert (Path(ad.__file__).parent / "py.typed").exists()
