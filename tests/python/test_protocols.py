"""Capsules, deleters, leaks, forks, and CUDA on the stand-in driver."""

import ctypes
import gc
import sys

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_array_equal

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def header(capsule):
    """A versioned capsule's flags and data pointer."""
    return tuple(
        (ctypes.c_uint64 * 2).from_address(capsule_pointer(capsule, b"dltensor_versioned") + 24)
    )


def test_the_four_arguments_of_dlpack():
    view, own = ad.to_tensor(pa.array([1, 2])), ad.to_tensor(pa.array([1, 2]), copy=True)
    assert header(view.__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=False)) == (
        1,
        view.data_ptr(),
    )
    assert header(own.__dlpack__(max_version=(2, 0))) == (0, own.data_ptr())
    flags, data = header(view.__dlpack__(max_version=(1, 3), copy=True))
    assert flags == 2 and data != view.data_ptr()

    assert ad.from_dlpack(own.__dlpack__()).data_ptr() == own.data_ptr()
    assert ad.from_dlpack(view.__dlpack__()).data_ptr() != view.data_ptr()
    for keywords in [{"copy": False}, {"dl_device": (4, 0)}, {"dl_device": (2, 99)}]:
        with pytest.raises(BufferError):
            view.__dlpack__(**keywords)
    with pytest.raises(ValueError, match="stream"):
        view.__dlpack__(stream=1)


def test_an_unconsumed_or_refused_capsule_releases_once(extension):
    before = extension.released()
    extension.counted().__dlpack__(max_version=(1, 0))
    assert extension.released() == before + 1

    capsule = extension.counted().__dlpack__(max_version=(1, 0))
    ctypes.c_uint8.from_address(capsule_pointer(capsule, b"dltensor_versioned") + 53).value = 7
    with pytest.raises((BufferError, RuntimeError)):
        torch.from_dlpack(capsule)
    assert extension.released() == before + 1
    with pytest.raises(BufferError, match="whole bytes"):
        ad.from_dlpack(capsule)
    del capsule
    assert extension.released() == before + 2


def test_a_capsule_is_consumed_once():
    capsule = np.zeros(1).__dlpack__()
    ad.from_dlpack(capsule)
    with pytest.raises(ValueError, match="consumed"):
        ad.from_dlpack(capsule)

    class Twice:
        pair = pa.array([1]).__arrow_c_array__()

        def __arrow_c_array__(self):
            return self.pair

    ad.to_tensor(Twice())
    with pytest.raises(BufferError, match="released"):
        ad.to_tensor(Twice())


def test_an_old_producer_is_asked_again():
    class Old:
        def __dlpack__(self, stream=None):
            return np.arange(2).__dlpack__()

    assert_array_equal(ad.from_dlpack(Old(), copy=False), [0, 1])


@pytest.mark.parametrize("protocol", ["array", "device_array", "stream", "device_stream"])
def test_each_arrow_protocol_works_alone(protocol):
    name, array = f"__arrow_c_{protocol}__", ad.to_arrow(np.arange(3))
    only = type("Only", (), {name: lambda _: getattr(array, name)()})()
    assert ad.to_tensor(only).data_ptr() == ad.to_tensor(array).data_ptr()
    if "device" in protocol:
        getattr(array, name)(future=None)
        with pytest.raises(NotImplementedError):
            getattr(array, name)(future=1)


def test_a_deleter_runs_without_the_gil_and_after_the_interpreter(python):
    code = """
        import arrow_device as ad, ctypes, numpy as np, pickle, pyarrow as pa, sys, threading
        api, libc = ctypes.pythonapi, ctypes.CDLL(None)
        api.PyCapsule_GetPointer.restype = ctypes.c_void_p
        USED = b"used_dltensor_versioned"

        def steal(tensor):
            capsule = ctypes.py_object(tensor.__dlpack__(max_version=(1, 0)))
            managed = api.PyCapsule_GetPointer(capsule, USED[5:])
            api.PyCapsule_SetName(capsule, USED)
            return ctypes.c_void_p.from_address(managed + 16).value, ctypes.c_void_p(managed)

        array = np.zeros(3)
        count = sys.getrefcount(array)
        deleter, managed = steal(ad.from_dlpack(array))
        thread = ctypes.c_ulong()
        libc.pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(deleter), managed)
        libc.pthread_join(thread, None)
        assert sys.getrefcount(array) == count

        own = ad.to_matrix(pa.table({"a": [1]}))
        unpickled = pickle.loads(pickle.dumps(own, 5))
        for tensor in [own, ad.from_dlpack(array), ad.to_tensor(pa.array(array)), unpickled]:
            deleter, managed = steal(tensor)
            libc["__cxa_atexit"](ctypes.c_void_p(deleter), managed, None)
        print("ended")
    """
    assert python(code) == "ended"


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


@pytest.fixture
def without_huge_pages():
    """Linux fills earlier tests' huge pages in the background, which would look like a leak."""
    prctl, set_thp_disable = ctypes.CDLL(None).prctl, 41
    prctl(set_thp_disable, 1, 0, 0, 0)
    yield
    prctl(set_thp_disable, 0, 0, 0, 0)


@pytest.mark.usefixtures("without_huge_pages")
def test_a_million_exchanges_leave_memory_and_counts_flat():
    array = np.zeros((2, 3))
    column = pa.array(ad.to_arrow(array))

    def exchange(rounds):
        # Eight crossings in each round.
        for _ in range(rounds):
            np.from_dlpack(ad.to_tensor(pa.array(ad.to_arrow(array))))
            ad.from_dlpack(torch.from_dlpack(ad.to_tensor(column, copy=True)))
            ad.from_dlpack(array).__dlpack__()

    exchange(5_000)
    gc.collect()
    watched = [array, column, ad.Tensor, ad.Array]
    counts, resident = [sys.getrefcount(it) for it in watched], resident_bytes()
    exchange(125_000)
    gc.collect()
    assert [sys.getrefcount(it) for it in watched] == counts
    assert resident_bytes() - resident < 2 << 20


def test_a_child_forked_while_threads_work_can_work_too(python):
    code = """
        import arrow_device as ad, numpy as np, os, pyarrow as pa, signal, threading
        large = ad.from_matrix(np.ones((300_000, 4), "float32"), list("abcd"))
        small = ad.from_matrix(np.ones((4000, 4), "float32"), list("abcd"))
        done = threading.Event()

        def work(step):
            while not done.is_set():
                step()

        # A loader's thread takes the pool's and the registry's locks without the GIL.
        loader = ad.Loader(small, batch_size=1, shuffle=True, prefetch=64)
        steps = [lambda: ad.to_matrix(large), lambda: sum(1 for _ in loader)]
        threads = [threading.Thread(target=work, args=[step]) for step in steps]
        for thread in threads:
            thread.start()
        statuses = set()
        for _ in range(100):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                views = [np.from_dlpack(ad.to_matrix(small)) for _ in range(20)]
                rows = sum(len(batch["a"]) for batch in ad.Loader(small, batch_size=999))
                os._exit(int(np.asarray(ad.to_matrix(large)).sum() != 1_200_000 or rows != 4000))
            statuses.add(os.waitpid(child, 0)[1])
        done.set()
        print(statuses)
    """
    assert python(code) == "{0}"


def test_importing_loads_no_driver_and_no_framework(python):
    code = """
        import arrow_device, sys
        maps = open("/proc/self/maps").read()
        print({"numpy", "pyarrow", "torch"} & set(sys.modules), "libcuda" in maps)
    """
    assert python(code) == "set() False"


@pytest.mark.parametrize("type", ["int64()", "string()", "list_(pa.int8())"])
def test_an_empty_array_needs_no_bytes_at_any_offset(python, type):
    code = f"""
        import pickle, arrow_device as ad, pyarrow as pa
        type, odd = pa.{type}, pa.py_buffer(bytes(16)).slice(1, 0)
        children = [pa.array([], pa.int8())] * type.num_fields or None
        buffers = [None] + [odd] * (type.num_buffers - 1)
        array = pa.Array.from_buffers(type, 0, buffers, offset=1 << 24, children=children)
        print(pa.array(pickle.loads(pickle.dumps(ad.to_device(array, "cpu")))).to_pylist())
    """
    assert python(code) == "[]"


def test_a_requested_schema_with_other_columns_is_refused():
    batch = ad.from_matrix(np.ones((2, 2), "int32"), ["a", "b"])
    wider = pa.schema([("a", pa.int64()), ("b", pa.int64())])
    assert pa.record_batch(batch, schema=wider).schema == wider
    for name in ["array", "device_array", "stream", "device_stream"]:
        with pytest.raises(ValueError, match="has 2 fields, and the requested schema has 1"):
            getattr(batch, f"__arrow_c_{name}__")(wider.remove(0).__arrow_c_schema__())


def test_a_remembered_schema_is_never_taken_for_one_that_differs():
    def tensors(shape):
        values = np.arange(6, dtype="int32").reshape(1, *shape)
        return pa.FixedShapeTensorArray.from_numpy_ndarray(values), values

    flat = [(pa.array([1], kind), np.ones(1, kind)) for kind in ("int32", "uint32", "float32")]
    for column, expected in [*flat, tensors((2, 3)), tensors((3, 2)), tensors((6, 1))] * 2:
        np.testing.assert_array_equal(ad.to_tensor(column), expected, strict=True)
    for names in [["ab", "c"], ["a", "bc"], ["bc", "a"]] * 2:
        batch = pa.record_batch([[0], [1]], names=names)
        assert ad.to_matrix(batch, columns=names[::-1]).tolist() == [[1, 0]]
