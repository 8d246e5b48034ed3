"""CUDA from Python. test_cuda.py runs each case, once the stand-in driver is loaded."""

import ctypes
import gc
import multiprocessing
import pickle
import sys
import types
import weakref
from concurrent.futures import ProcessPoolExecutor

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal as same

driver = ctypes.CDLL("libcuda.so")
address = ctypes.c_size_t


def count(what):
    return driver.stand_in(what.encode(), 0)


def waits():
    return sum(count(f"cu{it}Synchronize") for it in ("Ctx", "Stream", "Event"))


def host(data):
    return ad.to_device(data, "cpu")


def what_is_left():
    gc.collect()
    ad.release_memory()
    return [count(what) for what in ("violations", "allocations", "events")]


def current_device():
    context = address()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    return context.value - 1


def set_device(ordinal):
    """As a framework's `set_device` does."""
    context = address()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
    driver.cuCtxSetCurrent(context)


def queue_ones(pointer, size):
    """Another library's write, on a stream of its own that nothing has waited for."""
    stream = address()
    assert driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
    assert driver.cuMemsetD8Async(address(pointer), 1, address(size), stream) == 0
    return stream.value


def zeros(device="cuda:0"):
    tensor = ad.to_device(np.zeros(4, "uint8"), device)
    host(tensor)
    return tensor


class Foreign:
    def __init__(self, inner, *names):
        vars(self).update({name: getattr(inner, name) for name in names})


def case_exchange():
    matrix = np.arange(6).reshape(2, 3)
    tensor = ad.to_device(matrix.T, "cuda:1")
    assert (tensor.device, tensor.__dlpack_device__()) == ("cuda:1", (2, 1))
    assert repr(tensor) == "Tensor(shape=(3, 2), dtype=int64, device=cuda:1)"
    for stream, waits in [(-1, 0), (None, 1), (1, 1), (2, 1)]:
        before = count("cuStreamWaitEvent")
        tensor.__dlpack__(stream=stream, max_version=(1, 0))
        assert count("cuStreamWaitEvent") - before == waits
    with pytest.raises(ValueError):
        tensor.__dlpack__(stream=0)
    with pytest.raises(TypeError):
        np.asarray(tensor)
    with pytest.raises(TypeError):
        pickle.dumps(tensor)
    same(np.from_dlpack(tensor, device="cpu"), matrix.T)
    again = ad.from_dlpack(Foreign(tensor, "__dlpack__", "__dlpack_device__"))
    column = ad.to_tensor(ad.to_arrow(tensor))
    assert again.data_ptr() == tensor.data_ptr() == column.data_ptr()

    table = pa.table({"s": ["a", None], "x": pa.array(ad.to_arrow(matrix)), "l": [[1], []]})
    batch = ad.to_device(table, "cuda:0")
    with pytest.raises(BufferError):
        batch.__arrow_c_array__()
    with pytest.raises(BufferError):
        batch.__arrow_c_stream__()
    for name in ["__arrow_c_device_array__", "__arrow_c_device_stream__"]:
        assert pa.table(host(Foreign(batch, name))) == table
    loader = ad.Loader(table, batch_size=2, columns=["x"], device="cuda:0", prefetch=0)
    for result, expected in [
        (ad.to_tensor(batch["x"], copy=False), matrix),
        (ad.to_matrix(batch, columns=["x"], order="F"), matrix),
        (ad.take(batch["x"], [1]), matrix[1:]),
        (ad.pad(batch["l"])[0], [[1], [0]]),
        (next(iter(loader))["x"], matrix),
    ]:
        assert result.device == "cuda:0"
        same(host(result), expected)

    pinned = ad.to_device(tensor, "cuda_pinned")
    assert pinned.__dlpack_device__() == (1, 0)
    same(pinned, matrix.T)
    assert pa.table(ad.to_device(batch, "cuda_pinned")) == table


def case_every_copy_stays_on_the_gpu():
    rows = 20_000
    numbers, valid = np.arange(rows * 4, dtype="int32").reshape(rows, 4), np.arange(rows) % 3 > 0
    table = pa.table(
        {
            "n": pa.array(numbers[:, 0], mask=~valid),
            "b": valid,
            "x": pa.array(ad.to_arrow(numbers, valid=valid)),
            "l": [list(range(row % 5)) for row in range(rows)],
        }
    )
    indices, offsets = np.arange(rows)[::-7].copy(), [0, 1, rows]
    calls = [
        lambda t, move: ad.to_tensor(t["n"], fill=-1, dtype="float32"),
        lambda t, move: ad.to_matrix(t, columns=["n", "b", "x"], fill=0, order="F"),
        lambda t, move: ad.to_matrix(
            t, columns=["x"], fill=0, out=ad.from_dlpack(move(numbers), copy=True)
        ),
        lambda t, move: ad.to_masked(t["x"], copy=False),
        lambda t, move: ad.validity(t["x"]),
        lambda t, move: ad.take(t["x"], move(indices), fill=0),
        lambda t, move: ad.pad(t["l"], side="left"),
        lambda t, move: ad.unpad(*ad.pad(t["l"])),
        lambda t, move: ad.from_matrix(move(numbers), list("abcd")),
        lambda t, move: ad.from_ragged(move(numbers), offsets),
        lambda t, move: ad.to_arrow(move(numbers), valid=move(valid)),
        lambda t, move: ad.to_arrow(move(valid), field=pa.field("y", pa.bool_())),
        lambda t, move: move(numbers)[::-1, 1:].contiguous(),
    ]

    def values(result):
        result = host(result)
        return result.tolist() if isinstance(result, ad.Tensor) else pa.chunked_array(result)

    there = ad.to_device(table, "cuda:0")
    for number, call in enumerate(calls):
        before = count("downloaded")
        found = call(there, lambda data: ad.to_device(data, "cuda:0"))
        assert count("downloaded") - before < 100, number
        expected = call(table, host)
        pairs = zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]
        for ours, theirs in pairs:
            assert ours.device == "cuda:0" and values(ours) == values(theirs), number
    assert ad.to_device(numbers[:2], "cuda:0").tolist() == numbers[:2].tolist()


def case_a_steady_loop_neither_allocates_nor_waits_for_the_context():
    table, calls = pa.table({"x": np.arange(600)}), []
    for batch in ad.Loader(table, batch_size=10, shuffle=True, device="cuda:0", prefetch=0):
        batch["x"].__dlpack__(max_version=(1, 0))
        calls.append([count(it) for it in ("cuMemAlloc", "cuMemHostAlloc", "cuCtxSynchronize")])
    assert calls[20] == calls[-1] and calls[-1][2] == 0


def case_cuda_is_the_threads_current_device():
    assert ad.to_device(np.ones(0), "cuda").device == "cuda:0"
    set_device(1)
    assert ad.to_device(np.ones(1), "cuda_pinned").device == "cuda_pinned"
    assert ad.to_device(np.ones(1), "cuda").device == "cuda:1"
    loader = ad.Loader(pa.table({"x": [1]}), batch_size=1, device="cuda")
    assert [batch["x"].device for batch in loader] == ["cuda:1"]
    assert count("active") == 0b10, "GPU 0 is never opened"


def case_a_producer_is_asked_on_its_own_device():
    class Tensor(Foreign):
        """As PyTorch's, which keeps a record of its own beside the thread's context."""

        def __dlpack__(self, **options):
            assert (current_device(), scopes) == (1, [1])
            return tensor.__dlpack__(**options)

    class Scope:
        def __init__(self, ordinal):
            self.ordinal = ordinal

        def __enter__(self):
            scopes.append(self.ordinal)

        def __exit__(self, *error):
            scopes.pop()

    tensor, scopes = zeros("cuda:1"), []
    cuda = types.SimpleNamespace(device=Scope)
    sys.modules["torch"] = types.SimpleNamespace(Tensor=Tensor, cuda=cuda)
    set_device(0)
    assert ad.from_dlpack(Tensor(tensor, "__dlpack_device__")).data_ptr() == tensor.data_ptr()
    assert (current_device(), scopes) == (0, [])
    del sys.modules["torch"]


def case_a_producer_without_a_stream_may_be_busy_on_any():
    class TensorFlow(Foreign):
        def __dlpack__(self, stream=None, **options):
            if stream is not None:
                raise RuntimeError("streams are not supported")
            return tensor.__dlpack__(stream=-1, **options)

    set_device(0)
    for is_capsule in (True, False):
        tensor = zeros()
        queue_ones(tensor.data_ptr(), 4)
        producer = TensorFlow(tensor, "__dlpack_device__")
        same(host(ad.from_dlpack(producer.__dlpack__() if is_capsule else producer)), [1] * 4)
    assert count("cuCtxSynchronize") == 0


def case_pinned_and_managed_memory_suit_pytorch_and_numpy():
    import torch

    for device in ("cuda_pinned", "cuda_managed"):
        with ad.use_allocator(torch):
            tensor = ad.to_device(np.arange(3), device)
        assert tensor.device == device
        assert torch.from_dlpack(tensor).data_ptr() == tensor.data_ptr()
        assert ad.from_dlpack(np.from_dlpack(tensor)).data_ptr() == tensor.data_ptr()
    # CuPy gives a stream, and gets the memory under its own name, as does a view of it in NumPy.
    named = Foreign(tensor, "__dlpack_device__")
    named.__dlpack__ = lambda **options: tensor.__dlpack__(**options | {"stream": 1})
    view = np.from_dlpack(named)
    assert view.__dlpack_device__() == (13, 0)
    same(ad.from_dlpack(view), [0, 1, 2])


def case_the_cuda_array_interface_goes_out():
    matrix = np.arange(6, dtype="float32").reshape(2, 3)
    tensor = ad.to_device(matrix, "cuda:0")
    interface = {"version": 3, "shape": (2, 3), "typestr": "<f4", "strides": None, "stream": 1}
    assert tensor.__cuda_array_interface__ == interface | {"data": (tensor.data_ptr(), False)}

    # The upload is still queued, and the stream that was named follows it.
    set_device(0)
    pinned = ad.to_device(matrix * 0, "cuda_pinned")
    driver.cuMemcpyAsync(*map(address, (pinned.data_ptr(), tensor.data_ptr(), 24, 1)))
    driver.cuStreamSynchronize(address(1))
    same(pinned, matrix)

    assert tensor[::-1, 1].__cuda_array_interface__["strides"] == (-12,)
    assert tensor[:0].__cuda_array_interface__["data"][0] == 0
    assert ad.to_arrow(tensor).__cuda_array_interface__["data"] == (tensor.data_ptr(), False)
    columns = [pa.array([1, None]), pa.array(["a"]), pa.array([1], pa.timestamp("s"))]
    for other in [pinned, ad.to_arrow(matrix), *(ad.to_device(it, "cuda:0") for it in columns)]:
        assert not hasattr(other, "__cuda_array_interface__")
    with pytest.raises(AttributeError, match="use `__dlpack__`"):
        _ = pinned.__cuda_array_interface__
    same(ad.from_dlpack(Foreign(pinned, "__dlpack__", "__dlpack_device__")), matrix)


def case_the_cuda_array_interface_comes_in():
    def numba(tensor, **changes):
        array = Foreign(tensor, "__cuda_array_interface__")
        array.__cuda_array_interface__.update(changes)
        array.memory = tensor
        return array

    matrix = np.arange(6).reshape(2, 3)
    view = ad.to_device(matrix, "cuda:1")[::-1, ::2]
    imported = ad.from_dlpack(numba(view))
    assert (imported.device, imported.data_ptr()) == ("cuda:1", view.data_ptr())
    del view
    same(host(imported), matrix[::-1, ::2])

    set_device(0)
    tensor = zeros()
    busy = numba(tensor, stream=queue_ones(tensor.data_ptr(), 4))
    assert pa.array(host(ad.to_arrow(busy))).to_pylist() == [1] * 4
    for device in ("cuda_pinned", "cuda_managed"):
        other = zeros(device)
        assert ad.from_dlpack(numba(tensor, data=(other.data_ptr(), False))).device == device
    for changes, text in [
        ({"mask": busy}, "mask"),
        ({"typestr": ">i4"}, "byte order"),
        ({"typestr": "<i2", "shape": (2,), "strides": (1,)}, "whole elements"),
        ({"stream": 0}, "default one is 1"),
        ({"data": (0, False)}, "null"),
        ({"shape": (-1,)}, "shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            ad.from_dlpack(numba(tensor, **changes))


def case_a_deleter_does_not_wait_with_the_gil():
    """CuPy calls deleters with it held, as a capsule's destructor does."""
    tensor = zeros()
    capsule = ad.from_dlpack(Foreign(tensor, "__cuda_array_interface__")).__dlpack__(
        max_version=(1, 0)
    )
    driver.stand_in(b"lock", ctypes.pythonapi.PyGILState_Check)
    before = waits()
    del capsule
    assert waits() == before


class Framework:
    """A library with DLPack's C exchange API, whose tensors are views of one block."""

    def __init__(self, size=64, most=4000):
        def current_stream(kind, ordinal, out):
            out[0] = self.stream.value
            return 0

        def allocate(prototype, out, context, set_error):
            if len(self.alive) >= most:
                return -1
            capsule = self.export(int(ctypes.cast(prototype[3], words)[0]), "<f8")
            out[0] = python.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor_versioned")
            ctypes.cast(out[0], words)[3] = 0  # its flags, which said that it is read-only
            return python.PyCapsule_SetName(ctypes.py_object(capsule), self.used)

        python, words = ctypes.PyDLL(None), ctypes.POINTER(address)
        python.PyCapsule_GetPointer.restype, python.PyCapsule_New.restype = (
            address,
            ctypes.py_object,
        )
        self.used, self.alive, self.stream = (
            b"used_dltensor_versioned",
            weakref.WeakSet(),
            address(),
        )
        set_device(0)
        self.block, self.next = ad.to_device(np.zeros(4000 * size, "uint8"), "cuda:0"), 0
        host(self.block)
        driver.cuStreamCreate(ctypes.byref(self.stream), 1)
        self.functions = [
            ctypes.CFUNCTYPE(ctypes.c_int, words, words, address, address)(allocate),
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, words)(current_stream),
        ]
        allocator, stream = (ctypes.cast(it, ctypes.c_void_p).value for it in self.functions)
        self.table, self.name = (
            (address * 7)(1, 0, allocator, 0, 0, 0, stream),
            b"dlpack_exchange_api",
        )
        self.__dlpack_c_exchange_api__ = python.PyCapsule_New(self.table, self.name, None)

    def export(self, length, typestr):
        self.next += 1024
        self.alive.add(memory := Foreign(None))
        interface = {"shape": (length,), "typestr": typestr, "version": 3}
        interface["data"] = (self.block.data_ptr() + self.next, False)
        memory.__cuda_array_interface__ = interface
        return ad.from_dlpack(memory).__dlpack__(max_version=(1, 0), stream=-1)

    def ones(self):
        """Bytes that its stream has still to write."""

        def dlpack(stream, **options):
            assert stream == self.stream.value
            return capsule

        capsule, tensor = self.export(64, "|u1"), Foreign(self, "__dlpack_c_exchange_api__")
        pointer = address(self.block.data_ptr() + self.next)
        driver.cuMemsetD8Async(pointer, 1, address(64), self.stream)
        tensor.__dlpack__, tensor.__dlpack_device__ = dlpack, lambda: (2, 0)
        return tensor


def case_training_steps_make_no_wait():
    library = Framework()
    for allocator in (None, library):
        before = waits()
        with ad.use_allocator(allocator):
            for _ in range(50):
                result = ad.to_tensor(ad.to_arrow(library.ones()), dtype="float64")
                result.__dlpack__(stream=library.stream.value, max_version=(1, 0))
        assert (waits(), count("last stream")) == (before, library.stream.value)
        same(host(result), np.ones(64))
        del result
        ad.release_memory()
        assert not library.alive


def case_a_frameworks_block_is_written_after_its_earlier_use():
    library = Framework()
    driver.cuMemsetD8Async(address(library.block.data_ptr()), 7, address(4096), library.stream)
    with ad.use_allocator(library):
        uploaded = ad.to_device(np.arange(5.0), "cuda:0")
    host(uploaded)
    driver.cuCtxSynchronize()
    same(host(uploaded), np.arange(5.0))


def case_a_full_framework_gets_its_dropped_blocks_back():
    library = Framework(most=1)
    with ad.use_allocator(library):
        for _ in range(3):
            driver.cuMemsetD8Async(address(library.block.data_ptr()), 7, address(8), library.stream)
            ad.to_device(np.arange(5.0), "cuda:0").__dlpack__(stream=-1, max_version=(1, 0))
    assert library.next == 3 * 1024


def case_imports_are_released_by_later_ones():
    library = Framework()
    for _ in range(20):
        ad.from_dlpack(library.ones())
        driver.cuCtxSynchronize()
    assert len(library.alive) <= 4


def case_an_upload_does_not_queue_behind_an_import():
    set_device(0)
    tensor = zeros()
    busy = Foreign(tensor, "__dlpack_device__")
    busy.__dlpack__ = lambda stream, **options: (
        driver.cuMemsetD8Async(address(tensor.data_ptr()), 1, address(4), address(stream))
        or tensor.__dlpack__(stream=-1, **options)
    )
    imported, uploaded = ad.from_dlpack(busy), ad.to_device(np.ones(3), "cuda:0")
    with ad.use_stream(2):
        host(uploaded)
    assert count("queued") > 0
    same(host(imported), [1] * 4)


def case_a_stream_can_be_named():
    library, column = Framework(), ad.to_device(pa.array([1, 2], "int32"), "cuda:0")
    handle = library.stream.value
    streams = [handle, types.SimpleNamespace(cuda_stream=handle, device="cuda:0")]
    for stream in [*streams, types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))]:
        with ad.use_stream(stream):
            same(host(ad.to_tensor(column, dtype="int64")), [1, 2])
            assert count("last stream") == handle
        ad.to_tensor(column, dtype="int64")
        assert count("last stream") != handle
    with pytest.raises(TypeError, match="a CUDA stream or its handle"), ad.use_stream("default"):
        pass

    first, second = ad.use_stream(handle), ad.use_stream(2)
    for block in (first, second):
        block.__enter__()
    for block in (first, second):
        block.__exit__(None, None, None)
        ad.to_tensor(column, dtype="int64")
        assert count("last stream") != handle


def case_advice_works():
    tensor = zeros()
    for refused in [np.asarray, pickle.dumps]:
        with pytest.raises(TypeError, match=r'use to_device\(\w+, "cpu"\) first'):
            refused(tensor)
    same(pickle.loads(pickle.dumps(host(tensor))), [0] * 4)
    with pytest.raises((ValueError, RuntimeError), match=r"an ordinal below \d+$") as refusal:
        zeros("cuda:99")
    same(host(zeros(f"cuda:{int(str(refusal.value).split()[-1]) - 1}")), [0] * 4)
    with pytest.raises(ValueError, match='"cpu", "cuda:N", "cuda_pinned" or "cuda_managed"'):
        zeros("gpu")
    for device in ["cpu", "cuda:1", "cuda_pinned", "cuda_managed"]:
        assert ad.to_device(tensor, device).device == device
    with pytest.raises(ValueError, match='such as "cuda:0"'), ad.use_stream(2, device="cpu"):
        pass
    with ad.use_stream(2, device="cuda:0"):
        same(host(tensor), [0] * 4)
    halves = ad.to_device(ad.to_tensor(pa.array([1]), dtype="bfloat16"), "cuda:0")
    with pytest.raises(AttributeError, match="use `__dlpack__`"):
        _ = halves.__cuda_array_interface__
    assert host(ad.from_dlpack(halves.__dlpack__(max_version=(1, 0)))).tolist() == [1]


def case_a_child_has_to_be_spawned():
    def upload(method):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as child:
            child.submit(exec, f"import ctypes; ctypes.CDLL({path!r})", {}).result()
            code = "__import__('arrow_device').to_device(b'ab', 'cuda:0').shape"
            return child.submit(eval, code, {}).result()

    zeros()
    path = sys.modules["__main__"].driver._name
    with pytest.raises(RuntimeError, match='start the process with "spawn"'):
        upload("fork")
    assert upload("spawn") == (2,)


def case_a_large_result_is_reused():
    ad.load_cuda_kernels()
    source, calls = ad.to_device(np.zeros(520 << 20, "uint8"), "cuda:0"), []
    for _ in range(6):
        ad.from_dlpack(source, copy=True)
        calls.append([count(it) for it in ("cuMemAlloc", "cuMemFree")])
    assert calls[2] == calls[-1]
