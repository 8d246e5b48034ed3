"""Shared memory, and its way through `multiprocessing`, which is imported on first use."""

import functools
import os
import threading
import time
import weakref
from contextlib import ExitStack
from typing import Any

from . import _count, _native
from ._native import Array, Batch, Tensor

# How long a child that has finished waits for its receivers.
EXIT_WAIT_SECONDS = 5.0


def share(data: object) -> Any:
    """A tensor, an Arrow array or a table in memory that other processes can map. Needs Unix.

    As `to_device`, it makes one copy, or none if the data is there already. `multiprocessing` then
    passes a descriptor in place of the values, and the receiver has the same memory. The sender has
    to live until then. `pickle.dumps` still stores the values.

    >>> import numpy, arrow_device as ad
    >>> shared = ad.share(numpy.ones(3))
    >>> ad.share(shared) is shared
    True
    """
    shared = _native.share(data)
    register()
    return shared


@functools.cache
def register() -> None:
    """Have `multiprocessing` pass shared memory by its descriptors."""
    from multiprocessing import reduction, util

    for kind in (Tensor, Array, Batch):
        reduction.register(kind, _reduce)

    def wait_at_exit(_: object) -> None:
        # Queues are closed at priority 10, and the socket that serves descriptors is removed at 0.
        util.Finalize(None, _wait_for_receivers, exitpriority=5)

    wait_at_exit(None)
    util.register_after_fork(_reduce, wait_at_exit)


def _reduce(data: Tensor | Array | Batch) -> Any:
    from multiprocessing import context, reduction

    described = _native.describe_shared(data)
    if described is None:
        return data.__reduce_ex__(4)
    descriptors, description = described
    if (starting := context.get_spawning_popen()) is not None:
        # A process that is being started takes only numbers, later, and each only once.
        descriptors = [os.dup(it) for it in descriptors]
        for descriptor in descriptors:
            weakref.finalize(starting, os.close, descriptor)
    return _receive, ([reduction.DupFd(it) for it in descriptors], description)


def _receive(handles: list[Any], description: object) -> object:
    register()
    with ExitStack() as cleanup:
        descriptors = []
        for handle in handles:
            try:
                descriptors.append(handle.detach())
            except (ConnectionError, EOFError, FileNotFoundError) as error:
                raise RuntimeError(
                    "the sender of this shared memory has ended, or it was received before; keep "
                    "the sender alive until it has arrived, and send it once for each receiver"
                ) from error
            cleanup.callback(os.close, descriptors[-1])
        return _native.map_shared(descriptors, description)


def _wait_for_receivers() -> None:
    """A receiver fetches each descriptor from the sender, which therefore has to be there."""
    from multiprocessing import parent_process, resource_sharer

    # PyTorch keeps a worker for as long as its batches are wanted.
    if parent_process() is None or _count.worker_info() is not None:
        return
    deadline = time.monotonic() + EXIT_WAIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(max(deadline - time.monotonic(), 0))
    unfetched = resource_sharer._resource_sharer._cache  # type: ignore[attr-defined]
    while unfetched and time.monotonic() < deadline:
        time.sleep(0.005)
    resource_sharer.stop(EXIT_WAIT_SECONDS)  # the last one may still be on its way
