"""Whole calls and the loader on a real GPU, beside PyTorch. Missing a target is no failure.

python3 speed.py kernels | loader
"""

import os
import statistics
import sys
import time

import arrow_device as ad
import numpy as np

if "ARROW_DEVICE_GPU" not in os.environ:
    print("skipped: PyTorch does not run on the stand-in")
    sys.exit(77)

import torch

RANDOM = np.random.default_rng(0)


def seconds(call, repeats=10):
    """The median time of one call among several that are queued together."""
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times[2:])


def verdict(is_met):
    return "met" if is_met else "MISSED"


def race(name, ours, theirs, source_bytes=None):
    """The plain copy moves as many bytes as ours reads and writes together."""
    result = torch.from_dlpack(ours())
    assert torch.equal(result, theirs()), name
    moved = result.nbytes + (source_bytes or result.nbytes)
    source, target = torch.empty(2, moved // 2, dtype=torch.uint8, device="cuda")
    copy, own, peer = seconds(lambda: target.copy_(source)), seconds(ours), seconds(theirs, 2)
    line = f"{name}: {own * 1e6:.0f} us, {copy / own:.0%} of a copy ({verdict(copy >= 0.8 * own)})"
    line += f", {peer / own:.1f}x PyTorch"
    print(line + (f" ({verdict(peer >= 2 * own)})" if copy < 0.8 * peer else ""))


def own(tensor):
    """A copy that PyTorch has not seen, so that our work need not take turns with PyTorch's."""
    return ad.from_dlpack(tensor, copy=True)


def kernels():
    # Results of 64 MiB and more do not fit the GPU's cache, and several fit our pool.
    matrix = torch.rand(1 << 19, 48, device="cuda")
    ours, columns = own(matrix), list(matrix.T.contiguous())
    batch = ad.from_matrix(ours, [str(it) for it in range(48)])
    race("to_matrix", lambda: ad.to_matrix(batch), lambda: torch.stack(columns, 1))
    transposed = ad.from_dlpack(torch.from_dlpack(ours).T)
    race("transposition", transposed.contiguous, matrix.T.contiguous)
    race("slice", ours[:, 8:40].contiguous, matrix[:, 8:40].contiguous)
    column = ad.to_arrow(own(matrix))
    race("cast", lambda: ad.to_tensor(column, dtype="float16"), matrix.half, matrix.nbytes)

    for width in (16, 768):
        rows = torch.rand((1 << 26) // width, width, device="cuda")
        indices = torch.randperm(len(rows), device="cuda")[: len(rows) // 2]
        column, at = ad.to_arrow(own(rows)), own(indices)
        race(
            f"take, {width} wide",
            lambda column=column, at=at: ad.take(column, at),
            lambda rows=rows, indices=indices: rows.index_select(0, indices),
        )

    pinned = torch.rand(1 << 26).pin_memory()
    source = ad.to_device(pinned.numpy(), "cuda_pinned")
    ours, theirs = (seconds(it, 2) for it in (lambda: ad.to_device(source, "cuda"), pinned.cuda))
    print(f"upload: {theirs / ours:.0%} of PyTorch's pinned one ({verdict(theirs >= 0.9 * ours)})")

    lengths = RANDOM.integers(1, 2049, 8192)
    tokens = torch.randint(50_000, (int(lengths.sum()),), device="cuda")
    lists = ad.from_ragged(own(tokens), np.concatenate([[0], lengths.cumsum()]))
    pieces, pad_sequence = tokens.split(lengths.tolist()), torch.nn.utils.rnn.pad_sequence
    race(
        "pad",
        lambda: ad.pad(lists)[0],
        lambda: pad_sequence(pieces, batch_first=True),
        tokens.nbytes,
    )


def loader():
    rows, size = 1 << 18, 4096
    features = RANDOM.random((rows, 768), "float32")
    names = [str(it) for it in range(768)]
    table = ad.from_matrix(features, names)
    weights = torch.rand(768, 8192, device="cuda")

    def train(batches):
        for batch in batches:
            for _ in range(4):
                batch @ weights

    resident = torch.from_numpy(features).cuda().split(size)
    batches = ad.Loader(
        table, batch_size=size, shuffle=True, device="cuda", columns={"x": ad.Output.matrix(names)}
    )
    alone = seconds(lambda: train(resident), 1)
    fed = seconds(lambda: train(torch.from_dlpack(batch["x"]) for batch in batches), 1)
    print(
        f"an epoch: {fed * 1e3:.0f} ms, {fed / alone - 1:+.1%} on resident data"
        f" ({verdict(fed <= 1.02 * alone)})"
    )


{"kernels": kernels, "loader": loader}[sys.argv[1]]()
