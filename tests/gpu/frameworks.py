"""CUDA tensors to and from one framework, with work pending on non-default streams.

python3 frameworks.py CASE    the name of a function after "case_", which starts with its framework
"""

import importlib
import os
import sys
import threading
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import arrow_device as ad
import numpy as np

SIZE = 64 << 20
EXPECTED = np.arange(SIZE, dtype="int32")
BUSY = []


def pending_upload():
    """An upload that is still queued behind others, into a block that holds other values."""
    BUSY.clear()
    ad.release_memory()
    stale = ad.to_device(np.full(SIZE, -1, "int32"), "cuda:0")
    ad.to_device(stale[:1], "cpu")
    start = time.perf_counter()
    earlier = [ad.to_device(PINNED, "cuda:0")]
    ad.to_device(earlier[0][:1], "cpu")
    duration = time.perf_counter() - start
    earlier += [ad.to_device(PINNED, "cuda:0") for _ in range(8)]
    BUSY[:] = earlier
    del stale
    start = time.perf_counter()
    upload = ad.to_device(PINNED, "cuda:0")
    assert time.perf_counter() - start < duration / 2, "the upload was waited for"
    return upload


def check(name, tensor, expected):
    assert np.array_equal(ad.to_device(tensor, "cpu"), expected), name
    print(f"ok: {name}")


def exchange(name, take, pointer):
    """`take` imports a tensor. Each addition is queued behind the one before."""
    ours = pending_upload()
    theirs = take(ours)
    result = theirs + 1
    for _ in range(199):
        result = result + 1
    back = ad.from_dlpack(result)
    check(f"{name} in both directions", back, EXPECTED + 200)
    assert (pointer(theirs), pointer(result)) == (ours.data_ptr(), back.data_ptr())

    column = ad.to_arrow(result.reshape(-1, 8))
    check(f"{name} through a device column", ad.to_tensor(column), EXPECTED.reshape(-1, 8) + 200)
    rows = take(ad.take(column, take(ad.to_device(np.array([5, 1]), "cuda:0"))))
    check(f"{name} before and after a kernel", rows + 0, EXPECTED.reshape(-1, 8)[[5, 1]] + 200)

    # The last holder goes while the framework's stream still has to read, and its pool is used.
    late = take(pending_upload()) + result
    ad.to_device(np.zeros(SIZE, "int32"), "cuda:0")
    check(f"{name} after its input is dropped", late, 2 * EXPECTED + 200)


def case_torch_streams(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        exchange("PyTorch", torch.from_dlpack, torch.Tensor.data_ptr)
        strided = torch.arange(24, device="cuda").reshape(4, 6)
        for view in [strided.T, strided[:, 1:4]]:
            check("a strided tensor", ad.from_dlpack(view).contiguous(), view.cpu().numpy())
        torch.cuda._sleep(10**9)
        check("a bare capsule", torch.to_dlpack(strided + 1), np.arange(1, 25).reshape(4, 6))


def case_torch_allocator(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        freed = torch.ones(SIZE, dtype=torch.int32, device="cuda")
        torch.cuda._sleep(10**9)
        doubled = freed * 2
        del freed  # PyTorch hands its block out again while the product is still queued
        with ad.use_allocator(torch):
            before = torch.cuda.memory_allocated()
            uploaded = ad.to_device(PINNED, "cuda:0")
            assert torch.cuda.memory_allocated() - before >= 4 * SIZE
        check("PyTorch's allocator", uploaded, EXPECTED)
        check("the last user of its block", doubled, np.full(SIZE, 2))


def loader(torch, **options):
    table = ad.from_matrix(EXPECTED[:100_000].reshape(-1, 1), ["id"])
    options |= {"batch_size": 999, "shuffle": True, "convert": torch.from_dlpack}
    return ad.Loader(table, device="cuda", **options)


def case_torch_loader(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        ids = torch.cat([batch["id"] + 0 for batch in loader(torch)])
        check("the loader", ids.sort().values, EXPECTED[:100_000])


def case_torch_default_stream(torch):
    changed = ad.to_device(PINNED, "cuda:0")
    alias = torch.from_dlpack(changed)
    torch.cuda._sleep(10**9)
    alias += 1
    check("a write that is queued on the default stream", changed, EXPECTED + 1)


def case_torch_steps_without_a_wait(torch):
    def step():
        column = ad.to_arrow(torch.ones(1 << 20, device="cuda"))
        return torch.from_dlpack(ad.to_tensor(column, dtype="float64"))

    with torch.cuda.stream(stream := torch.cuda.Stream()), ad.use_allocator(torch):
        step().sum()  # loading a kernel waits for the GPU
        torch.cuda._sleep(10**9)
        results = [step().sum() for _ in range(20)]
        assert not stream.query(), "a step waited for the GPU"
        check("steps behind a busy stream", torch.stack(results), np.full(20, 1 << 20))
    with ad.use_stream(stream):
        column = ad.to_device(ad.to_arrow(EXPECTED[:9]), "cuda")
    check("an Array through as_tensor", torch.as_tensor(column, device="cuda"), EXPECTED[:9])


def case_torch_drop(torch):
    # Before CUDA 12.5 the drop waits, so this fails there.
    dropped = torch.from_dlpack(ad.to_device(EXPECTED[:9], "cuda:0"))
    torch.cuda._sleep(10**9)
    del dropped
    assert not torch.cuda.current_stream().query()
    print("ok: a drop leaves the GPU busy")


def case_torch_graph(torch):
    def source():
        yield from first_rows
        is_capturing.wait()
        yield from first_rows * 50

    # The loader's thread makes its later batches, and another drops a tensor, during the capture.
    first_rows, is_capturing = [ad.from_matrix(EXPECTED[:999, None], ["id"])], threading.Event()
    options = {"batch_size": 999, "prefetch": 90, "convert": torch.from_dlpack}
    batches = iter(ad.Loader(source, device="cuda", **options))
    first, graph = next(batches)["id"], torch.cuda.CUDAGraph()
    held = [torch.from_dlpack(ad.to_device(EXPECTED[:9], "cuda:0")), ad.from_dlpack(first + 1)]
    with torch.cuda.graph(graph):
        doubled = first * 2
        is_capturing.set()
        threading.Thread(target=held.clear).start()
        time.sleep(0.3)
    graph.replay()
    check("a graph that is captured beside the loader", doubled, 2 * first.cpu().numpy())


def case_torch_two_devices(torch):
    if torch.cuda.device_count() < 2:
        skip("there is one GPU")
    check("a tensor that is not on the current device", torch.arange(9).to(1), np.arange(9))
    with torch.cuda.device(1):
        assert ad.to_device(EXPECTED[:1], "cuda").device == "cuda:1"


def case_cupy(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        exchange("CuPy", cupy.from_dlpack, lambda array: array.data.ptr)
        exchange("CuPy's asarray", cupy.asarray, lambda array: array.data.ptr)


def case_jax(jax):
    # JAX always works on streams of its own.
    exchange("JAX", jax.dlpack.from_dlpack, lambda array: array.unsafe_buffer_pointer())


def case_numba(numba):
    cuda = importlib.import_module("numba.cuda")
    stream, ours = cuda.stream(), pending_upload()
    theirs = cuda.as_cuda_array(ours)
    assert theirs.__cuda_array_interface__["data"][0] == ours.data_ptr()
    check("Numba as a consumer", theirs.copy_to_host(), EXPECTED)

    source = cuda.pinned_array(SIZE, "int32")
    source[:] = EXPECTED + 1
    pending = cuda.device_array(SIZE, "int32", stream=stream)
    pending.copy_to_device(source, stream=stream)
    check("Numba as a producer", ad.from_dlpack(pending), EXPECTED + 1)


def skip(reason):
    print(f"skipped: {reason}")
    sys.exit(77)


if "ARROW_DEVICE_GPU" not in os.environ:
    skip("no framework runs on the stand-in")
try:
    framework = importlib.import_module(sys.argv[1].partition("_")[0])
except ModuleNotFoundError as error:
    skip(error)
ad.load_cuda_kernels()
# No other library may see this memory, or each upload from it would end before it returned.
PINNED = ad.to_device(EXPECTED, "cuda_pinned")
globals()[f"case_{sys.argv[1]}"](framework)
