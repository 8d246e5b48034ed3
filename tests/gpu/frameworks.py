"""CUDA tensors to and from PyTorch, CuPy and JAX, with work pending on non-default streams."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import arrow_device as ad
import cupy
import jax
import numpy as np
import torch

# Large enough that an upload is still running when its consumer starts.
SIZE = 64 << 20
PINNED = ad.to_device(np.arange(SIZE, dtype="int32"), "cuda_pinned")
EXPECTED = np.asarray(PINNED)


def check(name, tensor, expected):
    np.testing.assert_array_equal(np.asarray(ad.to_device(tensor, "cpu")), expected)
    print(f"ok: {name}")


def exchange(name, take, pointer):
    """`take` imports a tensor. Each addition is queued behind the one before."""
    ours = ad.to_device(PINNED, "cuda:0")
    theirs = take(ours)
    result = theirs + 1
    for _ in range(199):
        result = result + 1
    back = ad.from_dlpack(result)
    check(f"{name} in both directions", back, EXPECTED + 200)
    assert (pointer(theirs), pointer(result)) == (ours.data_ptr(), back.data_ptr())

    column = ad.to_arrow(result.reshape(-1, 8))
    check(f"{name} through a device column", ad.to_tensor(column), EXPECTED.reshape(-1, 8) + 200)

    # The last holder goes while the framework's stream still has to read.
    late = take(ad.to_device(PINNED, "cuda:0")) + result
    check(f"{name} after its input is dropped", late, 2 * EXPECTED + 200)


with torch.cuda.stream(torch.cuda.Stream()):
    exchange("PyTorch", torch.from_dlpack, torch.Tensor.data_ptr)
    strided = torch.arange(24, device="cuda").reshape(4, 6)
    for view in [strided.T, strided[:, 1:4]]:
        check("PyTorch's strided tensor", ad.from_dlpack(view).contiguous(), view.cpu().numpy())
    freed = torch.ones(SIZE, dtype=torch.int32, device="cuda")
    torch.cuda._sleep(10**9)
    doubled = freed * 2
    del freed  # PyTorch hands its block out again while the product is still queued
    with ad.use_allocator(torch):
        before = torch.cuda.memory_allocated()
        uploaded = ad.to_device(PINNED, "cuda:0")
        assert torch.cuda.memory_allocated() - before >= 4 * SIZE
    check("PyTorch's allocator", uploaded, EXPECTED)
    check("the last user of its block", doubled, 2)

    table = ad.from_matrix(EXPECTED[:100_000].reshape(-1, 1), ["id"])
    loader = ad.Loader(
        table, batch_size=999, shuffle=True, device="cuda:0", convert=torch.from_dlpack
    )
    ids = torch.cat([batch["id"] + 0 for batch in loader])
    check("the loader", ids.sort().values, EXPECTED[:100_000])

changed = ad.to_device(PINNED, "cuda:0")
alias = torch.from_dlpack(changed)
torch.cuda._sleep(10**9)
alias += 1
check("a write that is queued on the default stream", changed, EXPECTED + 1)

with cupy.cuda.Stream(non_blocking=True):
    exchange("CuPy", cupy.from_dlpack, lambda array: array.data.ptr)

# JAX always works on streams of its own.
exchange("JAX", jax.dlpack.from_dlpack, lambda array: array.unsafe_buffer_pointer())
