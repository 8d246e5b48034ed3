"""The buffer protocol as an input, and the C example as a consumer."""

import array
import ctypes
import subprocess
import weakref
from pathlib import Path

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pytest
import torch
import tvm_ffi
from numpy.testing import assert_array_equal


@pytest.mark.parametrize("code", "bBhHiIlLqQfd")
def test_an_array_of_the_standard_library_is_viewed_and_held(code):
    values = array.array(code, [1, 2, 3])
    tensor = ad.from_dlpack(values)
    assert tensor.data_ptr() == values.buffer_info()[0]
    assert_array_equal(tensor, np.asarray(values), strict=True)
    assert pa.array(ad.to_arrow(values)).to_pylist() == [1, 2, 3]
    with pytest.raises(BufferError):
        values.append(4)
    del tensor
    values.append(4)


@pytest.mark.parametrize("dtype", ["?", "e", "F", "D", "i8"])
def test_any_strides_of_a_memoryview_are_kept(dtype):
    whole = np.arange(24).astype(dtype).reshape(2, 3, 4)
    for view in [whole, whole.T, whole[::-1, 1:, ::-2], whole[:0], whole[1, 1, 1, ...]]:
        found = np.asarray(ad.from_dlpack(memoryview(view)))
        assert_array_equal(found, view, strict=True)
        assert np.shares_memory(found, whole) or not view.size


def test_bytes_and_ctypes_are_taken_and_written_only_if_they_may_be():
    assert ad.from_dlpack(b"ab").tolist() == [97, 98]
    table, out = pa.table({"a": [1.0], "b": [2.0]}), (ctypes.c_double * 2 * 1)()
    ad.to_matrix(table, out=out)
    assert list(out[0]) == [1, 2]
    with pytest.raises(BufferError, match="read-only"):
        ad.to_matrix(table, out=memoryview(bytes(16)).cast("d", (1, 2)))


def test_a_buffer_of_anything_but_native_numbers_is_refused():
    for dtype in [">i4", "i4,i4", "S3", "O", "g"]:
        with pytest.raises(TypeError, match="native byte order"):
            ad.from_dlpack(memoryview(np.zeros(2, dtype)))


def test_a_tensor_has_no_protocol_that_pytorch_would_misread():
    tensor = ad.from_dlpack(np.arange(3))
    with pytest.raises(TypeError):
        memoryview(tensor)
    assert not hasattr(tensor, "__array_interface__")
    assert torch.asarray(tensor).tolist() == [0, 1, 2]


def test_a_numpy_view_cannot_be_parted_from_its_memory():
    values = np.ones(3)
    view, alive = ad.from_dlpack(values).numpy(), weakref.ref(values)
    del values
    assert not hasattr(view.base, "__dict__") and alive() is not None
    del view
    assert alive() is None


def test_the_c_example_takes_both_exports(tmp_path):
    source, library = Path(__file__).parents[2] / "examples/consume.c", tmp_path / "consume.so"
    headers = [f"-I{it}" for it in (pa.get_include(), Path(tvm_ffi.__file__).parent / "include")]
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", *headers]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    consumer, python, used = ctypes.CDLL(library), ctypes.PyDLL(None), b"used_dltensor_versioned"
    consumer.sum_tensor.restype = consumer.sum_column.restype = ctypes.c_double
    python.PyCapsule_GetPointer.restype = ctypes.c_void_p

    def pointer(capsule, name):
        return ctypes.c_void_p(python.PyCapsule_GetPointer(ctypes.py_object(capsule), name))

    values = np.arange(6, dtype="float32")
    capsule = ad.from_dlpack(values)[::-2].__dlpack__(max_version=(1, 0))
    schema, column = ad.to_arrow(values, valid=values != 4).__arrow_c_device_array__()
    managed, alive = pointer(capsule, b"dltensor_versioned"), weakref.ref(values)
    python.PyCapsule_SetName(ctypes.py_object(capsule), used)
    del values
    assert consumer.sum_tensor(managed) == 9 and alive() is not None
    arguments = pointer(column, b"arrow_device_array"), pointer(schema, b"arrow_schema")
    assert consumer.sum_column(*arguments) == 11 and alive() is None
